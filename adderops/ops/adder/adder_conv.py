"""The adder convolution operator, its two gradient operators, and the distance that `l1_distance` runs on.

Padding is (top, left, bottom, right). `backend` is the name that the user chose, if any; it travels as an
argument so that it reaches a backward pass that runs later, on another thread or in a compiled graph.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adderops import backends
from adderops.backends.interface import ConvGeometry
from adderops.backends.reference.adder_terms import INPUT, WEIGHT
from adderops.ops import layout
from adderops.ops.adder import adder_derivatives, adder_portable
from adderops.ops.adder.conv_batching import MAPS, PARAMETER, mapped
from adderops.ops.adder.conv_shapes import GEOMETRY, flops, geometry_of, output_shape
from adderops.ops.dispatch import is_plain
from adderops.ops.prepared import Implementation, Launch, Tensors
from adderops.ops.registration import Gradients, Operator

HALF = (torch.float16, torch.bfloat16)


class Options(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    sign_input_grad: bool
    sign_weight_grad: bool
    backend: str | None


class GradientOptions(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    sign: bool
    backend: str | None


def output_format(input: Tensor, weight: Tensor) -> torch.memory_format:
    """As in torch, the output is channels-last if either operand is."""
    own = layout.memory_format(input)
    return own if own == torch.channels_last else layout.memory_format(weight)


def check(input: Tensor, weight: Tensor, options: Any) -> tuple[int, ...]:
    """Checks the two operands, and returns the output's shape."""
    shape, dtype = output_shape(input.shape, weight.shape, geometry_of(options)), weight.dtype
    if dtype in HALF:
        raise RuntimeError(
            f"adder weights cannot be {dtype}: raw adder outputs lie far from zero and vary little, "
            "so 16 bits erase them. Train with centred=True, or keep the parameters in float32 and use "
            "torch.autocast, or for inference adderops.fuse(model).to(dtype), which serves each adder layer "
            "that it merges with a BatchNorm. Quantize before narrowing, too"
        )
    if dtype not in (torch.float32, torch.float64):
        raise RuntimeError(f"adder weights must be float32 or float64, got {dtype}")
    if input.dtype != dtype and not (input.dtype in HALF and dtype == torch.float32):
        raise RuntimeError(f"the input is {input.dtype} but the weight is {dtype}")
    if input.device != weight.device:
        raise RuntimeError(f"the input is on {input.device} but the weight is on {weight.device}")
    return shape


def check_beside_weight(name: str, tensor: Tensor | None, shape: tuple[int, ...], weight: Tensor) -> None:
    if tensor is not None and tuple(tensor.shape) != shape:
        raise RuntimeError(f"expected a {name} of shape {shape}, got {tuple(tensor.shape)}")
    if tensor is not None and (tensor.dtype, tensor.device) != (weight.dtype, weight.device):
        raise RuntimeError(
            f"the {name} is {tensor.dtype} on {tensor.device} "
            f"but the weight is {weight.dtype} on {weight.device}"
        )


def allocate(tensors: Tensors, options: Options) -> Tensors:
    input, weight, bias = tensors
    shape = check(input, weight, options)
    check_beside_weight("bias", bias, shape[1:2], weight)
    return (layout.new_maps(weight, shape, output_format(input, weight)),)


def _allocate_distance(tensors: Tensors, options: Options) -> Tensors:
    _, _, bias = tensors
    if bias is not None:
        raise RuntimeError("a distance takes no bias")
    return allocate(tensors, options)


def _allocate_gradient(side: int, tensors: Tensors, options: GradientOptions) -> Tensors:
    grad, input, weight = tensors
    check_beside_weight("gradient", grad, check(input, weight, options), weight)
    return (layout.empty_like_dense(weight if side == WEIGHT else input),)


def _launch(kernel: str, input: Tensor, weight: Tensor, output: Tensor, options: Any, sign: bool) -> Launch:
    """Takes the input, the weight, the bias or the output's gradient, and the tensor to fill."""
    kernels = backends.kernels(backends.select(options.backend, input.device, input.dtype), "adder_conv")
    layouts = tuple((each.shape, each.stride()) for each in (input, weight, output))
    geometry = geometry_of(options)
    bound = hasattr(kernels, "bind") and kernels.bind(kernel, layouts, input.dtype, geometry, sign)
    return bound or functools.partial(_call_kernel, kernels, kernel, geometry, sign)


def _call_kernel(kernels: Any, kernel: str, geometry: ConvGeometry, sign: bool, *tensors: Any) -> None:
    input, weight, operand, out = tensors
    if kernel == "forward":
        kernels.forward(input, weight, operand, geometry, out)
    elif kernel != "distance":
        getattr(kernels, kernel)(operand, input, weight, geometry, sign, out)
    elif hasattr(kernels, "distance"):
        kernels.distance(input, weight, geometry, out)
    else:
        kernels.forward(input, weight, None, geometry, out)
        out.abs_()  # negating could give -0.0


def bind(tensors: Tensors, results: Tensors, options: Options, kernel: str = "forward") -> Launch:
    (input, weight, _), (output,) = tensors, results
    return _launch(kernel, input, weight, output, options, sign=False)


def _bind_gradient(kernel: str, tensors: Tensors, _results: Tensors, options: GradientOptions) -> Launch:
    grad, input, weight = tensors
    launch = _launch(kernel, input, weight, grad, options, options.sign)
    return lambda grad, input, weight, out: launch(input, weight, grad, out)


def gradients(grad: Tensor, saved: Sequence[Tensor], options: Any, needs: Sequence[bool]) -> Gradients:
    """Of the input, the weight and the bias, from the saved input and weight."""
    call: Any = Operator.__call__
    if is_plain((grad, *saved)):  # asked once for both gradients, which also share any copy
        call = Operator.run
        grad = grad if layout.is_dense(grad) else grad.contiguous(memory_format=output_format(*saved))
    tensors, geometry = (grad, *saved), (options.stride, options.padding, options.dilation, options.groups)
    return (
        call(input_grad, tensors, (*geometry, options.sign_input_grad, options.backend))
        if needs[0]
        else None,
        call(weight_grad, tensors, (*geometry, options.sign_weight_grad, options.backend))
        if needs[1]
        else None,
        grad.sum((0, 2, 3)) if needs[2] else None,
    )


def _distance_gradients(
    grad: Tensor, saved: Sequence[Tensor], options: Options, needs: Sequence[bool]
) -> Gradients:
    """The negatives of `gradients`. That is linear, so whichever side is smaller is negated."""
    input, weight = saved
    if is_plain((grad,)) and grad.numel() < input.numel() + weight.numel():
        return gradients(-grad, saved, options, needs)
    return [None if each is None else each.neg_() for each in gradients(grad, saved, options, needs)]


def portable(tensors: Tensors, options: Options) -> Tensor:
    input, weight, bias = tensors
    distance = adder_portable.distances(input, weight, geometry_of(options))
    return -distance if bias is None else bias[:, None, None] - distance


def convolution_operator(name: str, implementation: Implementation, **rules: Any) -> Operator:
    """An operator from an input, a weight and a bias to maps: the raw form, the centred one or a distance."""
    operator: Operator = Operator(
        f"{name}(Tensor input, Tensor weight, Tensor? bias, {GEOMETRY}, "
        "bool sign_input_grad, bool sign_weight_grad, str? backend) -> Tensor",
        implementation,
        save=lambda tensors, *_: tensors[:2],
        vmap=lambda *call: mapped(operator, (MAPS, PARAMETER, PARAMETER), MAPS, *call),
        flops=lambda shapes, output: flops(output, shapes[1]),
        **rules,
    )
    return operator


def _gradient_operator(kernel: str, side: int) -> Operator:
    operator: Operator = Operator(
        f"adder_conv2d_{kernel}(Tensor grad, Tensor input, Tensor weight, {GEOMETRY}, "
        "bool sign, str? backend) -> Tensor",
        Implementation(
            GradientOptions,
            functools.partial(_allocate_gradient, side),
            functools.partial(_bind_gradient, kernel),
        ),
        backward=functools.partial(adder_derivatives.gradient_backward, side),
        tangent=functools.partial(adder_derivatives.gradient_tangent, side),
        vmap=lambda *call: mapped(operator, (MAPS, MAPS, PARAMETER), (MAPS, PARAMETER)[side], *call),
        flops=lambda shapes, _: flops(shapes[0], shapes[2]),
    )
    return operator


forward = convolution_operator(
    "adder_conv2d",
    Implementation(Options, allocate, bind),
    backward=gradients,
    tangent=adder_derivatives.output_tangent,
    portable=portable,
)
# The forward operator's negative, in the direct form. As an operator of its own it changes signs in place,
# where `-output` would copy both the output and its gradient.
distance = convolution_operator(
    "window_distance",
    Implementation(Options, _allocate_distance, functools.partial(bind, kernel="distance")),
    backward=_distance_gradients,
    tangent=lambda *call: -adder_derivatives.output_tangent(*call),
    portable=lambda *call: portable(*call).abs(),
)
input_grad = _gradient_operator("input_grad", INPUT)
weight_grad = _gradient_operator("weight_grad", WEIGHT)
