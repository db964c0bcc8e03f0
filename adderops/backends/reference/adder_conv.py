"""Adder convolution as its formulas read."""

from torch import Tensor

from adderops.backends.interface import ConvGeometry
from adderops.backends.reference.adder_terms import INPUT, OUTPUT, WEIGHT, sum_terms


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: ConvGeometry, out: Tensor) -> None:
    sum_terms(OUTPUT, "abs", input, weight, (None, None, None), geometry, out)
    out.neg_()
    if bias is not None:
        out += bias[:, None, None]


def input_grad(
    grad: Tensor, input: Tensor, weight: Tensor, geometry: ConvGeometry, sign: bool, out: Tensor
) -> None:
    sum_terms(INPUT, "sign" if sign else "clamp", input, weight, (None, None, grad), geometry, out)
    out.neg_()


def weight_grad(
    grad: Tensor, input: Tensor, weight: Tensor, geometry: ConvGeometry, sign: bool, out: Tensor
) -> None:
    sum_terms(WEIGHT, "sign" if sign else "identity", input, weight, (None, None, grad), geometry, out)
