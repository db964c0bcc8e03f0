"""Calls that repeat an earlier one go straight to its kernel.

Checking a call and viewing its tensors as 4-D take several times as long as a tiny convolution, and a network
makes the same calls at every step. So a call first runs in full. If that copied nothing, a `Repeat` keeps the
outcome for later calls with equal arguments and tensors of the same description.
"""

import functools
from collections.abc import Callable, Sequence
from operator import is_
from typing import Any

import torch
from torch import _C, Tensor, nn
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch._C._dynamo.guards import TensorGuards, _empty_strided_cpu  # type: ignore[attr-defined]

from adderops import backends
from adderops.backends.interface import ConvGeometry, Launch, Strided
from adderops.ops import adder_conv, layout
from adderops.ops.adder_conv import describe
from adderops.ops.dispatch import Operator, is_plain, is_watched

# Sized to several large networks at several batch sizes. A repeat takes about 3 kB.
_MAX_SHAPES = 4096
# Calls of one shape may differ in layout, dtype, device, autocast and what requires a gradient.
_MAX_VARIANTS = 8

Tensors = tuple[Tensor, Tensor, Tensor | None]  # the input, the weight and the bias
Run = Callable[[Operator, Tensors, tuple[Any, ...]], Tensor]


# A test of the tensors, the arguments that were checked, and the repeat if the call has one.
_Known = tuple[Callable[..., bool], tuple[Any, ...], "Repeat | None"]

_known: dict[tuple[Any, ...], tuple[_Known, ...]] = {}
forget = _known.clear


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
    for matches, checked, repeat in variants:
        if matches(input, weight) if bias is None else matches(input, weight, bias):
            # 1.0 equals 1, but is no stride.
            if repeat is not None and (all(map(is_, arguments, checked)) or _are_literal(arguments)):
                if not (_C.is_grad_enabled() and _C._any_requires_grad(input, weight, bias)):
                    return repeat.forward(False, tensors, None)
                # Checkpointing needs a call to save the same shapes each time, however it was run.
                if not (repeat.reshapes and _top_saved_tensors_default_hooks(True)):
                    return repeat.operator.record((repeat.forward, Repeat.backward, repeat), *tensors)
            return function(Operator.__call__, *tensors, *arguments)
    if key is None or not _can_recur(tensors, arguments):
        return function(Operator.__call__, *tensors, *arguments)
    return _learn(key, function, tensors, arguments)


def _can_recur(tensors: Tensors, arguments: tuple[Any, ...]) -> bool:
    given = [each for each in tensors if each is not None]
    return (
        all(type(each) in (Tensor, nn.Parameter) for each in given)
        and len(set(map(id, given))) == len(given)  # a guard refuses one tensor in two places
        and _are_literal(arguments)
        and is_plain(given)
    )


def _are_literal(values: tuple[Any, ...]) -> bool:
    return all(type(each) in (int, str) or (type(each) is tuple and _are_literal(each)) for each in values)


def _learn(key: tuple[Any, ...], function: Callable[..., Tensor], tensors: Tensors, arguments: Any) -> Tensor:
    runs = []

    def run(operator: Operator, operands: Tensors, options: tuple[Any, ...]) -> Tensor:
        result = operator(operands, options)
        runs.append((operator, (*operands, result), options))
        return result

    output = function(run, *tensors, *arguments)
    repeat = None
    if runs:
        ((operator, maps, options),) = runs
        if all(map(_is_dense_view, maps, (*tensors, output))):
            repeat = Repeat(operator, (*tensors, output), maps, options)
    # torch.compile's own test: of type, dispatch keys with the thread's, dtype, device, shape and strides.
    given = [each for each in tensors if each is not None]
    sizes: Any = [list(each.shape) for each in given]
    strides: Any = [list(each.stride()) for each in given]
    guard = TensorGuards(*given, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    if len(_known) >= _MAX_SHAPES:
        forget()
    _known[key] = (guard.check, arguments, repeat), *_known.get(key, ())[: _MAX_VARIANTS - 1]
    return output


def _is_dense_view(view: Any, tensor: Tensor | None) -> bool:
    if tensor is None:
        return view is None
    same = view.data_ptr() == tensor.data_ptr() and view.numel() == tensor.numel() > 0
    return same and (layout.is_dense(view) if view.dim() == 4 else view.is_contiguous())


class Repeat:
    """One checked call of `adder_conv.forward` or `distance`, on the caller's tensors in place of 4-D views.

    Args:
        tensors: the caller's input, weight, bias and output. None of them is kept.
        maps: the views of those that the operator saw.
    """

    def __init__(
        self, operator: Operator, tensors: Sequence[Any], maps: Sequence[Any], options: tuple[Any, ...]
    ) -> None:
        self.operator, self._backend = operator, backends.requested()
        self._options: tuple[Any, ...] = (*options[:6], self._backend)
        # Of the input, the weight and the output.
        self._described = tuple(describe(tensors[i]) for i in (0, 1, 3))
        self._own: tuple[Any, ...] = tuple(each[:2] for each in self._described)
        self._maps: tuple[Strided, ...] = tuple((maps[i].shape, maps[i].stride()) for i in (0, 1, 3))
        self.reshapes = self._own != self._maps
        self._new_output = _allocator(*self._described[2])
        self._negated = operator is adder_conv.distance
        self._forward = self._launch("distance" if self._negated else "forward", False, (None, 2))

    def forward(self, _tracing: bool, tensors: Tensors, _options: object) -> Tensor:
        output = self._new_output()
        self._forward(*tensors, output)
        return output

    @staticmethod
    def backward(
        grad: Tensor, saved: Sequence[Tensor], repeat: "Repeat", needs: Sequence[bool]
    ) -> tuple[Tensor | None, ...]:
        tensors = *saved, grad
        if is_plain(tensors) and not _C.is_grad_enabled() and (repeat._backend or not backends.requested()):
            if not any(grad.stride()):  # the gradient of a sum
                tensors = *saved, repeat._new_output().copy_(grad)
            if tuple(map(describe, tensors)) == repeat._described:
                return repeat._by_kernels(tensors, needs)
        return repeat._by_operators(tensors, needs)

    def _by_kernels(self, tensors: Sequence[Tensor], needs: Sequence[bool]) -> tuple[Tensor | None, ...]:
        grads: list[Tensor | None] = [None, None, None]
        for index, (new, launch) in enumerate(self._gradients):
            if needs[index]:
                grads[index] = result = new()
                launch(*tensors, result)
                if self._negated:
                    result.neg_()
        if needs[2]:
            grads[2] = adder_conv.bias_grad(
                tensors[2].as_strided(*self._maps[2]) if self.reshapes else tensors[2]
            )
        return tuple(grads)

    def _by_operators(self, tensors: Sequence[Tensor], needs: Sequence[bool]) -> tuple[Tensor | None, ...]:
        *saved, grad = [layout.reread(each, self._own[i], self._maps[i]) for i, each in enumerate(tensors)]
        *grads, of_bias = self.operator.backward(grad, saved, self._options, needs)
        restored = [
            None if each is None else layout.reread(each, self._maps[i], self._own[i])
            for i, each in enumerate(grads)
        ]
        return *restored, of_bias

    @functools.cached_property
    def _gradients(self) -> list[tuple[Callable[[], Tensor], Any]]:
        return [
            (_allocator(*self._described[i]), self._launch(kernel, self._options[4 + i], (2, i)))
            for i, kernel in enumerate(("input_grad", "weight_grad"))
        ]

    def _launch(self, kernel: str, sign: bool, like: tuple[int | None, int]) -> Launch:
        """`like` says which of the input, weight and output the operand and the result resemble."""
        kernels: Any = adder_conv.kernels_for(self._backend, self._described[0])
        geometry, dtype = ConvGeometry(*self._options[:4]), self._described[0][2]
        if hasattr(kernels, "bind") and (bound := kernels.bind(kernel, self._maps, dtype, geometry, sign)):
            return bound
        launch = functools.partial(adder_conv.launch, kernels, kernel, geometry, sign)
        if not self.reshapes:
            return launch
        views = [None if i is None else self._maps[i] for i in (0, 1, *like)]
        return lambda *tensors: launch(
            *[
                each if view is None else each.as_strided(*view)
                for each, view in zip(tensors, views, strict=True)
            ]
        )


def _allocator(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    if device.type == "cpu":  # as Inductor's code allocates, in half the time
        return functools.partial(_empty_strided_cpu, tuple(shape), strides, dtype)
    return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
