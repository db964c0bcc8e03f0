"""Whatever holds a module holds its replacement afterwards."""

import collections
import dataclasses
import functools
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import adderops
from adderops.rewriting import held_modules, rewrite
from authors import adder2d

Pair = collections.namedtuple("Pair", "layer number")


@dataclasses.dataclass(frozen=True, slots=True)
class Helper:
    layer: nn.Module

    def get(self):
        return self.layer


def cyclic(layer):
    held = [layer]
    held.append(held)
    return held


@pytest.mark.parametrize(
    ("hold", "get"),
    [
        (lambda layer: {"a": [(1, layer)]}, lambda held: held["a"][0][1]),
        (lambda layer: {layer: 1}, lambda held: next(iter(held))),
        (lambda layer: {layer}, lambda held: next(iter(held))),
        (lambda layer: frozenset([layer]), lambda held: next(iter(held))),
        (lambda layer: collections.deque([layer]), lambda held: held[0]),
        (lambda layer: Pair(layer, 1), lambda held: held.layer),
        (lambda layer: SimpleNamespace(layer=layer), lambda held: held.layer),
        (Helper, lambda held: held.layer),
        (lambda layer: Helper(layer).get, lambda held: held()),
        (lambda layer: layer.forward, lambda held: held.__self__),
        (lambda layer: functools.partial(Helper, layer), lambda held: held().layer),
        (lambda layer: functools.partial(Helper, layer=layer), lambda held: held().layer),
        (lambda layer: [nn.Sequential(layer)], lambda held: held[0][0]),
        (cyclic, lambda held: held[1][1][0]),
    ],
)
def test_every_holder_gets_the_replacement(hold, get):
    old, new = nn.ReLU(), nn.Tanh()
    model = nn.Sequential(old)
    held = model.held = hold(old)
    assert held_modules(model)[old] == "0"
    assert model.held is held
    assert get(rewrite(model, [lambda _, module: new if module is old else None]).held) is new


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = adder2d(2, 2, 1), nn.BatchNorm2d(2)
        self.steps = [self.layer, self.norm]

    def forward(self, x):
        for step in self.steps:
            x = step(x)
        return x


@pytest.mark.parametrize("change", [adderops.accelerate, adderops.fuse])
def test_accelerate_and_fuse_reach_a_plain_list(change):
    model, x = Listed().eval(), torch.randn(2, 2, 3, 3)
    changed = change(model)
    assert changed.steps[0] is changed.layer
    assert not isinstance(changed.layer, adder2d)
    assert model.steps[0] is model.layer
    assert_close(changed(x), model(x))
