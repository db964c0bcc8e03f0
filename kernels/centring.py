"""The launches before and after a convolution's weight gradient, which make it an adder layer's.

    Σ g·(x - w) = Σ g·(x - c) + (c - w)·Σ g

`centre` writes x - c with its padding, while further programs of the launch sum g in parts. Both walk down
strips, as ghost/walk.py describes. A program of `correct` adds one filter's parts and finishes its weights.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from .ghost import sums, walk, window
from .ghost.walk import THREADS
from .launch import Queue, ceil_div, index_type, kernel, multiprocessors, span

ROWS = tl.constexpr(walk.rows_at_once(1))
# Values in each of the three means whose median is a channel's centre. Every thread loads them all.
_SAMPLES = tl.constexpr(8)
# Programs on each multiprocessor. Half as many sum g, which they only read.
_WAVE = 4
_BLOCK = tl.constexpr(512)  # weights that one program finishes


@triton.jit
def _scattered(index: tl.constexpr, step: tl.constexpr, size, INDEX: tl.constexpr):
    """Points that spread evenly below `size`, if `step` / 2^16 is far from every simple fraction."""
    return ((size.to(tl.int64) * ((index * step + 32768) % 65536)) >> 16).to(INDEX)


@triton.jit
def _mean(plane, strides, sizes, FIRST: tl.constexpr, DTYPE: tl.constexpr, INDEX: tl.constexpr):
    """Of scattered values of a channel. NaN becomes infinity, which has a place in a median's order."""
    total = tl.full((THREADS,), 0, DTYPE)
    for i in tl.static_range(FIRST, FIRST + _SAMPLES):
        at = _scattered(i, 40503, sizes[0], INDEX) * strides[0]
        at += _scattered(i, 49471, sizes[1], INDEX) * strides[1]
        at += _scattered(i, 37345, sizes[2], INDEX) * strides[2]
        total += tl.load(plane + at).to(DTYPE)
    return tl.where(total == total, total * (1 / _SAMPLES), float("inf"))


@triton.jit
def _typical(plane, strides, sizes, DTYPE: tl.constexpr, INDEX: tl.constexpr):
    a = _mean(plane, strides, sizes, 0, DTYPE, INDEX)
    b = _mean(plane, strides, sizes, _SAMPLES, DTYPE, INDEX)
    c = _mean(plane, strides, sizes, 2 * _SAMPLES, DTYPE, INDEX)
    median = tl.maximum(tl.minimum(a, b), tl.minimum(tl.maximum(a, b), c))
    return tl.where(tl.abs(median) < float("inf"), median, 0.0)


@kernel()
def _centre(
    input, grad, centred, summary,
    input_n, input_c, input_h, input_w, batch, height, width, top, left, rows, columns,
    channels, lanes, slots, parts, run, channels_last,
    copying, out_height, out_width,
    filters, grad_lanes, grad_slots, grad_parts, grad_run, grad_last,
    INDEX: tl.constexpr,
):  # fmt: skip
    """`summary` gets each channel's centre, and then the parts of Σ g as (part, filter)."""
    dtype: tl.constexpr = grad.dtype.element_ty
    program = tl.program_id(0).to(INDEX)
    if program < copying:
        part, channel, live, team = walk.place(program, channels, lanes, slots, channels_last)
        plane = input + channel * input_c
        centre = _typical(plane, (input_n, input_h, input_w), (batch, height, width), dtype, INDEX)
        tl.store(summary + channel, centre, live & (team[0] == 0) & (part == 0))
        o_n, o_c, o_h, o_w = walk.strides(channels, rows, columns, channels_last, INDEX)
        bands = (rows - 1) // run + 1
        for start in range(part * slots, batch.to(INDEX) * bands * columns, parts * slots):
            image, row, column, end = walk.strip(start + team[0], live, batch, bands, rows, columns, run)
            starts, inside = window.columns(plane + image * input_n, column - left, width, input_w, 1)
            out = centred + (image * o_n + channel * o_c + column * o_w)
            for _step in range(0, run, ROWS):
                x = window.read(starts, inside, row - top, height, input_h, None, ROWS, 1, None, dtype)
                for i in tl.static_range(ROWS):
                    tl.store(out + row * o_h, x[i] - centre, row < end)
                    row += 1
    else:
        part, channel, live, team = walk.place(program - copying, filters, grad_lanes, grad_slots, grad_last)
        g_n, g_c, g_h, g_w = walk.strides(filters, out_height, out_width, grad_last, INDEX)
        total = tl.full((THREADS,), 0, dtype)
        bands = (out_height - 1) // grad_run + 1
        for start in range(part * grad_slots, batch.to(INDEX) * bands * out_width, grad_parts * grad_slots):
            image, row, column, end = walk.strip(
                start + team[0], live, batch, bands, out_height, out_width, grad_run
            )
            strip = tl.full((THREADS,), 0, dtype)  # summed apart, for accuracy
            for _step in range(0, grad_run, ROWS):
                for _row in tl.static_range(ROWS):
                    at = image * g_n + channel * g_c + column * g_w + row * g_h
                    strip += tl.load(grad + at, row < end, 0.0)
                    row += 1
            total += strip
        sums.leave(
            summary + channels, sums.to_leader((total,), team), part, channel, filters, live & (team[0] == 0)
        )


@kernel()
def _correct(
    products, weight, summary, out,
    products_k, products_c, products_h, products_w,
    channels, filters, parts, group_in, group_out, taps, kernel_w, channels_last,
    INDEX: tl.constexpr,
):  # fmt: skip
    program, size = tl.program_id(0).to(INDEX), group_in.to(INDEX) * taps
    blocks = (size - 1) // _BLOCK + 1
    filter, place = program // blocks, program % blocks * _BLOCK + tl.arange(0, _BLOCK)
    exists = place < size
    channel = tl.where(channels_last != 0, place % group_in, place // taps)
    tap = tl.where(channels_last != 0, place // group_in, place % taps)
    at = (
        filter * products_k
        + channel * products_c
        + tap // kernel_w * products_h
        + tap % kernel_w * products_w
    )
    product, w = tl.load(products + at, exists), tl.load(weight + filter * size + place, exists)
    centre = tl.load(summary + filter // group_out * group_in + channel, exists)

    total = tl.full((_BLOCK,), 0, w.dtype)
    for start in range(0, parts, _BLOCK):
        part = tl.cast(start, INDEX) + tl.arange(0, _BLOCK)
        total += tl.load(summary + channels + part * filters + filter, part < parts, 0.0)
    tl.store(out + filter * size + place, product + (centre - w) * tl.sum(total), exists)


def _summing(shape: tuple[int, ...], contiguous: bool, processors: int) -> walk.Walk:
    return walk.plan(shape, not contiguous, ROWS.value, _WAVE // 2, processors)


@functools.lru_cache(maxsize=4096)
def summary_size(channels: int, grad_shape: tuple[int, ...], contiguous: bool, device: torch.device) -> int:
    return channels + _summing(grad_shape, contiguous, multiprocessors(device)).parts * grad_shape[1]


def centre(
    queue: Queue, input: Tensor, grad: Tensor, centred: Tensor, summary: Tensor, padding: tuple[int, ...]
) -> None:
    copy = walk.plan(centred.shape, not grad.is_contiguous(), ROWS.value, _WAVE, queue.processors)
    total = _summing(grad.shape, grad.is_contiguous(), queue.processors)
    batch, _, height, width = input.shape
    queue.add(
        _centre, copy.programs + total.programs, input, grad, centred, summary,
        *input.stride(), batch, height, width, *padding, *centred.shape[2:], *copy,
        copy.programs, *grad.shape[2:], *total,
        index_type(span(input), grad.numel(), centred.numel()),
        num_warps=walk.WARPS,
    )  # fmt: skip


def correct(
    queue: Queue, products: Tensor, weight: Tensor, summary: Tensor, out: Tensor, channels: int
) -> None:
    """`channels` are the input's."""
    filters, group_in, rows, columns = weight.shape
    queue.add(
        _correct, filters * ceil_div(group_in * rows * columns, _BLOCK.value), products, weight, summary, out,
        *products.stride(), channels, filters, (len(summary) - channels) // filters,
        group_in, filters * group_in // channels, rows * columns, columns, int(not weight.is_contiguous()),
        index_type(span(products), weight.numel(), len(summary)),
    )  # fmt: skip
