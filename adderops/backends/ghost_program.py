"""A fused Ghost program: a stretch of an inference network, with its norms folded, as a list of steps.

Value 0 is the input, step `i` makes value `i + 1`, and the last is the output. The weights lie in two flat
tensors: `dense` holds the convolutions, and `fine` the biases and depthwise taps, which are never 16-bit.

A backend may have a `ghost_program` module that runs a whole program. For the others the operator composes
the steps from torch's operators and the Ghost operator.
"""

import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from adderops.backends.ghost_interface import ACTIVATIONS, KERNEL_SIZES, STRIDES

KINDS = ("module", "depthwise", "mean", "halve", "gate")

_ALIGNMENT = 16  # elements, which is what vector loads and cuDNN like

Prepared = TypeVar("Prepared")


class Step(NamedTuple):
    """One of:

    module     a convolution of size `conv` to `primary` channels, then the Ghost operator, with `other` as
               its residual. With no multiplier that is a plain convolution, bias and activation
    depthwise  the Ghost operator's depthwise form
    mean       over each map
    halve      2x2 average pooling
    gate       times the sigmoid (activation "silu") or hard sigmoid ("hardswish") of `other`, which is
               resized by nearest neighbours
    """

    kind: str
    source: int
    channels: int
    other: int | None = None
    activation: str = "identity"
    primary: int = 0
    multiplier: int = 0
    conv: Sequence[int] = (0, 0)
    kernel: Sequence[int] = (1, 1)
    stride: int = 1


class Slot(NamedTuple):
    offset: int
    shape: tuple[int, ...]

    def view(self, weights: Tensor) -> Tensor:
        return weights[self.offset : self.offset + math.prod(self.shape)].view(self.shape)


class Program:
    """Checked steps, and where their weights lie: the convolution, first bias, taps and second bias."""

    def __init__(self, channels: int, steps: Sequence[Step]) -> None:
        self.steps = tuple(steps)
        self.channels = [channels, *(step.channels for step in steps)]
        self.text = json.dumps([channels, self.steps], separators=(",", ":"))
        self.last_use = {value: i for i, step in enumerate(steps) for value in (step.source, step.other)}
        self.sizes = [0, 0]  # of dense and fine
        self.slots: list[tuple[Slot, ...]] = []
        if not steps or channels < 1:
            raise ValueError("a program needs steps and input channels")
        for index, step in enumerate(steps):
            if not self._is_valid(index, step):
                raise ValueError(f"step {index} does not fit the program: {step}")
            kept, cheap = step.primary if step.kind == "module" else 0, step.primary * step.multiplier
            fine = [self._slot(1, shape) for shape in ((kept,), (cheap, 1, *step.kernel), (cheap,))]
            self.slots.append((self._slot(0, (kept, *step.conv, self.channels[step.source])), *fine))

    def shapes(self, height: int, width: int) -> list[tuple[int, int, int]]:
        """The channels, height and width of each value."""
        shapes = [(self.channels[0], height, width)]
        for step in self.steps:
            size = shapes[step.source][1:]
            if step.kind == "halve" and (size[0] < 2 or size[1] < 2):
                raise RuntimeError(f"the input is too small: attention cannot halve maps of size {size}")
            sides = [
                1
                if step.kind == "mean"
                else side // 2
                if step.kind == "halve"
                else (side - 1) // step.stride + 1
                for side in size
            ]
            shapes.append((step.channels, sides[0], sides[1]))
            if step.kind == "module" and step.other is not None and shapes[step.other] != shapes[-1]:
                raise RuntimeError(
                    f"a shortcut of shape {shapes[step.other]} meets maps of shape {shapes[-1]}"
                )
        return shapes

    def _slot(self, which: int, shape: tuple[int, ...]) -> Slot:
        slot = Slot(self.sizes[which], shape)
        self.sizes[which] += -(-math.prod(shape) // _ALIGNMENT) * _ALIGNMENT
        return slot

    def _is_valid(self, index: int, step: Step) -> bool:
        if not (
            0 <= step.source <= index and 0 <= (step.other or 0) <= index and step.activation in ACTIVATIONS
        ):
            return False
        if step.other is not None and self.channels[step.other] != step.channels:
            return False
        if len(step.conv) != 2 or len(step.kernel) != 2 or not set(step.kernel) <= set(KERNEL_SIZES):
            return False
        if step.kind == "module":
            odd = all(size > 0 and size % 2 for size in step.conv)
            return (
                odd
                and step.stride > 0
                and 0 < step.primary <= step.channels <= step.primary * (1 + step.multiplier)
            )
        if step.channels != self.channels[step.source] or (step.other is None) == (step.kind == "gate"):
            return False
        if step.kind == "depthwise":
            return (step.primary, step.multiplier) == (step.channels, 1) and step.stride in STRIDES
        return step.kind in KINDS and (step.primary, step.multiplier, step.stride) == (0, 0, 1)


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Program:
    channels, steps = json.loads(text)
    return Program(channels, [Step(*step) for step in steps])


_prepared = WeakIdKeyDictionary()


def prepared(
    prepare: Callable[[Program, Tensor, Tensor], Prepared], program: Program, dense: Tensor, fine: Tensor
) -> Prepared:
    """`prepare`'s result, kept for as long as the weights live and stay as they are."""
    state: list[Any] = [prepare, program]
    for weights in (dense, fine):
        state += weights.data_ptr(), None if weights.is_inference() else weights._version
    known = _prepared.get(dense)
    if known is None or known[0] != state:
        # Views of `.data` do not keep the key alive.
        known = _prepared[dense] = state, prepare(program, dense.data, fine.data)
    return known[1]


class GhostProgramKernels(Protocol):
    def run(self, program: Program, input: Tensor, dense: Tensor, fine: Tensor) -> Tensor:
        """The output, in any layout and precision. The input is dense and not empty."""
