"""Forward-mode and higher derivatives of adder convolution: those of its gradient formulas as written.

Each is a sum over the terms of `slope(x - w)` times factors that are shaped like the input, the weight or the
output, gathered on one of those three. The derivatives of such a sum are sums of the same kind. So one
operator serves every order, and autograd keeps its operands, never its terms.

Forward mode is the transpose of the gradients, so `jacfwd` agrees with `jacrev` for surrogate slopes too.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adderops.backends.reference.adder_terms import INPUT, OUTPUT, WEIGHT, sum_terms
from adderops.ops.adder.conv_batching import MAPS, PARAMETER, mapped
from adderops.ops.adder.conv_shapes import GEOMETRY, flops, geometry_of, output_shape
from adderops.ops.prepared import Implementation, Launch, Tensors
from adderops.ops.registration import Gradients, Operator

# The slopes whose own derivatives are not zero.
_CURVATURES = {"clamp": "inside", "identity": "one"}
_KINDS = MAPS, PARAMETER, MAPS  # of the input, the weight and the output

Factors = Sequence[Tensor | None]


class Options(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    onto: int  # the side that gathers the terms: INPUT, WEIGHT or OUTPUT
    slope: str


def _sum(onto: int, slope: str, operands: Sequence[Tensor], factors: Factors, options: Any) -> Tensor:
    """A factor on the side that gathers the terms can wait until they are summed."""
    total = _terms(
        (*operands[:2], *_replaced(factors, onto, None)), Options(*geometry_of(options), onto, slope)
    )
    factor = factors[onto]
    return total if factor is None else total * factor


def _replaced(factors: Factors, side: int, factor: Tensor | None) -> Factors:
    return *factors[:side], factor, *factors[side + 1 :]


def _allocate(tensors: Tensors, options: Options) -> Tensors:
    input, weight, *_ = tensors
    shape = output_shape(input.shape, weight.shape, geometry_of(options))
    return (weight.new_empty(shape) if options.onto == OUTPUT else torch.empty_like(tensors[options.onto]),)


def _bind(_tensors: Tensors, _results: Tensors, options: Options) -> Launch:
    def launch(input: Tensor, weight: Tensor, *rest: Any) -> None:
        *factors, out = rest
        sum_terms(options.onto, options.slope, input, weight, factors, geometry_of(options), out)

    return launch


def _backward(upstream: Tensor, saved: Tensors, options: Options, needs: Sequence[bool]) -> Gradients:
    onto, slope = options.onto, options.slope
    factors, curvature = _replaced(saved[2:], onto, upstream), _CURVATURES.get(slope)

    def of_operand(side: int) -> Tensor:
        if curvature is None:
            return torch.zeros_like(saved[side])
        total = _sum(side, curvature, saved, factors, options)
        return total if side == INPUT else -total

    def of_factor(side: int) -> Tensor:
        return _sum(side, slope, saved, _replaced(factors, side, None), options)

    return (
        *[of_operand(side) if needs[side] else None for side in (INPUT, WEIGHT)],
        *[of_factor(side) if needs[2 + side] else None for side in (INPUT, WEIGHT, OUTPUT)],
    )


def _tangent(tensors: Tensors, tangents: Tensors, options: Options) -> Tensor:
    onto, slope, factors = options.onto, options.slope, tensors[2:]
    parts = [
        _sum(onto, slope, tensors, _replaced(factors, side, tangent), options)
        for side, tangent in enumerate(tangents[2:])
        if tangent is not None
    ]
    for side in (INPUT, WEIGHT):
        if slope in _CURVATURES and tangents[side] is not None:
            change = tangents[side] if side == INPUT else -tangents[side]
            change = change if factors[side] is None else change * factors[side]
            parts.append(_sum(onto, _CURVATURES[slope], tensors, _replaced(factors, side, change), options))
    return functools.reduce(torch.add, parts) if parts else torch.zeros_like(_allocate(tensors, options)[0])


def _vmap(size: int, dims: Sequence[int | None], tensors: Tensors, options: Options) -> Tensor:
    return mapped(_terms, (*_KINDS[:2], *_KINDS), _KINDS[options.onto], size, dims, tensors, options)


_terms: Operator = Operator(
    "adder_terms(Tensor input, Tensor weight, Tensor? by_input, Tensor? by_weight, Tensor? by_output, "
    f"{GEOMETRY}, int onto, str slope) -> Tensor",
    Implementation(Options, _allocate, _bind, arrange=lambda tensors, _: tensors),
    backward=_backward,
    tangent=_tangent,
    vmap=_vmap,
    flops=lambda shapes, result: flops(shapes[4] or result, shapes[1]),
)


def _slope(side: int, sign: bool) -> str:
    """A term adds `g * slope(x - w)` to the weight's gradient, and takes it from the input's."""
    return "sign" if sign else "clamp" if side == INPUT else "identity"


def output_tangent(tensors: Tensors, tangents: Tensors, options: Any) -> Tensor:
    parts = []
    for side, sign in ((INPUT, options.sign_input_grad), (WEIGHT, options.sign_weight_grad)):
        if tangents[side] is not None:
            factors = _replaced((None,) * 3, side, -tangents[side] if side == INPUT else tangents[side])
            parts.append(_sum(OUTPUT, _slope(side, sign), tensors, factors, options))
    if tangents[2] is not None:
        shape = output_shape(tensors[0].shape, tensors[1].shape, geometry_of(options))
        parts.append(tangents[2][:, None, None].expand(shape))
    return functools.reduce(torch.add, parts)


def gradient_backward(
    side: int, upstream: Tensor, saved: Sequence[Tensor], options: Any, needs: Sequence[bool]
) -> Gradients:
    """Of the operator that takes `(grad, input, weight)` to the gradient of the input or the weight."""
    grads = _backward(
        -upstream if side == INPUT else upstream,
        (*saved[1:], None, None, saved[0]),
        Options(*geometry_of(options), side, _slope(side, options.sign)),
        (*needs[1:], False, False, needs[0]),
    )
    return grads[4], *grads[:2]


def gradient_tangent(
    side: int, tensors: Sequence[Tensor], tangents: Sequence[Tensor | None], options: Any
) -> Tensor:
    total = _tangent(
        (*tensors[1:], None, None, tensors[0]),
        (*tangents[1:], None, None, tangents[0]),
        Options(*geometry_of(options), side, _slope(side, options.sign)),
    )
    return -total if side == INPUT else total
