"""An adder call that has been checked, ready to run again on tensors of the same description."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import _C, Tensor

from adderops import backends
from adderops.backends.interface import Launch
from adderops.ops import adder_conv, centred, layout
from adderops.ops.adder_conv import Description, describe
from adderops.ops.dispatch import Operator, is_plain
from adderops.ops.likeness import allocator


class Replay:
    """One call of a raw, centred or distance operator, on the caller's tensors in place of their 4-D views.

    Args:
        tensors: the caller's input, weight and output. None of them is kept.
        maps: the dense views of those that the operator saw.
    """

    def __init__(
        self,
        operator: Operator,
        tensors: Sequence[Tensor],
        maps: Sequence[Tensor],
        bias: Tensor | None,
        options: tuple[Any, ...],
    ) -> None:
        self.operator, self._negated = operator, operator is adder_conv.distance
        self._centred = operator is centred.forward
        self._geometry, self._signs, self._backend = options[:4], options[4:6], backends.requested()
        self._own, self._maps = tuple(map(describe, tensors)), tuple(map(describe, maps))
        self.reshapes = self._own != self._maps
        self._new_output = allocator(*self._own[2])
        operand = None if bias is None else describe(bias)
        kernel = "distance" if self._negated else "forward"
        self._forward = self._launch(kernel, False, operand, self._maps[2])

    def forward(self, _tracing: bool, tensors: tuple[Tensor, Tensor, Any], _options: object) -> Tensor:
        (input, weight, bias), output = tensors, self._new_output()
        self._forward(input, weight, centred.with_offset(bias, weight) if self._centred else bias, output)
        return output

    @staticmethod
    def backward(
        grad: Tensor, saved: Sequence[Tensor], replay: "Replay", needs: Sequence[bool]
    ) -> tuple[Tensor | None, ...]:
        tensors = *saved, grad
        if is_plain(tensors) and not _C.is_grad_enabled() and (replay._backend or not backends.requested()):
            if not any(grad.stride()):  # the gradient of a sum
                tensors = *saved, replay._new_output().copy_(grad)
            if tuple(map(describe, tensors)) == replay._own:
                if replay._negated:
                    return adder_conv.negated(replay._by_kernels, tensors[2], saved, needs)
                if replay._centred:
                    return centred.gradients(replay._by_kernels, replay._signs[1], tensors[2], saved, needs)
                return replay._by_kernels(tensors[2], saved, needs)
        return replay._by_operators(tensors, needs)

    def _by_kernels(
        self, grad: Tensor, saved: Sequence[Tensor], needs: Sequence[bool]
    ) -> tuple[Tensor | None, ...]:
        grads: list[Tensor | None] = [None, None, None]
        for side, (new, launch) in enumerate(self._gradients):
            if needs[side]:
                grads[side] = result = new()
                launch(*saved, grad, result)
        if needs[2]:
            grads[2] = adder_conv.bias_grad(grad.as_strided(*self._maps[2][:2]) if self.reshapes else grad)
        return tuple(grads)

    def _by_operators(self, tensors: Sequence[Tensor], needs: Sequence[bool]) -> tuple[Tensor | None, ...]:
        own, maps = [each[:2] for each in self._own], [each[:2] for each in self._maps]
        *saved, grad = [layout.reread(each, own[i], maps[i]) for i, each in enumerate(tensors)]
        options = *self._geometry, *self._signs, self._backend
        *grads, of_bias = self.operator.backward(grad, saved, options, needs)
        restored = [None if g is None else layout.reread(g, maps[i], own[i]) for i, g in enumerate(grads)]
        return *restored, of_bias

    @functools.cached_property
    def _gradients(self) -> list[tuple[Callable[[], Tensor], Any]]:
        sides = zip(adder_conv.GRADIENTS, self._signs, self._own, self._maps, strict=False)
        return [
            (allocator(*own), self._launch(kernel, sign, self._maps[2], maps))
            for kernel, sign, own, maps in sides
        ]

    def _launch(self, kernel: str, sign: bool, operand: Description | None, result: Description) -> Launch:
        described = *self._maps[:2], operand
        _, launch = adder_conv.prepare(kernel, *described, self._geometry, sign, self._backend)
        if not (self.reshapes and isinstance(launch, adder_conv.Unbound)):
            return launch
        views: Any = *described, result
        return lambda *tensors: launch(
            *[view and each.as_strided(*view[:2]) for each, view in zip(tensors, views, strict=True)]
        )
