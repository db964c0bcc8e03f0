"""The kernels around cuDNN's weight gradient, as `convolution_weight_grad.Kernels` defines them."""

from torch import Tensor

from adderops.kernels import centring, launch


def centre(input: Tensor, grad: Tensor, padding: tuple[int, ...], centred: Tensor) -> tuple[Tensor, int]:
    shape, layout = input.shape, (grad.shape, grad.is_contiguous())
    summary = grad.new_empty(centring.summary_size(shape[1], *layout, grad.device))
    forms = shape, input.stride(), input.dtype, layout, centred.shape
    launch.bind(centring.centre, (padding,), forms)(input, grad, centred, summary)
    return summary, shape[1]


def correct(products: Tensor, weight: Tensor, summary: tuple[Tensor, int], out: Tensor) -> None:
    sums, channels = summary
    forms = weight.shape, weight.stride(), weight.dtype, products.stride(), sums.shape
    launch.bind(centring.correct, (channels,), forms)(products, weight, sums, out)
