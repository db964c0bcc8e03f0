"""What `adderops check` times: a few float32 layers, each beside torch's convolution of the same shape."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

import adderops

# Large enough for a GPU's kernels to outlast their launches, and small enough for a laptop's processor.
_BATCH = {"cuda": 64, "cpu": 4}
_WARM_UP_CALLS = 3  # the first compiles, and the third is the first to take the path of repeated calls
_SAMPLES = 5
_SAMPLE_SECONDS = 0.02


def lines(device: torch.device) -> Iterator[str]:
    batch = _BATCH[device.type]
    yield _line(f"milliseconds at batch {batch}", "forward", "torch's", "training", "torch's")
    for name, ours, torchs, shape in _layers():
        input = torch.randn(batch, *shape, device=device, requires_grad=True)
        forward, training = zip(_time(ours.to(device), input), _time(torchs.to(device), input), strict=True)
        yield _line(name, *(f"{1000 * seconds:.3f}" for seconds in (*forward, *training)))


def _line(name: str, *cells: str) -> str:
    return f"{name:<34}" + "".join(f"{cell:>10}" for cell in cells)


def _layers() -> Iterator[tuple[str, nn.Module, nn.Module, tuple[int, int, int]]]:
    for inputs, outputs, kernel, size in ((64, 64, 3, 56), (256, 256, 3, 14), (512, 128, 1, 28)):
        ours, torchs = (
            kind(inputs, outputs, kernel, padding=kernel // 2, bias=False)
            for kind in (adderops.AdderConv2d, nn.Conv2d)
        )
        yield (
            f"adder {kernel}x{kernel}, {inputs} to {outputs}, {size}x{size}",
            ours,
            torchs,
            (inputs, size, size),
        )
    unit = nn.Sequential(nn.Conv2d(40, 240, 1, bias=False), nn.BatchNorm2d(240), nn.ReLU(inplace=True))
    yield "Ghost module, 40 to 240, 28x28", adderops.GhostModule(40, 240), unit, (40, 28, 28)


def _time(layer: nn.Module, input: Tensor) -> tuple[float, float]:
    """Seconds for inference, and for a pass each way."""
    with torch.no_grad():
        grad = torch.randn(layer.eval()(input).shape, device=input.device)
        forward = _median(functools.partial(layer, input), input.device)
    leaves = input, *layer.train().parameters()
    return forward, _median(lambda: torch.autograd.grad(layer(input), leaves, grad), input.device)


def _median(call: Callable[[], object], device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize

    def sample(calls: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        wait()
        return (time.perf_counter() - start) / calls

    sample(_WARM_UP_CALLS)
    calls = max(1, int(_SAMPLE_SECONDS / sample(1)))
    return statistics.median(sample(calls) for _ in range(_SAMPLES))
