"""Calls that repeat an earlier one go straight to its kernel.

Checking a call and viewing its tensors as 4-D take several times as long as a tiny convolution, and a network
makes the same calls at every step. So a call runs in full twice. If that copied nothing, a `Replay` keeps the
outcome for later calls with equal arguments and tensors of the same description.
"""

from collections.abc import Callable
from typing import Any

from torch import _C, Tensor, nn
from torch._C._autograd import _top_saved_tensors_default_hooks

from adderops import backends
from adderops.ops import adder_conv, layout
from adderops.ops.dispatch import Operator, is_plain, is_watched
from adderops.ops.likeness import matcher
from adderops.ops.replay import Replay

# Sized to several large networks at several batch sizes. An entry takes about 8 kB.
_MAX_SHAPES = 4096
# Calls of one shape may differ in layout, dtype, device, autocast and what requires a gradient.
_MAX_VARIANTS = 8

Tensors = tuple[Tensor, Tensor, Tensor | None]  # the input, the weight and the bias
Run = Callable[[Operator, Tensors, tuple[Any, ...]], Tensor]

# For each kind of call, tests of its tensors. Each has a replay, unless such a call makes copies.
_known: dict[tuple[Any, ...], tuple[tuple[Callable[..., bool], Replay | None], ...]] = {}


def forget() -> None:
    """Drops every remembered call, and with it the backend that was chosen for it."""
    _known.clear()
    adder_conv.prepare.cache_clear()


def call(function: Callable[..., Tensor], tensors: Tensors, arguments: tuple[Any, ...]) -> Tensor:
    """`function(run, *tensors, *arguments)`, which reshapes its tensors for `run(operator, tensors, options)`
    and reshapes the result. It may depend on nothing but its arguments and the tensors' descriptions."""
    if is_watched():
        return function(Operator.__call__, *tensors, *arguments)
    input, weight, bias = tensors
    try:
        key = function, input.shape, weight.numel(), bias is None, arguments, backends.requested()
        variants = _known.get(key, ())
    except (AttributeError, TypeError):  # not tensors, or sizes or arguments that cannot be hashed
        key, variants = None, ()
    for matches, replay in variants:
        if matches(input, weight) if bias is None else matches(input, weight, bias):
            if replay is not None and _are_literal(arguments):  # 1.0 equals 1, but is no stride
                if not (_C.is_grad_enabled() and _C._any_requires_grad(input, weight, bias)):
                    return replay.forward(False, tensors, None)
                # Checkpointing needs a call to save the same shapes each time, however it was run.
                if not (replay.reshapes and _top_saved_tensors_default_hooks(True)):
                    return replay.operator.record((replay.forward, Replay.backward, replay), *tensors)
            break
    else:
        if key is not None and _can_recur(tensors, arguments):
            if key in _known:
                return _learn(key, function, tensors, arguments)
            # Learning doubles a first call's cost, and signals of every length may each come only once.
            if len(_known) >= _MAX_SHAPES:
                _known.clear()
            _known[key] = ()
    return function(Operator.__call__, *tensors, *arguments)


def _can_recur(tensors: Tensors, arguments: tuple[Any, ...]) -> bool:
    given = [each for each in tensors if each is not None]
    return (
        all(type(each) in (Tensor, nn.Parameter) for each in given)
        and len(set(map(id, given))) == len(given)  # a guard refuses one tensor in two places
        and _are_literal(arguments)
        and is_plain(given)
    )


def _are_literal(values: tuple[Any, ...]) -> bool:
    for each in values:  # a generator would take three times as long
        kind = type(each)
        if not (kind is int or kind is str or kind is Operator or (kind is tuple and _are_literal(each))):
            return False
    return True


def _learn(key: tuple[Any, ...], function: Callable[..., Tensor], tensors: Tensors, arguments: Any) -> Tensor:
    runs = []

    def run(operator: Operator, operands: Tensors, options: tuple[Any, ...]) -> Tensor:
        result = operator(operands, options)
        runs.append((operator, (*operands, result), options))
        return result

    output = function(run, *tensors, *arguments)
    replay = None
    if runs:
        ((operator, maps, options),) = runs
        if all(map(_is_dense_view, maps, (*tensors, output))):
            replay = Replay(operator, (*tensors[:2], output), (*maps[:2], maps[3]), tensors[2], options)
    matches = matcher([each for each in tensors if each is not None])
    _known[key] = (matches, replay), *_known.get(key, ())[: _MAX_VARIANTS - 1]
    return output


def _is_dense_view(view: Any, tensor: Tensor | None) -> bool:
    if tensor is None:
        return view is None
    same = view.data_ptr() == tensor.data_ptr() and view.numel() == tensor.numel() > 0
    return same and (layout.is_dense(view) if view.dim() == 4 else view.is_contiguous())
