"""The fused adder layer through csrc/cpu, which computes in the weight's dtype."""

import torch
from torch import Tensor

from adderops.backends import cpu, native
from adderops.backends.interface import ConvGeometry

_ENTRY = "adderops_fused_adder_conv_forward"


def forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor,
    shift: Tensor,
    residual: Tensor | None,
    activation: str,
    geometry: ConvGeometry,
    out: Tensor,
) -> None:
    result = out
    if input.dtype != weight.dtype:
        input, result = cpu.widened(input, weight.dtype), torch.empty_like(out, dtype=weight.dtype)
        residual = None if residual is None else cpu.widened(residual, weight.dtype)
    params = native.conv_params(input, weight, result, geometry, activation=activation)
    cpu.call(_ENTRY, params, (input, weight, bias, result, scale, shift, residual))
    if result is not out:
        cpu.copy(out, result)
