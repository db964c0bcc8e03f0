"""A plan, and the shapes of its values."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from adderops.plan import steps
from adderops.plan.steps import Step, Window

Shape = tuple[int, int, int]  # of one sample: channels, height and width


class Misfit(Exception):
    """Values whose shapes a step cannot take."""


class Maps(NamedTuple):
    """Describes a dense tensor that a plan reads or writes: a batch of vectors, signals or images."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    channels_last: bool  # only for images

    @property
    def sample(self) -> Shape:
        _, channels, *sides = self.shape
        height, width = (1, 1, *sides)[-2:]
        return channels, height, width

    @property
    def memory_format(self) -> torch.memory_format:
        return torch.channels_last if self.channels_last else torch.contiguous_format

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=device, memory_format=self.memory_format)


class Plan(NamedTuple):
    """Each step makes a new value from inputs and earlier targets. The outputs are distinct targets."""

    inputs: tuple[int, ...]
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]

    def last_uses(self) -> dict[int, int]:
        """The index of the last step that reads each value."""
        return {value: index for index, step in enumerate(self.steps) for value in step.operands}

    def shapes(self, inputs: Sequence[Shape]) -> dict[int, Shape]:
        """Of every value. Raises `Misfit` unless every step can run."""
        shapes = dict(zip(self.inputs, inputs, strict=True))
        for step in self.steps:
            shapes[step.target] = shape = target_shape(step, shapes)
            _require(min(shape) > 0, step, f"its result would have the shape {shape}")
            if isinstance(step, steps.WithEpilogue) and step.residual is not None:
                _require(shapes[step.residual] == shape, step, "its residual has another shape")
        return shapes


def target_shape(step: Step, shapes: dict[int, Shape]) -> Shape:
    channels, height, width = shape = shapes[step.source]
    match step:
        case steps.Conv() | steps.Adder():
            _require(channels == step.weight.shape[1] * step.groups, step, f"it got {channels} channels")
            return len(step.weight), *_positions(shape, step.window)
        case steps.Ghost():
            _require(channels == step.weight.shape[1], step, f"it got {channels} channels")
            return step.channels, *_positions(shape, step.window)
        case steps.Elementwise():
            _require(step.scale is None or len(step.scale) == channels, step, f"it got {channels} channels")
        case steps.Gate():
            gates = shapes[step.gates]
            fits = gates[0] == channels and (step.resize or gates[1:] in ((1, 1), shape[1:]))
            _require(fits, step, f"its gates have the shape {gates}")
        case steps.Pool():
            return channels, *(_positions(shape, step.window, step.ceil_mode) if step.window else (1, 1))
        case steps.Concat():
            parts = [shapes[value] for value in step.operands]
            _require(all(part[1:] == shape[1:] for part in parts), step, "its parts differ in size")
            return sum(part[0] for part in parts), height, width
        case steps.Slice():
            _require(0 <= step.start < step.stop <= channels, step, f"it got {channels} channels")
            return step.stop - step.start, height, width
        case steps.Resize(factor=(down, across)):
            return channels, height * down, width * across
        case steps.Resize(size=(rows, columns)):
            return channels, rows, columns
        case steps.Resize(like=int(like)):
            return channels, *shapes[like][1:]
        case steps.Flatten():
            return channels * height * width, 1, 1
    return shape


def _positions(shape: Shape, window: Window, ceil_mode: bool = False) -> tuple[int, int]:
    def along(axis: int) -> int:
        size, stride, before = shape[1 + axis], window.stride[axis], window.padding[axis]
        room = (
            before + size + window.padding[2 + axis] - (window.kernel[axis] - 1) * window.dilation[axis] - 1
        )
        count = (room + (stride - 1 if ceil_mode else 0)) // stride + 1
        # As in torch, a last window that would start in the padding is left out.
        return count - (ceil_mode and (count - 1) * stride >= before + size)

    return along(0), along(1)


def _require(condition: bool, step: Step, reason: str) -> None:
    if not condition:
        raise Misfit(f"the {type(step).__name__} step that makes value {step.target} cannot run: {reason}")
