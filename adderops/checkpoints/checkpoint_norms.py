"""Pairs the layers in a state with their norms, whose running means show which arithmetic fed them."""

import itertools
import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

# Standard scores above this arise by chance once in 30,000 times.
_SIGNIFICANT = 4
# Fewer channels show no pattern.
_LEAST_CHANNELS = 4
# Adder weights start at a deviation of 1 or more, and a convolution's at `sqrt(2 / fan)` or less.
NARROW = 0.6


class Pair(NamedTuple):
    """A layer's stored values, and those of the norm that seems to follow it."""

    filters: Tensor  # one in each row
    bias: Tensor
    mean: Tensor
    variance: Tensor
    norm: str


def has_values(value: Any) -> TypeGuard[Tensor]:
    """Not so a sharded, quantized, fake or meta tensor."""
    return (
        type(value) in (Tensor, nn.Parameter)
        and value.is_floating_point()
        and not (value.is_meta or value.is_sparse)
    )


def width(weight: Tensor) -> float:
    return weight.detach().float().square().mean().sqrt().item()


def score(first: Tensor, second: Tensor) -> float:
    """The standard score of their correlation over the channels."""
    correlation = torch.corrcoef(torch.stack([first, second]))[0, 1]
    return correlation.nan_to_num().clamp(-0.9999, 0.9999).atanh().item() * math.sqrt(len(first) - 3)


def is_significant(scores: Collection[float]) -> bool:
    return sum(scores) > _SIGNIFICANT * math.sqrt(len(scores))


def key_of(module: str, leaf: str) -> str:
    return f"{module}.{leaf}" if module else leaf


def pairings(
    state: Mapping[str, Any], modules: list[str], only: Collection[str] | None = None
) -> Iterator[dict[str, Pair]]:
    """Two guesses at each layer's norm: the next module that has a state, and bn2 or norm2 beside conv2."""
    owners = {key.rpartition(".")[0] for key in state}
    names = [name for name in modules if name in owners]
    norms = {_place(name): name for name in names if key_of(name, "running_mean") in state}
    for guess in (itertools.pairwise(names), ((name, norms.get(_place(name))) for name in names)):
        wanted = (each for each in guess if only is None or each[0] in only)
        yield {layer: pair for layer, norm in wanted if norm and (pair := _pair(state, layer, norm))}


def _place(name: str) -> tuple[str, str]:
    parent, _, leaf = name.rpartition(".")
    return parent, re.sub(r"\D", "", leaf)


def _pair(state: Mapping[str, Any], layer: str, norm: str) -> Pair | None:
    weight: Any = state.get(key_of(layer, "weight"))
    if not isinstance(weight, Tensor) or weight.dim() < 2 or len(weight) < _LEAST_CHANNELS:
        return None
    vectors: list[Any] = [state.get(key_of(layer, "bias"), torch.zeros(len(weight)))]
    vectors += [state.get(key_of(norm, leaf)) for leaf in ("running_mean", "running_var")]
    if not all(isinstance(each, Tensor) and each.shape == weight.shape[:1] for each in vectors):
        return None
    values = [weight.flatten(1), *vectors]
    if not all(map(has_values, values)):
        return None
    filters, bias, mean, variance = (each.detach().to(weight.device, torch.float32) for each in values)
    return Pair(filters, bias, mean, variance, norm)
