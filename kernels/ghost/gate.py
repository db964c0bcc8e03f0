"""out = x·gate(logits), with the logits resized by nearest neighbours: squeeze-and-excite, and attention."""

import triton.language as tl
from torch import Tensor

from .. import activation
from ..launch import Queue, call, index_type, kernel
from . import walk, window

ROWS = tl.constexpr(walk.rows_at_once(1))


@kernel()
def _gate(
    input, logits, out, batch, height, width, small_height, small_width, scale_h, scale_w,
    channels, lanes, slots, parts, run, channels_last,
    ACTIVATION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = tl.float64 if out.dtype.element_ty == tl.float64 else tl.float32
    part, channel, live, team = walk.place(tl.program_id(0).to(INDEX), channels, lanes, slots, channels_last)
    x_n, x_c, x_h, x_w = walk.strides(channels, height, width, channels_last, INDEX)
    l_n, l_c, l_h, l_w = walk.strides(channels, small_height, small_width, channels_last, INDEX)
    bands = (height - 1) // run + 1
    for start in range(part * slots, batch.to(INDEX) * bands * width, parts * slots):
        image, row, column, end = walk.strip(start + team[0], live, batch, bands, height, width, run)
        x_at = image * x_n + channel * x_c + column * x_w
        # In float32, as torch finds the neighbour.
        left = tl.minimum((column.to(tl.float32) * scale_w).to(INDEX), small_width - 1)
        l_at = logits + (image * l_n + channel * l_c + left * l_w)
        for _step in range(0, run, ROWS):
            rows = window.own_rows(row, height, ROWS)
            x = [tl.load(input + x_at + each * x_h).to(dtype) for each in rows]
            above = [tl.minimum((each.to(tl.float32) * scale_h).to(INDEX), small_height - 1) for each in rows]
            levels = [tl.load(l_at + each * l_h).to(dtype) for each in above]
            for i in tl.static_range(ROWS):
                tl.store(out + x_at + rows[i] * x_h, x[i] * activation.gate(levels[i], ACTIVATION), row < end)
                row += 1


def gate(input: Tensor, logits: Tensor, name: str, channels_last: bool, out: Tensor) -> None:
    """`name` is "sigmoid" or "hardsigmoid". All three tensors have one layout."""
    activation_with_this_gate = {"sigmoid": "silu", "hardsigmoid": "hardswish"}[name]
    call(_fill, (input, logits, out), activation_with_this_gate, channels_last)


def _fill(queue: Queue, input: Tensor, logits: Tensor, out: Tensor, name: str, channels_last: bool) -> None:
    batch, _, height, width = input.shape
    small = logits.shape[2:]
    plan = walk.plan(input.shape, channels_last, ROWS.value, 0, queue.processors)
    queue.add(
        _gate, plan.programs,
        input, logits, out, batch, height, width, *small, small[0] / height, small[1] / width, *plan,
        name, index_type(input.numel(), logits.numel()),
        num_warps=walk.WARPS,
    )  # fmt: skip
