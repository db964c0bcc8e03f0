"""The integer arithmetic alone, for checking hardware against."""

import torch
from torch import Tensor

from adderops import backends
from adderops.ops.adder import quantized
from adderops.ops.arguments import Size, integer, padding_per_side, per_axis


def integer_sums(
    levels: Tensor,
    weight_levels: Tensor,
    stride: Size = 1,
    padding: str | Size = 0,
    dilation: Size = 1,
    groups: int = 1,
    *,
    zero_point: int = 0,
) -> Tensor:
    """`sum(abs(levels - weight_levels))` over each window, from 4-D uint8 tensors to an int32 one.

    The geometry is that of `torch.nn.functional.conv2d`, and a padded tap holds `zero_point`.
    """
    for name, value in (("levels", levels), ("weight_levels", weight_levels)):
        if not isinstance(value, Tensor) or value.dtype != torch.uint8:
            raise TypeError(
                f"{name} must be a torch.uint8 tensor, got {getattr(value, 'dtype', type(value))}"
            )
        if value.dim() != 4:
            raise RuntimeError(f"expected 4-D {name}, got shape {tuple(value.shape)}")
    stride, dilation = per_axis("stride", stride), per_axis("dilation", dilation)
    padding = padding_per_side(padding, weight_levels.shape[2:], stride, dilation)
    zero_point = integer("zero_point", zero_point) if any(padding) else 0
    if not 0 <= zero_point <= 255:
        raise ValueError(f"padding needs a zero_point between 0 and 255, got {zero_point}")
    grid = torch.tensor([1, zero_point, 255], dtype=torch.float32, device=levels.device)
    options = stride, padding, dilation, integer("groups", groups), "identity", backends.chosen()
    return quantized.forward((levels.float() - zero_point, weight_levels, grid, *[None] * 4), options)
