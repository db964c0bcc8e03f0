"""Forward-mode and second derivatives of adder convolution: those of its gradient formulas as written.

With `d = x - w` and a slope `s`, a term adds `g * s(d)` to the weight's gradient and `-g * s(d)` to the
input's. Forward mode is the transpose of that, so `jacfwd` agrees with `jacrev` for surrogate slopes too.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from adderops.backends.interface import ConvGeometry
from adderops.backends.reference.adder_terms import sum_terms
from adderops.ops.conv_shapes import output_shape

_Function = Callable[[Tensor], Tensor]


def _slope(of_weight: bool, sign: bool) -> tuple[_Function, _Function | None]:
    """A term's factor in a gradient, and its derivative by `d` unless that is zero."""
    if of_weight:
        return (torch.sign, None) if sign else (torch.positive, torch.ones_like)
    if sign:
        return lambda d: -d.sign(), None
    return lambda d: -d.clamp(-1, 1), lambda d: -(d.abs() <= 1).to(d.dtype)


def output_tangent(tensors: Sequence[Any], tangents: Sequence[Any], options: Sequence[Any]) -> Tensor:
    input, weight, _ = tensors
    of_input, of_weight, of_bias = tangents
    geometry, (sign_input_grad, sign_weight_grad) = ConvGeometry(*options[:4]), options[4:6]
    onto_output = functools.partial(sum_terms, "output", input=input, weight=weight, geometry=geometry)
    parts = []
    if of_input is not None:
        parts.append(onto_output(_slope(False, sign_input_grad)[0], by_input=of_input))
    if of_weight is not None:
        parts.append(onto_output(_slope(True, sign_weight_grad)[0], by_weight=of_weight))
    if of_bias is not None:
        parts.append(of_bias[:, None, None].expand(output_shape(input.shape, weight.shape, geometry)))
    return functools.reduce(torch.add, parts)


def gradient_backward(
    of_weight: bool, upstream: Tensor, saved: Sequence[Tensor], options: Sequence[Any], needs: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    grad, input, weight = saved
    slope, curvature = _slope(of_weight, options[4])
    factor: dict[str, Any] = {"by_weight" if of_weight else "by_input": upstream}
    terms: Callable[..., Tensor] = functools.partial(
        sum_terms, input=input, weight=weight, geometry=ConvGeometry(*options[:4]), **factor
    )
    of_grad = terms("output", slope) if needs[0] else None
    if curvature is None:
        return of_grad, *[torch.zeros_like(saved[i]) if needs[i] else None for i in (1, 2)]
    return (
        of_grad,
        terms("input", curvature, by_output=grad) if needs[1] else None,
        -terms("weight", curvature, by_output=grad) if needs[2] else None,
    )


def gradient_tangent(
    of_weight: bool, tensors: Sequence[Tensor], tangents: Sequence[Tensor | None], options: Sequence[Any]
) -> Tensor:
    grad, input, weight = tensors
    slope, curvature = _slope(of_weight, options[4])
    onto: Any = "weight" if of_weight else "input"
    terms = functools.partial(
        sum_terms, onto, input=input, weight=weight, geometry=ConvGeometry(*options[:4])
    )
    total = torch.zeros_like(weight if of_weight else input)
    if tangents[0] is not None:
        total = total + terms(slope, by_output=tangents[0])
    if curvature and tangents[1] is not None:
        total = total + terms(curvature, by_output=grad, by_input=tangents[1])
    if curvature and tangents[2] is not None:
        total = total - terms(curvature, by_output=grad, by_weight=tangents[2])
    return total
