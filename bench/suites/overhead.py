"""What a call costs when there is almost nothing to compute, beside torch's layer of the same shape."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import adderops
from adderops import functional
from bench.session import Contender, Session, greatest, ratios

# The torch.nn name, its arguments, and the input's shape.
_LAYERS = {
    "Conv2d 4x8x8": ("Conv2d", (4, 4, 3), (1, 4, 8, 8)),
    "Conv2d 1x1x1": ("Conv2d", (1, 1, 1), (1, 1, 1, 1)),
    "Conv1d 4x16": ("Conv1d", (4, 4, 3), (1, 4, 16)),
    "Conv1d 1x1": ("Conv1d", (1, 1, 1), (1, 1, 1)),
    "Linear 4x16": ("Linear", (16, 16), (4, 16)),
}
_CONV2D_LAYERS = [case for case in _LAYERS if case.startswith("Conv2d")]
_DISTANCES = {"distance 4x8": (4, 8), "distance 2x4x8": (2, 4, 8)}
_CHAIN = 16  # layers in a compiled model, so that its own fixed cost does not hide theirs
_LIMIT = 3  # times nn.Conv2d's
_STEPPED = 100  # layers under one optimizer

Forward = Callable[[], Tensor]
Calls = dict[str, tuple[Forward, Sequence[Tensor]]]  # by contender: the call, and what it differentiates


def _inference(forward: Forward, _leaves: Sequence[Tensor]) -> Contender:
    return Contender(lambda: forward, torch.no_grad)


def _training(forward: Forward, _leaves: Sequence[Tensor]) -> Contender:
    grad = torch.ones_like(forward())
    return Contender(lambda: lambda: forward().backward(grad))


def _by_autograd_grad(forward: Forward, leaves: Sequence[Tensor]) -> Contender:
    grad = torch.ones_like(forward())
    return Contender(lambda: lambda: torch.autograd.grad(forward(), leaves, grad))


_PASSES = (
    ("Forward", _inference),
    ("Forward and backward", _training),
    ("Forward and autograd.grad", _by_autograd_grad),
)


def _cases(device: torch.device) -> dict[str, Calls]:
    leaf = partial(torch.randn, device=device, requires_grad=True)
    cases: dict[str, Calls] = {}
    for case, (name, arguments, shape) in _LAYERS.items():
        input, modules = leaf(shape), cases.setdefault(case, {})
        functions = cases.setdefault(f"{case}, function", {})
        for key, kind, function in (
            ("ours", getattr(adderops, f"Adder{name}"), getattr(functional, f"adder_{name.lower()}")),
            ("torch", getattr(nn, name), getattr(F, name.lower())),
        ):
            layer = kind(*arguments, device=device)
            leaves = input, *layer.parameters()
            modules[key], functions[key] = (
                (partial(layer, input), leaves),
                (partial(function, *leaves), leaves),
            )
    for case, size in _DISTANCES.items():
        pair = leaf(size), leaf(size)
        cases[case] = {
            "ours": (partial(functional.l1_distance, *pair), pair),
            "torch": (partial(torch.cdist, *pair, p=1), pair),
        }
    return cases


def _compiled(session: Session) -> None:
    case = f"compiled: {_CHAIN} of Conv2d 4x8x8"
    if session.quick or not session.wants(case):
        return
    input, calls = torch.randn(1, 4, 8, 8, device=session.device), {}
    for key, kind in (("ours", adderops.AdderConv2d), ("torch", nn.Conv2d)):
        model = nn.Sequential(*[kind(4, 4, 3, 1, 1, device=session.device) for _ in range(_CHAIN)])
        calls[f"{key} compiled"], calls[key] = partial(torch.compile(model), input), partial(model, input)
    for table, contender in _PASSES[:2]:
        session.measure(f"{table}, compiled", case, {key: contender(call, ()) for key, call in calls.items()})


def _step(session: Session) -> None:
    def stepping(eta: float | None) -> Callable[[], object]:
        layers = [adderops.AdderConv2d(16, 16, 3, device=session.device, eta=eta) for _ in range(_STEPPED)]
        model = nn.Sequential(*layers)
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
        return lambda: (model, optimizer.step())

    if session.wants(case := f"SGD step: {_STEPPED} of Conv2d 16x16x3x3"):
        contenders = {"ours": partial(stepping, 0.2), "eta=None": partial(stepping, None)}
        session.measure("The adaptive rate", case, contenders)


def run(session: Session) -> None:
    for table, contender in _PASSES:
        for case, calls in _cases(session.device).items():
            if session.wants(case):
                row = session.measure(table, case, {key: contender(*call) for key, call in calls.items()})
                for ratio in ratios([row], "ours", "torch"):
                    row.facts["ours / torch"] = ratio
        rows = [row for row in session.rows if row.table == table and row.case in _CONV2D_LAYERS]
        session.target(
            f"{table}: time over nn.Conv2d's", greatest(ratios(rows, "ours", "torch")), at_most=_LIMIT
        )
    _step(session)
    _compiled(session)
