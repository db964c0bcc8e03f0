"""Σ |level(x) - w| a term at a time, for groups too narrow to fill a tile. Threads lie as in adder.direct."""

import triton.language as tl
from torch import Tensor

from .. import flat
from ..adder.direct import ROWS, THREADS, locate, thread_grid
from ..adder.plan import Conv
from ..launch import Queue, index_type, kernel
from . import terms


@kernel("group_in", "group_out")
def _direct(
    input, weight, grid, bias, scale, shift, residual, out,
    input_n, input_c, input_h, input_w, weight_k, weight_c, weight_h, weight_w, out_n, out_c, out_h, out_w,
    group_in, group_out, batch, outer, inner, height, width, out_height, out_width,
    stride_h, stride_w, top, left, dilation_h, dilation_w,
    KERNEL_H: tl.constexpr, KERNEL_W: tl.constexpr, ACTIVATION: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    place = locate(tl.program_id(0).to(INDEX), batch, outer, inner, out_height, out_width)
    image, channel, row, column, live = [each[None, :] for each in place]
    row += tl.arange(0, ROWS)[:, None]
    exists = live & (row < out_height)
    gain, low, high = terms.load_grid(grid)
    input += image * input_n + channel // group_out * group_in * input_c
    sums = tl.full((ROWS, THREADS), 0, tl.int32)
    for i in range(KERNEL_H):
        y = row * stride_h - top + tl.cast(i, INDEX) * dilation_h
        for j in range(KERNEL_W):
            x = column * stride_w - left + tl.cast(j, INDEX) * dilation_w
            inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
            x_at = input + (y * input_h + x * input_w)
            w_at = weight + (channel * weight_k + tl.cast(i, INDEX) * weight_h + tl.cast(j, INDEX) * weight_w)
            for _ in range(group_in):
                level = terms.level(flat.load(x_at, inside), gain, low, high)
                sums = terms.add_distances(sums, level, tl.load(w_at).to(tl.int32))
                x_at += input_c
                w_at += weight_c
    at = image * out_n + channel * out_c + row * out_h + column * out_w
    terms.finish(sums, grid, bias, scale, shift, residual, out, channel, at, exists, ACTIVATION)


def forward(
    queue: Queue, input: Tensor, weight: Tensor, conv: Conv, finish: terms.Finish, out: Tensor
) -> None:
    if conv.is_one_row:
        conv, input, weight, out = conv.transposed(), input.mT, weight.mT, out.mT
    programs, order = thread_grid(out, conv.out_size[0])
    queue.add(
        _direct, programs, input, weight, finish.grid, *finish.affine, finish.residual, out,
        *input.stride(), *weight.stride(), *out.stride(),
        conv.group_in, conv.group_out, *order, *conv.size, *conv.out_size,
        *conv.stride, *conv.padding, *conv.dilation, *conv.kernel, finish.activation,
        index_type(input.numel(), weight.numel(), out.numel(), conv.max_coordinate),
    )  # fmt: skip
