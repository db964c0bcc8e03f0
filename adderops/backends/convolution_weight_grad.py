"""The full weight gradient through torch's convolution, which is cuDNN's on a GPU.

    Σ g·(x - w) = Σ g·(x - c) + (c - w)·Σ g

The first sum is an ordinary convolution's weight gradient. Its rounding, which is coarse under TF32, grows
with x - c, so the centre c is a typical value of each input channel. Padding is written out, because a padded
tap holds -c. A backend computes what comes before and after the convolution, in one launch each.
"""

from typing import Any, Protocol

import torch
from torch import Tensor

from adderops.backends.interface import ConvGeometry

# Bounds the centred copy of the input to 256 MB of float32; larger batches take several passes.
CHUNK_ELEMENTS = 1 << 26

_convolution_backward = torch.ops.aten.convolution_backward.default  # autocast leaves it alone


class Kernels(Protocol):
    def centre(self, input: Tensor, grad: Tensor, padding: tuple[int, ...], centred: Tensor) -> Any:
        """Fills `centred` with x - c, and returns c and Σ g in a form that `correct` takes.

        The input may have any strides, and starts at the `padding`'s top and left. `centred` has the
        gradient's dtype and layout. A channel's c is the median of three means of a few scattered values,
        which no outlier moves, or 0 if that is not finite.
        """

    def correct(self, products: Tensor, weight: Tensor, summary: Any, out: Tensor) -> None:
        """Fills `out`, which has the weight's strides, with products + (c - w)·Σ g."""


def weight_grad(
    kernels: Kernels, grad: Tensor, input: Tensor, weight: Tensor, geometry: ConvGeometry, out: Tensor
) -> None:
    stride, (top, left, bottom, right), dilation, groups = geometry
    if stride != (1, 1) and weight.shape[2:] == (1, 1) and not any(geometry.padding):
        input, stride = input[:, :, :: stride[0], :: stride[1]], (1, 1)  # only these pixels need a copy
    batch, channels, height, width = input.shape
    rows, columns = top + height + bottom, left + width + right
    pixels, size = rows * columns, channels * rows * columns
    # In the gradient's layout, so that the convolution copies neither.
    strides = (size, pixels, columns, 1) if grad.is_contiguous() else (size, 1, columns * channels, channels)

    def fill(grad: Tensor, input: Tensor, out: Tensor) -> Tensor:
        centred = grad.new_empty_strided((input.shape[0], channels, rows, columns), strides)
        summary = kernels.centre(input, grad, (top, left), centred)
        products = _convolution_backward(
            grad, centred, weight, None, stride, (0, 0), dilation, False, (0, 0), groups, (False, True, False)
        )[1]
        kernels.correct(products, weight, summary, out)
        return out

    step = max(1, CHUNK_ELEMENTS // size)
    if step >= batch:
        fill(grad, input, out)
        return
    passes = -(-batch // step)
    first, *rest = zip(grad.tensor_split(passes), input.tensor_split(passes), strict=True)
    fill(*first, out)
    for chunk in rest:
        out += fill(*chunk, torch.empty_like(out))
