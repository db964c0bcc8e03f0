"""The full weight gradient through torch's convolution, which is cuDNN's on a GPU.

    Σ g·(x - w) = Σ g·(x - c) + (c - w)·Σ g

The first sum is an ordinary convolution's weight gradient. The two cancel when x and w share an offset, so c
is each input channel's mean weight. Padding is written out, because a padded tap holds -c.
"""

import torch
from torch import Tensor

from adderops.backends.interface import ConvGeometry

# Bounds the centred copy of the input to 256 MB of float32; larger batches take several passes.
CHUNK_ELEMENTS = 1 << 26


def weight_grad(grad: Tensor, input: Tensor, weight: Tensor, geometry: ConvGeometry, out: Tensor) -> None:
    stride, (top, left, bottom, right), dilation, groups = geometry
    batch, channels, height, width = input.shape
    filters = weight.unflatten(0, (groups, -1))
    centre = filters.nan_to_num(0, 0, 0).mean((1, 3, 4), keepdim=True)
    offsets = centre - filters
    centre = centre.view(channels, 1, 1)

    padded_size = top + height + bottom, left + width + right
    step = min(batch, max(1, CHUNK_ELEMENTS // (channels * padded_size[0] * padded_size[1])))
    # In the gradient's layout, so that the convolution copies neither.
    layout = torch.contiguous_format if grad.is_contiguous() else torch.channels_last
    centred = torch.empty(
        step, channels, *padded_size, dtype=weight.dtype, device=weight.device, memory_format=layout
    )
    interior = centred
    if padded_size != (height, width):
        torch.neg(centre.expand_as(centred), out=centred)
        interior = centred[:, :, top : top + height, left : left + width]

    def sums(grad: Tensor, input: Tensor, centred: Tensor, interior: Tensor) -> tuple[Tensor, Tensor]:
        torch.sub(input, centre, out=interior)
        # Autocast leaves this operator alone. The bias gradient is Σ g.
        return torch.ops.aten.convolution_backward.default(
            grad, centred, weight, weight.shape[:1], stride, (0, 0), dilation, False, (0, 0), groups,
            (False, True, True),
        )[1:]  # fmt: skip

    if step == batch:
        products, totals = sums(grad, input, centred, interior)
    else:
        products, totals = torch.zeros_like(weight), weight.new_zeros(len(weight))
        for g, x in zip(grad.split(step), input.split(step), strict=True):
            product, total = sums(g, x, centred[: len(x)], interior[: len(x)])
            products += product
            totals += total
    torch.addcmul(products, offsets.flatten(0, 1), totals.view(-1, 1, 1, 1), out=out)
