"""The fused adder layer: the forward kernels of adderops.kernels, with their epilogue."""

from torch import Tensor

from adderops.backends.interface import ConvGeometry, Strided
from adderops.backends.triton.adder_conv import describe_conv, layouts_of, viewed
from adderops.kernels import adder, launch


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
    run = launch.bind(_fill, (layouts_of(input, weight, out), activation, geometry), input.dtype)
    run(input, weight, bias, scale, shift, residual, out)


def _fill(
    queue: launch.Queue,
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor,
    shift: Tensor,
    residual: Tensor | None,
    out: Tensor,
    layouts: tuple[Strided, ...],
    activation: str,
    geometry: ConvGeometry,
) -> None:
    input, weight, out = viewed((input, weight, out), layouts)
    residual = None if residual is None else residual.as_strided(*layouts[2])
    epilogue = adder.Epilogue(scale, shift, residual, activation)
    adder.forward(queue, input, weight, bias, describe_conv(input, weight, out, geometry), epilogue, out)
