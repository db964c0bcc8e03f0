"""Quantized adder convolution as its definition reads, in 32-bit integers."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from adderops.backends.interface import ConvGeometry
from adderops.backends.reference import adder_conv
from adderops.backends.reference.batch_norm import ACTIVATE


def levels(values: Tensor, grid: Tensor) -> Tensor:
    """The level of each value, as float32."""
    unbounded = (values.float() * grid[0]).round() + grid[1]
    return torch.where(unbounded > 0, unbounded, 0).minimum(grid[2])


def padded_levels(input: Tensor, grid: Tensor, geometry: ConvGeometry) -> tuple[Tensor, ConvGeometry]:
    """The levels with their padding, and the geometry that is left."""
    top, left, bottom, right = geometry.padding
    return levels(F.pad(input, (left, right, top, bottom)), grid), geometry._replace(padding=(0, 0, 0, 0))


def finish(
    sums: Tensor, grid: Tensor, affine: Sequence[Tensor], residual: Tensor | None, activation: str
) -> Tensor:
    bias, scale, shift = (each[:, None, None] for each in affine)
    normed = (bias - sums.float() / grid[0]) * scale + shift
    return ACTIVATE[activation](normed if residual is None else normed + residual.float())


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
    zero = levels(grid.new_zeros(()), grid).int()  # levels count from that of the padding, which is then 0
    negated = torch.empty_like(out, dtype=torch.int32)
    adder_conv.forward(levels(input, grid).int() - zero, weight.int() - zero, None, geometry, negated)
    out.copy_(-negated if affine is None else finish(-negated, grid, affine, residual, activation))
