"""The forward pass and the input gradient as their formulas read, with no packed copies.

    y = bias - Σ |x - w|        dx = Σ g·clamp(w - x, -1, 1), or Σ g·sign(w - x)

This is the path of depthwise layers, which memory bounds, of other narrow groups and of float64. A thread
computes ROWS elements of one channel and column, which share their weights. Threads follow the result's order
in memory. An image of one row is computed as one column.
"""

import triton
import triton.language as tl
from torch import Tensor

from .. import flat
from ..launch import ceil_div, index_type, kernel
from . import epilogue, plan
from .epilogue import Epilogue
from .plan import Conv

THREADS = tl.constexpr(plan.THREADS)
# Enough to repay the divisions that place a thread, and few enough for 7x7 maps.
ROWS = tl.constexpr(8)


@triton.jit
def locate(batch, outer, inner, height, width, INDEX: tl.constexpr):
    """Each thread's elements of a result that lies as (batch, outer channels, rows, columns, inner ones)."""
    thread = tl.program_id(0).to(INDEX) * THREADS + tl.arange(0, THREADS)[None, :]
    bands = (height - 1) // ROWS + 1
    pixel = thread // inner
    line = pixel // width
    plane = line // bands
    image = plane // outer
    row = line % bands * ROWS + tl.arange(0, ROWS)[:, None]
    exists = (image < batch) & (row < height)
    return tl.minimum(image, batch - 1), plane % outer + thread % inner, row, pixel % width, exists


@kernel("group_in", "group_out")
def _forward(
    input, weight, bias, scale, shift, residual, out,
    input_n, input_c, input_h, input_w, weight_k, weight_c, weight_h, weight_w, out_n, out_c, out_h, out_w,
    batch, outer, inner, group_in, group_out, height, width, out_height, out_width,
    stride_h, stride_w, top, left, dilation_h, dilation_w,
    KERNEL_H: tl.constexpr, KERNEL_W: tl.constexpr, ACTIVATION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    image, channel, row, column, exists = locate(batch, outer, inner, out_height, out_width, INDEX)
    dtype = weight.dtype.element_ty
    input += image * input_n + channel // group_out * group_in * input_c
    weight += channel * weight_k

    sums = tl.full((ROWS, THREADS), 0, dtype)
    x_row = row * stride_h - top
    for i in range(KERNEL_H):
        row_inside = (x_row >= 0) & (x_row < height)
        x_column = column * stride_w - left
        # Summing each row of taps apart keeps large kernels accurate.
        part = tl.full((ROWS, THREADS), 0, dtype)
        for j in range(KERNEL_W):
            inside = row_inside & ((x_column >= 0) & (x_column < width))
            x_at = input + x_row * input_h + x_column * input_w
            w_at = weight + (tl.cast(i, INDEX) * weight_h + tl.cast(j, INDEX) * weight_w)
            for _ in range(group_in):
                part += tl.abs(flat.load(x_at, inside).to(dtype) - tl.load(w_at))
                x_at += input_c
                w_at += weight_c
            x_column += dilation_w
        sums -= part
        x_row += dilation_h

    if bias is not None:
        sums += tl.load(bias + channel)
    at = image * out_n + channel * out_c + row * out_h + column * out_w
    if scale is not None:
        sums = epilogue.apply(sums, scale, shift, residual, channel, at, 0, exists, ACTIVATION)
    flat.store(out + at, sums, exists)


@kernel("group_in", "group_out")
def _input_grad(
    grad, input, weight, out,
    grad_n, grad_c, grad_h, grad_w, input_n, input_c, input_h, input_w,
    weight_k, weight_c, weight_h, weight_w,
    batch, outer, inner, group_in, group_out, height, width, out_height, out_width,
    top, left, dilation_h, dilation_w,
    KERNEL_H: tl.constexpr, KERNEL_W: tl.constexpr, STRIDE_H: tl.constexpr, STRIDE_W: tl.constexpr,
    SIGN: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    image, channel, row, column, exists = locate(batch, outer, inner, height, width, INDEX)
    dtype = weight.dtype.element_ty
    at = image * input_n + channel * input_c + row * input_h + column * input_w
    x = flat.load(input + at, exists).to(dtype)
    first = channel // group_in * group_out
    grad += image * grad_n + first * grad_c
    weight += first * weight_k + channel % group_in * weight_c

    sums = tl.full((ROWS, THREADS), 0, dtype)
    up = row + top
    for i in range(KERNEL_H):
        g_row = up // STRIDE_H
        row_inside = (up >= 0) & (up % STRIDE_H == 0) & (g_row < out_height)
        back = column + left
        for j in range(KERNEL_W):
            g_column = back // STRIDE_W
            inside = row_inside & ((back >= 0) & (back % STRIDE_W == 0) & (g_column < out_width))
            g_at = grad + g_row * grad_h + g_column * grad_w
            w_at = weight + (tl.cast(i, INDEX) * weight_h + tl.cast(j, INDEX) * weight_w)
            for _ in range(group_out):
                w = tl.load(w_at)
                if SIGN:
                    slope = (w > x).to(dtype) - (w < x).to(dtype)
                elif dtype == tl.float32:
                    slope = tl.clamp(w - x, -1.0, 1.0, tl.PropagateNan.ALL)
                else:  # float64 has no minimum that keeps NaN
                    slope = w - x
                    slope = tl.where(slope > 1, 1.0, tl.where(slope < -1, -1.0, slope))
                sums = tl.where(inside, sums + flat.load(g_at, inside) * slope, sums)
                g_at += grad_c
                w_at += weight_k
            back -= dilation_w
        up -= dilation_h
    flat.store(out + at, sums, exists)


def forward(
    input: Tensor, weight: Tensor, bias: Tensor | None, conv: Conv, after: Epilogue, out: Tensor
) -> None:
    if conv.is_one_row:
        conv, input, weight, out = conv.transposed(), input.mT, weight.mT, out.mT
    grid, order = thread_grid(out)
    _forward[grid](
        input, weight, bias, *after[:3], out,
        *input.stride(), *weight.stride(), *out.stride(),
        *order, conv.group_in, conv.group_out, *conv.size, *conv.out_size,
        *conv.stride, *conv.padding, *conv.dilation,
        *conv.kernel, after.activation,
        index_type(input.numel(), weight.numel(), out.numel(), conv.max_coordinate),
    )  # fmt: skip


def input_grad(grad: Tensor, input: Tensor, weight: Tensor, conv: Conv, sign: bool, out: Tensor) -> None:
    if conv.is_one_row:
        conv, grad, input, weight, out = conv.transposed(), grad.mT, input.mT, weight.mT, out.mT
    grid, order = thread_grid(out)
    _input_grad[grid](
        grad, input, weight, out,
        *grad.stride(), *input.stride(), *weight.stride(),
        *order, conv.group_in, conv.group_out, *conv.size, *conv.out_size,
        *conv.padding, *conv.dilation,
        *conv.kernel, *conv.stride,
        sign, index_type(grad.numel(), weight.numel(), out.numel(), conv.max_coordinate),
    )  # fmt: skip


def thread_grid(out: Tensor) -> tuple[tuple[int], tuple[int, int, int]]:
    """The grid, and the first arguments of `locate`."""
    batch, channels, height, width = out.shape
    grid = (ceil_div(batch * channels * ceil_div(height, ROWS.value) * width, THREADS.value),)
    return grid, (batch, 1, channels) if out.stride(1) == 1 else (batch, channels, 1)
