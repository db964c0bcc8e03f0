"""Builds a plan from torch's operations, for tensors of known shapes. rules.py has each one."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor

from adderops.ops import layout
from adderops.plan.plan import Maps, Misfit, Shape, target_shape
from adderops.plan.steps import Adder, Conv, Step

HALF = torch.float16, torch.bfloat16


class Uncovered(Exception):
    """Says why no step can stand for an operation."""


def refuse(reason: str) -> NoReturn:
    raise Uncovered(reason)


def require(condition: object, reason: str) -> None:
    if not condition:
        refuse(reason)


@dataclasses.dataclass(frozen=True)
class Value:
    """A tensor as torch would have made it, and the value of the plan that holds its elements."""

    number: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    channels_last: bool
    storage: int  # the number of the value whose memory it would share in torch
    is_raw: bool = False  # an adder layer's output that no norm has followed
    is_permuted: bool = False  # an input in neither layout, whose strides torch would hand on


@dataclasses.dataclass(frozen=True)
class Weight:
    """A tensor that is expected to stay the same from call to call."""

    tensor: Tensor
    origin: Any  # where the next call finds it: a node of the graph, or the tensor itself


@dataclasses.dataclass(frozen=True)
class Operand:
    """A tensor from outside the plan, which becomes an input if a step reads it."""

    tensor: Tensor
    origin: Any
    is_raw: bool


class Lowering:
    """The steps hold the model's own tensors. Those that a plan needs are computed only for a new plan."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.fillers: dict[int, Callable[[], dict[str, Any]]] = {}  # of each step's weights, by its target
        self.options: list[Any] = []  # what those depend on, beside the weights
        self.inputs: dict[Any, Value] = {}  # by their origin
        self.weights: list[Weight] = []
        self.overwritten: Value | None = None  # by the latest operation, if that works in place
        self.samples: dict[int, Shape] = {}
        self.dtypes: dict[int, torch.dtype] = {}  # of the steps' results in torch
        self.batch = 0
        self.device = torch.device("cpu")
        self.precision = torch.float32

    def value(self, operand: Any, as_rows: bool = False) -> Value:
        """With `as_rows`, a new input is a batch of the vectors in its last dimension."""
        if isinstance(operand, Value):
            return operand
        require(isinstance(operand, Operand), "an operand is not a batch of maps")
        if operand.origin in self.inputs:
            return self.inputs[operand.origin]
        tensor, number = operand.tensor, len(self.samples)
        shape = tuple(tensor.shape)
        require(
            tensor.numel() and (shape if as_rows else 2 <= len(shape) <= 4),
            f"an operand has the shape {shape}",
        )
        channels_last = not as_rows and len(shape) == 4 and layout.is_channels_last(shape, tensor.stride())
        maps = Maps((math.prod(shape[:-1]), shape[-1]) if as_rows else shape, tensor.dtype, channels_last)
        if not self.samples:
            self.batch, self.device, self.precision = maps.shape[0], tensor.device, _precision(tensor)
        require(maps.shape[0] == self.batch, "its operands differ in their batch size")
        self._check(tensor)
        self.samples[number] = maps.sample
        strides = [stride for size, stride in zip(shape, tensor.stride(), strict=True) if size > 1]
        is_permuted = not channels_last and strides != sorted(strides, reverse=True)
        value = Value(number, shape, tensor.dtype, channels_last, number, operand.is_raw, is_permuted)
        self.inputs[operand.origin] = value
        return value

    def maps(self, operand: Any, ranks: Iterable[int] = (2, 3, 4)) -> Value:
        """A value whose channels are its dimension 1."""
        value = self.value(operand)
        require(len(value.shape) in ranks and self.is_maps(value), f"its input has the shape {value.shape}")
        return value

    def is_maps(self, value: Value) -> bool:
        return self.shape_of(value.number, len(value.shape)) == value.shape

    def shape_of(self, number: int, rank: int) -> tuple[int, ...] | None:
        """None if the value has more pixels than so few dimensions can hold."""
        channels, height, width = self.samples[number]
        sides = {2: (), 3: (width,), 4: (height, width)}.get(rank)
        fits = sides is not None and math.prod(sides) == height * width
        return (self.batch, channels, *sides) if fits and sides is not None else None

    def described(self, value: Value) -> Maps:
        """Any other view than a batch of maps is one of a batch of vectors."""
        shape = value.shape if self.is_maps(value) else (self.batch, self.samples[value.number][0])
        return Maps(shape, value.dtype, value.channels_last and len(shape) == 4)

    def weight(self, weight: Any) -> Tensor:
        require(isinstance(weight, Weight), "its weights are computed in the forward pass")
        require(type(weight.tensor) in (Tensor, torch.nn.Parameter), "its weights are of a tensor subclass")
        self._check(weight.tensor)
        self.weights.append(weight)
        return weight.tensor

    def vector(self, weight: Any, channels: int) -> Tensor | None:
        vector = None if weight is None else self.weight(weight)
        require(vector is None or vector.shape == (channels,), "its weights do not fit its channels")
        return vector

    def add(
        self,
        kind: type[Step],
        source: Value,
        fill: Callable[[], dict[str, Any]] | None = None,
        result: dict[str, Any] | None = None,
        **fields: Any,
    ) -> Value:
        """A step's result is like its source, but for its shape and for the attributes in `result`."""
        require(not source.is_permuted or kind in (Conv, Adder), "its input is a permuted view")
        number = len(self.samples)
        step = kind(source=source.number, target=number, **fields)
        try:
            sample = target_shape(step, self.samples)
        except Misfit as error:
            raise Uncovered(str(error)) from None
        require(min(sample) > 0, "its input is too small")
        self.samples[number] = sample
        self.steps.append(step)
        if fill:
            self.fillers[number] = fill
        shape = self.shape_of(number, len(source.shape)) if self.is_maps(source) else source.shape
        changes: dict[str, Any] = {"number": number, "shape": shape, "storage": number, **(result or {})}
        value = dataclasses.replace(source, is_permuted=False, **changes)
        self.dtypes[number] = value.dtype
        return value

    def in_place(self, result: Value, operand: Value) -> Value:
        """The result of an operation that torch writes into its operand."""
        require(
            (result.shape, result.dtype) == (operand.shape, operand.dtype), "it changes its operand's type"
        )
        require(
            operand.storage not in {each.number for each in self.inputs.values()}, "it writes to an input"
        )
        self.overwritten = operand
        return dataclasses.replace(result, storage=operand.storage, channels_last=operand.channels_last)

    def result_dtype(self, input: Value, weight: Tensor) -> torch.dtype:
        """That of a convolution or a linear layer."""
        if self.precision == torch.float32 and torch.is_autocast_enabled(self.device.type):
            return torch.get_autocast_dtype(self.device.type)
        require(input.dtype == weight.dtype, "its input and its weight differ in type")
        return input.dtype

    def _check(self, tensor: Tensor) -> None:
        is_dense = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_meta
        require(is_dense and tensor.device == self.device, "its tensors are not dense ones on one device")
        require(not (tensor.requires_grad and torch.is_grad_enabled()), "it needs a gradient")
        if tensor.dtype != torch.uint8 or not self.samples:
            require(_precision(tensor) == self.precision, "its tensors differ in type")


def _precision(tensor: Tensor) -> torch.dtype:
    require(tensor.dtype in (torch.float32, torch.float64, *HALF), f"it works on {tensor.dtype}")
    return torch.promote_types(tensor.dtype, torch.float32)
