"""What an operator may ask of a backend, and what it guarantees in return.

A backend is a package that satisfies `Backend`, with one module per operator. Its kernels only compute:
arguments are checked, results are allocated, no tensor is empty, and each is contiguous or channels-last,
independently of the others.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor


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


class AdderConvKernels(Protocol):
    """A backend's `adder_conv` module. Each function fills `out`, and a gradient has its tensor's strides.

    The input and its gradient may be 16-bit, and all else is then float32. Otherwise all share one dtype.
    """

    def forward(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        geometry: ConvGeometry,
        direct: bool,
        out: Tensor,
    ) -> None:
        """`direct` forbids algebra that only approximates 0 where a window equals its filter."""

    def input_grad(
        self, grad: Tensor, input: Tensor, weight: Tensor, geometry: ConvGeometry, sign: bool, out: Tensor
    ) -> None: ...

    def weight_grad(
        self, grad: Tensor, input: Tensor, weight: Tensor, geometry: ConvGeometry, sign: bool, out: Tensor
    ) -> None: ...
