"""The Ghost operator as a sequence of launches: one with fixed norms, and three and four in training.

The gradients that pass from one launch to the next have the maps' dtype, as those between torch's operators.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..launch import Queue, bind, index_type
from . import norm, walk
from .norm import NO_NORM, Norm
from .running import Tracker, Tracking
from .sums import MOMENTS as MOMENT_COUNT
from .sweep import FIRST, GRADIENT, MOMENTS, OUTPUT, SECOND, SUMS, sweep
from .transposed import transposed

# The stride, whether the output starts with y, the activation, and whether the maps are channels-last.
Geometry = tuple[int, bool, str, bool]
# A norm's running mean, variance and count, and how they move.
Running = tuple[Tensor | None, Tensor | None, Tensor | None, Tracking]

_NO_TRACKER = Tracker()
_UNTRACKED: Running = None, None, None, _NO_TRACKER.tracking


class _Pending(NamedTuple):
    """Sums that a pass left in parts, the norm they belong to, and where their two totals go."""

    parts: Tensor
    whose: int
    first: Tensor | None
    second: Tensor | None
    tracker: Tracker = _NO_TRACKER


class _Stage:
    """A depthwise convolution and the norm after it, or that norm alone."""

    def __init__(
        self,
        queue: Queue,
        input: Tensor,
        weight: Tensor | None,
        first: Norm,
        second: Norm,
        geometry: Geometry,
    ) -> None:
        self.queue, self.input, self.weight = queue, input, weight
        self.stride, keep, self.activation, self.channels_last = geometry
        self.keep = keep and weight is not None
        self.nothing = input.new_empty(0, dtype=torch.promote_types(input.dtype, torch.float32))
        self.first, self.second = norm.arguments(first, self.nothing), norm.arguments(second, self.nothing)
        batch, sources, height, width = input.shape
        channels, _, *self.kernel = (sources, 1, 1, 1) if weight is None else weight.shape
        self.taps = self.kernel[0] * self.kernel[1]
        self.rows = walk.rows_at_once(self.taps)
        self.sizes = batch, height, width, channels // sources
        self.shape = batch, channels, (height - 1) // self.stride + 1, (width - 1) // self.stride + 1
        # Bounds the size of all the maps.
        self.extent = batch * height * width * (sources + channels)

    def sweep(
        self,
        which: int,
        other: Tensor | None,
        out: Tensor | None,
        pending: _Pending | None,
        count: int = 0,
        sampled: Tracker = _NO_TRACKER,
    ) -> Tensor:
        """Launches one pass, and returns the parts of its `count` sums for each channel."""
        nothing = self.nothing
        wave = walk.resident(self.taps, which == GRADIENT.value) if count or pending else 0
        parts, whose, *results, _ = pending or _Pending(nothing, 0, nothing, nothing)
        extra, of_extra = pending.tracker.updating() if pending else sampled.sampling()
        # Programs that sample end early, but those that update hold their places for as long as the rest.
        spare = extra if pending else 0
        plan = walk.plan(self.shape, self.channels_last, self.rows, wave, self.queue.processors, spare)
        left = nothing.new_empty((plan.parts, plan.channels, count)) if count else nothing
        wide = out if other is None else other
        # The moments of z depend on the activation only through y.
        activation = self.activation if self.keep or which != MOMENTS.value else "identity"
        self.queue.add(
            sweep, extra + plan.programs,
            self.input, self.weight, other, out, left if count else None, parts, *results,
            *self.first, *self.second,
            whose, parts.shape[0], *self.sizes, 0 if wide is None else wide.shape[1], *plan, extra, *of_extra,
            which, *self.kernel, self.stride, self.keep, activation, self.rows,
            index_type(self.extent, left.numel(), parts.numel(), plan.channels * self.taps),
            num_warps=walk.WARPS,
        )  # fmt: skip
        return left

    def moments(self, of: Norm, whose: int, tracker: Tracker, pending: _Pending | None) -> _Pending:
        parts = self.sweep(MOMENTS.value, None, None, pending, MOMENT_COUNT.value, tracker)
        return _Pending(parts, whose, *of[2:4], tracker)

    def transposed(self, dz: Tensor, grad: Tensor, parts: Tensor, out: Tensor, weight_grad: Tensor) -> Tensor:
        """Returns the parts of the first norm's two sums."""
        keep = self.keep
        plan = walk.plan(
            out.shape, self.channels_last, self.rows, walk.resident(self.taps, False), self.queue.processors
        )
        left = parts.new_empty((plan.parts, plan.channels, 2)) if keep else self.nothing
        self.queue.add(
            transposed, plan.programs,
            dz, self.weight, self.input, grad, out, left, parts, weight_grad, *self.first,
            parts.shape[0], *self.sizes, grad.shape[1], *plan,
            *self.kernel, self.stride, keep, self.activation if keep else "identity", self.sizes[3] > 1,
            self.rows, index_type(self.extent, left.numel(), parts.numel()),
            num_warps=walk.WARPS,
        )  # fmt: skip
        return left


def _norm_alone(queue: Queue, input: Tensor, of: Norm, geometry: Geometry) -> _Stage:
    return _Stage(queue, input, None, NO_NORM, of, (1, False, "identity", geometry[3]))


def forward(
    input: Tensor,
    weight: Tensor | None,
    residual: Tensor | None,
    first: Norm,
    second: Norm,
    geometry: Geometry,
    out: Tensor,
    running: tuple[Running, Running] = (_UNTRACKED, _UNTRACKED),
) -> None:
    settings = first[4:], second[4:], running[0][3], running[1][3], geometry
    run = bind(_forward, settings, _forms(input, weight, out))
    run(input, weight, residual, out, *first[:4], *second[:4], *running[0][:3], *running[1][:3])


def _forms(input: Tensor, weight: Tensor | None, output: Tensor) -> tuple[Any, ...]:
    """With the geometry, these determine every tensor's. The kernels read no strides."""
    return input.shape, input.dtype, None if weight is None else weight.shape, output.shape


def _forward(
    queue: Queue, input: Tensor, weight: Tensor | None, residual: Tensor | None, out: Tensor, *rest: Any
) -> None:
    *_, of_first, of_second, first_tracking, second_tracking, geometry = rest
    first, second = rest[:4] + of_first, rest[4:8] + of_second
    trackers = Tracker.of(rest[8:11], first_tracking), Tracker.of(rest[11:14], second_tracking)
    if weight is None:
        first, second, trackers = NO_NORM, first, trackers[::-1]
    stage, pending = _Stage(queue, input, weight, first, second, geometry), None
    if first[5]:
        pending = _norm_alone(queue, input, first, geometry).moments(first, FIRST.value, trackers[0], None)
    if second[5]:
        pending = stage.moments(second, SECOND.value, trackers[1], pending)
    stage.sweep(OUTPUT.value, residual, out, pending)


def backward(
    grad: Tensor,
    input: Tensor,
    weight: Tensor | None,
    first: Norm,
    second: Norm,
    geometry: Geometry,
    out: tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None],
) -> None:
    """`out` has the gradients of the input, the weight, and each norm's weight and bias."""
    run = bind(_backward, (first[4:], second[4:], geometry), _forms(input, weight, grad))
    run(input, weight, grad, *first[:4], *second[:4], *out)


def _backward(queue: Queue, input: Tensor, weight: Tensor | None, grad: Tensor, *rest: Any) -> None:
    first, second, geometry = rest[:4] + rest[-3], rest[4:8] + rest[-2], rest[-1]
    (input_grad, weight_grad), of_first, of_second = rest[8:10], rest[10:12], rest[12:14]
    if weight is None:
        first, second, of_second = NO_NORM, first, of_first
    stage, pending = _Stage(queue, input, weight, first, second, geometry), None
    if of_second[0] is not None:
        pending = _Pending(stage.sweep(SUMS.value, grad, None, None, 2), SECOND.value, *of_second)
    if weight_grad is None:
        stage.sweep(GRADIENT.value, grad, input_grad, pending)
        return
    dz = input.new_empty(torch.Size(stage.shape).numel())
    parts = stage.sweep(GRADIENT.value, grad, dz, pending, stage.taps)
    parts = stage.transposed(dz, grad, parts, input_grad, weight_grad)
    if stage.keep:
        pending = None if of_first[0] is None else _Pending(parts, SECOND.value, *of_first)
        _norm_alone(queue, input, first, geometry).sweep(GRADIENT.value, input_grad, input_grad, pending)
