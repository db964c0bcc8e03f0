"""A Sequential of quantized layers as one native call on the CPU: Python costs more than a small layer."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from adderops.backends.cpu.quantized_chain import MAX_ARENA, Chain, Step
from adderops.layers import fusible
from adderops.layers.quantized import QuantizedAdder
from adderops.ops import layout
from adderops.ops.conv_shapes import output_shape

_MAX_SHAPES = 64


class Call(NamedTuple):
    """Value 0 is the input, and value i + 1 the result of call i."""

    layer: QuantizedAdder
    source: int
    residual: int | None = None


class _Prepared(NamedTuple):
    signature: list[Any]
    state: list[Tensor]  # kept alive, so that no other tensor takes an address in the signature
    chains: dict[Any, Chain | None]  # by the input's shape and strides


# Outside the modules, since it depends on the instruction set and must not be saved with them.
_prepared: weakref.WeakKeyDictionary[nn.Module, _Prepared] = weakref.WeakKeyDictionary()


class QuantizedSequential(nn.Sequential):
    """Gives the same bits as nn.Sequential, which it is whenever a module inside has hooks or was changed."""

    _calls: tuple[Call, ...] = ()
    _inside: tuple[nn.Module, ...]
    _outline: list[Any]

    @classmethod
    def adopt(cls, sequence: Any, calls: Sequence[Call], inside: Sequence[nn.Module]) -> None:
        """`calls` are all that the sequence does, while it and the modules `inside` stay as they are."""
        kind: Any = type(sequence)
        sequence.__class__ = cls if kind is nn.Sequential else _over(kind)
        sequence._calls, sequence._inside = tuple(calls), tuple(inside)
        sequence._outline = sequence._current_outline()

    def forward(self, input: Any) -> Any:
        if not self._takes(input):
            return super().forward(input)
        states = [call.layer._state() for call in self._calls]
        state, weights = [each for own in states for each in own], [own[0] for own in states]
        if any(map(Tensor.is_inference, weights)):  # such tensors count no changes
            return super().forward(input)
        signature = [*map(Tensor.data_ptr, state), *[each._version for each in weights]]
        prepared = _prepared.get(self)
        if prepared is None or prepared.signature != signature or len(prepared.chains) > _MAX_SHAPES:
            prepared = _prepared[self] = _Prepared(signature, state, {})
        key = input.shape, input.stride()
        if chain := prepared.chains.get(key):
            return chain(input)
        output = super().forward(input)  # which checks every argument, and settles the layout
        if key not in prepared.chains:
            prepared.chains[key] = self._chain(input, layout.memory_format(output))
        return output

    def _takes(self, input: Any) -> bool:
        return (
            fusible.is_cpu_inference(input)
            and bool(self._calls)
            and all(map(fusible.is_unobserved, self._inside))
            and self._current_outline() == self._outline
        )

    def _current_outline(self) -> list[Any]:
        return [
            *self._modules.values(),
            *[(type(each).__name__, each.training, *each._modules.values()) for each in self._inside],
            *[(layer.activation, layer.stride, layer.padding, layer.dilation) for layer, _, _ in self._calls],
        ]

    def _chain(self, input: Tensor, memory_format: torch.memory_format) -> Chain | None:
        shapes, steps = [tuple(input.shape)], []
        for layer, source, residual in self._calls:
            state = layer._state()
            shapes.append(output_shape(shapes[source], state[0].shape, layer.geometry))
            broadcasts = residual is not None and shapes[residual] != shapes[-1]
            if (
                broadcasts
                or layout.dense(state[0]) is not state[0]
                or not all(map(Tensor.is_contiguous, state[1:]))
            ):
                return None
            steps.append(Step(source, residual, state, layer.geometry, layer.activation))
        chain = Chain(steps, shapes, memory_format) if input.numel() else None
        return chain if chain and chain.arena <= MAX_ARENA else None


@functools.cache
def _over(rewired: Any) -> Any:
    """The class for a Sequential whose `forward` was rewritten by `fuse`, and which falls back on that."""

    class Chained(QuantizedSequential, rewired):
        def __reduce_ex__(self, protocol: Any) -> Any:
            blank, recipe, state = rewired.__reduce_ex__(self, protocol)
            return _blank, (blank, recipe), state

    Chained.__name__ = Chained.__qualname__ = QuantizedSequential.__name__
    return Chained


def _blank(blank: Callable[..., nn.Module], recipe: tuple[Any, ...]) -> nn.Module:
    rewired: Any = type(blank(*recipe))
    kind = _over(rewired)
    return kind.__new__(kind)
