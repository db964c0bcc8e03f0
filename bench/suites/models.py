"""Whole AdderNets against their twins with ordinary convolutions, and against plain PyTorch adder layers."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import adderops
from bench.adder import contenders, formulas
from bench.adder.shapes import LAYOUTS
from bench.gpu_tools import replayed
from bench.records import Row
from bench.session import Contender, Session, greatest, least
from bench.timing import Call

_INFERENCE, _TRAINING, _GRAPH = "Inference", "Training step", "Training step in a CUDA graph"
_MODELS: dict[str, tuple[Callable[..., nn.Module], int]] = {
    "resnet20": (adderops.models.resnet20, 32),
    "resnet50": (adderops.models.resnet50, 224),
}
# Pixels innermost loses to channels innermost on ResNet-20's layers, so that form is left out.
_COMPILED = ("compiled unfold", "compiled taps nhwc")
# The largest batch of the unfold formula, which stores every term of a layer. cdist takes four times this.
_EAGER_BATCH = {"cpu": 8, "cuda": 256}


class _Case(NamedTuple):
    table: str
    model: str
    batch: int


_CPU_CASES = [
    _Case(table, "resnet20", batch) for table in (_INFERENCE, _TRAINING) for batch in (32, 128, 256)
]
_GPU_CASES = [
    _Case(_TRAINING, "resnet20", 256),
    _Case(_GRAPH, "resnet20", 256),
    _Case(_TRAINING, "resnet50", 128),
    _Case(_INFERENCE, "resnet20", 256),
]


def run(session: Session) -> None:
    on_cpu = session.device.type == "cpu"
    try:
        for case in (_CPU_CASES[::3] if session.quick else _CPU_CASES) if on_cpu else _GPU_CASES:
            name = f"{case.model} b{case.batch}"
            if session.wants(f"{case.table} {name}"):
                everyone = _contenders(case, session)
                eager, profile = case.table != _GRAPH, case.table == _GRAPH or case.model == "resnet50"
                session.measure(
                    case.table, name, everyone, memory=eager, profile=profile, seconds=1 if on_cpu else 0.3
                )
    finally:
        (_cpu_summary if on_cpu else _gpu_summary)(session)


def _contenders(case: _Case, session: Session) -> dict[str, Contender]:
    device, everyone = session.device, {}
    for name, backend in contenders.our_backends(device).items():
        for layout in LAYOUTS:
            build = functools.partial(_build, case, device, "adder", layout)
            everyone[f"{name} {layout}"] = Contender(build, backend)
    for layout in LAYOUTS:
        everyone[f"conv {layout}"] = Contender(functools.partial(_build, case, device, "conv", layout))
    if case.model != "resnet20" or case.table == _GRAPH:
        return everyone
    small = min(case.batch, _EAGER_BATCH[device.type])
    plain = {"unfold": (formulas.UNFOLD, small)}
    if not session.quick:  # compiling the layers takes longer than all the rest
        compiled = {name: (formulas.COMPILED[name], case.batch) for name in _COMPILED}
        plain = compiled | {"cdist": (formulas.CDIST, min(case.batch, 4 * small))} | plain
    for name, (formula, batch) in plain.items():
        build = functools.partial(_build, case._replace(batch=batch), device, formula, formula.layout)
        everyone[name] = Contender(build, scale=case.batch / batch)
    return everyone


def _build(case: _Case, device: torch.device, layer: str | formulas.Formula, layout: str) -> Call:
    torch.manual_seed(0)
    create, size = _MODELS[case.model]
    model = create(layer=layer if isinstance(layer, str) else "adder")
    if isinstance(layer, formulas.Formula):
        for name, module in list(model.named_modules()):
            if isinstance(module, adderops.AdderConv2d):
                adderops.adaptive_rate(module.weight, module.eta)
                model.set_submodule(name, formulas.FormulaLayer(module, layer))
    model.to(device, memory_format=LAYOUTS[layout])  # type: ignore[call-overload]
    images = torch.randn(case.batch, 3, size, size, device=device).contiguous(memory_format=LAYOUTS[layout])
    labels = torch.randint(10, (case.batch,), device=device)

    if case.table == _INFERENCE:
        # With the initial statistics, every ReLU after an adder layer would give zeros.
        with torch.no_grad():
            torch.optim.swa_utils.update_bn([images], model)
        model.eval()
        return torch.no_grad()(lambda: model(images))

    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=5e-4)

    def step() -> None:
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return replayed(step) if case.table == _GRAPH else step


def _faster(row: Row, name: str) -> str:
    """The contender's name in its better layout."""
    names = [f"{name} {layout}" for layout in LAYOUTS]
    return min(names, key=lambda each: row.time(each) if each in row.results else math.inf)


def _over_twin(rows: Iterable[Row], figure: Callable[[Row, str], float]) -> float:
    return greatest(figure(row, _faster(row, "ours")) / figure(row, _faster(row, "conv")) for row in rows)


def _rows(session: Session, table: str, model: str = "") -> list[Row]:
    return [row for row in session.rows if row.table == table and row.case.startswith(model)]


def _cpu_summary(session: Session) -> None:
    for table in (_INFERENCE, _TRAINING):
        rows, title, goals = _rows(session, table), f"{table}, worst batch:", table == _TRAINING
        for form, names, goal in (("best compiled", _COMPILED, 4), ("compiled unfold", _COMPILED[:1], None)):
            speed_up = least(least(map(row.time, names)) / row.time(_faster(row, "ours")) for row in rows)
            session.target(
                f"{title} speed-up on the {form} formula", speed_up, at_least=goal if goals else None
            )
        for what, figure, bound in (
            (
                "time over the conv twin's (goal on AMD AVX2)" if goals else "time over the conv twin's",
                Row.time,
                1.75,
            ),
            ("peak memory over the conv twin's", Row.peak, 1.1),
        ):
            session.target(f"{title} {what}", _over_twin(rows, figure), at_most=bound if goals else None)


def _gpu_summary(session: Session) -> None:
    for table, model, goal in (
        (_TRAINING, "resnet20", 1.5),
        (_GRAPH, "resnet20", 1.5),
        (_TRAINING, "resnet50", 2.5),
    ):
        ratio = _over_twin(_rows(session, table, model), Row.time)
        session.target(f"{table}, {model}: time over the conv twin's (goal on an H100)", ratio, at_most=goal)
    memory = _over_twin(_rows(session, _TRAINING), Row.peak)
    session.target(f"{_TRAINING}, worst model: peak memory over the conv twin's", memory, at_most=1.1)
