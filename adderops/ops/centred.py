"""The centred adder convolution, `bias + sum(abs(w) - abs(x - w))`, on the raw form's kernels.

The offset `sum(abs(w))` joins the bias. `abs(w)` has the slope that the weight's gradient gives `abs(x - w)`,
so the full gradient is `sum(g * (x - w)) + sum(g * w) = sum(g * x)`: the raw one at a weight of zero.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from adderops.ops import adder_conv, adder_derivatives
from adderops.ops.conv_batching import MAPS, PARAMETER, mapped
from adderops.ops.conv_shapes import flops
from adderops.ops.dispatch import Operator

Gradients = tuple[Tensor | None, ...]  # of the input, the weight and the bias


def with_offset(bias: Tensor | None, weight: Tensor) -> Tensor:
    """The bias with which the raw form gives the centred output."""
    offset = weight.abs().sum(tuple(range(1, weight.dim())))
    return offset if bias is None else offset + bias


def offset_gradient(weight: Tensor, sign: bool) -> Tensor:
    """Zero for each filter, with the offset's derivative: for a bias that already holds its value."""
    integral = (weight.abs() if sign else weight.square() / 2).flatten(1).sum(1)
    return integral - integral.detach()


def gradients(
    raw: Callable[..., Any], sign: bool, grad: Tensor, saved: Sequence[Tensor], needs: Sequence[bool]
) -> Gradients:
    """From the raw form's rule, `raw(grad, saved, needs=...)`. `sign` is the weight gradient's mode."""
    input, weight = saved
    if not needs[1]:
        return raw(grad, saved, needs=needs)
    if sign:
        of_input, of_weight, of_bias = raw(grad, saved, needs=(needs[0], True, True))
        of_offset = weight.sign() * of_bias.view(-1, *[1] * (weight.dim() - 1))
        return of_input, of_weight + of_offset, of_bias if needs[2] else None
    of_input, _, of_bias = raw(grad, saved, needs=(needs[0], False, needs[2]))
    return of_input, raw(grad, (input, torch.zeros_like(weight)), needs=(False, True, False))[1], of_bias


def _has_sign_weight_grad(options: tuple[Any, ...]) -> bool:
    *_, sign_weight_grad, _backend = options
    return sign_weight_grad


def _compute(tracing: bool, tensors: Sequence[Any], options: tuple[Any, ...]) -> Tensor:
    input, weight, bias = tensors
    # Checked first, since adding the offset would broadcast or promote a wrong bias.
    adder_conv.check(tensors, options)
    return adder_conv.compute(tracing, (input, weight, with_offset(bias, weight)), options)


def _backward(
    grad: Tensor, saved: Sequence[Tensor], options: tuple[Any, ...], needs: Sequence[bool]
) -> Gradients:
    raw = functools.partial(adder_conv.backward, options=options)
    return gradients(
        raw, _has_sign_weight_grad(options), adder_conv.dense_gradient(grad, saved), saved, needs
    )


def _tangent(tensors: Sequence[Any], tangents: Sequence[Any], options: tuple[Any, ...]) -> Tensor:
    tangent = adder_derivatives.output_tangent(tensors, tangents, options)
    if tangents[1] is None:
        return tangent
    slope = tensors[1].sign() if _has_sign_weight_grad(options) else tensors[1]
    return tangent + (slope * tangents[1]).sum((1, 2, 3))[:, None, None]


forward: Operator = Operator(
    f"centred_adder_conv2d{adder_conv.SIGNATURE}",
    compute=_compute,
    backward=_backward,
    saved=2,
    tangent=_tangent,
    vmap=lambda *call: mapped(forward, (MAPS, PARAMETER, PARAMETER), MAPS, *call),
    flops=lambda shapes, output: flops(output, shapes[1]),
    portable=lambda tensors, options: adder_conv.portable(
        (*tensors[:2], with_offset(tensors[2], tensors[1])), options
    ),
)
