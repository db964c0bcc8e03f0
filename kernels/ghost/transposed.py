"""The gradient of the depthwise convolution's input, and with KEEP that of the first norm's output.

    dy[r, c] = Σ dz[(r + pad - i) / stride, (c + pad - j) / stride]·w[i, j], over the taps that divide
    g = (dy + grad)·act'(first(x)),  with Σ g·x̂ and Σ g

A thread has one channel of y. It takes ROWS rows at a time from a multiple of the stride, so the taps that
reach each row are known when compiling, and its column fixes those along the other axis.
"""

import triton
import triton.language as tl

from ..activation import chain
from ..launch import kernel
from . import norm, sums, walk, window
from .walk import THREADS


@triton.jit
def _taps(weight, last, KERNEL_H: tl.constexpr, KERNEL_W: tl.constexpr, STRIDE: tl.constexpr):
    """Each row of a filter, backwards from column `last` and STRIDE apart."""
    taps = ()
    for i in tl.static_range(KERNEL_H):
        for j in tl.static_range(0, KERNEL_W, STRIDE):
            taps += (tl.load(weight + (i * KERNEL_W - j) + last, last >= j, 0.0),)
    return taps


@kernel()
def transposed(
    dz, weight, input, grad, out, left, pending, weight_grad,
    weight1, bias1, mean1, var1, eps1: tl.float64, flags1,
    pending_parts, batch, height, width, multiplier, wide,
    channels, lanes, slots, parts, run, channels_last,
    KERNEL_H: tl.constexpr, KERNEL_W: tl.constexpr, STRIDE: tl.constexpr, KEEP: tl.constexpr,
    ACTIVATION: tl.constexpr, MULTIPLE: tl.constexpr, ROWS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """Also totals the weight's gradient, which the pass before left in `pending`."""
    dtype: tl.constexpr = weight.dtype.element_ty
    TAPS: tl.constexpr = KERNEL_H * KERNEL_W
    PAD: tl.constexpr = KERNEL_H // 2
    ABOVE: tl.constexpr = PAD // STRIDE  # rows of dz before that of the first output
    COLUMNS: tl.constexpr = (KERNEL_W - 1) // STRIDE + 1

    part, channel, live, team = walk.place(tl.program_id(0).to(INDEX), channels, lanes, slots, channels_last)
    leader = live & (team[0] == 0)
    weights = multiplier.to(INDEX) * TAPS
    for index in range(part, weights, parts):
        total = sums.collect(pending + channel * weights + index, pending_parts, channels * weights, team, 1)
        tl.store(weight_grad + channel * weights + index, total[0], leader)

    if KEEP:
        mean, var = norm.statistics(mean1, var1, flags1, channel)
        inverse, scale, shift = norm.factors(weight1, bias1, var, eps1, flags1, channel)
        g_n, g_c, g_h, g_w = walk.strides(wide, height, width, channels_last, INDEX)
    out_height, out_width = (height - 1) // STRIDE + 1, (width - 1) // STRIDE + 1
    x_n, x_c, x_h, x_w = walk.strides(channels, height, width, channels_last, INDEX)
    z_n, z_c, z_h, z_w = walk.strides(channels * multiplier, out_height, out_width, channels_last, INDEX)
    weight += channel * weights

    zero = tl.full((THREADS,), 0, dtype)
    along, across = zero, zero
    bands = (height - 1) // run + 1
    for start in range(part * slots, batch.to(INDEX) * bands * width, parts * slots):
        image, row, column, end = walk.strip(start + team[0], live, batch, bands, height, width, run)
        # The first column of dz that this one reaches, and through which tap.
        edge = (column + (KERNEL_W * STRIDE + STRIDE - 1 - KERNEL_W // 2)) // STRIDE - KERNEL_W
        last = KERNEL_W - 1 if STRIDE == 1 else column + KERNEL_W // 2 - edge * STRIDE
        plane = dz + (image * z_n + channel * multiplier * z_c)
        starts, inside = window.columns(plane, edge, out_width, z_w, COLUMNS)
        if STRIDE > 1:
            reached = ()
            for j in tl.static_range(COLUMNS):
                reached += (inside[j] & (last >= j * STRIDE),)
            inside = reached
        if not MULTIPLE:
            taps = _taps(weight, last, KERNEL_H, KERNEL_W, STRIDE)
        x_at = image * x_n + channel * x_c + column * x_w

        for _step in range(0, run, ROWS):
            rows, dy = window.own_rows(row, height, ROWS), (zero,) * ROWS
            if KEEP:
                g_at = grad + (image * g_n + channel * g_c + column * g_w)
                x = [tl.load(input + x_at + each * x_h).to(dtype) for each in rows]
                dy = [tl.load(g_at + each * g_h).to(dtype) for each in rows]
            for copy in range(multiplier if MULTIPLE else 1):
                if MULTIPLE:
                    taps = _taps(weight + copy * TAPS, last, KERNEL_H, KERNEL_W, STRIDE)
                near = window.read(
                    [at + copy * z_c for at in starts], inside, row // STRIDE - ABOVE, out_height, z_h,
                    None, ABOVE + (ROWS - 1 + PAD) // STRIDE + 1, 1, None, dtype,
                )  # fmt: skip
                added = ()
                for r in tl.static_range(ROWS):
                    value = dy[r]
                    for i in tl.static_range((r + PAD) % STRIDE, KERNEL_H, STRIDE):
                        for j in tl.static_range(COLUMNS):
                            value += (
                                near[(ABOVE * STRIDE + r + PAD - i) // STRIDE * COLUMNS + j]
                                * taps[i * COLUMNS + j]
                            )
                    added += (value,)
                dy = added
            for r in tl.static_range(ROWS):
                g, exists = dy[r], row < end
                if KEEP:
                    centred = x[r] - mean
                    g = tl.where(exists, chain(g, centred * scale + shift, ACTIVATION), 0.0)
                    along, across = along + g * centred, across + g
                tl.store(out + x_at + rows[r] * x_h, g, exists)
                row += 1

    if KEEP:
        sums.leave(left, sums.to_leader((along * inverse, across), team), part, channel, channels, leader)
