"""Rewrites of a plan that keep its results, up to rounding, and leave fewer steps."""

import dataclasses
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from adderops.plan.plan import Plan
from adderops.plan.steps import (
    ACTIVATIONS,
    GATES,
    Adder,
    Concat,
    Conv,
    Elementwise,
    Gate,
    Ghost,
    Pool,
    Resize,
    Slice,
    Step,
)

_CHEAP_SIDES = {1, 3, 5, 7}


def optimised(plan: Plan, precision: torch.dtype) -> Plan:
    """Weights may come in any floating-point type. They are folded in float64, and rounded once."""
    plan = _without_dead_steps(plan)
    for rewrite in (_merge_epilogue, _merge_gate, _find_ghost, _merge_epilogue):
        plan = _rewritten(plan, rewrite)
    return plan._replace(steps=tuple(_rounded(step, precision) for step in plan.steps))


class _Makers:
    """The steps so far, by the value that each makes."""

    def __init__(self, plan: Plan) -> None:
        self.steps: dict[int, Step] = {}
        self._uses = Counter([*plan.outputs, *(value for step in plan.steps for value in step.operands)])

    def of(self, value: int, uses: int = 1) -> Any:
        """The step that makes the value, if that is used no more often than this."""
        return self.steps.get(value) if self._uses[value] == uses else None


def _rewritten(plan: Plan, rewrite: Callable[[Any, _Makers], Step | None]) -> Plan:
    """A rewrite may give a step that does the work of earlier ones too, which leaves those dead."""
    makers = _Makers(plan)
    for step in plan.steps:
        makers.steps[step.target] = replace(rewrite(step, makers) or step, target=step.target)
    return _without_dead_steps(plan._replace(steps=tuple(makers.steps.values())))


def _without_dead_steps(plan: Plan) -> Plan:
    needed, kept = set(plan.outputs), []
    for step in reversed(plan.steps):
        if step.target in needed:
            needed.update(step.operands)
            kept.append(step)
    return plan._replace(steps=tuple(reversed(kept)))


def _merge_epilogue(step: Step, makers: _Makers) -> Step | None:
    """Moves a lone norm, addition or activation into the step before it."""
    if not isinstance(step, Elementwise):
        return None
    parts = step.scale is not None, step.residual is not None, step.activation != "identity"
    maker = makers.of(step.source)
    if not any(parts):  # a cast
        return maker
    if parts == (True, False, False) and isinstance(maker, Conv | Adder) and _is_open(maker):
        return _with_norm(maker, step)
    if parts == (False, True, False):
        # The later operand's step, so that the earlier one's input need not be kept.
        for own, other in sorted([step.operands, step.operands[::-1]], reverse=True):
            maker = makers.of(own)
            if _is_open(maker) or (isinstance(maker, Ghost) and maker.residual is None):
                return replace(maker, residual=other)
    if parts == (False, False, True):
        # These commute with a maximum, and cost nothing in the epilogue before it.
        commutes = (
            isinstance(maker, Pool) and maker.reduction == "max" and step.activation in ("relu", "relu6")
        )
        if commutes and (activated := _with_activation(makers.of(maker.source), step.activation)):
            makers.steps[activated.target] = activated
            return maker
        return _with_activation(maker, step.activation)
    return None


def _is_open(step: Any) -> bool:
    is_plain = isinstance(step, Conv | Adder | Elementwise) and step.activation == "identity"
    return is_plain and step.residual is None


def _with_activation(step: Any, activation: str) -> Step | None:
    takes_it = isinstance(step, Elementwise) or (isinstance(step, Conv | Adder) and activation in ACTIVATIONS)
    return replace(step, activation=activation) if takes_it and step.activation == "identity" else None


def _with_norm(step: Conv | Adder, norm: Any) -> Step | None:
    bias = step.bias.double() + norm.bias
    if isinstance(step, Conv):
        weight = step.weight * norm.scale.double()[:, None, None, None]
        return replace(step, weight=weight, bias=bias * norm.scale + norm.shift)
    if step.shift.any() or (step.scale != 1).any():
        return replace(
            step, scale=step.scale * norm.scale, shift=(step.shift + norm.bias) * norm.scale + norm.shift
        )
    # The mean goes before the scale, since it is hundreds of times the spread.
    return replace(step, bias=bias, scale=norm.scale, shift=norm.shift)


def _merge_gate(step: Step, makers: _Makers) -> Step | None:
    if not isinstance(step, Gate):
        return None
    if isinstance(maker := makers.of(step.gates), Resize):
        step = replace(step, gates=maker.source, resize=True)
    maker = makers.of(step.gates)
    is_bare = isinstance(maker, Elementwise) and maker.scale is None and maker.residual is None
    if is_bare and maker.activation in GATES:
        return replace(step, gates=maker.source, function=maker.activation)
    return step


def _find_ghost(step: Step, makers: _Makers) -> Step | None:
    """A convolution, a depthwise convolution of its result, their concatenation, and perhaps a slice."""
    if isinstance(step, Slice) and isinstance(ghost := makers.of(step.source), Ghost):
        return (
            replace(ghost, channels=step.stop) if step.start == 0 and step.stop >= len(ghost.weight) else None
        )
    if not isinstance(step, Concat) or len(step.others) != 1:
        return None
    primary, cheap = makers.of(step.source, uses=2), makers.of(step.others[0])
    if not (
        isinstance(primary, Conv)
        and isinstance(cheap, Conv)
        and cheap.source == step.source
        and (primary.groups, cheap.groups) == (1, len(primary.weight))
        and primary.residual is cheap.residual is None
        and primary.activation == cheap.activation
        and primary.window.is_centred
        and cheap.window.is_centred
        and cheap.window.stride == (1, 1)
        and _CHEAP_SIDES.issuperset(cheap.window.kernel)
    ):
        return None
    return Ghost(
        source=primary.source,
        target=step.target,
        activation=primary.activation,
        weight=primary.weight,
        bias=primary.bias,
        cheap_weight=cheap.weight,
        cheap_bias=cheap.bias,
        channels=len(primary.weight) + len(cheap.weight),
        window=primary.window,
    )


def _rounded(step: Step, precision: torch.dtype) -> Step:
    """With weights of its own, which nothing else can change."""
    weights: dict[str, Any] = {
        field.name: value.to(precision if value.is_floating_point() else value.dtype, copy=True)
        for field in dataclasses.fields(step)
        if isinstance(value := getattr(step, field.name), Tensor)
    }
    return replace(step, **weights)
