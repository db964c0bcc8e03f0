"""A thread's view of the maps around its strip, as tuples of one value for each row and column.

Loads beyond an edge read the nearest element and are then replaced by zero. A predicate would cost more.
"""

import triton
import triton.language as tl

from ..activation import activate


@triton.jit
def columns(plane, first, width, stride, COUNT: tl.constexpr):
    """The addresses of COUNT columns from `first` on, and whether each exists."""
    starts, inside = (), ()
    for j in tl.static_range(COUNT):
        nearest = tl.minimum(tl.maximum(first + j, 0), width - 1)
        starts += (plane + nearest * stride,)
        inside += (nearest == first + j,)
    return starts, inside


@triton.jit
def read(
    starts, inside, row, height, stride, norm,
    COUNT: tl.constexpr, STEP: tl.constexpr, ACTIVATION: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """COUNT rows of those columns, STEP apart. A `norm` is a mean, scale and shift to activate with."""
    values = ()
    for _ in tl.static_range(COUNT):
        nearest = tl.minimum(tl.maximum(row, 0), height - 1)
        line, within = nearest * stride, nearest == row
        for j in tl.static_range(len(starts)):
            value = tl.load(starts[j] + line).to(DTYPE)
            if norm is not None:
                value = activate((value - norm[0]) * norm[1] + norm[2], ACTIVATION)
            values += (tl.where(within & inside[j], value, 0.0),)
        row += STEP
    return values


@triton.jit
def own_rows(row, height, COUNT: tl.constexpr):
    """The next COUNT rows of a strip. Those past the end repeat the last."""
    rows = ()
    for i in tl.static_range(COUNT):
        rows += (tl.minimum(row + i, height - 1),)
    return rows
