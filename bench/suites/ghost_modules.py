"""GhostNet's modules beside timm's, and the cheap operator alone beside a copy of as many bytes."""

import functools
from functools import partial

import torch
from timm.models import ghostnet as timm_ghostnet
from torch import Tensor, nn

import adderops
from adderops import backends
from adderops.backends.ghost_interface import GhostGeometry, Norm
from adderops.models.ghost import STAGES
from bench import ghost_baselines as baselines
from bench.ghost_baselines import LAYOUTS, arranged, speedup
from bench.session import Contender, Session, least, ratios
from bench.timing import Call

# Primary channels and side: GhostNet's three largest, and two that it does not have.
_LARGE_MAPS = ((8, 112), (24, 112), (36, 56), (64, 80), (13, 150))
_FOOTPRINT = 1 << 28  # bytes of input and output, far beyond any cache


def run(session: Session) -> None:
    batch = 32 if session.device.type == "cpu" else 256
    _cheap_operator(session)
    _modules(session, "inference", 1)
    _modules(session, "inference", batch)
    _modules(session, "training", batch)


def _modules(session: Session, task: str, batch: int) -> None:
    start, title = len(session.rows), f"Modules, {task}, batch {batch}"
    for in_chs, out_chs, side, act in _module_shapes()[:: 4 if session.quick else 1]:
        case = f"{task}, batch {batch}, {in_chs} to {out_chs} channels, {side}x{side}"
        if session.wants(case):
            x = torch.randn(batch, in_chs, side, side, device=session.device)
            theirs = timm_ghostnet.GhostModule(in_chs, out_chs, act_layer=act).to(session.device)
            session.measure(
                title, case, _contenders(baselines.calibrated(theirs, x[:2]), x, task == "training")
            )
    rows = session.rows[start:]
    session.target(f"{title}: against timm", speedup(rows, "timm", "ours channels-last"), at_least=2)
    session.target(f"{title}, ours contiguous: against timm", speedup(rows, "timm", "ours"))
    if task == "inference":
        session.target(f"{title}, after fuse: against timm", speedup(rows, "timm", "fused"))


def _module_shapes() -> list[tuple[int, int, int, type[nn.Module]]]:
    shapes: list[tuple[int, int, int, type[nn.Module]]] = []
    channels, side = 16, 112
    for _, middle, out, _, stride in (block for stage in STAGES for block in stage):
        shapes += (channels, middle, side, nn.ReLU), (middle, out, side // stride, nn.Identity)
        channels, side = out, side // stride
    return list(dict.fromkeys(shapes))


def _contenders(theirs: nn.Module, x: Tensor, training: bool) -> dict[str, Contender]:
    task = baselines.training if training else baselines.inference
    contenders = {}
    for name, model in (("ours", adderops.accelerate(theirs)), ("timm", theirs)):
        for suffix, layout in reversed(LAYOUTS.items()):
            contenders[name + suffix] = task(*arranged(model, x, layout))
    if training:
        return contenders | {"compile": task(*arranged(theirs, x, torch.channels_last), baselines.compiled)}
    contenders["fused"] = task(*arranged(theirs, x, torch.channels_last), partial(adderops.fuse, report=None))
    contenders["compile"] = baselines.frozen(*arranged(theirs, x, torch.channels_last))
    return contenders | (baselines.runtimes(theirs, x) if x.is_cpu else {})


def _cheap_operator(session: Session) -> None:
    """The backend's kernel and the copy both write to memory that is already there."""
    start = len(session.rows)
    for channels, side in _LARGE_MAPS[: 2 if session.quick else None]:
        case = f"cheap operator, {channels} channels, {side}x{side}"
        if not session.wants(case):
            continue
        batch = _FOOTPRINT // (3 * 4 * channels * side * side)
        memory = torch.randn(3 * channels * side * side, device=session.device).repeat(batch)
        contenders = {
            f"ours{suffix}": functools.partial(_cheap, memory, channels, side, bool(suffix))
            for suffix in reversed(LAYOUTS)
        }
        row = session.measure(
            "The cheap operator", case, contenders | {"copy": functools.partial(_copy, memory)}
        )
        row.facts |= {"batch": batch, "copy, GB/s": round(memory.nbytes / row.time("copy") / 1e9, 1)}
    for suffix in reversed(LAYOUTS):
        share = least(ratios(session.rows[start:], "copy", f"ours{suffix}"))
        goal = 0.7 if session.device.type == "cpu" else 0.75
        session.target(f"Cheap operator{suffix}: least share of copy bandwidth", share, at_least=goal)


def _copy(memory: Tensor) -> Call:
    source, target = memory.chunk(2)
    return lambda: target.copy_(source)


def _cheap(memory: Tensor, channels: int, side: int, channels_last: bool) -> Call:
    def maps(values: Tensor, count: int) -> Tensor:
        if channels_last:
            return values.view(-1, side, side, count).permute(0, 3, 1, 2)
        return values.view(-1, count, side, side)

    raw, out = maps(memory[: len(memory) // 3], channels), maps(memory[len(memory) // 3 :], 2 * channels)
    weight, (scale, bias, mean, var) = (
        memory.new_empty(channels, 1, 3, 3).normal_(),
        memory.new_empty(4, channels).uniform_(),
    )
    norm, geometry = Norm(scale, bias, mean, var, 1e-5), GhostGeometry(1, True, "relu", channels_last)
    kernels = backends.kernels(backends.select(None, raw.device, raw.dtype), "ghost")
    return lambda: kernels.forward(raw, weight, None, norm, norm, geometry, out)
