"""AdderConv1d, AdderLinear, l1_distance and higher derivatives, beside torch's and the compiled formula."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from adderops.functional import adder_conv1d, adder_conv2d, adder_linear, l1_distance
from bench.session import Contender, Session, least, ratios

Function = Callable[[Tensor, Tensor], Tensor]
Shape = tuple[int, ...]

# The input's shape, the weight's, and further arguments.
_CONV1D: dict[str, tuple[Shape, Shape, dict[str, int]]] = {
    "keyword spotting": ((32, 48, 101), (48, 48, 9), {"padding": 4}),
    "raw audio stem": ((4, 1, 16000), (128, 1, 80), {"stride": 4}),
    "dilated, batch 1": ((1, 64, 16000), (64, 64, 3), {"padding": 8, "dilation": 8}),
    "ten seconds of audio": ((1, 1, 160000), (64, 1, 10), {"stride": 5}),
    "depthwise": ((8, 256, 500), (256, 1, 31), {"padding": 15, "groups": 256}),
}
_LINEAR: dict[str, tuple[Shape, Shape]] = {
    "LeNet, batch 256": ((256, 400), (120, 400)),
    "transformer": ((4, 197, 384), (1536, 384)),
    "classifier, batch 1": ((1, 4096), (1000, 4096)),
    "classifier, batch 32": ((32, 2048), (1000, 2048)),
    "one output": ((50000, 64), (1, 64)),
}
_DISTANCE = {
    "square": ((1024, 128), (1024, 128)),
    "long rows": ((256, 2048), (256, 2048)),
    "attention heads": ((24, 197, 64), (24, 197, 64)),
    "many points, few centres": ((30000, 64), (32, 64)),
    "few queries, many keys": ((32, 64), (30000, 64)),
}
# With so few terms for each element, every contender mostly moves memory.
_THIN_DISTANCE = {
    "points in space": ((4, 1024, 3), (4, 1024, 3)),
    "one query each": ((2048, 1, 64), (2048, 32, 64)),
    "small sets": ((4096, 4, 16), (4096, 4, 16)),
}
_HIGHER = (32, 16, 32, 32), (16, 16, 3, 3)


def _training(function: Function, a: Tensor, b: Tensor) -> Contender:
    def build() -> Callable[[], object]:
        grad = torch.randn_like(function(a, b))
        return lambda: torch.autograd.grad(function(a, b), (a, b), grad)

    return Contender(build)


def _inference(function: Function, a: Tensor, b: Tensor) -> Contender:
    return Contender(lambda: partial(function, a, b), torch.no_grad)


def _penalty(function: Function, a: Tensor, b: Tensor) -> Contender:
    def call() -> object:
        (slopes,) = torch.autograd.grad(function(a, b).sin().sum(), a, create_graph=True)
        return torch.autograd.grad(slopes.square().sum(), b)

    return Contender(lambda: call)


def _forward_mode(function: Function, a: Tensor, b: Tensor) -> Contender:
    return Contender(lambda: partial(torch.func.jvp, function, (a, b), (a, b)))


def _compiled(sign: int) -> Function:
    """Its gradients are the true ones, which cost the compiler no more than the surrogates would."""
    torch.compiler.reset()
    return torch.compile(lambda a, b: sign * (a.unsqueeze(-2) - b.unsqueeze(-3)).abs().sum(-1), dynamic=False)


_PASSES = {"forward": _inference, "forward and backward": _training}
_HIGHER_PASSES = {"forward mode": _forward_mode, "gradient penalty": _penalty}


def _measure(
    session: Session,
    title: str,
    name: str,
    shapes: tuple[Shape, Shape],
    functions: Mapping[str, Function],
    passes: Mapping[str, Callable[..., Contender]] = _PASSES,
) -> None:
    case = f"{title} {name}: " + " with ".join("x".join(map(str, shape)) for shape in shapes)
    if not session.wants(case):
        return
    a, b = (torch.randn(shape, device=session.device, requires_grad=True) for shape in shapes)
    for label, contender in passes.items():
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
    for title, cases, ours, theirs, sign in (
        ("linear", _LINEAR, adder_linear, F.linear, -1),
        ("distance", _DISTANCE, l1_distance, partial(torch.cdist, p=1), 1),
        ("thin distance", _THIN_DISTANCE, l1_distance, partial(torch.cdist, p=1), 1),
    ):
        for name, shapes in list(cases.items())[:count]:
            formula = {} if session.quick else {"compiled": _compiled(sign)}
            _measure(session, title, name, shapes, {"ours": ours, "torch": theirs, **formula})
    _measure(session, "conv2d", "higher", _HIGHER, {"ours": adder_conv2d, "torch": F.conv2d}, _HIGHER_PASSES)
    for label in _PASSES:
        speedup = least(ratios([r for r in session.rows if r.table == f"distance, {label}"], "torch", "ours"))
        session.target(f"l1_distance, {label}: least speed-up over cdist", speedup, at_least=10)
    session.target(
        "Least speed-up over the compiled formula",
        least(ratios(session.rows, "compiled", "ours")),
        at_least=1,
    )
