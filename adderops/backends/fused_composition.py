"""Fused adder convolution for a backend without a kernel for it: its plain kernel, then torch's operators."""

import torch
from torch import Tensor

from adderops.backends.interface import AdderConvKernels, ConvGeometry
from adderops.backends.reference.batch_norm import ACTIVATE


class FusedComposition:
    def __init__(self, kernels: AdderConvKernels) -> None:
        self._kernels = kernels

    def forward(
        self,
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
        wide = out if out.dtype == weight.dtype else torch.empty_like(out, dtype=weight.dtype)
        self._kernels.forward(input, weight, bias, geometry, wide)
        torch.addcmul(shift.view(-1, 1, 1), wide, scale.view(-1, 1, 1), out=wide)
        if residual is not None:
            wide += residual
        if activation != "identity":
            ACTIVATE[activation](wide, inplace=True)  # type: ignore[call-arg]
        if wide is not out:
            out.copy_(wide)
