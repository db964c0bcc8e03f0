"""Adder layers, pass by pass, against convolutions, plain PyTorch and the machine's limits."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from bench.adder import ceiling, contenders, formulas
from bench.adder.shapes import LARGE_TERMS, LAYOUTS, Layer, layers
from bench.ghost_baselines import graphed
from bench.records import Row
from bench.session import Session, geometric_mean, least

# A call that reaches this share of the copy bandwidth is excused from beating the baselines twice over.
_BANDWIDTH_BOUND = 0.7


class _Point(NamedTuple):
    """One pass of one layer in one layout."""

    layer: Layer
    which: str
    layout: str
    row: Row
    bandwidth_seconds: float
    ceiling_seconds: float

    def time(self, name: str = "ours") -> float:
        return self.row.time(f"{name} {self.layout}")

    def speed_up(self, baselines: Iterable[str]) -> float:
        return least(map(self.row.time, baselines)) / self.time()


def run(session: Session) -> None:
    on_cpu = session.device.type == "cpu"
    limits = ceiling.Ceiling(session)
    points: list[_Point] = []
    try:
        for layer in layers(session):
            operands = layer.tensors(session.device)
            for which in contenders.PASSES:
                everyone = contenders.everyone(layer, which, operands)
                if not on_cpu:
                    everyone = {name: graphed(each) for name, each in everyone.items()}
                row = session.measure(which.capitalize(), str(layer), everyone, memory=on_cpu)
                floor = limits.floor(layer, which)
                points += [_Point(layer, which, each, row, floor.moving, floor.seconds) for each in LAYOUTS]
                _add_facts(row, points[-len(LAYOUTS) :], on_cpu)
    finally:
        (_cpu_summary if on_cpu else _gpu_summary)(session, points)


def _add_facts(row: Row, points: list[_Point], on_cpu: bool) -> None:
    row.facts["1e6 terms"] = points[0].layer.terms / 1e6
    if on_cpu:
        row.facts["ceiling ms"] = points[0].ceiling_seconds * 1e3
        row.facts["set by"] = "bytes" if points[0].ceiling_seconds == points[0].bandwidth_seconds else "terms"
    for point in points:
        if math.isnan(point.time()):
            continue
        if on_cpu:
            row.facts[f"% of ceiling {point.layout}"] = 100 * point.ceiling_seconds / point.time()
        else:
            row.facts[f"1e12 terms/s {point.layout}"] = point.layer.terms / point.time() / 1e12
            row.facts[f"% of bandwidth {point.layout}"] = 100 * point.bandwidth_seconds / point.time()


def _mean(points: Iterable[_Point], figure: Callable[[_Point], float]) -> float:
    return geometric_mean(map(figure, points))


def _speed_ups(
    session: Session, title: str, points: list[_Point], baselines: Iterable[str], goal: float
) -> None:
    session.target(f"{title}, geometric mean", _mean(points, lambda p: p.speed_up(baselines)), at_least=goal)
    worst = least(p.speed_up(baselines) for p in points if p.bandwidth_seconds / p.time() < _BANDWIDTH_BOUND)
    session.target(f"{title}, worst shape below 70% of bandwidth", worst, at_least=2)


def _cpu_summary(session: Session, points: list[_Point]) -> None:
    for which, goal in (("forward", 5), ("input gradient", 3)):
        large = [p for p in points if p.which == which and p.layer.terms >= LARGE_TERMS]
        title = f"{which.capitalize()}, 50M terms or more:"
        share = _mean(large, lambda p: 100 * p.ceiling_seconds / p.time())
        session.target(f"{title} % of ceiling, geometric mean", share, at_least=75)
        _speed_ups(session, f"{title} speed-up on the best compiled form", large, formulas.COMPILED, goal)
        usual = _mean(large, lambda p: p.speed_up(["compiled unfold"]))
        session.target(f"{title} speed-up on the compiled unfold formula, geometric mean", usual)
    for which in contenders.PASSES:
        title = f"{which.capitalize()}: time over the convolution's, geometric mean"
        ratio = _mean((p for p in points if p.which == which), lambda p: p.time() / p.time("conv"))
        if which == "forward":
            session.target(f"{title} (goal on AMD AVX2)", ratio, at_most=1.6)
            session.target(f"{title} (goal where min and add share ports)", ratio, at_most=2.5)
        else:
            session.target(title, ratio)


def _gpu_summary(session: Session, points: list[_Point]) -> None:
    for which in contenders.PASSES[:2]:
        large = [p for p in points if p.which == which and p.layer.batch >= 64]
        title = f"{which.capitalize()}, batch 64 and up: speed-up on the best baseline"
        _speed_ups(session, title, large, [*formulas.COMPILED, "cdist", "unfold"], 5)
