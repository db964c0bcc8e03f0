"""Sums of `function(x - w) * factors` over an adder convolution's terms, a bounded number at a time.

The output, both gradients and every higher derivative are such sums, gathered on the inputs, the weights or
the outputs. A chunk of terms has shape (groups, out_channels, window, pixels).
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from adderops.backends.interface import ConvGeometry
from adderops.backends.reference import far_padding

INPUT, WEIGHT, OUTPUT = range(3)

# Each may overwrite its argument.
FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "abs": Tensor.abs_,
    "sign": Tensor.sign_,
    "clamp": lambda d: d.clamp_(-1, 1),
    "inside": lambda d: d.abs_().le_(1),
    "identity": lambda d: d,
    "one": lambda d: d.fill_(1),
}

# On a CPU, 2 MB of float32 stay in the cores' L2 caches from one pass to the next. A GPU needs 8 times as
# much to keep it busy.
CHUNK_TERMS = 1 << 19
_GPU_CHUNKS = 8


def sum_terms(
    onto: int,
    function: str,
    input: Tensor,
    weight: Tensor,
    factors: Sequence[Tensor | None],
    geometry: ConvGeometry,
    out: Tensor,
) -> None:
    """Fills `out`. The factors are shaped like the input, the weight and the output, or None."""
    if far := far_padding.gathering(input, weight, geometry):
        input, of_inputs = far.gather(input), factors[INPUT]
        factors = None if of_inputs is None else far.gather(of_inputs), *factors[WEIGHT:]
        result = torch.empty_like(input, dtype=weight.dtype) if onto == INPUT else out
        sum_terms(onto, function, input, weight, factors, far.geometry, result)
        if onto == INPUT:
            out.copy_(far.scatter(result))
        return
    groups, (top, left, bottom, right) = geometry.groups, geometry.padding

    def padded(maps: Tensor) -> Tensor:
        maps = maps.to(weight.dtype)
        return F.pad(maps, (left, right, top, bottom)) if any(geometry.padding) else maps

    def filters(weights: Tensor) -> Tensor:
        return weights.reshape(groups, len(weights) // groups, -1, 1)

    def outputs(maps: Tensor) -> Tensor:
        return maps.transpose(0, 1).unflatten(0, (groups, -1))

    maps = padded(input)
    windows, w = _windows(maps, weight, geometry), filters(weight)
    by_input: Any = factors[INPUT]
    by_weight, by_output = factors[WEIGHT:]
    by_input = None if by_input is None else _windows(padded(by_input), weight, geometry)
    by_weight = None if by_weight is None else filters(by_weight)
    by_output = None if by_output is None else outputs(by_output)
    total = outputs(out) if onto == OUTPUT else torch.zeros_like(maps if onto == INPUT else w)

    _, channels, window, _ = w.shape
    budget = CHUNK_TERMS * (1 if input.is_cpu else _GPU_CHUNKS) // (groups * window)
    for pixels in _blocks(windows.shape[-3:], budget):
        block = windows[pixels]
        x = block.reshape(groups, 1, window, -1)
        of_input = None if by_input is None else by_input[pixels].reshape(x.shape)
        of_output = None if by_output is None else by_output[pixels].reshape(groups, channels, 1, -1)
        sums = torch.zeros_like(x) if onto == INPUT else x.new_empty(groups, channels, x.shape[3])
        for _, k in _blocks((channels,), budget // x.shape[3]):
            terms = FUNCTIONS[function](x - w[:, k])
            if of_input is not None:
                terms *= of_input
            if by_weight is not None:
                terms *= by_weight[:, k]
            if of_output is not None:
                terms *= of_output[:, k]
            if onto == INPUT:
                sums += terms if terms.shape[1] == 1 else terms.sum(1, keepdim=True)
            elif onto == WEIGHT:
                total[:, k] += terms.sum(3, keepdim=True)
            else:
                sums[:, k] = terms.sum(2)
        if onto == INPUT:
            _add_windows(_windows(total, weight, geometry)[pixels], sums.reshape(block.shape))
        elif onto == OUTPUT:
            total[pixels] = sums.unflatten(2, block.shape[-3:])
    if onto == INPUT:
        out.copy_(total[:, :, top : top + input.shape[2], left : left + input.shape[3]])
    elif onto == WEIGHT:
        out.copy_(total.reshape(weight.shape))


def _windows(padded: Tensor, weight: Tensor, geometry: ConvGeometry) -> Tensor:
    """A view of shape (channels, kH, kW, batch, rows, columns)."""
    for axis, (stride, dilation) in enumerate(zip(geometry.stride, geometry.dilation, strict=True), start=2):
        padded = padded.unfold(axis, (weight.shape[axis] - 1) * dilation + 1, stride)[..., ::dilation]
    return padded.permute(1, 4, 5, 0, 2, 3)


def _blocks(sizes: Sequence[int], budget: int) -> Iterator[tuple[Any, ...]]:
    """Indices that cut the last dimensions into blocks of at most `budget` elements, and at least one."""
    pieces = []
    for size in reversed(sizes):
        step = max(1, min(size, budget))
        pieces.append([slice(start, start + step) for start in range(0, size, step)])
        budget //= step
    return itertools.product([...], *reversed(pieces))


def _add_windows(windows: Tensor, values: Tensor) -> None:
    """Windows overlap. The pixels under one tap do not, nor do the taps of one window."""
    taps, pixels = windows.shape[1:3], windows.shape[4:]
    axes, sizes = ((1, 2), taps) if math.prod(taps) <= math.prod(pixels) else ((4, 5), pixels)
    windows, values = windows.movedim(axes, (0, 1)), values.movedim(axes, (0, 1))
    for index in itertools.product(*map(range, sizes)):
        windows[index].add_(values[index])
