"""A short run through a backend, for compute-sanitizer: `python -m bench.gpu_workload BACKEND`."""

import sys
from typing import Any

import torch

import adderops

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


def main(backend: str) -> None:
    device = "cpu" if backend == "cpu" else "cuda"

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


if __name__ == "__main__":
    torch.backends.cudnn.enabled = False  # its kernels are slow to check, and not ours
    main(sys.argv[1])
