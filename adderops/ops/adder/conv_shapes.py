"""What a convolution's arguments must satisfy, and the shape of its output."""

import math
from collections.abc import Sequence
from typing import Any

from torch import SymInt

from adderops.backends.interface import ConvGeometry

# Keeps every index that a kernel derives from the geometry far inside 64 bits.
MAX_GEOMETRY = 2**31 - 1

# In an operator's schema. The groups are symbolic, since a batched distance has one for each entry.
GEOMETRY = "int[2] stride, int[4] padding, int[2] dilation, SymInt groups"


def geometry_of(options: Any) -> ConvGeometry:
    return ConvGeometry(options.stride, options.padding, options.dilation, options.groups)


def check_geometry(geometry: ConvGeometry, axes: int = 2) -> None:
    stride, padding, dilation, groups = geometry
    for name, values, count, least in (
        ("stride", stride, axes, 1),
        ("padding", padding, 2 * axes, 0),
        ("dilation", dilation, axes, 1),
        ("groups", (groups,), 1, 1),
    ):
        if len(values) != count:
            raise ValueError(f"{name} needs {count} values, got {values}")
        for value in values:
            if not isinstance(value, SymInt) and not least <= value <= MAX_GEOMETRY:
                raise ValueError(f"{name} must lie between {least} and {MAX_GEOMETRY}, got {value}")


def output_shape(input: Sequence[int], weight: Sequence[int], geometry: ConvGeometry) -> tuple[int, ...]:
    check_geometry(geometry)
    stride, padding, dilation, groups = geometry
    if len(input) != 4:
        raise RuntimeError(f"expected a 4-D input, got shape {tuple(input)}")
    if len(weight) != 4 or any(size == 0 for size in weight):
        raise RuntimeError(f"expected a 4-D weight with no empty dimension, got shape {tuple(weight)}")
    if weight[0] % groups != 0:
        raise RuntimeError(f"the weight's {weight[0]} output channels do not divide into {groups} groups")
    if input[1] != weight[1] * groups:
        raise RuntimeError(
            f"a weight of shape {tuple(weight)} with groups={groups} expects {weight[1] * groups} input "
            f"channels, but the input of shape {tuple(input)} has {input[1]}"
        )
    if input[0] != 0 and (input[2] == 0 or input[3] == 0):
        raise RuntimeError(f"only the batch dimension may be empty, got an input of shape {tuple(input)}")
    padded = [input[2 + i] + padding[i] + padding[2 + i] for i in (0, 1)]
    extent = [(weight[2 + i] - 1) * dilation[i] + 1 for i in (0, 1)]
    if padded[0] < extent[0] or padded[1] < extent[1]:
        raise RuntimeError(
            f"the kernel, {tuple(extent)} with its dilation, is larger than the padded input, {tuple(padded)}"
        )
    return input[0], weight[0], *((padded[i] - extent[i]) // stride[i] + 1 for i in (0, 1))


def flops(output: Sequence[int], weight: Sequence[int]) -> int:
    """Two for each term, as torch counts a convolution's multiply-adds."""
    return 2 * math.prod(output) * math.prod(weight[1:])
