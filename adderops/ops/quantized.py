"""The quantized adder convolution operator. backends/quantized_interface.py defines what it computes."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from adderops import backends
from adderops.backends.ghost_interface import ACTIVATIONS
from adderops.backends.interface import ConvGeometry
from adderops.backends.quantized_interface import MAX_WINDOW, QuantizedKernels
from adderops.backends.reference import quantized as reference
from adderops.ops import adder_conv, adder_portable
from adderops.ops.adder_conv import Plan, describe
from adderops.ops.conv_batching import MAPS, PARAMETER, mapped
from adderops.ops.dispatch import Operator
from adderops.ops.fused_calls import Repeat, runner

_INPUTS = (torch.float32, torch.float64, *adder_conv.HALF)


def plan(described: Sequence[Any], options: tuple[Any, ...]) -> Plan:
    """Checks a call from its tensors' descriptions."""
    input, weight, grid, bias, scale, shift, residual = described
    if options[4] not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}, got {options[4]!r}")
    if input[2] not in _INPUTS:
        raise RuntimeError(
            f"a quantized layer takes floating-point input and rounds it itself, got {input[2]}"
        )
    if weight[2] != torch.uint8:
        raise RuntimeError(f"quantized weights must be torch.uint8, got {weight[2]}")
    if not (bias and scale and shift) and (bias or scale or shift or residual or options[4] != "identity"):
        raise RuntimeError(
            "a bias, a scale and a shift come together, and a residual or activation needs them"
        )
    as_float: list[Any] = [(*each[:2], torch.float32, each[3]) for each in (input, weight)]
    result = adder_conv.plan_call(as_float[0], as_float[1], "bias", bias, options)
    if math.prod(weight[0][1:]) > MAX_WINDOW:
        raise RuntimeError(f"a filter of shape {tuple(weight[0][1:])} could overflow its 32-bit sum")
    for name, found, shape, dtype in (
        ("grid", grid, (3,), torch.float32),
        ("scale", scale, result.shape[1:2], torch.float32),
        ("shift", shift, result.shape[1:2], torch.float32),
        ("residual", residual, result.shape, input[2]),
    ):
        if found is not None and (tuple(found[0]), *found[2:]) != (shape, dtype, input[3]):
            raise RuntimeError(
                f"expected a {name} of shape {shape} and {dtype} on {input[3]}, "
                f"got {tuple(found[0])} and {found[2]} on {found[3]}"
            )
    return result


_cached_plan = functools.lru_cache(maxsize=4096)(plan)


def _prepare(tracing: bool, tensors: Sequence[Any], options: tuple[Any, ...]) -> Repeat:
    """Checks a call, and returns what runs it on any input and residual of the same description."""
    input, scale, residual = tensors[0], tensors[4], tensors[6]
    if input.dtype == torch.float64 and (residual is None or residual.dtype == input.dtype):
        narrow = _prepare(tracing, (_narrowed(input), *tensors[1:6], _narrowed(residual)), options)
        dtype = torch.int32 if scale is None else torch.float64
        return lambda *maps: narrow(*map(_narrowed, maps)).to(dtype)
    described = tuple([None if each is None else describe(each) for each in tensors])
    checked = (plan if tracing else _cached_plan)(described, options)
    dtype = torch.int32 if scale is None else input.dtype
    if tracing or not checked.shape[0]:
        return lambda input, _: input.new_empty_strided(checked.shape, checked.strides, dtype=dtype)
    kernels: QuantizedKernels = backends.kernels(
        backends.select(options[5], input.device, input.dtype), "quantized"
    )

    def launch(*call: Any) -> None:
        input, weight, grid = call[:3]
        kernels.forward(input, weight, grid, None if scale is None else call[3:6], *call[6:])

    return runner(kernels, launch, tensors, options[4], checked, dtype)


def repeater(tensors: Sequence[Any], options: tuple[Any, ...]) -> Repeat:
    """`forward` without its checks, for plain tensors that need no gradient."""
    return _prepare(False, tensors, options)


def _narrowed(maps: Tensor | None) -> Any:
    return None if maps is None else maps.float()


def _no_derivative(*_: Any) -> NoReturn:
    raise RuntimeError("quantized layers have no derivatives: use the model that was given to quantize")


def _vmap(size: int, dims: Sequence[int | None], tensors: Sequence[Any], options: tuple[Any, ...]) -> Tensor:
    if any(dim is not None for dim in dims[1:6]):
        raise RuntimeError("vmap can map a quantized layer's input and residual, but not its state")
    return mapped(forward, (MAPS, *[PARAMETER] * 5, MAPS), MAPS, size, dims, tensors, options)


def _portable(tensors: Sequence[Any], options: tuple[Any, ...]) -> Tensor:
    """In float32, which is exact for sums below 2**24."""
    input, weight, grid, *affine, residual = tensors
    levels, geometry = reference.padded_levels(input, grid, ConvGeometry(*options[:4]))
    sums = adder_portable.distances(levels, weight.float(), geometry)
    if affine[0] is None:
        return sums.int()
    return reference.finish(sums, grid, affine, residual, options[4]).to(input.dtype)


forward: Operator = Operator(
    "quantized_adder_conv2d(Tensor input, Tensor weight, Tensor grid, Tensor? bias, Tensor? scale, "
    f"Tensor? shift, Tensor? residual, {adder_conv.GEOMETRY}, str activation, str? backend) -> Tensor",
    compute=lambda tracing, tensors, options: _prepare(tracing, tensors, options)(tensors[0], tensors[6]),
    backward=_no_derivative,
    saved=0,
    tangent=_no_derivative,
    vmap=_vmap,
    flops=lambda shapes, output: adder_conv.flops(output, shapes[1]),
    portable=_portable,
)
