"""Ghost modules and stable norms on shapes that no kernel was tuned to, each beside torch's in its layout.

`torch.compile` runs on a short list only, channels-last, since each compilation takes seconds.
"""

import contextlib
import dataclasses
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import timm
import torch
from timm.models import ghostnet as timm_ghostnet
from torch import Tensor, nn

import adderops
from bench import ghost_baselines as baselines
from bench.ghost_baselines import LAYOUTS
from bench.session import Contender, Session, geometric_mean, least, ratios


class Shape(NamedTuple):
    input: tuple[int, int, int, int]
    out_chs: int
    kernel_size: int = 1
    ratio: int = 2
    dw_size: int = 3
    stride: int = 1
    act_layer: type[nn.Module] = nn.ReLU
    kind: str = "GhostModule"

    def __str__(self) -> str:
        changes = [
            f"{name} {getattr(value, '__name__', value)}"
            for name, default in self._field_defaults.items()
            if (value := getattr(self, name)) != default
        ]
        return ", ".join([f"{_sizes(self.input)} to {self.out_chs}", *changes])


# A timm network, the images that it gets, and how many of its modules to draw.
_NETWORKS = (
    ("ghostnet_050", (16, 3, 224, 224), 9),
    ("ghostnet_130", (1, 3, 224, 224), 9),
    ("ghostnet_100", (64, 3, 32, 32), 7),
    ("ghostnet_100", (1, 3, 416, 416), 9),
    ("ghostnetv2_100", (1, 3, 256, 256), 7),
    ("ghostnetv2_160", (4, 3, 224, 224), 9),
)
# As in a detector at 416x416: a strided 3x3 module and a 1x1 one at each scale.
_DETECTOR = tuple(
    Shape((batch, channels, side, side), channels * stride, 2 * stride - 1, 2, 5, stride, nn.SiLU)
    for batch, channels, side in ((1, 16, 208), (2, 32, 104), (1, 64, 52), (8, 128, 26), (1, 256, 13))
    for stride in (2, 1)
)
_WIDE = (
    Shape((1, 3, 720, 1280), 16, 3, stride=2),
    Shape((1, 8, 720, 1280), 8),
    Shape((1, 32, 360, 640), 32),
    Shape((1, 64, 180, 320), 64, 3),
    Shape((1, 24, 180, 320), 72, ratio=3, act_layer=nn.Hardswish),
    Shape((1, 16, 1, 160000), 32),
    Shape((4, 32, 40, 1000), 32),
    Shape((1, 16, 20000, 3), 32),
)
_TINY = (Shape((1, 1, 2, 2), 2), Shape((2, 8, 4, 4), 16), Shape((256, 64, 1, 1), 64))
# Each is timed again with a tenfold batch, height or width.
_GROWING = Shape((2, 24, 64, 64), 48)
_NORMS = (
    (64, 16, 32, 32),
    (64, 64, 8, 8),
    (256, 20, 24, 24),
    (32, 512, 7, 7),
    (32, 512, 2, 2),
    (1, 3, 720, 1280),
    (2, 4, 3, 3),
    (4, 32, 16000),
    (1, 2, 1000000),
    (256, 500),
    (65536, 10),
)
# The cases that gain least on eager torch, one or two of each kind.
_COMPILED = (
    "inference, float32, 1x13x91x176 to 24, ratio 4, act_layer SiLU",
    "inference, float32, 1x16x208x208 to 16, dw_size 5, act_layer SiLU",
    "inference, float32, 1x16x208x208 to 32, kernel_size 3, dw_size 5, stride 2, act_layer SiLU",
    "inference, float32, 1x64x180x320 to 64, kernel_size 3",
    "inference, float32, 4x128x14x14 to 768, kind GhostModuleV2",
    "inference, float32, 64x112x2x2 to 672",
    "inference, autocast, 16x40x14x14 to 240",
    "training, float32, 8x128x26x26 to 256, kernel_size 3, dw_size 5, stride 2, act_layer SiLU",
    "training, float32, 4x128x14x14 to 768, kind GhostModuleV2",
    "training, float32, 4x1076x7x7 to 256, act_layer Identity",
    "training, norm of 32x512x7x7",
)


def run(session: Session) -> None:
    shapes = [*_from_networks(), *_DETECTOR, *_WIDE, *_TINY, *_odd(28)]
    for index, shape in list(enumerate(shapes))[:: 8 if session.quick else 1]:
        _module(session, "Modules", shape, "float32")
        if index % 5 == 0:
            _module(session, "Modules under autocast", shape, "autocast")
        if index % 11 == 0:
            _module(session, "Modules in float64", shape, "float64")
    for axis in (None, 0, 2, 3):
        size: Any = tuple(side * (10 if i == axis else 1) for i, side in enumerate(_GROWING.input))
        _module(session, "Ten times the size", _GROWING._replace(input=size), "float32", memory=True)
    for size in _NORMS:
        _norm(session, size)
    for table in dict.fromkeys(row.table for row in session.rows):
        rows = [row for row in session.rows if row.table == table]
        for baseline in ("eager", "compile"):
            for ours in ("ours", "fused"):
                if found := [
                    each for suffix in LAYOUTS for each in ratios(rows, baseline + suffix, ours + suffix)
                ]:
                    session.target(f"{table}, {ours} against {baseline}: mean", geometric_mean(found))
                    session.target(f"{table}, {ours} against {baseline}: worst", least(found), at_least=1)


def _sizes(size: tuple[int, ...]) -> str:
    return "x".join(map(str, size))


def _from_networks() -> Iterator[Shape]:
    draw = random.Random(0)
    for name, (batch, _, side, _), count in _NETWORKS:
        with torch.device("meta"):
            model = timm.create_model(name)
        shapes, side = [], side // 2
        for block in model.modules():
            if isinstance(block, timm_ghostnet.GhostBottleneck):
                for module, stride in ((block.ghost1, 1), (block.ghost2, block.stride)):
                    conv, _, act = module.primary_conv
                    side = -(-side // stride)
                    size: Any = batch, conv.in_channels, side, side
                    shapes.append(
                        Shape(size, module.out_chs, act_layer=type(act), kind=type(module).__name__)
                    )
        yield from draw.sample(list(dict.fromkeys(shapes)), count)


def _odd(count: int) -> Iterator[Shape]:
    draw = random.Random(1)
    for _ in range(count):
        side = draw.choice((5, 11, 23, 45, 91))
        most = 3000 // (side + 5)
        size = draw.choice((1, 1, 3, 9)), draw.randint(1, most), side, draw.randint(side // 2, 2 * side)
        yield Shape(
            size,
            draw.randint(2, 2 * most),
            draw.choice((1, 1, 1, 3)),
            draw.choice((2, 2, 3, 4)),
            draw.choice((1, 3, 3, 5, 7)),
            draw.choice((1, 1, 1, 2)),
            draw.choice((nn.ReLU, nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish, nn.Identity)),
        )


def _module(session: Session, table: str, shape: Shape, precision: str, memory: bool = False) -> None:
    dtype = torch.float64 if precision == "float64" else torch.float32
    for task in ("inference", "training"):
        if session.wants(case := f"{task}, {precision}, {shape}"):
            x = torch.randn(shape.input, dtype=dtype, device=session.device)
            theirs = getattr(timm_ghostnet, shape.kind)(shape.input[1], *shape[1:-1]).to(x.device, dtype)
            models = {"ours": adderops.accelerate(theirs), "eager": theirs}
            if task == "inference":
                models["fused"] = adderops.fuse(models["ours"].eval(), report=None)
            session.measure(
                f"{table}, {task}", case, _contenders(case, models, x, precision), memory=memory, seconds=0.02
            )


def _norm(session: Session, size: tuple[int, ...]) -> None:
    if session.wants(case := f"training, norm of {_sizes(size)}"):
        name = "BatchNorm2d" if len(size) == 4 else "BatchNorm1d"
        kinds = {"ours": getattr(adderops, f"Stable{name}"), "eager": getattr(nn, name)}
        models = {key: kind(size[1], device=session.device) for key, kind in kinds.items()}
        x = torch.randn(size, device=session.device)
        session.measure("Stable norms, training", case, _contenders(case, models, x, "float32"), seconds=0.02)


def _contenders(case: str, models: dict[str, nn.Module], x: Tensor, precision: str) -> dict[str, Contender]:
    training = case.startswith("training")
    task = baselines.training if training else baselines.inference
    contenders: dict[str, Contender] = {}
    for suffix, layout in LAYOUTS.items():
        if x.dim() < 4 and suffix:
            continue
        maps = x.contiguous(memory_format=layout)
        arranged = {name: baselines.in_layout(model, layout) for name, model in models.items()}
        contenders |= {name + suffix: task(model, maps) for name, model in arranged.items()}
        if case in _COMPILED and layout == torch.channels_last:
            for name, key in (("compile", "eager"), ("ours compiled", "ours")):
                model = arranged[key]
                contenders[name + suffix] = (
                    task(model, maps, baselines.compiled) if training else baselines.frozen(model, maps)
                )
    if precision != "autocast":
        return contenders
    return {name: _under_autocast(each, x.device) for name, each in contenders.items()}


def _under_autocast(contender: Contender, device: torch.device) -> Contender:
    @contextlib.contextmanager
    def context() -> Iterator[None]:
        with contender.context(), torch.autocast(device.type, torch.bfloat16):
            yield

    return dataclasses.replace(contender, context=context)
