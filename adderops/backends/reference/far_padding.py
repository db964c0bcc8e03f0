"""Axes whose padding dwarfs what the taps read, as beside a huge stride or dilation.

Padding such an axis could fill all memory for a tiny result. Its windows are gathered side by side instead,
which leaves a convolution whose stride is its kernel size.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from adderops.backends.interface import ConvGeometry


class Gathering(NamedTuple):
    dim: int
    size: int
    pixels: Tensor  # under each tap of each window; `size` stands for the padding
    geometry: ConvGeometry  # of the gathered maps

    def gather(self, maps: Tensor) -> Tensor:
        return F.pad(maps, (0, self.dim - 2, 0, 3 - self.dim)).index_select(self.dim, self.pixels)

    def scatter(self, gathered: Tensor) -> Tensor:
        """The sum of all that was gathered from each pixel."""
        shape = list(gathered.shape)
        shape[self.dim] = self.size + 1
        sums = gathered.new_zeros(shape).index_add_(self.dim, self.pixels, gathered)
        return sums.narrow(self.dim, 0, self.size)


def gathering(input: Tensor, weight: Tensor, geometry: ConvGeometry) -> Gathering | None:
    """For the first such axis, if there is one."""
    for axis in (0, 1):
        size, kernel = input.shape[2 + axis], weight.shape[2 + axis]
        stride, dilation = geometry.stride[axis], geometry.dilation[axis]
        before, after = geometry.padding[axis::2]
        outputs = (before + size + after - (kernel - 1) * dilation - 1) // stride + 1
        if before + after > 2 * outputs * kernel:
            starts, taps = (torch.arange(count, device=input.device) for count in (outputs, kernel))
            pixels = (starts[:, None] * stride + taps * dilation - before).flatten()
            compact = geometry._replace(
                stride=_replaced(geometry.stride, axis, kernel),
                padding=_replaced(geometry.padding, axis, 0),
                dilation=_replaced(geometry.dilation, axis, 1),
            )
            return Gathering(2 + axis, size, pixels.where((pixels >= 0) & (pixels < size), size), compact)
    return None


def _replaced(values: tuple[int, ...], axis: int, value: int) -> tuple[int, ...]:
    return tuple(value if index % 2 == axis else each for index, each in enumerate(values))
