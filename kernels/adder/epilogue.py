"""What follows a fused layer's sums: out = act(y·scale + shift + residual), rounded once."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .. import flat
from ..activation import activate
from ..launch import Queue, ceil_div, index_type, kernel

# Eight loads in flight for each of 128 threads.
_BLOCK = tl.constexpr(1024)


class Epilogue(NamedTuple):
    """The default does nothing. The residual has the output's strides."""

    scale: Tensor | None = None
    shift: Tensor | None = None
    residual: Tensor | None = None
    activation: str = "identity"


@triton.jit
def apply(y, scale, shift, residual, channel, pixel_at, channel_at, exists, ACTIVATION: tl.constexpr):
    """An element's offset is `pixel_at + channel_at`. `exists` masks only the residual, and may be None."""
    y = y * flat.load(scale + channel) + flat.load(shift + channel)
    if residual is not None:
        y += flat.load(residual + pixel_at + channel_at, exists).to(y.dtype)
    return activate(y, ACTIVATION)


@kernel()
def _gather(
    parts, scale, shift, residual, out, splits, size, channels, channel_stride,
    ACTIVATION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    at = tl.program_id(0).to(INDEX) * _BLOCK + tl.arange(0, _BLOCK)
    exists = at < size
    y = tl.full((_BLOCK,), 0, parts.dtype.element_ty)
    for _ in tl.range(splits, loop_unroll_factor=2):
        y += tl.load(parts + at, exists, 0.0)
        parts += size
    if scale is not None:
        y = apply(y, scale, shift, residual, at // channel_stride % channels, at, 0, exists, ACTIVATION)
    tl.store(out + at, y, exists)


def gather(queue: Queue, parts: Tensor, epilogue: Epilogue, out: Tensor) -> None:
    """Adds the parts of a split reduction in order, and applies the epilogue."""
    queue.add(
        _gather, ceil_div(out.numel(), _BLOCK.value),
        parts, *epilogue[:3], out, len(parts), out.numel(), out.shape[1], out.stride(1),
        epilogue.activation, index_type(out.numel()),
    )  # fmt: skip
