"""AdderConv1d and AdderLinear beside torch's layers, and l1_distance beside torch.cdist."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from adderops.functional import adder_conv1d, adder_linear, l1_distance
from bench.session import Contender, Session, least, ratios

Function = Callable[[Tensor, Tensor], Tensor]
Shape = tuple[int, ...]

# The input's shape, the weight's, and further arguments.
_CONV1D: dict[str, tuple[Shape, Shape, dict[str, int]]] = {
    "keyword spotting": ((32, 48, 101), (48, 48, 9), {"padding": 4}),
    "raw audio stem": ((4, 1, 16000), (128, 1, 80), {"stride": 4}),
    "dilated, batch 1": ((1, 64, 16000), (64, 64, 3), {"padding": 8, "dilation": 8}),
    "depthwise": ((8, 256, 500), (256, 1, 31), {"padding": 15, "groups": 256}),
}
_LINEAR: dict[str, tuple[Shape, Shape]] = {
    "LeNet, batch 256": ((256, 400), (120, 400)),
    "transformer": ((4, 197, 384), (1536, 384)),
    "classifier, batch 1": ((1, 4096), (1000, 4096)),
    "classifier, batch 32": ((32, 2048), (1000, 2048)),
}
_WRITES = "points in space"  # with three terms an output, both sides mostly write their result
_DISTANCE = {
    "square": ((1024, 128), (1024, 128)),
    "long rows": ((256, 2048), (256, 2048)),
    "attention heads": ((24, 197, 64), (24, 197, 64)),
    "many points, few centres": ((30000, 64), (32, 64)),
    "few queries, many keys": ((32, 64), (30000, 64)),
    _WRITES: ((4, 1024, 3), (4, 1024, 3)),
}


def _training(function: Function, a: Tensor, b: Tensor) -> Contender:
    def build() -> Callable[[], object]:
        grad = torch.randn_like(function(a, b))
        return lambda: torch.autograd.grad(function(a, b), (a, b), grad)

    return Contender(build)


def _inference(function: Function, a: Tensor, b: Tensor) -> Contender:
    return Contender(lambda: partial(function, a, b), torch.no_grad)


_PASSES = {"forward": _inference, "forward and backward": _training}


def _measure(
    session: Session, title: str, name: str, shapes: tuple[Shape, Shape], functions: Mapping[str, Function]
) -> None:
    case = f"{title} {name}: " + " with ".join("x".join(map(str, shape)) for shape in shapes)
    if not session.wants(case):
        return
    a, b = (torch.randn(shape, device=session.device, requires_grad=True) for shape in shapes)
    for label, contender in _PASSES.items():
        contenders = {key: contender(function, a, b) for key, function in functions.items()}
        row = session.measure(f"{title}, {label}", case, contenders, memory=True)
        if not math.isnan(ratio := row.time("ours") / row.time("torch")):
            row.facts["ours / torch"] = ratio


def run(session: Session) -> None:
    count = 1 if session.quick else None
    for name, (input, weight, arguments) in list(_CONV1D.items())[:count]:
        functions: dict[str, Function] = {
            "ours": partial(adder_conv1d, **arguments),  # type: ignore[arg-type]
            "torch": partial(F.conv1d, **arguments),
        }
        _measure(session, "conv1d", name, (input, weight), functions)
    for name, shapes in list(_LINEAR.items())[:count]:
        _measure(session, "linear", name, shapes, {"ours": adder_linear, "torch": F.linear})
    for name, shapes in list(_DISTANCE.items())[:count]:
        _measure(session, "distance", name, shapes, {"ours": l1_distance, "torch": partial(torch.cdist, p=1)})
    for label in _PASSES:
        rows = [row for row in session.rows if row.table == f"distance, {label}" and _WRITES not in row.case]
        speedup = least(ratios(rows, "torch", "ours"))
        session.target(f"l1_distance, {label}: least speed-up over cdist, K >= 64", speedup, at_least=10)
