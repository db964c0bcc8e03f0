"""Adder layers at ten times their size along one axis: time and memory should grow no more than the work."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace

from bench.adder import contenders
from bench.adder.shapes import LAYOUTS, Layer, square
from bench.session import Session, geometric_mean, greatest

_LAYERS = (
    square("resnet20", 16, 16, 32, 3, 1, 1, batch=32),
    square("resnet18", 128, 256, 28, 3, 2, 1, batch=4),
    square("resnet50", 512, 128, 28, 1, batch=2),
    square("stem", 3, 32, 128, 3, 2, 1, batch=4),
    square("depthwise", 96, 96, 28, 3, 1, 1, 96, batch=8),
    Layer("audio", 32, 32, (1, 16000), (1, 7), padding=(0, 3)),
    Layer("linear", 512, 512, (1, 64), (1, 1)),
)
_TENFOLD: dict[str, Callable[[Layer], Layer]] = {
    "batch": lambda layer: replace(layer, batch=10 * layer.batch),
    "width": lambda layer: replace(layer, size=(layer.size[0], 10 * layer.size[1])),
    "inputs": lambda layer: replace(layer, in_channels=10 * layer.in_channels),
    "outputs": lambda layer: replace(layer, out_channels=10 * layer.out_channels),
}


def run(session: Session) -> None:
    times, peaks = [], []
    for layer, layout in itertools.product(_LAYERS, LAYOUTS):
        if not session.wants(case := f"{layer} {layout}"):
            continue
        sizes = {"usual": layer} | {name: grow(layer) for name, grow in _TENFOLD.items()}
        builds = {
            name: functools.partial(
                contenders.step, each, contenders.laid_out(each.tensors(session.device), layout)
            )
            for name, each in sizes.items()
        }
        row = session.measure("Forward and backward", case, builds, memory=True)
        for name in _TENFOLD:
            work = sizes[name].terms / layer.terms
            times.append(row.time(name) / row.time("usual") / work)
            peaks.append(row.peak(name) / row.peak("usual") / work)
    session.target("Growth of time over that of the terms, geometric mean", geometric_mean(times), at_most=1)
    session.target("Growth of time over that of the terms, worst", greatest(times), at_most=1)
    session.target("Growth of peak memory over that of the terms, worst", greatest(peaks), at_most=1)
