"""What a call costs when there is almost nothing to compute, beside torch's layer of the same shape."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import adderops
from bench.session import Contender, Session, greatest, ratios
from bench.timing import Call

# The torch.nn name, its arguments, and the input's shape.
_CASES = {
    "Conv2d 4x8x8": ("Conv2d", (4, 4, 3, 1, 1), (1, 4, 8, 8)),
    "Conv2d 1x1x1": ("Conv2d", (1, 1, 1), (1, 1, 1, 1)),
    "Conv1d 4x16": ("Conv1d", (4, 4, 3, 1, 1), (1, 4, 16)),
    "Linear 4x16": ("Linear", (16, 16), (4, 16)),
}


def _inference(layer: nn.Module, input: Tensor) -> Contender:
    return Contender(lambda: partial(layer, input), torch.no_grad)


def _training(layer: nn.Module, input: Tensor) -> Contender:
    grad = torch.ones_like(layer(input))
    return Contender(lambda: lambda: layer(input).backward(grad))


def _by_autograd_grad(layer: nn.Module, input: Tensor) -> Callable[[], Call]:
    grad, leaves = torch.ones_like(layer(input)), (input, *layer.parameters())
    return lambda: lambda: torch.autograd.grad(layer(input), leaves, grad)


def run(session: Session) -> None:
    for table, contender, limit in (
        ("Forward", _inference, 1.5),
        ("Forward and backward", _training, 2.5),
        ("Forward and autograd.grad", _by_autograd_grad, 2.5),
    ):
        for case, (name, arguments, shape) in _CASES.items():
            if session.wants(case):
                input = torch.randn(shape, device=session.device, requires_grad=True)
                kinds = {"ours": getattr(adderops, f"Adder{name}"), "torch": getattr(nn, name)}
                layers = {key: kind(*arguments, device=session.device) for key, kind in kinds.items()}
                session.measure(table, case, {key: contender(layer, input) for key, layer in layers.items()})
        rows = [row for row in session.rows if row.table == table and row.case.startswith("Conv2d")]
        session.target(
            f"{table}: time over nn.Conv2d's", greatest(ratios(rows, "ours", "torch")), at_most=limit
        )
