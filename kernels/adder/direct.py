"""The forward pass and the input gradient as their formulas read, with no packed copies.

    y = bias - Σ |x - w|        dx = Σ g·clamp(w - x, -1, 1), or Σ g·sign(w - x)

This is the path of depthwise layers, of other narrow groups and of float64. A thread computes ROWS elements
of one channel and column, and threads follow the result's order in memory. An image of one row is computed as
one column. TAPS taps of a filter's column, a stride apart, meet the same elements shifted by one row each, so
ROWS + TAPS - 1 loads serve ROWS·TAPS terms.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..launch import Queue, ceil_div, index_type, kernel
from . import epilogue, plan
from .epilogue import Epilogue
from .plan import Conv

THREADS = tl.constexpr(plan.THREADS)
# Enough to repay the divisions that place a thread, and few enough for 7x7 maps.
ROWS = tl.constexpr(8)


@triton.jit
def locate(program, batch, outer, inner, height, width):
    """Each thread's image, channel, first row and column, and whether it has any.

    The result lies as (batch, outer channels, rows, columns, inner channels).
    """
    thread = program * THREADS + tl.arange(0, THREADS)
    bands = (height - 1) // ROWS + 1
    pixel = thread // inner
    line = pixel // width
    plane = line // bands
    image = plane // outer
    channel = plane % outer + thread % inner
    return tl.minimum(image, batch - 1), channel, line % bands * ROWS, pixel % width, image < batch


@triton.jit
def _column(row, step, height, present, COUNT: tl.constexpr):
    """Whether each of COUNT rows of a column exists, `step` apart from `row` on."""
    # Without a sign, one comparison tests both ends.
    unsigned: tl.constexpr = tl.uint32 if row.dtype == tl.int32 else tl.uint64
    inside, end = (), tl.where(present, height, 0).to(unsigned)
    for _ in tl.static_range(COUNT):
        inside += (row.to(unsigned) < end,)
        row += step
    return inside


@triton.jit
def _load(at, step, masks):
    values = ()
    for i in tl.static_range(len(masks)):
        values += (tl.load(at, masks[i], 0.0),)
        at += step
    return values


@triton.jit
def _slope(w, x, SIGN: tl.constexpr):
    if SIGN:
        return (w > x).to(w.dtype) - (w < x).to(w.dtype)
    elif w.dtype == tl.float32:
        return tl.clamp(w - x, -1.0, 1.0, tl.PropagateNan.ALL)
    else:  # float64 has no minimum that keeps NaN
        difference = w - x
        return tl.where(difference > 1, 1.0, tl.where(difference < -1, -1.0, difference))


@kernel("group_in", "group_out")
def _forward(
    input, weight, bias, scale, shift, residual, out,
    input_n, input_c, input_h, input_w, weight_k, weight_c, weight_h, weight_w, out_n, out_c, out_h, out_w,
    batch, outer, inner, group_in, group_out, height, width, out_height, out_width,
    kernel_h, kernel_w, stride_h, stride_w, top, left, dilation_h, dilation_w,
    TAPS: tl.constexpr, RAGGED: tl.constexpr, ACTIVATION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(INDEX)
    image, channel, row, column, live = locate(program, batch, outer, inner, out_height, out_width)
    dtype: tl.constexpr = weight.dtype.element_ty
    input += image * input_n + channel // group_out * group_in * input_c
    weight += channel * weight_k
    apart = stride_h.to(INDEX) if TAPS > 1 else tl.cast(1, INDEX)

    zeros = (tl.full((THREADS,), 0, dtype),) * ROWS
    sums = zeros
    for first in range(apart):
        for i in range(first, kernel_h, apart * TAPS):
            x_row, x_column = row * stride_h - top + i * dilation_h, column * stride_w - left
            taps = _column(tl.cast(i, INDEX), apart, kernel_h, True, TAPS) if RAGGED else (True,) * TAPS
            # Summing each run of taps apart keeps large kernels accurate.
            part = zeros
            for j in range(kernel_w):
                present = (x_column >= 0) & (x_column < width)
                inside = _column(x_row, stride_h, height, present, ROWS + TAPS - 1)
                x_at = input + (x_row * input_h + x_column * input_w)
                w_at = weight + (i * weight_h + tl.cast(j, INDEX) * weight_w)
                for _ in range(group_in):
                    x = [each.to(dtype) for each in _load(x_at, stride_h.to(INDEX) * input_h, inside)]
                    w = _load(w_at, apart * weight_h, taps)
                    for q in tl.static_range(TAPS):
                        if taps[q]:
                            added = ()
                            for r in tl.static_range(ROWS):
                                added += (part[r] + tl.abs(x[r + q] - w[q]),)
                            part = added
                    x_at += input_c
                    w_at += weight_c
                x_column += dilation_w
            lowered = ()
            for r in tl.static_range(ROWS):
                lowered += (sums[r] - part[r],)
            sums = lowered

    if bias is not None:
        level = tl.load(bias + channel)
        sums = [each + level for each in sums]
    exists = _column(row, 1, out_height, live, ROWS)
    at = image * out_n + channel * out_c + row * out_h + column * out_w
    if scale is not None:
        # Before the first store, which the compiler could not move these loads across.
        finished = ()
        for r in tl.static_range(ROWS):
            down = tl.cast(r, INDEX) * out_h
            y = epilogue.apply(sums[r], scale, shift, residual, channel, at, down, exists[r], ACTIVATION)
            finished += (y,)
        sums = finished
    for r in tl.static_range(ROWS):
        tl.store(out + at, sums[r], exists[r])
        at += out_h


@kernel("group_in", "group_out")
def _input_grad(
    grad, input, weight, out,
    grad_n, grad_c, grad_h, grad_w, input_n, input_c, input_h, input_w,
    weight_k, weight_c, weight_h, weight_w,
    batch, outer, inner, group_in, group_out, height, width, out_height, out_width,
    kernel_h, kernel_w, top, left, dilation_h, dilation_w, phases,
    STRIDE_H: tl.constexpr, STRIDE_W: tl.constexpr, TAPS: tl.constexpr, RAGGED: tl.constexpr,
    SIGN: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A program's rows share their remainder by the stride, their phase, and so the taps that reach them."""
    program = tl.program_id(0).to(INDEX)
    phase, rows = program % phases, (height - 1) // STRIDE_H + 1
    image, channel, first_row, column, live = locate(program // phases, batch, outer, inner, rows, width)
    dtype: tl.constexpr = weight.dtype.element_ty
    row, step = first_row * STRIDE_H + phase, input_h.to(INDEX) * STRIDE_H
    at = image * input_n + channel * input_c + row * input_h + column * input_w
    x = [each.to(dtype) for each in _load(input + at, step, _column(row, STRIDE_H, height, live, ROWS))]
    first = channel // group_in * group_out
    grad += image * grad_n + first * grad_c
    weight += first * weight_k + channel % group_in * weight_c
    # Without dilation, the taps that reach a pixel are a stride apart. With it, each is tried.
    apart_h = tl.where(dilation_h == 1, STRIDE_H, 1).to(INDEX)
    apart_w = tl.where(dilation_w == 1, STRIDE_W, 1).to(INDEX)
    first_i = tl.where(dilation_h == 1, (phase + top) % STRIDE_H, 0)
    first_j = tl.where(dilation_w == 1, (column + left) % STRIDE_W, 0)

    sums = (tl.full((THREADS,), 0, dtype),) * ROWS
    for i in range(first_i, kernel_h, apart_h * TAPS):
        up = phase + top - i * dilation_h
        g_row = first_row + up // STRIDE_H - (TAPS - 1)
        taps = _column(tl.cast(i, INDEX), apart_h, kernel_h, True, TAPS) if RAGGED else (True,) * TAPS
        for offset in range(0, tl.where(up % STRIDE_H == 0, kernel_w, 0), apart_w):
            j = first_j + offset
            back = column + left - j * dilation_w
            g_column = back // STRIDE_W
            present = (j < kernel_w) & (back >= 0) & (back % STRIDE_W == 0) & (g_column < out_width)
            inside = _column(g_row, 1, out_height, present, ROWS + TAPS - 1)
            g_at = grad + (g_row * grad_h + g_column * grad_w)
            w_at = weight + (i * weight_h + tl.minimum(j, kernel_w - 1) * weight_w)
            for _ in range(group_out):
                g, w = _load(g_at, grad_h, inside), _load(w_at, apart_h * weight_h, taps)
                for q in tl.static_range(TAPS):
                    if taps[q]:
                        added = ()
                        for r in tl.static_range(ROWS):
                            more = sums[r] + g[r + TAPS - 1 - q] * _slope(w[q], x[r], SIGN)
                            added += (tl.where(inside[r + TAPS - 1 - q], more, sums[r]),)
                        sums = added
                g_at += grad_c
                w_at += weight_k

    exists = _column(row, STRIDE_H, height, live, ROWS)
    for r in tl.static_range(ROWS):
        tl.store(out + at, sums[r], exists[r])
        at += step


def forward(
    queue: Queue, input: Tensor, weight: Tensor, bias: Tensor | None, conv: Conv, after: Epilogue, out: Tensor
) -> None:
    if conv.is_one_row:
        conv, input, weight, out = conv.transposed(), input.mT, weight.mT, out.mT
    programs, order = thread_grid(out, conv.out_size[0])
    queue.add(
        _forward, programs, input, weight, bias, *after[:3], out,
        *input.stride(), *weight.stride(), *out.stride(),
        *order, conv.group_in, conv.group_out, *conv.size, *conv.out_size,
        *conv.kernel, *conv.stride, *conv.padding, *conv.dilation,
        *plan.sliding(conv), after.activation,
        index_type(input.numel(), weight.numel(), out.numel(), conv.max_coordinate),
    )  # fmt: skip


def input_grad(
    queue: Queue, grad: Tensor, input: Tensor, weight: Tensor, conv: Conv, sign: bool, out: Tensor
) -> None:
    if conv.is_one_row:
        conv, grad, input, weight, out = conv.transposed(), grad.mT, input.mT, weight.mT, out.mT
    stride, height = conv.stride[0], conv.size[0]
    programs, order = thread_grid(out, ceil_div(height, stride))
    phases = min(stride, height)
    queue.add(
        _input_grad, programs * phases, grad, input, weight, out,
        *grad.stride(), *input.stride(), *weight.stride(),
        *order, conv.group_in, conv.group_out, *conv.size, *conv.out_size,
        *conv.kernel, *conv.padding, *conv.dilation, phases,
        *conv.stride, *plan.sliding(conv),
        sign, index_type(grad.numel(), weight.numel(), out.numel(), conv.max_coordinate),
    )  # fmt: skip


def thread_grid(out: Tensor, height: int) -> tuple[int, tuple[int, int, int]]:
    """The programs for `height` rows of the result, and the order of its channels as `locate` takes it."""
    batch, channels, _, width = out.shape
    programs = ceil_div(batch * channels * ceil_div(height, ROWS.value) * width, THREADS.value)
    return programs, (batch, 1, channels) if out.stride(1) == 1 else (batch, channels, 1)
