"""What an operator may ask of a backend, and what it guarantees in return.

A backend is a package that satisfies `Backend`, with one module per operator. Its kernels only compute:
arguments are checked, results are allocated, no tensor is empty, and each is contiguous or channels-last,
independently of the others.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# The dtype of a norm's parameters and arithmetic, for each dtype of the maps.
PRECISION = {
    torch.float64: torch.float64,
    torch.float32: torch.float32,
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
}


class Backend(Protocol):
    def describe(self) -> str:
        """One line for `adderops info`: what runs here, or why nothing does."""

    def refusal(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why the backend cannot take such input, or None if it can."""


class ConvGeometry(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]  # top, left, bottom, right
    dilation: tuple[int, ...]
    groups: int


Strided = tuple[tuple[int, ...], tuple[int, ...]]  # a tensor's shape and strides

# Takes the input, the weight, the bias or the output's gradient, and the tensor to fill.
Launch = Callable[[Tensor, Tensor, Tensor | None, Tensor], None]


class AdderConvKernels(Protocol):
    """A backend's `adder_conv` module. Each function fills `out`, and a gradient has its tensor's strides.

    The input and its gradient may be 16-bit, and all else is then float32. Otherwise all share one dtype.

    The module may also have `bind(kernel, layouts, dtype, geometry, sign)`, which runs once for each
    prepared call. Given a function's name, the layouts of the input, weight and output, and the input's
    dtype, it returns None or a `Launch` of that function for tensors with those layouts.
    """

    def forward(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        geometry: ConvGeometry,
        out: Tensor,
    ) -> None:
        """Gives exactly 0 where a window equals its filter, unless the module also has
        `distance(input, weight, geometry, out)`, which fills `out` with that exact `sum(abs(x - w))`."""

    def input_grad(
        self, grad: Tensor, input: Tensor, weight: Tensor, geometry: ConvGeometry, sign: bool, out: Tensor
    ) -> None: ...

    def weight_grad(
        self, grad: Tensor, input: Tensor, weight: Tensor, geometry: ConvGeometry, sign: bool, out: Tensor
    ) -> None: ...


class FusedAdderConvKernels(Protocol):
    """A backend's optional `fused_adder_conv` module. Without one, `fused_composition` stands in."""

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
        """Fills `out = activation((bias - sum(abs(x - w))) * scale + shift + residual)`.

        `bias`, `scale` and `shift` are contiguous, with one value of the weight's dtype for each channel. The
        bias holds the norm's mean, and must be added before scaling: it cancels most of the sum.
        `out` has the input's dtype, and is the only value that may be rounded to 16 bits. The residual has
        its shape, strides and dtype. `activation` is one of `ghost_interface.ACTIVATIONS`, and passes NaN on.
        """
