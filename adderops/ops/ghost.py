"""The Ghost operator and its gradient operator. backends/ghost_interface.py defines what they compute.

Each norm travels as six arguments, the fields of `Norm`. A norm with batch statistics is given no mean or
variance: they are results, and the gradient operator takes them back.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from adderops.backends.ghost_interface import UNTRACKED, GhostGeometry, Norm, Running
from adderops.backends.reference.ghost import formula
from adderops.ops.ghost_call import PRECISION, Call, direct
from adderops.ops.running_statistics import Batch, Tracked, for_kernel, update

_NORM = "Tensor? weight{0}, Tensor? bias{0}, Tensor? mean{0}, Tensor? var{0}, float eps{0}, bool batch{0}"
_SHARED = f"{_NORM.format(1)}, {_NORM.format(2)}, int channels, int stride, bool keep, str activation"

_library = torch.library.Library("adderops", "FRAGMENT")
_library.define(
    f"ghost(Tensor input, Tensor? weight, Tensor? residual, {_SHARED}, str? backend) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_library.define(
    f"ghost_grad(Tensor input, Tensor? weight, Tensor grad, {_SHARED}, str? backend) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)

ghost = torch.ops.adderops.ghost.default
ghost_grad = torch.ops.adderops.ghost_grad.default


def _dispatched(run: Callable[..., Sequence[Any]], tracing: bool, *arguments: Any) -> tuple[Tensor, ...]:
    """An operator cannot return None, so an empty tensor stands for an absent result."""
    results = run(Call(arguments), arguments, tracing)
    dtype = PRECISION[results[0].dtype]
    return tuple(results[0].new_empty(0, dtype=dtype) if each is None else each for each in results)


def _save(ctx: Any, arguments: Sequence[Any], results: Sequence[Tensor]) -> None:
    ctx.settings = arguments[7:9], arguments[13:]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(
        *arguments[:2],
        *arguments[3:5],
        *(results[1:3] if arguments[8] else arguments[5:7]),
        *arguments[9:11],
        *(results[3:] if arguments[14] else arguments[11:13]),
    )


# The arguments of `ghost` that have gradients: those that `ghost_grad` gives, and then the residual.
_DIFFERENTIABLE = (0, 1, 3, 4, 9, 10, 2)
_differentiable = operator.itemgetter(*_DIFFERENTIABLE)


def _gradients(ctx: Any, grad: Tensor | None, needs: Sequence[bool]) -> list[Tensor | None]:
    """`needs` and the result are in the order of `_DIFFERENTIABLE`."""
    found: Sequence[Tensor | None] = (None,) * 6
    if grad is not None and any(needs[:6]):
        saved, (first, rest) = ctx.saved_tensors, ctx.settings
        arguments = *saved[:2], grad, *saved[2:6], *first, *saved[6:], *rest
        if torch.is_grad_enabled():
            places = list(itertools.compress(_DIFFERENTIABLE, needs[:6]))
            found = list(map(_differentiable_gradient(arguments, places).get, _DIFFERENTIABLE[:6]))
        else:
            call = direct(arguments)
            found = ghost_grad(*arguments) if call is None else call.gradient(arguments)
    return [each if needed else None for each, needed in zip((*found, grad), needs, strict=True)]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    _save(ctx, inputs, output)


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad
    found = dict(zip(_DIFFERENTIABLE, _gradients(ctx, grad, _differentiable(needs)), strict=True))
    return tuple(map(found.get, range(len(needs))))


def _differentiable_gradient(arguments: Sequence[Any], places: Sequence[int]) -> dict[int, Tensor]:
    """For create_graph=True. Aliases keep apart the gradients of a tensor that is passed twice."""
    args = [each.view_as(each) if place in places else each for place, each in enumerate(arguments)]
    channels, stride, keep, activation = args[15:19]
    geometry = GhostGeometry(stride, keep, activation, False)
    output, *_ = formula(args[0], args[1], None, Norm(*args[3:9]), Norm(*args[9:15]), geometry, channels)
    found = torch.autograd.grad(output, [args[place] for place in places], args[2], create_graph=True)
    return dict(zip(places, found, strict=True))


class _Ghost(Function):
    """Autograd sees only the output and what has a gradient, since it spends time on every argument."""

    @staticmethod
    def forward(ctx: Any, state: tuple[Any, ...], *_differentiable: Tensor | None) -> Tensor:
        call, arguments, running, statistics = state
        results = call.forward(arguments, running=running)
        _save(ctx, arguments, results)
        statistics += results[1:]
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return None, *_gradients(ctx, grad, ctx.needs_input_grad[1:])


# Without the Python wrapper, which serves only torch.func.
_record = super(Function, _Ghost).apply


def call_ghost(*arguments: Any, tracked: Sequence[Tracked | None] = (None, None)) -> Sequence[Any]:
    """`ghost` and the update of `tracked` norms, around the dispatcher where that would add only its cost."""
    input = arguments[0]
    running: tuple[Running | None, ...] = None, None
    call = direct(arguments, tracked=tracked)
    if call is None:
        results = ghost(*arguments)
    else:
        if call.tracks():
            running = for_kernel(tracked[0], input), for_kernel(tracked[1], input)
        in_kernel = running[0] or UNTRACKED[0], running[1] or UNTRACKED[1]
        leaves = _differentiable(arguments)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*leaves):
            statistics: list[Tensor | None] = []
            results = _record((call, arguments, in_kernel, statistics), *leaves), *statistics
        else:
            results = call.forward(arguments, running=in_kernel)
    for index, buffers in enumerate(tracked):
        if buffers is not None and running[index] is None:
            mean, var = results[1 + 2 * index : 3 + 2 * index]
            update(buffers, Batch(input, mean, var, results[0].numel() // results[0].shape[1]))
    return results


for _operator, _implementation in ((ghost, Call.forward), (ghost_grad, Call.gradient)):
    _library.impl(
        _operator, functools.partial(_dispatched, _implementation, False), "CompositeExplicitAutograd"
    )
    torch.library.register_fake(
        _operator, functools.partial(_dispatched, _implementation, True), lib=_library
    )
torch.library.register_autograd(ghost, _backward, setup_context=_setup_context, lib=_library)
