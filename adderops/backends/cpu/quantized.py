"""Quantized adder convolution through csrc/cpu/quantized, whose maps are float32."""

from collections.abc import Sequence

import torch
from torch import Tensor

from adderops.backends import cpu
from adderops.backends.interface import ConvGeometry
from adderops.backends.native import Conv, conv_params


def forward(
    input: Tensor,
    weight: Tensor,
    grid: Tensor,
    affine: Sequence[Tensor] | None,
    residual: Tensor | None,
    activation: str,
    geometry: ConvGeometry,
    out: Tensor,
) -> None:
    result = out
    if input.dtype != torch.float32:
        input = cpu.widened(input, torch.float32)
        residual = None if residual is None else cpu.widened(residual, torch.float32)
        result = out if affine is None else torch.empty_like(out, dtype=torch.float32)
    params = conv_params(input, weight, result, geometry, activation=activation)
    tensors = _packed(weight, params), grid, *(affine or (None,) * 3), input, residual, result
    cpu.call("adderops_quantized_forward", params, tensors)
    if result is not out:
        cpu.copy(out, result)


def _packed(weight: Tensor, params: Conv) -> Tensor:
    """For one call. A plan keeps its packed weights, and watches their source."""
    size = weight.new_empty((), dtype=torch.int64)
    cpu.call("adderops_quantized_pack", params, (None, None, size))
    result = weight.new_empty(int(size))
    cpu.call("adderops_quantized_pack", params, (weight, result, None))
    return result
