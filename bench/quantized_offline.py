"""The quantized Triton kernel's row of the disassembly report. A "term" there is a word of four."""

import torch
from triton.compiler import CompiledKernel

from adderops.backends.interface import ConvGeometry
from adderops.backends.triton import quantized
from bench import sass, triton_offline

_WORD = r"\bVABSDIFF4\b"
# It issues every other cycle, so as many other instructions again cost nothing.
_LIMIT = 2.0


def compiled(
    capability: int,
    groups: int = 1,
    batch: int = 64,
    size: int = 56,
    dtype: torch.dtype = torch.float32,
    activation: str | None = "relu",
) -> list[CompiledKernel]:
    """Triton's kernels for a padded 3x3 layer with a residual, or for its sums if `activation` is None."""
    input = torch.empty(batch, 64, size, size, dtype=dtype, device="meta")
    weight = torch.empty(64, 64 // groups, 3, 3, dtype=torch.uint8, device="meta")
    grid, *affine = (torch.empty(count, device="meta") for count in (3, 64, 64, 64))
    geometry = ConvGeometry((1, 1), (1, 1, 1, 1), (1, 1), groups)
    with triton_offline.compiling(capability) as launched:
        if activation is None:
            quantized.forward(input, weight, grid, None, None, "identity", geometry, input.int())
        else:
            quantized.forward(input, weight, grid, affine, input, activation, geometry, input)
    return launched


def triton_rows() -> list[sass.Row]:
    kernel = next(each for each in compiled(90) if each.name == "_tiled")
    return [triton_offline.disassemble(kernel).row("triton quantized, a word", _WORD, _LIMIT)]
