"""The adder convolution operator and its two gradient operators.

Padding is (top, left, bottom, right). `backend` is the name that the user chose, if any; it travels as an
argument so that it reaches a backward pass that runs later, on another thread or in a compiled graph.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from adderops import backends
from adderops.backends.interface import AdderConvKernels, ConvGeometry
from adderops.ops import layout

# Keeps every index that a kernel derives from the geometry far inside 64 bits.
MAX_GEOMETRY = 2**31 - 1

_HALF = (torch.float16, torch.bfloat16)

_GEOMETRY = "int[2] stride, int[4] padding, int[2] dilation, int groups"
_GRADIENT = f"(Tensor grad, Tensor input, Tensor weight, {_GEOMETRY}, bool sign, str? backend) -> Tensor"

_library = torch.library.Library("adderops", "FRAGMENT")
_library.define(
    f"adder_conv2d(Tensor input, Tensor weight, Tensor? bias, {_GEOMETRY}, "
    "bool sign_input_grad, bool sign_weight_grad, str? backend) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_library.define(f"adder_conv2d_input_grad{_GRADIENT}", tags=(torch.Tag.pt2_compliant_tag,))
_library.define(f"adder_conv2d_weight_grad{_GRADIENT}", tags=(torch.Tag.pt2_compliant_tag,))

adder_conv2d = torch.ops.adderops.adder_conv2d.default
adder_conv2d_input_grad = torch.ops.adderops.adder_conv2d_input_grad.default
adder_conv2d_weight_grad = torch.ops.adderops.adder_conv2d_weight_grad.default


def check_geometry(geometry: ConvGeometry) -> None:
    stride, padding, dilation, groups = geometry
    for name, values, count, least in (
        ("stride", stride, 2, 1),
        ("padding", padding, 4, 0),
        ("dilation", dilation, 2, 1),
        ("groups", (groups,), 1, 1),
    ):
        if len(values) != count:
            raise ValueError(f"{name} needs {count} values, got {values}")
        for value in values:
            if not least <= value <= MAX_GEOMETRY:
                raise ValueError(f"{name} must lie between {least} and {MAX_GEOMETRY}, got {value}")


def _output_shape(input: Sequence[int], weight: Sequence[int], geometry: ConvGeometry) -> tuple[int, ...]:
    check_geometry(geometry)
    stride, padding, dilation, groups = geometry
    if len(input) != 4:
        raise RuntimeError(f"expected a 3-D (unbatched) or 4-D input, got shape {tuple(input)}")
    if len(weight) != 4 or any(size == 0 for size in weight):
        raise RuntimeError(f"expected a 4-D weight with no empty dimension, got shape {tuple(weight)}")
    if weight[0] % groups != 0:
        raise RuntimeError(f"the weight's {weight[0]} output channels do not divide into {groups} groups")
    if input[1] != weight[1] * groups:
        raise RuntimeError(
            f"a weight of shape {tuple(weight)} with groups={groups} expects {weight[1] * groups} input "
            f"channels, but the input of shape {tuple(input)} has {input[1]}"
        )
    if input[2] == 0 or input[3] == 0:
        raise RuntimeError(f"only the batch dimension may be empty, got an input of shape {tuple(input)}")
    padded = [input[2 + i] + padding[i] + padding[2 + i] for i in (0, 1)]
    extent = [(weight[2 + i] - 1) * dilation[i] + 1 for i in (0, 1)]
    if padded[0] < extent[0] or padded[1] < extent[1]:
        raise RuntimeError(
            f"the kernel, {tuple(extent)} with its dilation, is larger than the padded input, {tuple(padded)}"
        )
    return input[0], weight[0], *((padded[i] - extent[i]) // stride[i] + 1 for i in (0, 1))


def _output_layout(
    input: Sequence[int],
    input_strides: Sequence[int],
    weight: Sequence[int],
    weight_strides: Sequence[int],
    geometry: ConvGeometry,
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Shape and strides. As in torch, the output is channels-last if either operand is."""
    shape = _, channels, height, width = _output_shape(input, weight, geometry)
    if layout.is_channels_last(input, input_strides) or layout.is_channels_last(weight, weight_strides):
        return shape, (height * width * channels, 1, width * channels, channels)
    return shape, (channels * height * width, height * width, width, 1)


# Symbolic sizes cannot be hashed, so tracing goes around the cache.
_cached_output_layout = functools.lru_cache(maxsize=4096)(_output_layout)


def _check_operands(input: Tensor, weight: Tensor) -> None:
    if weight.dtype in _HALF:
        raise RuntimeError(
            f"adder weights cannot be {weight.dtype}: raw adder outputs lie far from zero and vary little, "
            "so 16 bits erase them. Keep the parameters in float32 and use torch.autocast"
        )
    if weight.dtype not in (torch.float32, torch.float64):
        raise RuntimeError(f"adder weights must be float32 or float64, got {weight.dtype}")
    if input.dtype != weight.dtype and not (input.dtype in _HALF and weight.dtype == torch.float32):
        raise RuntimeError(f"the input is {input.dtype} but the weight is {weight.dtype}")
    if input.device != weight.device:
        raise RuntimeError(f"the input is on {input.device} but the weight is on {weight.device}")


def _check_like_weight(name: str, tensor: Tensor, shape: Sequence[int], weight: Tensor) -> None:
    if tensor.shape != shape:
        raise RuntimeError(f"expected a {name} of shape {tuple(shape)}, got {tuple(tensor.shape)}")
    if tensor.dtype != weight.dtype or tensor.device != weight.device:
        raise RuntimeError(
            f"the {name} is {tensor.dtype} on {tensor.device} but the weight is {weight.dtype} on "
            f"{weight.device}"
        )


def _kernels(backend: str | None, input: Tensor) -> AdderConvKernels:
    return backends.kernels(backends.select(backend, input.device, input.dtype), "adder_conv")


def _forward(
    tracing: bool,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    sign_input_grad: bool,
    sign_weight_grad: bool,
    backend: str | None,
) -> Tensor:
    geometry = ConvGeometry(tuple(stride), tuple(padding), tuple(dilation), groups)
    plan: Callable[..., Any] = _output_layout if tracing else _cached_output_layout
    shape, strides = plan(input.shape, input.stride(), weight.shape, weight.stride(), geometry)
    _check_operands(input, weight)
    if bias is not None:
        _check_like_weight("bias", bias, shape[1:2], weight)
        bias = bias.contiguous()
    output = weight.new_empty_strided(shape, strides)
    if not tracing and shape[0]:
        _kernels(backend, input).forward(
            layout.dense(input), layout.dense(weight), bias, geometry, False, output
        )
    return output


def _gradient(
    tracing: bool,
    of_weight: bool,
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    sign: bool,
    backend: str | None,
) -> Tensor:
    geometry = ConvGeometry(tuple(stride), tuple(padding), tuple(dilation), groups)
    plan: Callable[..., Any] = _output_layout if tracing else _cached_output_layout
    shape, _ = plan(input.shape, input.stride(), weight.shape, weight.stride(), geometry)
    _check_operands(input, weight)
    _check_like_weight("gradient", grad, shape, weight)
    result = layout.empty_like(weight if of_weight else input)
    if tracing:
        return result
    if not shape[0]:
        return result.zero_()
    kernels = _kernels(backend, input)
    kernel = kernels.weight_grad if of_weight else kernels.input_grad
    kernel(layout.dense(grad), layout.dense(input), layout.dense(weight), geometry, sign, result)
    return result


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, weight, _, *ctx.geometry, ctx.sign_input_grad, ctx.sign_weight_grad, ctx.backend = inputs
    ctx.save_for_backward(input, weight)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    operands = layout.dense(grad), *ctx.saved_tensors, *ctx.geometry
    needs_input, needs_weight, needs_bias = ctx.needs_input_grad[:3]
    return (
        adder_conv2d_input_grad(*operands, ctx.sign_input_grad, ctx.backend) if needs_input else None,
        adder_conv2d_weight_grad(*operands, ctx.sign_weight_grad, ctx.backend) if needs_weight else None,
        grad.sum((0, 2, 3)) if needs_bias else None,
        *[None] * 7,
    )


def _register(operator: Any, implementation: Callable[..., Tensor], *arguments: bool) -> None:
    _library.impl(operator, functools.partial(implementation, False, *arguments), "CompositeExplicitAutograd")
    torch.library.register_fake(operator, functools.partial(implementation, True, *arguments), lib=_library)


_register(adder_conv2d, _forward)
_register(adder_conv2d_input_grad, _gradient, False)
_register(adder_conv2d_weight_grad, _gradient, True)
torch.library.register_autograd(adder_conv2d, _backward, setup_context=_save, lib=_library)
