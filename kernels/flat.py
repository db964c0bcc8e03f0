"""Loads and stores that give neighbouring threads neighbouring positions of a tensor's last axis.

Where Triton cannot prove an axis contiguous, it spreads the threads over the first axis in some versions and
the last in others, and converts between layouts through shared memory. A single axis leaves it no choice.
"""

import triton
import triton.language as tl


@triton.jit
def load(pointers, mask=None):
    """Masked elements are 0."""
    if mask is None:
        values = tl.load(tl.reshape(pointers, (pointers.numel,)))
    else:
        mask = tl.reshape(tl.broadcast_to(mask, pointers.shape), (pointers.numel,))
        values = tl.load(tl.reshape(pointers, (pointers.numel,)), mask, 0.0)
    return tl.reshape(values, pointers.shape)


@triton.jit
def store(pointers, values, mask):
    mask = tl.reshape(tl.broadcast_to(mask, pointers.shape), (pointers.numel,))
    tl.store(tl.reshape(pointers, (pointers.numel,)), tl.reshape(values, (pointers.numel,)), mask)


@triton.jit
def rows(values, shape: tl.constexpr):
    """`values`, broadcast to `shape`, as one column. Adding a row of offsets to it gives a vector access."""
    values = tl.broadcast_to(values, shape)
    return tl.reshape(values, (values.numel, 1))
