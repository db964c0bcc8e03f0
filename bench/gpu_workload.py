"""A short run through a backend, for compute-sanitizer: `python -m bench.gpu_workload BACKEND`."""

import sys
from typing import Any

import torch

import adderops
from adderops.ops.ghost import ghost

# No size is a multiple of a tile. Channels in and out, kernel size, further arguments, and the input's form.
_LAYERS = (
    (19, 70, 3, {"padding": 1}, torch.contiguous_format, torch.float32),
    (
        34,
        10,
        (3, 2),
        {"stride": 2, "padding": 2, "dilation": 2, "groups": 2},
        torch.channels_last,
        torch.bfloat16,
    ),
    (37, 37, 3, {"padding": 1, "groups": 37}, torch.channels_last, torch.float32),
)
# The input's shape, cheap filters for each channel, their size, and the stride. The second moves as vectors.
_GHOSTS = (((3, 11, 13, 11), 2, 3, 1), ((3, 8, 28, 24), 1, 3, 1), ((2, 5, 9, 14), 1, 5, 2))


def _ghost(backend: str, input: torch.Tensor, multiplier: int, size: int, stride: int) -> None:
    """The operator itself, because without cuDNN a module's convolution would undo the layout."""
    keep, cheap = stride == 1, multiplier * input.shape[1]
    weight = torch.randn(cheap, 1, size, size, device=input.device)
    norms = [each for batch in (keep, True) for each in (None, None, None, None, 1e-5, batch)]
    form = cheap + keep * input.shape[1], stride, keep, "relu", backend
    output = ghost(input.requires_grad_(), weight, None, *norms, *form)[0]
    if not torch.autograd.grad(output.float().square().sum(), input)[0].isfinite().all():
        raise SystemExit(f"the Ghost operator gave no finite gradient for shape {tuple(input.shape)}")
    print(f"{backend}: ghost({tuple(input.shape)}, {input.stride()}, {input.dtype})", flush=True)


def main(backend: str, gpu: str = "cuda") -> None:
    device = "cpu" if backend == "cpu" else gpu

    def check(
        module: torch.nn.Module, channels: int, layout: torch.memory_format, dtype: torch.dtype
    ) -> None:
        input = torch.randn(3, channels, 13, 11, device=device).to(dtype=dtype, memory_format=layout)
        with adderops.use_backend(backend):
            module.to(device)(input.requires_grad_()).square().sum().backward()
        if input.grad is None or not input.grad.isfinite().all():
            raise SystemExit(f"{module} gave no finite gradient")
        print(f"{backend}: {module.__class__.__name__}({module.extra_repr()})", flush=True)

    for in_channels, out_channels, kernel, arguments, layout, dtype in _LAYERS:
        for gradients in ({}, {"input_grad": "sign", "weight_grad": "sign"}):
            options: dict[str, Any] = arguments | gradients
            check(
                adderops.AdderConv2d(in_channels, out_channels, kernel, **options), in_channels, layout, dtype
            )
    for layout in (torch.contiguous_format, torch.channels_last):
        check(adderops.GhostModule(5, 21), 5, layout, torch.float32)
        stages = adderops.AdderConv2d(19, 21, 3), torch.nn.BatchNorm2d(21), torch.nn.ReLU()
        check(adderops.fuse(torch.nn.Sequential(*stages).eval()), 19, layout, torch.float32)
        for index, (shape, *form) in enumerate(_GHOSTS):
            dtype = torch.bfloat16 if (index == 1) == (layout == torch.channels_last) else torch.float32
            _ghost(backend, torch.randn(shape, device=device).to(dtype=dtype, memory_format=layout), *form)


if __name__ == "__main__":
    torch.backends.cudnn.enabled = False  # its kernels are slow to check, and not ours
    main(sys.argv[1])
