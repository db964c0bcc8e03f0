"""Adder convolution with a norm, a residual and an activation after it, as one operator.

    out = activation((bias - sum(abs(x - w))) * scale + shift + residual)

The result has the input's dtype. Derivatives recompute it from the plain operator, whose options come before
the activation's name.
"""

import functools
import importlib.util
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from adderops import backends
from adderops.backends.fused_composition import FusedComposition
from adderops.backends.ghost_interface import ACTIVATIONS
from adderops.backends.interface import FusedAdderConvKernels
from adderops.backends.reference.ghost import ACTIVATE, CHAIN
from adderops.ops import adder_conv, adder_derivatives
from adderops.ops.adder_conv import Plan, describe
from adderops.ops.conv_batching import MAPS, PARAMETER, mapped
from adderops.ops.dispatch import Operator
from adderops.ops.fused_calls import Repeat, runner

_PIXELS = (0, 2, 3)


def _plan(described: Sequence[Any], options: tuple[Any, ...]) -> Plan:
    input, weight, bias, scale, shift, residual = described
    if options[7] not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}, got {options[7]!r}")
    plan = adder_conv.plan_call(input, weight, "bias", bias, options[:7])
    for name, found, shape, like in (
        ("scale", scale, plan.shape[1:2], weight),
        ("shift", shift, plan.shape[1:2], weight),
        ("residual", residual, plan.shape, input),
    ):
        if found is not None and (tuple(found[0]) != shape or found[2:] != like[2:]):
            raise RuntimeError(
                f"expected a {name} of shape {shape} and {like[2]} on {like[3]}, "
                f"got {tuple(found[0])} and {found[2]} on {found[3]}"
            )
    return plan


_cached_plan = functools.lru_cache(maxsize=4096)(_plan)


@functools.cache
def _kernels(name: str) -> FusedAdderConvKernels:
    if importlib.util.find_spec(f"{backends.__name__}.{name}.fused_adder_conv"):
        return backends.kernels(name, "fused_adder_conv")
    return FusedComposition(backends.kernels(name, "adder_conv"))


def _prepare(tracing: bool, tensors: Sequence[Any], options: tuple[Any, ...]) -> Repeat:
    """Checks a call, and returns what runs it on any input and residual of the same description."""
    input, weight, bias, scale, shift, residual = tensors
    described, added = describe(input), None if residual is None else describe(residual)
    plan = (_plan if tracing else _cached_plan)(
        (described, describe(weight), describe(bias), describe(scale), describe(shift), added), options
    )
    if tracing or not plan.shape[0]:
        return lambda input, _: input.new_empty_strided(plan.shape, plan.strides)
    kernels = _kernels(backends.select(options[6], input.device, input.dtype))
    return runner(kernels, kernels.forward, tensors, options[7], plan, input.dtype)


def repeater(tensors: Sequence[Any], options: tuple[Any, ...]) -> Repeat:
    """`forward` without its checks, for plain tensors that need no gradient.

    It keeps the present storage of the weight, bias, scale and shift, and sees what is written there.
    """
    input, *constants, residual = tensors
    return _prepare(False, (input, *map(Tensor.detach, constants), residual), options)


def _stages(tensors: Sequence[Any], options: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
    """The values before the scale and before the activation, in the weight's dtype."""
    scale, shift, residual = tensors[3:]
    centred = adder_conv.forward(tuple(tensors[:3]), options[:7])
    normed = centred * scale[:, None, None] + shift[:, None, None]
    return centred, normed if residual is None else normed + residual


def _composed(tensors: Sequence[Any], options: tuple[Any, ...]) -> Tensor:
    return ACTIVATE[options[7]](_stages(tensors, options)[1]).to(tensors[0].dtype)


def _backward(
    grad: Tensor, saved: Sequence[Tensor], options: tuple[Any, ...], needs: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    centred, total = _stages(saved, options)
    grad = CHAIN[options[7]](grad.to(total.dtype), total)
    return (
        *adder_conv.backward(grad * saved[3][:, None, None], saved[:2], options[:7], needs),
        (grad * centred).sum(_PIXELS) if needs[3] else None,
        grad.sum(_PIXELS) if needs[4] else None,
        grad.to(saved[0].dtype) if saved[5] is not None and needs[5] else None,
    )


def _tangent(tensors: Sequence[Any], tangents: Sequence[Any], options: tuple[Any, ...]) -> Tensor:
    centred, total = _stages(tensors, options)
    of_scale, of_shift, of_residual = tangents[3:]
    change = torch.zeros_like(total)
    if any(each is not None for each in tangents[:3]):
        of_centred = adder_derivatives.output_tangent(tensors[:3], tangents[:3], options[:7])
        change = change + of_centred * tensors[3][:, None, None]
    if of_scale is not None:
        change = change + centred * of_scale[:, None, None]
    if of_shift is not None:
        change = change + of_shift[:, None, None]
    if of_residual is not None:
        change = change + of_residual
    return CHAIN[options[7]](change, total).to(tensors[0].dtype)


forward: Operator = Operator(
    "fused_adder_conv2d(Tensor input, Tensor weight, Tensor bias, Tensor scale, Tensor shift, "
    "Tensor? residual, int[2] stride, int[4] padding, int[2] dilation, int groups, "
    "bool sign_input_grad, bool sign_weight_grad, str? backend, str activation) -> Tensor",
    compute=lambda tracing, tensors, options: _prepare(tracing, tensors, options)(tensors[0], tensors[5]),
    backward=_backward,
    saved=6,
    tangent=_tangent,
    vmap=lambda *call: mapped(forward, (MAPS, *[PARAMETER] * 4, MAPS), MAPS, *call),
    flops=lambda shapes, output: adder_conv.flops(output, shapes[1]),
    portable=_composed,
)
