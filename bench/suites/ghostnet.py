"""GhostNet 1.0 at 224x224: inference after `fuse`, and a training step, beside timm and the runtimes."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import adderops
from bench import ghost_baselines as baselines
from bench.ghost_baselines import LAYOUTS, arranged, speedup
from bench.records import Row
from bench.session import Contender, Session
from bench.timing import Call

_NETWORKS = {
    "GhostNet 1.0": ("ghostnet_100", adderops.models.ghostnet, 1.0, 224),
    "GhostNetV2 1.0": ("ghostnetv2_100", adderops.models.ghostnet_v2, 1.0, 224),
    "GhostNet 1.3 at 160x160": ("ghostnet_130", adderops.models.ghostnet, 1.3, 160),
}


def run(session: Session) -> None:
    on_cpu = session.device.type == "cpu"
    large = 32 if on_cpu else 256
    for name in list(_NETWORKS)[: 1 if session.quick else None]:
        rows = {}
        for task, batch in (("inference", 1), ("inference", large), ("training", large)):
            case = f"{name}, {task}, batch {batch}"
            if session.wants(case):
                measure = _inference if task == "inference" else _training
                rows[task, batch > 1] = measure(session, case, *_models(name, batch, session.device))
        if name == "GhostNet 1.0":
            _targets(session, rows)


def _models(name: str, batch: int, device: torch.device) -> tuple[nn.Module, nn.Module, Tensor]:
    timm_name, build, width, size = _NETWORKS[name]
    theirs = baselines.calibrated(timm.create_model(timm_name), torch.randn(2, 3, size, size))
    ours = build(width=width).eval()
    ours.load_state_dict(theirs.state_dict())
    return ours.to(device), theirs.to(device), torch.randn(batch, 3, size, size, device=device)


def _inference(session: Session, case: str, ours: nn.Module, theirs: nn.Module, x: Tensor) -> Row:
    contenders = {
        "fused": baselines.inference(ours, x, partial(adderops.fuse, report=None)),
        "unfused": baselines.inference(ours, x),
        "fused timm": baselines.inference(theirs, x, partial(adderops.fuse, report=None)),
        "fused timm, example": baselines.inference(theirs, x, partial(adderops.fuse, example=x, report=None)),
    }
    if x.is_cuda:
        contenders["triton fused"] = _on_triton(contenders["fused"])
    for suffix, layout in LAYOUTS.items():
        contenders[f"timm{suffix}"] = baselines.inference(*arranged(theirs, x, layout))
    contenders["compile"] = baselines.frozen(*arranged(theirs, x, torch.channels_last))
    if session.device.type == "cpu":
        contenders |= baselines.runtimes(theirs, x)
        contenders = {name: baselines.settled(each, len(x) == 1) for name, each in contenders.items()}
    elif len(x) == 1:
        contenders["graphed fused"] = baselines.graphed(contenders["fused"])
        contenders["graphed compile"] = baselines.frozen(
            *arranged(theirs, x, torch.channels_last), graphs=True
        )
    return session.measure("Inference", case, contenders, profile=True, seconds=0.5)


def _on_triton(contender: Contender) -> Contender:
    @contextlib.contextmanager
    def context() -> Iterator[None]:
        with contender.context(), adderops.use_backend("triton"):
            yield

    return Contender(contender.build, context)


def _step(model: nn.Module, x: Tensor, prepare: Callable[[Any], Any] = lambda model: model) -> Contender:
    def build() -> Call:
        prepared, labels = prepare(model.train()), torch.randint(1000, x.shape[:1], device=x.device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, fused=True)

        def step() -> None:
            F.cross_entropy(prepared(x), labels).backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    return Contender(build)


def _training(session: Session, case: str, ours: nn.Module, theirs: nn.Module, x: Tensor) -> Row:
    contenders = {"ours": _step(copy.deepcopy(ours), x)}
    if x.is_cuda:
        contenders["triton"] = _on_triton(_step(copy.deepcopy(ours), x))
    contenders["accelerated"] = _step(*arranged(adderops.accelerate(theirs), x, torch.channels_last))
    for suffix, layout in LAYOUTS.items():
        contenders[f"timm{suffix}"] = _step(*arranged(theirs, x, layout))
    contenders["compile"] = _step(*arranged(theirs, x, torch.channels_last), baselines.compiled)
    return session.measure(
        "Training step", case, contenders, memory=True, profile=True, seconds=1.5 if x.is_cpu else 0.4
    )


def _targets(session: Session, rows: dict[tuple[str, bool], Row]) -> None:
    single, large, step = ("inference", False), ("inference", True), ("training", True)
    goals: list[tuple[tuple[str, bool], str, str, float | None]]
    if session.device.type == "cpu":
        goals = [(single, "compile", "fused", 2), (single, "OpenVINO", "fused", 1)]
        goals += [
            (large, "compile", "fused", 1.5),
            (large, "OpenVINO", "fused", 1.3),
            (step, "compile", "ours", None),
        ]
    else:
        goals = [(single, "timm", "fused", 2), (single, "graphed compile", "graphed fused", 1.3)]
        goals += [(large, "compile", "fused", 1.3), (step, "compile", "ours", 1)]
    for key, baseline, ours, goal in (*goals, (step, "timm", "ours", 2)):
        if key in rows:
            session.target(
                f"{rows[key].case}: against {baseline}", speedup([rows[key]], baseline, ours), at_least=goal
            )
    peaks = {name: result.peak_bytes for name, result in rows[step].results.items()} if step in rows else {}
    theirs = [peak for name, peak in peaks.items() if name.startswith("timm") and peak]
    if theirs and (peak := peaks.get("ours")):
        session.target(f"{rows[step].case}: memory over timm's", peak / min(theirs), at_most=0.7)
