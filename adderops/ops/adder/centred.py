"""The centred adder convolution, `bias + sum(abs(w) - abs(x - w))`, on the raw form's kernels.

The offset `sum(abs(w))` joins the bias. `abs(w)` has the slope that the weight's gradient gives `abs(x - w)`,
so the full gradient is `sum(g * (x - w)) + sum(g * w) = sum(g * x)`: the raw one at a weight of zero.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from adderops.ops.adder import adder_conv, adder_derivatives
from adderops.ops.adder.adder_conv import Options
from adderops.ops.prepared import Implementation, Launch, Tensors
from adderops.ops.registration import Gradients


def with_offset(bias: Tensor | None, weight: Tensor) -> Tensor:
    """The bias with which the raw form gives the centred output."""
    offset = weight.abs().sum(tuple(range(1, weight.dim())))
    return offset if bias is None else offset + bias


def offset_gradient(weight: Tensor, sign: bool) -> Tensor:
    """Zero for each filter, with the offset's derivative: for a bias that already holds its value."""
    integral = (weight.abs() if sign else weight.square() / 2).flatten(1).sum(1)
    return integral - integral.detach()


def _bind(tensors: Tensors, results: Tensors, options: Options) -> Launch:
    raw = adder_conv.bind(tensors, results, options)
    return lambda input, weight, bias, out: raw(input, weight, with_offset(bias, weight), out)


def _gradients(grad: Tensor, saved: Sequence[Tensor], options: Options, needs: Sequence[bool]) -> Gradients:
    (input, weight), (needs_input, needs_weight, needs_bias) = saved, needs
    if not needs_weight:
        return adder_conv.gradients(grad, saved, options, needs)
    if options.sign_weight_grad:
        of_input, of_weight, of_bias = adder_conv.gradients(grad, saved, options, (needs_input, True, True))
        of_offset = weight.sign() * of_bias[:, None, None, None]
        return of_input, of_weight + of_offset, of_bias if needs_bias else None
    of_input, _, of_bias = adder_conv.gradients(grad, saved, options, (needs_input, False, needs_bias))
    at_zero = input, torch.zeros_like(weight)
    _, of_weight, _ = adder_conv.gradients(grad, at_zero, options, (False, True, False))
    return of_input, of_weight, of_bias


def _tangent(tensors: Tensors, tangents: Tensors, options: Options) -> Tensor:
    (_, weight, _), (_, of_weight, _) = tensors, tangents
    tangent = adder_derivatives.output_tangent(tensors, tangents, options)
    if of_weight is None:
        return tangent
    slope = weight.sign() if options.sign_weight_grad else weight
    return tangent + (slope * of_weight).sum((1, 2, 3))[:, None, None]


def _portable(tensors: Tensors, options: Options) -> Tensor:
    input, weight, bias = tensors
    return adder_conv.portable((input, weight, with_offset(bias, weight)), options)


forward = adder_conv.convolution_operator(
    "centred_adder_conv2d",
    Implementation(Options, adder_conv.allocate, _bind),
    backward=_gradients,
    tangent=_tangent,
    portable=_portable,
)
