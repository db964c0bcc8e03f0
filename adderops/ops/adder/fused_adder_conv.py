"""Adder convolution with a norm, a residual and an activation after it, as one operator.

    out = activation((bias - sum(abs(x - w))) * scale + shift + residual)

The result has the input's dtype. Derivatives recompute it from the plain operator.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adderops import backends
from adderops.backends.interface import FusedAdderConvKernels
from adderops.backends.reference.batch_norm import ACTIVATE, CHAIN
from adderops.ops import layout
from adderops.ops.adder import adder_conv, adder_derivatives
from adderops.ops.adder.conv_batching import MAPS, PARAMETER, mapped
from adderops.ops.adder.conv_shapes import flops, geometry_of
from adderops.ops.arguments import check_activation, check_tensor
from adderops.ops.prepared import Implementation, Launch, Tensors, all_dense
from adderops.ops.registration import Gradients, Operator

_PIXELS = (0, 2, 3)


class Options(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    sign_input_grad: bool
    sign_weight_grad: bool
    backend: str | None
    activation: str


def _allocate(tensors: Tensors, options: Options) -> Tensors:
    input, weight, bias, scale, shift, residual = tensors
    check_activation(options.activation)
    shape = adder_conv.check(input, weight, options)
    for name, tensor in (("bias", bias), ("scale", scale), ("shift", shift)):
        check_tensor(name, tensor, shape[1:2], weight.dtype, weight.device)
    check_tensor("residual", residual, shape, input.dtype, input.device)
    return (layout.new_maps(input, shape, adder_conv.output_format(input, weight)),)


def arrange(tensors: Tensors, results: Tensors) -> Tensors:
    """For operands that end with a residual."""
    (*operands, residual), (output,) = tensors, results
    return *all_dense(operands, results), layout.with_strides_of(residual, output)


def _bind(tensors: Tensors, _results: Tensors, options: Options) -> Launch:
    backend = backends.select(options.backend, tensors[0].device, tensors[0].dtype)
    kernels: FusedAdderConvKernels = backends.kernels(backend, "fused_adder_conv")
    geometry = geometry_of(options)

    def launch(*tensors: Any) -> None:
        input, weight, bias, scale, shift, residual, out = tensors
        kernels.forward(input, weight, bias, scale, shift, residual, options.activation, geometry, out)

    return launch


def _stages(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    """The values before the scale and before the activation, in the weight's dtype."""
    input, weight, bias, scale, shift, residual = tensors
    unfused = *geometry_of(options), options.sign_input_grad, options.sign_weight_grad, options.backend
    centred = adder_conv.forward((input, weight, bias), unfused)
    normed = centred * scale[:, None, None] + shift[:, None, None]
    return centred, normed if residual is None else normed + residual


def _composed(tensors: Tensors, options: Options) -> Tensor:
    return ACTIVATE[options.activation](_stages(tensors, options)[1]).to(tensors[0].dtype)


def _backward(grad: Tensor, saved: Sequence[Tensor], options: Options, needs: Sequence[bool]) -> Gradients:
    input, weight, _, scale, _, _ = saved
    *_, needs_scale, needs_shift, needs_residual = needs
    centred, total = _stages(saved, options)
    grad = CHAIN[options.activation](grad.to(total.dtype), total)
    return (
        *adder_conv.gradients(grad * scale[:, None, None], (input, weight), options, needs),
        (grad * centred).sum(_PIXELS) if needs_scale else None,
        grad.sum(_PIXELS) if needs_shift else None,
        grad.to(input.dtype) if needs_residual else None,
    )


def _tangent(tensors: Tensors, tangents: Tensors, options: Options) -> Tensor:
    centred, total = _stages(tensors, options)
    of_scale, of_shift, of_residual = tangents[3:]
    change = torch.zeros_like(total)
    if any(each is not None for each in tangents[:3]):
        of_centred = adder_derivatives.output_tangent(tensors[:3], tangents[:3], options)
        change = change + of_centred * tensors[3][:, None, None]
    if of_scale is not None:
        change = change + centred * of_scale[:, None, None]
    if of_shift is not None:
        change = change + of_shift[:, None, None]
    if of_residual is not None:
        change = change + of_residual
    return CHAIN[options.activation](change, total).to(tensors[0].dtype)


forward: Operator = Operator(
    "fused_adder_conv2d(Tensor input, Tensor weight, Tensor bias, Tensor scale, Tensor shift, "
    "Tensor? residual, int[2] stride, int[4] padding, int[2] dilation, int groups, "
    "bool sign_input_grad, bool sign_weight_grad, str? backend, str activation) -> Tensor",
    Implementation(Options, _allocate, _bind, arrange),
    backward=_backward,
    tangent=_tangent,
    vmap=lambda *call: mapped(forward, (MAPS, *[PARAMETER] * 4, MAPS), MAPS, *call),
    flops=lambda shapes, output: flops(output, shapes[1]),
    portable=_composed,
)
