"""The adder convolution operator, its two gradient operators, and the distance that `l1_distance` runs on.

Padding is (top, left, bottom, right). `backend` is the name that the user chose, if any; it travels as an
argument so that it reaches a backward pass that runs later, on another thread or in a compiled graph.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adderops import backends
from adderops.backends.interface import AdderConvKernels, ConvGeometry, Launch
from adderops.backends.reference.adder_terms import INPUT, WEIGHT
from adderops.ops import adder_derivatives, adder_portable, layout
from adderops.ops.conv_batching import MAPS, PARAMETER, mapped
from adderops.ops.conv_shapes import GEOMETRY, flops, output_shape
from adderops.ops.dispatch import Operator, is_plain

HALF = (torch.float16, torch.bfloat16)
GRADIENTS = "input_grad", "weight_grad"  # the kernels' names


class Plan(NamedTuple):
    geometry: ConvGeometry
    shape: tuple[int, ...]  # of the output
    strides: tuple[int, ...]


# A shape, strides, a dtype and a device: all that the checks read, in a form that can be hashed.
Description = tuple[tuple[int, ...], tuple[int, ...], torch.dtype, torch.device]


def describe(tensor: Tensor) -> Description:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _output_format(input: Description, weight: Description) -> torch.memory_format:
    """As in torch, the output is channels-last if either operand is."""
    either = layout.is_channels_last(*input[:2]) or layout.is_channels_last(*weight[:2])
    return torch.channels_last if either else torch.contiguous_format


def plan_call(
    input: Description, weight: Description, name: str, other: Description | None, options: Sequence[Any]
) -> Plan:
    """Checks a call, whose third tensor is a "bias" or a "gradient"."""
    geometry = ConvGeometry(*options[:4])
    shape = _, channels, height, width = output_shape(input[0], weight[0], geometry)
    dtype, device = weight[2:]
    if dtype in HALF:
        raise RuntimeError(
            f"adder weights cannot be {dtype}: raw adder outputs lie far from zero and vary little, "
            "so 16 bits erase them. Train with centred=True, or keep the parameters in float32 and use "
            "torch.autocast, or for inference adderops.fuse(model).to(dtype), which serves each adder layer "
            "that it merges with a BatchNorm. Quantize before narrowing, too"
        )
    if dtype not in (torch.float32, torch.float64):
        raise RuntimeError(f"adder weights must be float32 or float64, got {dtype}")
    if input[2] != dtype and not (input[2] in HALF and dtype == torch.float32):
        raise RuntimeError(f"the input is {input[2]} but the weight is {dtype}")
    if input[3] != device:
        raise RuntimeError(f"the input is on {input[3]} but the weight is on {device}")
    if other is not None:
        expected = shape[1:2] if name == "bias" else shape
        if tuple(other[0]) != expected:
            raise RuntimeError(f"expected a {name} of shape {expected}, got {tuple(other[0])}")
        if other[2:] != (dtype, device):
            raise RuntimeError(
                f"the {name} is {other[2]} on {other[3]} but the weight is {dtype} on {device}"
            )
    if _output_format(input, weight) == torch.channels_last:
        return Plan(geometry, shape, (height * width * channels, 1, width * channels, channels))
    return Plan(geometry, shape, (channels * height * width, height * width, width, 1))


@functools.lru_cache(maxsize=4096)  # sized to several large networks at several batch sizes
def prepare(
    kernel: str,
    input: Description,
    weight: Description,
    operand: Any,
    geometry: tuple[Any, ...],
    sign: bool,
    backend: str | None,
) -> tuple[Plan, Launch]:
    """Checks a call on dense tensors, and finds what runs it. The operand is a bias, a gradient or None."""
    of_output = kernel in GRADIENTS
    plan = plan_call(input, weight, "gradient" if of_output else "bias", operand, geometry)
    if not plan.shape[0]:
        return plan, _zero
    kernels = backends.kernels(backends.select(backend, input[3], input[2]), "adder_conv")
    layouts = input[:2], weight[:2], operand[:2] if of_output else plan[1:]
    bound = hasattr(kernels, "bind") and kernels.bind(kernel, layouts, input[2], plan.geometry, sign)
    return plan, bound or Unbound(kernels, kernel, plan.geometry, sign)


def _zero(_input: Tensor, _weight: Tensor, _operand: Tensor | None, out: Tensor) -> None:
    out.zero_()


@dataclasses.dataclass(frozen=True)
class Unbound:
    """A launch that reads its tensors' shapes, which must therefore be 4-D."""

    kernels: AdderConvKernels
    kernel: str
    geometry: ConvGeometry
    sign: bool

    def __call__(self, input: Tensor, weight: Tensor, operand: Tensor | None, out: Tensor) -> None:
        kernels, kernel, geometry = self.kernels, self.kernel, self.geometry
        if kernel == "forward":
            kernels.forward(input, weight, operand, geometry, out)
        elif kernel in GRADIENTS:
            getattr(kernels, kernel)(operand, input, weight, geometry, self.sign, out)
        elif hasattr(kernels, "distance"):
            kernels.distance(input, weight, geometry, out)
        else:
            kernels.forward(input, weight, None, geometry, out)
            out.abs_()  # negating could give -0.0


def check(tensors: Sequence[Any], options: tuple[Any, ...]) -> Plan:
    input, weight, bias = tensors
    return plan_call(
        describe(input), describe(weight), "bias", None if bias is None else describe(bias), options
    )


def _forward(kernel: str, tracing: bool, tensors: Sequence[Any], options: tuple[Any, ...]) -> Tensor:
    input, weight, bias = tensors
    if tracing:  # symbolic sizes cannot be hashed
        plan = check(tensors, options)
        return weight.new_empty_strided(plan.shape, plan.strides)
    input, weight, bias = (
        layout.dense(input),
        layout.dense(weight),
        None if bias is None else bias.contiguous(),
    )
    described = describe(input), describe(weight), None if bias is None else describe(bias)
    plan, launch = prepare(kernel, *described, options[:4], False, options[6] or backends.requested())
    output = weight.new_empty_strided(plan.shape, plan.strides)
    launch(input, weight, bias, output)
    return output


compute = functools.partial(_forward, "forward")


def _gradient(side: int, tracing: bool, tensors: Sequence[Tensor], options: tuple[Any, ...]) -> Tensor:
    grad, input, weight = map(layout.dense, tensors)
    result = torch.empty_like(weight if side == WEIGHT else input)
    if tracing:
        plan_call(describe(input), describe(weight), "gradient", describe(grad), options)
    else:
        described, backend = (
            (describe(input), describe(weight), describe(grad)),
            options[5] or backends.requested(),
        )
        prepare(GRADIENTS[side], *described, options[:4], options[4], backend)[1](input, weight, grad, result)
    return result


def bias_grad(grad: Tensor) -> Tensor:
    return grad.sum((0, 2, 3))


def dense_gradient(grad: Tensor, saved: Sequence[Tensor]) -> Tensor:
    """One copy serves both gradients. Under vmap a tensor's layout cannot be asked."""
    if is_plain((grad,)) and not layout.is_dense(grad):
        return grad.contiguous(memory_format=_output_format(*map(describe, saved)))
    return grad


def backward(
    grad: Tensor, saved: Sequence[Tensor], options: tuple[Any, ...], needs: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    *geometry, sign_input_grad, sign_weight_grad, backend = options
    grad = dense_gradient(grad, saved)
    tensors = grad, *saved
    return (
        input_grad(tensors, (*geometry, sign_input_grad, backend)) if needs[0] else None,
        weight_grad(tensors, (*geometry, sign_weight_grad, backend)) if needs[1] else None,
        bias_grad(grad) if needs[2] else None,
    )


def negated(
    rule: Callable[..., tuple[Tensor | None, ...]], grad: Tensor, saved: Sequence[Tensor], *rest: Any
) -> tuple[Tensor | None, ...]:
    """The negatives of `rule(grad, saved, *rest)`. It is linear, so whichever side is smaller is negated."""
    if is_plain((grad,)) and grad.numel() < saved[0].numel() + saved[1].numel():
        return rule(-grad, saved, *rest)
    return tuple(None if each is None else each.neg_() for each in rule(grad, saved, *rest))


def portable(tensors: Sequence[Any], options: tuple[Any, ...]) -> Tensor:
    input, weight, bias = tensors
    distance = adder_portable.distances(input, weight, ConvGeometry(*options[:4]))
    return -distance if bias is None else bias[:, None, None] - distance


SIGNATURE = (
    f"(Tensor input, Tensor weight, Tensor? bias, {GEOMETRY}, "
    "bool sign_input_grad, bool sign_weight_grad, str? backend) -> Tensor"
)

forward: Operator = Operator(
    f"adder_conv2d{SIGNATURE}",
    compute=compute,
    backward=backward,
    saved=2,
    tangent=adder_derivatives.output_tangent,
    vmap=lambda *call: mapped(forward, (MAPS, PARAMETER, PARAMETER), MAPS, *call),
    flops=lambda shapes, output: flops(output, shapes[1]),
    portable=portable,
)


def _distance(tracing: bool, tensors: Sequence[Any], options: tuple[Any, ...]) -> Tensor:
    if tensors[2] is not None:
        raise RuntimeError("a distance takes no bias")
    return _forward("distance", tracing, tensors, options)


# The forward operator's negative, in the direct form. As an operator of its own it changes signs in place,
# where `-output` would copy both the output and its gradient.
distance: Operator = Operator(
    f"window_distance{SIGNATURE}",
    compute=_distance,
    backward=functools.partial(negated, backward),
    saved=2,
    tangent=lambda *call: -adder_derivatives.output_tangent(*call),
    vmap=lambda *call: mapped(distance, (MAPS, PARAMETER, PARAMETER), MAPS, *call),
    flops=lambda shapes, output: flops(output, shapes[1]),
    portable=lambda *call: portable(*call).abs(),
)


def _gradient_operator(name: str, side: int) -> Operator:
    operator: Operator = Operator(
        f"{name}(Tensor grad, Tensor input, Tensor weight, {GEOMETRY}, bool sign, str? backend) -> Tensor",
        compute=functools.partial(_gradient, side),
        backward=functools.partial(adder_derivatives.gradient_backward, side),
        saved=3,
        tangent=functools.partial(adder_derivatives.gradient_tangent, side),
        vmap=lambda *call: mapped(operator, (MAPS, MAPS, PARAMETER), (MAPS, PARAMETER)[side], *call),
        flops=lambda shapes, _: flops(shapes[0], shapes[2]),
    )
    return operator


input_grad = _gradient_operator("adder_conv2d_input_grad", INPUT)
weight_grad = _gradient_operator("adder_conv2d_weight_grad", WEIGHT)

# As torch.ops has them, with flat arguments.
adder_conv2d = forward.overload
adder_conv2d_input_grad = input_grad.overload
adder_conv2d_weight_grad = weight_grad.overload
