"""The quantized adder convolution operator. backends/quantized_interface.py defines what it computes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from adderops import backends
from adderops.backends.quantized_interface import MAX_WINDOW, QuantizedKernels
from adderops.backends.reference import quantized as reference
from adderops.ops import layout
from adderops.ops.adder import adder_conv, adder_portable, fused_adder_conv
from adderops.ops.adder.conv_batching import MAPS, PARAMETER, mapped
from adderops.ops.adder.conv_shapes import GEOMETRY, flops, geometry_of, output_shape
from adderops.ops.arguments import check_activation, check_tensor
from adderops.ops.prepared import Implementation, Launch, Tensors
from adderops.ops.registration import Operator

_INPUTS = (torch.float32, torch.float64, *adder_conv.HALF)


class Options(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    activation: str
    backend: str | None


def _allocate(tensors: Tensors, options: Options) -> Tensors:
    input, weight, grid, bias, scale, shift, residual = tensors
    check_activation(options.activation)
    if input.dtype not in _INPUTS:
        raise RuntimeError(
            f"a quantized layer takes floating-point input and rounds it itself, got {input.dtype}"
        )
    if weight.dtype != torch.uint8:
        raise RuntimeError(f"quantized weights must be torch.uint8, got {weight.dtype}")
    affine = [each is not None for each in (bias, scale, shift)]
    if not all(affine) and (any(affine) or residual is not None or options.activation != "identity"):
        raise RuntimeError(
            "a bias, a scale and a shift come together, and a residual or activation needs them"
        )
    shape = output_shape(input.shape, weight.shape, geometry_of(options))
    if input.device != weight.device:
        raise RuntimeError(f"the input is on {input.device} but the weight is on {weight.device}")
    if math.prod(weight.shape[1:]) > MAX_WINDOW:
        raise RuntimeError(f"a filter of shape {tuple(weight.shape[1:])} could overflow its 32-bit sum")
    check_tensor("grid", grid, (3,), torch.float32, input.device)
    for name, tensor in (("bias", bias), ("scale", scale), ("shift", shift)):
        check_tensor(name, tensor, shape[1:2], torch.float32, input.device)
    check_tensor("residual", residual, shape, input.dtype, input.device)
    dtype = torch.int32 if scale is None else input.dtype
    return (layout.new_maps(input, shape, adder_conv.output_format(input, weight), dtype),)


def _bind(tensors: Tensors, _results: Tensors, options: Options) -> Launch:
    backend = backends.select(options.backend, tensors[0].device, _narrowed(tensors[0]).dtype)
    kernels: QuantizedKernels = backends.kernels(backend, "quantized")
    geometry = geometry_of(options)

    def launch(input: Tensor, weight: Tensor, grid: Tensor, *rest: Any) -> None:
        bias, scale, shift, residual, out = rest
        input, residual, result = _narrowed(input), _narrowed(residual), _narrowed(out)
        affine = None if scale is None else (bias, scale, shift)
        kernels.forward(input, weight, grid, affine, residual, options.activation, geometry, result)
        if result is not out:
            out.copy_(result)

    return launch


def _narrowed(maps: Any) -> Any:
    """The operator is defined in float32, and its kernels take no float64."""
    return maps.float() if maps is not None and maps.dtype == torch.float64 else maps


def _no_derivative(*_: Any) -> NoReturn:
    raise RuntimeError("quantized layers have no derivatives: use the model that was given to quantize")


def _vmap(size: int, dims: Sequence[int | None], tensors: Tensors, options: Options) -> Tensor:
    if any(dim is not None for dim in dims[1:6]):
        raise RuntimeError("vmap can map a quantized layer's input and residual, but not its state")
    return mapped(forward, (MAPS, *[PARAMETER] * 5, MAPS), MAPS, size, dims, tensors, options)


def _portable(tensors: Tensors, options: Options) -> Tensor:
    """In float32, which is exact for sums below 2**24."""
    input, weight, grid, *affine, residual = tensors
    levels, geometry = reference.padded_levels(input, grid, geometry_of(options))
    sums = adder_portable.distances(levels, weight.float(), geometry)
    if affine[0] is None:
        return sums.int()
    return reference.finish(sums, grid, affine, residual, options.activation).to(input.dtype)


forward: Operator = Operator(
    "quantized_adder_conv2d(Tensor input, Tensor weight, Tensor grid, Tensor? bias, Tensor? scale, "
    f"Tensor? shift, Tensor? residual, {GEOMETRY}, str activation, str? backend) -> Tensor",
    Implementation(Options, _allocate, _bind, fused_adder_conv.arrange),
    save=lambda *_: (),
    backward=_no_derivative,
    tangent=_no_derivative,
    vmap=_vmap,
    flops=lambda shapes, output: flops(output, shapes[1]),
    portable=_portable,
)
