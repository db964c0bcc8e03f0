"""A short run through a backend, for compute-sanitizer: `python -m bench.gpu_workload BACKEND [PART...]`."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import adderops
from adderops import backends
from adderops.ops.ghost.ghost import ghost

_LAYOUTS = _NCHW, _NHWC = torch.contiguous_format, torch.channels_last
# No size is a multiple of a tile. Channels in and out, further arguments, and the input's form.
_LAYERS: tuple[tuple[int, int, dict[str, Any], torch.memory_format, torch.dtype], ...] = (
    (19, 70, {"kernel_size": 3, "padding": 1}, _NCHW, torch.float32),
    (7, 20, {"kernel_size": 1}, _NHWC, torch.float32),
    (34, 26, {"kernel_size": (3, 2), "stride": 2, "dilation": 2, "groups": 2}, _NHWC, torch.bfloat16),
    (37, 37, {"kernel_size": 3, "padding": 1, "groups": 37}, _NHWC, torch.float32),
    (5, 5, {"kernel_size": 5, "stride": 2, "padding": 2, "groups": 5}, _NCHW, torch.float32),
)
# The input's shape, cheap filters for each channel, their size, and the stride. The second moves as vectors.
_GHOSTS = (((3, 11, 13, 11), 2, 3, 1), ((3, 8, 28, 24), 1, 3, 1), ((2, 5, 9, 14), 1, 5, 2))

Results = Iterator[tuple[str, Tensor]]  # what ran, and a tensor that depends on all of it


def _maps(
    channels: int, device: str, layout: torch.memory_format, dtype: torch.dtype = torch.float32
) -> Tensor:
    return torch.randn(3, channels, 13, 11, device=device).to(dtype=dtype, memory_format=layout)


def _trained(module: nn.Module, input: Tensor) -> tuple[str, Tensor]:
    module.to(input.device)(input.requires_grad_()).square().sum().backward()
    assert input.grad is not None
    return f"{type(module).__name__}({module.extra_repr()})", input.grad


def _adder(device: str) -> Results:
    for in_channels, out_channels, arguments, layout, dtype in _LAYERS:
        for gradients in ({}, {"input_grad": "sign", "weight_grad": "sign"}):
            options: dict[str, Any] = arguments | gradients
            layer = adderops.AdderConv2d(in_channels, out_channels, **options)
            yield _trained(layer, _maps(in_channels, device, layout, dtype))


def _ghost(device: str) -> Results:
    """Also the operator itself, because without cuDNN a module's convolution would undo the layout."""
    for layout in _LAYOUTS:
        yield _trained(adderops.GhostModule(5, 21), _maps(5, device, layout))
        for index, (shape, multiplier, size, stride) in enumerate(_GHOSTS):
            dtype = torch.bfloat16 if index == 1 and layout == _NHWC else torch.float32
            input = torch.randn(shape, device=device).to(dtype=dtype, memory_format=layout).requires_grad_()
            keep, cheap = stride == 1, multiplier * shape[1]
            weight = torch.randn(cheap, 1, size, size, device=device)
            norms = [each for batch in (keep, True) for each in (None, None, None, None, 1e-5, batch)]
            form = cheap + keep * shape[1], stride, keep, "relu", backends.chosen()
            output = ghost(input, weight, None, *norms, *form)[0]
            yield f"ghost({shape}, {layout})", torch.autograd.grad(output.float().square().sum(), input)[0]


def _inference(device: str) -> Results:
    for layout, (in_channels, out_channels, arguments, *_) in itertools.product(_LAYOUTS, _LAYERS):
        layer = adderops.AdderConv2d(in_channels, out_channels, **arguments)
        model = nn.Sequential(layer, nn.BatchNorm2d(out_channels), nn.ReLU()).to(device).eval()
        model.requires_grad_(False)  # or a call would not run as a plan
        input = _maps(in_channels, device, layout)
        yield f"fused {layer}", adderops.fuse(model, report=None)(input)
        yield f"quantized {layer}", adderops.quantize(model, [input], report=None)(input)


PARTS = {"adder": _adder, "ghost": _ghost, "inference": _inference}


def main(backend: str, parts: Sequence[str] = (), gpu: str = "cuda") -> None:
    with adderops.use_backend(backend):
        for part in parts or PARTS:
            for name, result in PARTS[part]("cpu" if backend == "cpu" else gpu):
                if not result.isfinite().all():
                    raise SystemExit(f"{backend}: {name} gave a result that is not finite")
                print(f"{backend}: {name}", flush=True)


if __name__ == "__main__":
    torch.backends.cudnn.enabled = False  # its kernels are slow to check, and not ours
    main(sys.argv[1], sys.argv[2:])
