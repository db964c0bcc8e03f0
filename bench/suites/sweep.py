"""The survey's adder layers in every pass, gradient mode, layout and type, ranked against the ceiling.

Compiling takes seconds a case, so the compiled formulas are timed only against the cases that rank worst.
"""

import functools
import itertools
import math
from typing import NamedTuple

import torch

from bench.adder import ceiling, contenders, formulas, survey
from bench.adder.shapes import LAYOUTS, Layer
from bench.records import Row
from bench.session import Contender, Session, geometric_mean, greatest, least, ratios
from bench.timing import Call

# Smaller layers are judged against the compiled formulas alone.
_JUDGED_TERMS = 10e6
_LEAST_SHARE = 40
# What a call costs before any arithmetic. It keeps tiny layers from filling the bottom of the ranking.
_CALL_SECONDS = 10e-6
_WORST = 12  # of each pass, timed against the alternatives
# glibc maps a larger result afresh on every call, and clearing its pages can take longer than the pass.
_FRESH_BYTES = 32 << 20
_TYPES_EVERY, _QUICK_EVERY = 8, 12  # layers

# Each name, with its pass and whether that takes the sign form.
_MODES = {which: (which, False) for which in contenders.PASSES} | {
    f"sign {which}": (which, True) for which in contenders.PASSES[1:]
}


class _Case(NamedTuple):
    layer: Layer
    mode: str
    layout: str
    seconds: float
    floor: ceiling.Floor

    @property
    def least_seconds(self) -> float:
        return greatest((self.floor.arithmetic, self.floor.from_memory))

    @property
    def is_fresh(self) -> bool:
        return self.layer.result_bytes(_MODES[self.mode][0]) >= _FRESH_BYTES

    @property
    def share(self) -> float:
        """Of the arithmetic ceiling or of memory bandwidth, whichever is larger."""
        return 100 * self.least_seconds / self.seconds


def run(session: Session) -> None:
    limits = ceiling.Ceiling(session)
    layers = survey.layers(session.seed)[:: _QUICK_EVERY if session.quick else 1]
    layers = [layer for layer in layers if session.wants(str(layer))]
    cases = [case for layer in layers for case in _time_passes(session, limits, layer)]
    _rank(session, [case for case in cases if case.layer.terms >= _JUDGED_TERMS])
    _time_types(session, layers[::_TYPES_EVERY])
    for which in contenders.PASSES:
        _time_alternatives(session, which, [case for case in cases if case.mode == which])


def _time_passes(session: Session, limits: ceiling.Ceiling, layer: Layer) -> list[_Case]:
    operands = layer.tensors(session.device)
    laid_out = {layout: contenders.laid_out(operands, layout) for layout in LAYOUTS}
    keys = {
        f"{name} {mode} {layout}": (mode, layout, backend)
        for name, backend in contenders.our_backends(session.device).items()
        for mode, layout in itertools.product(_MODES, LAYOUTS)
    }

    def build(mode: str, layout: str) -> Call:
        which, sign = _MODES[mode]
        return contenders.ours(layer, which, laid_out[layout], layout, sign)

    everyone = {name: Contender(functools.partial(build, *key[:2]), key[2]) for name, key in keys.items()}
    row = session.measure("Passes", str(layer), everyone, seconds=0.02)
    row.facts["1e6 terms"] = layer.terms / 1e6
    cases = []
    for mode, layout in itertools.product(_MODES, LAYOUTS):
        if not math.isnan(seconds := row.time(f"ours {mode} {layout}")):
            cases.append(_Case(layer, mode, layout, seconds, limits.floor(layer, *_MODES[mode])))
            row.facts[f"% {mode} {layout}"] = cases[-1].share
    return cases


def _rank(session: Session, cases: list[_Case]) -> None:
    if session.device.type != "cpu":
        return session.note("Shares are of memory bandwidth alone, and are not judged.")
    for mode in _MODES:
        if not (ours := [case for case in cases if case.mode == mode]):
            continue
        title, shares = (
            f"{mode.capitalize()}, {len(ours)} cases of 10M terms or more:",
            [c.share for c in ours],
        )
        below = [case for case in ours if case.share < _LEAST_SHARE]
        cached = sum(100 * case.floor.seconds / case.seconds < _LEAST_SHARE for case in ours)
        session.target(f"{title} % of ceiling or bandwidth, geometric mean", geometric_mean(shares))
        session.target(f"{title} the worst", least(shares), at_least=_LEAST_SHARE)
        session.target(f"{title} cases under {_LEAST_SHARE}%", len(below), at_most=0)
        session.target(f"{title} those with a result of 32 MB or more", sum(case.is_fresh for case in below))
        session.target(
            f"{title} cases under {_LEAST_SHARE}% with the bandwidth of the cache that they fit", cached
        )
    worst = sorted(cases, key=lambda case: case.share)[: 3 * _WORST]
    session.note("\n".join(f"- {c.share:.0f}%: {c.layer}, {c.mode}, {c.layout}" for c in worst))


def _time_alternatives(session: Session, which: str, cases: list[_Case]) -> None:
    cases = sorted(cases, key=lambda case: (case.least_seconds + _CALL_SECONDS) / case.seconds)
    # The compiled forms take their weight gradient from the convolution.
    rivals = ["via conv"] if which == "weight gradient" else list(formulas.COMPILED)
    speed_ups = []
    for layer in list(dict.fromkeys(case.layer for case in cases))[: 1 if session.quick else _WORST]:
        if not any(map(session.keeps, rivals)):
            return
        everyone = contenders.everyone(layer, which, layer.tensors(session.device))
        names = [f"ours {layout}" for layout in LAYOUTS] + rivals
        if math.prod(layer.kernel) > formulas.MAX_COMPILED_TAPS:
            names = [name for name in names if "taps" not in name]
        row = session.measure(f"Worst {which}", str(layer), {name: everyone[name] for name in names})
        speed_ups += [_speed_up(row, layout, rivals) for layout in LAYOUTS]
        row.facts["least speed-up"] = least(speed_ups[-len(LAYOUTS) :])
    title = f"{which.capitalize()}, worst-ranked layers: speed over the best compiled form,"
    session.target(f"{title} geometric mean", geometric_mean(speed_ups))
    session.target(f"{title} least", least(speed_ups), at_least=1)


def _speed_up(row: Row, layout: str, rivals: list[str]) -> float:
    return least(map(row.time, rivals)) / row.time(f"ours {layout}")


def _time_types(session: Session, layers: list[Layer]) -> None:
    variants = {
        "float32": (torch.float32, torch.float32, False),
        "float64": (torch.float64, torch.float64, False),
        "bfloat16 input": (torch.bfloat16, torch.float32, False),
        "float16 input": (torch.float16, torch.float32, False),
        "under torch.compile": (torch.float32, torch.float32, True),
    }
    if not any(map(session.keeps, variants)):
        return
    rows = []
    for layer, layout in zip(layers, itertools.cycle(LAYOUTS)):
        operands = contenders.laid_out(layer.tensors(session.device), layout)
        builds = {
            name: functools.partial(contenders.step, layer, operands, *each)
            for name, each in variants.items()
        }
        rows.append(session.measure("Types", f"{layer} {layout}", builds, seconds=0.03))
    for name in list(variants)[1:]:
        title, times = f"Forward and backward, {name}: time over float32's,", ratios(rows, name, "float32")
        session.target(f"{title} geometric mean", geometric_mean(times))
        session.target(f"{title} worst", greatest(times))
