"""What both paths share: a value's level, the distances of two words, and what follows the sums."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .. import flat
from ..adder import epilogue

# Adding it leaves the nearest integer in the low bits.
_ROUND = tl.constexpr(float(3 << 22))
_INTERPRETED = tl.constexpr(not isinstance(tl.sum, triton.JITFunction))


class Finish(NamedTuple):
    grid: Tensor  # the gain, the zero point and the top level
    affine: tuple[Tensor | None, ...]  # the bias, scale and shift, without which the output is the sums
    residual: Tensor | None  # with the output's strides
    activation: str


@triton.jit
def load_grid(grid):
    zero_point = tl.load(grid + 1)
    return tl.load(grid), -zero_point, tl.load(grid + 2) - zero_point


@triton.jit
def level(x, gain, low, high):
    x = x.to(tl.float32) * gain
    x = tl.minimum(tl.where(x > low, x, low), high)  # NaN becomes low
    return (x + _ROUND).to(tl.int32, bitcast=True) - (low + _ROUND).to(tl.int32, bitcast=True)


@triton.jit
def add_distances(sums, x, w):
    """Adds |x - w| of each of a word's four bytes."""
    if _INTERPRETED:  # it has no inline assembly
        for byte in tl.static_range(4):
            sums += tl.abs((x >> 8 * byte & 255) - (w >> 8 * byte & 255))
        return sums
    else:
        x, w = tl.broadcast(x, w)
        return tl.inline_asm_elementwise(
            "vabsdiff4.u32.u32.u32.add $0, $1, $2, $3;", "=r,r,r,r", [x, w, sums], tl.int32, True, 1
        )


@triton.jit
def finish(sums, grid, bias, scale, shift, residual, out, channel, at, exists, ACTIVATION: tl.constexpr):
    """`channel` must exist even where the element at offset `at` does not."""
    if scale is None:
        flat.store(out + at, sums, exists)
    else:
        y = flat.load(bias + channel) - sums.to(tl.float32) * tl.div_rn(1.0, tl.load(grid))
        flat.store(
            out + at, epilogue.apply(y, scale, shift, residual, channel, at, 0, exists, ACTIVATION), exists
        )
