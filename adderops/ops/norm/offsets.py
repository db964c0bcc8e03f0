"""Which channels of a tensor hold which filters' raw offset, `-sum(abs(w))`, and by what it was multiplied.

Ranges are fractions of all the filters or channels. So they stay true when flattening repeats each channel,
or a pixel shuffle merges neighbours.
"""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Range = tuple[float, float]
ALL = 0.0, 1.0


class Share(NamedTuple):
    """How one layer's offset shows in a tensor."""

    factor: float = 1.0  # 0 if it does not, as after a centred layer
    filters: Range = ALL
    channels: Range = ALL
    scales: tuple[Tensor, ...] = ()  # further factors: vectors over those channels, or of one element


WHOLE, ABSENT = Share(), Share(0.0)


class Term(NamedTuple):
    source: Tensor  # the layer's weight, or a `new_key`
    share: Share
    channels_last: bool  # whether the channels are the last dimension, as a linear layer's are


# Their sum. A tensor keeps one even if it holds no offset, since that weight's steps are its norm's steps.
Offsets = tuple[Term, ...]

# The terms that a key stands for, by its storage.
_bundles: weakref.WeakKeyDictionary[Any, Offsets] = weakref.WeakKeyDictionary()


def new_key() -> Tensor:
    """A name that can pass through a compiled graph, which would be compiled again for each new number."""
    with torch.inference_mode(False):
        return torch.zeros(1, device="cpu")


def bundled(offsets: Offsets) -> Offsets:
    """As one term. A residual stream's grow in number, which would recompile every block."""
    if not offsets or (len(offsets) == 1 and offsets[0].share is WHOLE and _bundle(offsets[0].source)):
        return offsets
    key = new_key()
    _bundles[key.untyped_storage()] = tuple(unbundled(offsets))
    return (Term(key, WHOLE, offsets[0].channels_last),)


def unbundled(offsets: Offsets) -> Iterator[Term]:
    for term in offsets:
        inner = _bundle(term.source)
        if inner is None:
            yield term
            continue
        factor, filters, channels, scales = term.share
        inner = sliced(inner, filters)
        for scale in (factor, *scales):
            inner = scaled(inner, scale)
        yield from placed(inner, channels)


def _bundle(source: Tensor) -> Offsets | None:
    return _bundles.get(source.untyped_storage()) if type(source) is Tensor and source.dim() == 1 else None


def summed(offsets: Offsets) -> Offsets:
    return tuple([term for term in offsets if term.share.factor]) or offsets[-1:]


def erased(offsets: Offsets) -> Offsets:
    return tuple([Term(source, ABSENT, last) for source, _, last in offsets[-1:]])


def scaled(offsets: Offsets, by: Any) -> Offsets:
    """`by` is a number, or a vector as in `Share.scales`."""
    terms = []
    for source, (factor, filters, channels, scales), last in offsets:
        if not isinstance(by, Tensor):
            factor = factor * by
        elif factor:
            scales = (*scales, part(by, channels))
        terms.append(Term(source, Share(factor, filters, channels, scales), last))
    return tuple(terms)


def placed(offsets: Offsets, where: Range) -> Offsets:
    """Those of a concatenation that has the tensor in these channels."""
    return tuple(
        [
            Term(source, Share(factor, filters, _within(where, channels), scales), last)
            for source, (factor, filters, channels, scales), last in offsets
        ]
    )


def sliced(offsets: Offsets, kept: Range) -> Offsets:
    terms = []
    for source, (factor, filters, channels, scales), last in offsets:
        common = max(channels[0], kept[0]), min(channels[1], kept[1])
        if common[1] - common[0] > 1e-9:  # more than rounding
            own = _relative(channels, common)
            scales = tuple([part(each, own) for each in scales])
            share = Share(factor, _within(filters, own), _relative(kept, common), scales)
            terms.append(Term(source, share, last))
    return tuple(terms) or erased(offsets)


def _within(outer: Range, inner: Range) -> Range:
    width = outer[1] - outer[0]
    return outer[0] + inner[0] * width, outer[0] + inner[1] * width


def _relative(outer: Range, inner: Range) -> Range:
    width = outer[1] - outer[0]
    return (inner[0] - outer[0]) / width, (inner[1] - outer[0]) / width


def part(vector: Tensor, where: Range) -> Tensor:
    """A view, of one element at least."""
    if where == ALL:
        return vector
    size = vector.shape[0]
    start = min(round(where[0] * size), size - 1)
    return vector[start : max(round(where[1] * size), start + 1)]


def spread(values: Tensor, share: Share, scales: Sequence[Tensor], size: int) -> Tensor:
    """From a value for each filter to one for each of the share's channels, of which there are `size`."""
    values = _resized(part(values, share.filters), size)
    for scale in scales:
        values = values * _resized(scale, size).to(values)
    return values if share.factor == 1 else values * share.factor


def _resized(vector: Tensor, size: int) -> Tensor:
    return vector if vector.shape[0] == size else F.adaptive_avg_pool1d(vector[None], size)[0]


def flattened(offsets: Offsets) -> tuple[list[Tensor], list[float]]:
    """As an operator's arguments."""
    tensors, numbers = [], []
    for source, (factor, filters, channels, scales), _ in offsets:
        tensors += [each.detach() for each in (source, *scales)]
        numbers += [float(factor), *filters, *channels, float(len(scales))]
    return tensors, numbers


def unflattened(tensors: Sequence[Tensor], numbers: Sequence[float]) -> Offsets:
    terms, remaining = [], iter(tensors)
    for start in range(0, len(numbers), 6):
        factor, first, last, low, high, count = numbers[start : start + 6]
        source, scales = next(remaining), tuple(next(remaining) for _ in range(int(count)))
        share = Share(factor, (first, last), (low, high), scales)
        terms.append(Term(source, WHOLE if not scales and share == WHOLE else share, False))
    return tuple(terms)
