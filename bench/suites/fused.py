"""Trained AdderNets on real images, after `fuse` and in training, against their conv twins' best forms.

Which terms can be skipped depends on the weights and the images, so fresh weights stand beside trained ones.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import adderops
from bench import ghost_baselines as baselines
from bench.adder.contenders import our_backends
from bench.adder.networks import Network, best, folded, networks
from bench.adder.shapes import LAYOUTS
from bench.session import Contender, Session
from bench.timing import Call, Context

_INFERENCE, _TRAINING = "Inference", "Training step"
_CASES = {
    "cpu": ((_INFERENCE, 1), (_INFERENCE, 64), (_TRAINING, 128)),
    "cuda": ((_INFERENCE, 1), (_INFERENCE, 64), (_TRAINING, 256)),
}


@dataclasses.dataclass(frozen=True)
class _Form:
    """A way to run an adder network, and the share of its twin's time that the authors' network may take."""

    prepare: Callable[[Network, nn.Module], nn.Module]
    goals: dict[str, float]


_FORMS = {
    _INFERENCE: {
        "fused": _Form(lambda _, model: adderops.fuse(model, report=None), {"cpu": 1.0, "cuda": 1.25}),
        "unfused": _Form(lambda _, model: model, {}),
    },
    _TRAINING: {"ours": _Form(lambda _, model: model, {"cpu": 1.35, "cuda": 1.5})},
}


def run(session: Session) -> None:
    device = session.device
    session.note("The goals are for AMD AVX2 and for an H100. On a GPU every contender runs in a CUDA graph.")
    for index, network in enumerate(networks(session.checkpoint, device)):
        for table, batch in _CASES[device.type]:
            case = f"{network.name} b{batch}"
            if not session.wants(f"{table} {case}"):
                continue
            row = session.measure(table, case, _contenders(table, network, batch), seconds=0.6)
            for name, form in _FORMS[table].items():
                goal = form.goals.get(device.type) if index == 0 else None
                ratio = best(row, name) / best(row, "conv")
                session.target(f"{table}, {case}: {name} over the conv twin's time", ratio, at_most=goal)
        if session.quick:
            break


def _contenders(table: str, network: Network, batch: int) -> dict[str, Contender]:
    device, everyone = network.images.device, {}
    backend = our_backends(device)["ours"]

    def contender(
        model: nn.Module, layout: str, prepare: Callable[[Any], Any], context: Context
    ) -> Contender:
        def build() -> Call:
            arranged, images = baselines.arranged(model, network.images[:batch], LAYOUTS[layout])
            if table == _TRAINING:
                return _step(arranged, images, network.labels[:batch])
            prepared = prepare(arranged)
            return lambda: prepared(images)

        @contextlib.contextmanager
        def within() -> Iterator[None]:
            with context(), torch.set_grad_enabled(table == _TRAINING):
                yield

        return (
            baselines.graphed(Contender(build, within)) if device.type == "cuda" else Contender(build, within)
        )

    for layout in LAYOUTS:
        for name, form in _FORMS[table].items():
            everyone[f"{name} {layout}"] = contender(
                network.model, layout, partial(form.prepare, network), backend
            )
    for layout in LAYOUTS:
        everyone[f"conv {layout}"] = contender(network.twin, layout, folded, contextlib.nullcontext)
    if table == _INFERENCE:
        frozen = partial(baselines.compiled, frozen=True)
        everyone["conv compiled"] = contender(network.twin, "nhwc", frozen, baselines.freezing)
    return everyone


def _step(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> Call:
    """The rate is 0, so that the weights stay the trained ones."""
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.0, momentum=0.9, weight_decay=5e-4)

    def step() -> None:
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
