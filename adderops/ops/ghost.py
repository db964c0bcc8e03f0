"""The Ghost operator and its gradient operator. backends/ghost_interface.py defines what they compute.

Each norm travels as six arguments, the fields of `Norm`. A norm with batch statistics is given no mean or
variance: they are results, and the gradient operator takes them back.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from adderops.backends.ghost_interface import UNTRACKED, GhostGeometry, Norm, Running
from adderops.backends.reference.ghost import formula
from adderops.ops.ghost_call import PRECISION, Call, direct, tensors_among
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


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    first, second = inputs[3:9], inputs[9:15]
    ctx.settings = first[4:], second[4:], inputs[15:]
    ctx.mark_non_differentiable(*[each for each in output[1:] if each is not None])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(
        *inputs[:2],
        *first[:2],
        *(output[1:3] if first[5] else first[2:4]),
        *second[:2],
        *(output[3:] if second[5] else second[2:4]),
    )


# Where the results of `ghost_grad` belong among the arguments of `ghost`.
_DIFFERENTIABLE = (0, 1, 3, 4, 9, 10)


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad
    results: list[Tensor | None] = [None] * len(needs)
    if grad is None:
        return tuple(results)
    input, weight, *saved = ctx.saved_tensors
    first, second, rest = ctx.settings
    arguments = input, weight, grad, *saved[:4], *first, *saved[4:], *second, *rest
    places = [place for place in _DIFFERENTIABLE if needs[place]]
    if places:
        if torch.is_grad_enabled():
            found = _differentiable_gradient(arguments, places)
        else:
            call = direct(arguments)
            gradients = ghost_grad(*arguments) if call is None else call.gradient(arguments)
            found = dict(zip(_DIFFERENTIABLE, gradients, strict=True))
        for place in places:
            results[place] = found[place]
    results[2] = grad if needs[2] else None
    return tuple(results)


def _differentiable_gradient(arguments: Sequence[Any], places: Sequence[int]) -> dict[int, Tensor]:
    """For create_graph=True. Aliases keep apart the gradients of a tensor that is passed twice."""
    args = [each.view_as(each) if place in places else each for place, each in enumerate(arguments)]
    channels, stride, keep, activation = args[15:19]
    geometry = GhostGeometry(stride, keep, activation, False)
    output, *_ = formula(args[0], args[1], None, Norm(*args[3:9]), Norm(*args[9:15]), geometry, channels)
    found = torch.autograd.grad(output, [args[place] for place in places], args[2], create_graph=True)
    return dict(zip(places, found, strict=True))


class _Ghost(Function):
    """Takes the operator's arguments, then their `Call`, and what its kernel is to update."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        arguments = inputs[:-2]
        results = tuple(inputs[-2].forward(arguments, running=inputs[-1]))
        _save(ctx, arguments, results)
        return results

    backward = staticmethod(_backward)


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
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors_among(arguments)):
            results = _record(*arguments, call, in_kernel)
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
torch.library.register_autograd(ghost, _backward, setup_context=_save, lib=_library)
