"""The fused adder layer through csrc/cpu, which computes in the weight's dtype."""

import torch
from torch import Tensor

from adderops.backends import cpu, native
from adderops.backends.interface import ConvGeometry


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
        input, result = input.to(weight.dtype), torch.empty_like(out, dtype=weight.dtype)
        residual = None if residual is None else residual.to(weight.dtype)
    params = native.conv_params(input, weight, result, geometry, activation=activation)
    cpu.call(
        "adderops_fused_adder_conv_forward", params, (input, weight, bias, result, scale, shift, residual)
    )
    if result is not out:
        out.copy_(result)
