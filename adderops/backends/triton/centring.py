"""What surrounds cuDNN's weight gradient, as `convolution_weight_grad.Kernels` defines it."""

import torch
from torch import Tensor


def centre(input: Tensor, grad: Tensor, padding: tuple[int, ...], centred: Tensor) -> tuple[Tensor, Tensor]:
    batch, channels, height, width = input.shape
    pixel = torch.arange(24, device=input.device) * 1_000_003 % (batch * height * width)
    values = input[pixel // (height * width), :, pixel // width % height, pixel % width].to(grad.dtype)
    centres = values.view(3, 8, channels).mean(1).median(0).values.nan_to_num(0, 0, 0)[:, None, None]
    torch.neg(centres.expand_as(centred), out=centred)
    torch.sub(input, centres, out=centred.narrow(2, padding[0], height).narrow(3, padding[1], width))
    return centres, grad.sum((0, 2, 3))


def correct(products: Tensor, weight: Tensor, summary: tuple[Tensor, Tensor], out: Tensor) -> None:
    centres = summary[0].view(-1, 1, weight.shape[1], 1, 1)
    offsets = (centres - weight.unflatten(0, (len(centres), -1))).flatten(0, 1)
    torch.addcmul(products, offsets, summary[1].view(-1, 1, 1, 1), out=out)
