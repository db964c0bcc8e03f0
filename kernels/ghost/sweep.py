"""Every pass that computes `z = depthwise(y)`, where `y = act(first(x))` with KEEP and `y = x` without.

    MOMENTS    the mean and variance of z
    OUTPUT     out = cat(y, act(second(z))) + residual
    SUMS       Σ g·ẑ and Σ g, where g is the gradient of second(z) and ẑ is z standardised
    GRADIENT   dz = scale·(g - (Σ g + ẑ·Σ g·ẑ) / n), and the weight's gradient Σ dz·y

Without a weight z is x, so the same passes serve a norm alone. A thread has one channel of z and slides its
window of y down a strip in registers, so a 3x3 window costs three loads an element. walk.py places threads.
"""

import triton.language as tl

from ..activation import activate, chain
from ..launch import kernel
from . import norm, running, sums, walk, window
from .walk import THREADS

MOMENTS, OUTPUT, SUMS, GRADIENT = (tl.constexpr(index) for index in range(4))
# Whose sums the previous pass left in parts, if any.
FIRST, SECOND = tl.constexpr(1), tl.constexpr(2)


@kernel()
def sweep(
    input, weight, other, out, left, pending, result_a, result_b,
    weight1, bias1, mean1, var1, eps1: tl.float64, flags1,
    weight2, bias2, mean2, var2, eps2: tl.float64, flags2,
    whose, pending_parts, batch, height, width, multiplier, wide,
    channels, lanes, slots, parts, run, channels_last,
    extra, running_mean, running_var, batches, scratch, momentum, samples, pixel_step, noise, drift,
    PASS: tl.constexpr, KERNEL_H: tl.constexpr, KERNEL_W: tl.constexpr, STRIDE: tl.constexpr,
    KEEP: tl.constexpr, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """`other` is the residual or the output's gradient, of `wide` channels. This pass's sums go to `left`.

    Those of the pass before come from `pending`, and their totals also go to `result_a` and `result_b`.
    The first `extra` programs serve running statistics, as running.py describes.
    """
    dtype: tl.constexpr = pending.dtype.element_ty
    TAPS: tl.constexpr = KERNEL_H * KERNEL_W
    NEW: tl.constexpr = 1 if KERNEL_H == 1 else STRIDE  # rows that enter the window with each output
    OLD: tl.constexpr = KERNEL_H - NEW

    out_height, out_width = (height - 1) // STRIDE + 1, (width - 1) // STRIDE + 1
    count = batch.to(dtype) * out_height.to(dtype) * out_width.to(dtype)
    program = tl.program_id(0).to(INDEX)
    if scratch is not None:  # noqa: SIM102
        if program < extra:
            if running_mean is None:
                running.sample(
                    program,
                    input,
                    scratch,
                    samples,
                    pixel_step,
                    channels,
                    height,
                    width,
                    channels_last,
                    INDEX,
                )
            else:
                running.update(
                    program, extra, pending, pending_parts,
                    tl.where(whose == FIRST, channels // multiplier, channels), count,
                    running_mean, running_var, batches, scratch, momentum, samples, noise, drift,
                )  # fmt: skip
            return

    part, channel, live, team = walk.place(program - extra, channels, lanes, slots, channels_last)
    leader = live & (team[0] == 0)
    source, sources = channel // multiplier, channels // multiplier
    zero = tl.full((THREADS,), 0, dtype)

    if weight is not None:
        taps = ()
        for tap in tl.static_range(TAPS):
            taps += (tl.load(weight + channel * TAPS + tap),)

    a, b = zero, zero
    if PASS != SUMS and (PASS != MOMENTS or KEEP):  # noqa: SIM102
        if whose != 0:
            owner = tl.where(whose == FIRST, source, channel)
            if PASS == GRADIENT:
                a, b = sums.collect(pending + channel * 2, pending_parts, channels.to(INDEX) * 2, team, 2)
            else:
                owners = tl.where(whose == FIRST, sources, channels)
                a, b = sums.collect_moments(pending, pending_parts, owner, owners, team)
            tl.store(result_a + owner, a, leader & (part == 0))
            tl.store(result_b + owner, b, leader & (part == 0))

    if KEEP:
        mean, var = norm.statistics(mean1, var1, tl.where(whose == FIRST, 0, flags1), source)
        mean, var = tl.where(whose == FIRST, a, mean), tl.where(whose == FIRST, b, var)
        _, scale, shift = norm.factors(weight1, bias1, var, eps1, flags1, source)
        first = mean, scale, shift
    if PASS != MOMENTS:
        fresh = (whose == SECOND) & (PASS == OUTPUT)
        mean, var = norm.statistics(mean2, var2, tl.where(fresh, 0, flags2), channel)
        mean, var = tl.where(fresh, a, mean), tl.where(fresh, b, var)
        inverse, scale, shift = norm.factors(weight2, bias2, var, eps2, flags2, channel)

    x_n, x_c, x_h, x_w = walk.strides(sources, height, width, channels_last, INDEX)
    o_n, o_c, o_h, o_w = walk.strides(wide, out_height, out_width, channels_last, INDEX)
    position = channel + sources if KEEP else channel
    uncut, keeps = position < wide, channel == source * multiplier
    position = tl.minimum(position, wide - 1)
    if PASS == GRADIENT:
        z_n, z_c, z_h, z_w = walk.strides(channels, out_height, out_width, channels_last, INDEX)
        slope, level = a * inverse / count, b / count

    totals = ()
    for _sum in tl.static_range(sums.MOMENTS if PASS == MOMENTS else 2 if PASS == SUMS else TAPS):
        totals += (zero,)
    bands = (out_height - 1) // run + 1
    for start in range(part * slots, batch.to(INDEX) * bands * out_width, parts * slots):
        image, row, column, end = walk.strip(start + team[0], live, batch, bands, out_height, out_width, run)
        plane = input + (image * x_n + source * x_c)
        starts, inside = window.columns(plane, column * STRIDE - KERNEL_W // 2, width, x_w, KERNEL_W)
        o_at = image * o_n + column * o_w
        y_at, z_at = o_at + source * o_c, o_at + position * o_c
        above = window.read(
            starts, inside, row * STRIDE - KERNEL_H // 2, height, x_h, first if KEEP else None,
            OLD, 1, ACTIVATION, dtype,
        )  # fmt: skip

        for _step in range(0, run, ROWS):
            # Every load comes before the first store, which the compiler could not move them across.
            y = above + window.read(
                starts, inside, row * STRIDE + (OLD - KERNEL_H // 2), height, x_h, first if KEEP else None,
                ROWS * NEW, STRIDE // NEW, ACTIVATION, dtype,
            )  # fmt: skip
            rows = window.own_rows(row, out_height, ROWS)
            if other is not None:
                beside_z = [tl.load(other + z_at + each * o_h).to(dtype) for each in rows]
                if PASS == OUTPUT and KEEP:
                    beside_y = [tl.load(other + y_at + each * o_h).to(dtype) for each in rows]
            values, exist = (), ()
            for i in tl.static_range(ROWS):
                z, exists = y[i * NEW * KERNEL_W], row < end
                if weight is not None:
                    z *= taps[0]
                    for tap in tl.static_range(1, TAPS):
                        z += y[i * NEW * KERNEL_W + tap] * taps[tap]
                if PASS == MOMENTS:
                    values += (z,)
                    exist += (exists,)
                elif PASS == OUTPUT:
                    z = activate((z - mean) * scale + shift, ACTIVATION)
                    if other is not None:
                        z += beside_z[i]
                    tl.store(out + z_at + rows[i] * o_h, z, exists & uncut)
                    if KEEP:
                        kept = y[i * KERNEL_W + TAPS // 2]
                        if other is not None:
                            kept += beside_y[i]
                        tl.store(out + y_at + rows[i] * o_h, kept, exists & keeps)
                else:
                    z -= mean
                    g = chain(tl.where(exists & uncut, beside_z[i], 0.0), z * scale + shift, ACTIVATION)
                    if PASS == SUMS:
                        totals = totals[0] + g * z, totals[1] + g
                    else:
                        g = scale * tl.where((flags2 & norm.BATCH) != 0, g - (level + z * slope), g)
                        tl.store(
                            out + (image * z_n + channel * z_c + column * z_w) + rows[i] * z_h, g, exists
                        )
                        if weight is not None:
                            g, added = tl.where(exists, g, 0.0), ()
                            for tap in tl.static_range(TAPS):
                                added += (totals[tap] + g * y[i * NEW * KERNEL_W + tap],)
                            totals = added
                row += 1
            if PASS == MOMENTS:
                totals = sums.add_moments(totals, values, exist)
            if OLD > 0:
                above = y[ROWS * NEW * KERNEL_W :]

    if PASS == MOMENTS:
        sums.leave(left, sums.merge_moments(totals, team), part, channel, channels, leader)
    elif left is not None:
        if PASS == SUMS:
            totals = totals[0] * inverse, totals[1]
        sums.leave(left, sums.to_leader(totals, team), part, channel, channels, leader)
