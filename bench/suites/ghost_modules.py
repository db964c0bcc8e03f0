"""GhostNet's modules beside timm's, and the cheap operator alone beside a copy of as many bytes."""

import torch
from timm.models import ghostnet as timm_ghostnet
from torch import Tensor, nn

import adderops
from adderops.layers import stages
from adderops.models.ghost import STAGES
from bench import ghost_baselines as baselines
from bench.ghost_baselines import LAYOUTS, arranged, speedup
from bench.session import Contender, Session, least, ratios
from bench.timing import Call

# Primary channels and side: GhostNet's three largest, and two that it does not have.
_LARGE_MAPS = ((8, 112), (24, 112), (36, 56), (64, 80), (13, 150))


def run(session: Session) -> None:
    batch = 32 if session.device.type == "cpu" else 256
    _cheap_operator(session, batch)
    shapes = _module_shapes()[:: 4 if session.quick else 1]
    for task in ("inference", "training"):
        start = len(session.rows)
        for in_chs, out_chs, side, act in shapes:
            case = f"{task}, {in_chs} to {out_chs} channels, {side}x{side}"
            if session.wants(case):
                x = torch.randn(batch, in_chs, side, side, device=session.device)
                theirs = timm_ghostnet.GhostModule(in_chs, out_chs, act_layer=act).to(session.device)
                contenders = _contenders(baselines.calibrated(theirs, x[:2]), x, task == "training")
                session.measure(f"Modules, {task}, batch {batch}", case, contenders)
        rows = session.rows[start:]
        session.target(
            f"Modules, {task}: against timm", speedup(rows, "timm", "ours channels-last"), at_least=2
        )
        session.target(f"Modules, {task}, contiguous: against timm", speedup(rows, "timm", "ours"))
        if task == "inference":
            session.target("Modules after fuse: against timm", speedup(rows, "timm", "fused"))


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
    contenders["fused"] = task(*arranged(theirs, x, torch.channels_last), adderops.fuse)
    contenders["compile"] = baselines.frozen(*arranged(theirs, x, torch.channels_last))
    return contenders | (baselines.runtimes(theirs, x) if x.is_cpu else {})


def _cheap_operator(session: Session, batch: int) -> None:
    """The operator allocates its output on every call, and so does the copy."""
    start = len(session.rows)
    for channels, side in _LARGE_MAPS[: 2 if session.quick else None]:
        case = f"cheap operator, {channels} channels, {side}x{side}"
        if not session.wants(case):
            continue
        module = adderops.GhostModule(1, 2 * channels, device=session.device).eval()
        raw = torch.randn(batch, channels, side, side, device=session.device)
        source = torch.randn(raw.numel() * 3 // 2, device=session.device)
        contenders = {
            f"ours{suffix}": _cheap(module, raw.contiguous(memory_format=layout))
            for suffix, layout in reversed(LAYOUTS.items())
        }
        contenders["copy"] = Contender(lambda source=source: source.clone)  # type: ignore[misc]
        row = session.measure(f"The cheap operator, batch {batch}", case, contenders, seconds=0.2)
        row.facts["copy, GB/s"] = round(2 * source.nbytes / row.time("copy") / 1e9, 1)
    for suffix in reversed(LAYOUTS):
        share = least(ratios(session.rows[start:], "copy", f"ours{suffix}"))
        goal = 0.7 if session.device.type == "cpu" else 0.75
        session.target(f"Cheap operator{suffix}: least share of copy bandwidth", share, at_least=goal)


def _cheap(module: nn.Module, raw: Tensor) -> Contender:
    first, conv, second = map(
        module.get_submodule, ("primary_conv.1", "cheap_operation.0", "cheap_operation.1")
    )

    def build() -> Call:
        return lambda: stages.fused(raw, first, conv, second, "relu", 2 * raw.shape[1], None)

    return Contender(build, torch.no_grad)
