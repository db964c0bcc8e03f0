"""A benchmark means something only if its contenders compute the same thing."""

import dataclasses

import pytest
import torch

import formula
from bench.adder import contenders, formulas
from bench.adder.shapes import LAYOUTS, Layer, square

LAYERS = [
    square("plain", 3, 5, 6, 3, 1, 1, batch=2),
    square("unpadded", 1, 4, 8, 5),
    square("strided", 4, 6, 8, 3, 2, 1, 2, batch=2),
    square("odd", 2, 3, 7, 3, 2, 1, batch=2),
    # With fewer channels, torch's own channels-last weight gradient overruns its memory under AVX2.
    square("shortcut", 8, 8, 6, 1, 2, batch=2),
    square("depthwise", 4, 4, 5, 3, 1, 1, 4, batch=2),
    Layer("oblong", 3, 4, (7, 11), (2, 3), (2, 1), (1, 2), (1, 3), batch=2),
    Layer("signal", 2, 3, (1, 40), (1, 7), (1, 3), (0, 2), (1, 2)),
]
EAGER = [
    formulas.UNFOLD,
    dataclasses.replace(formulas.UNFOLD, forward=formulas.CDIST.forward),
    *(formulas.taps(layout, wrap=lambda function, options: function) for layout in LAYOUTS),
]


def expected_passes(layer, operands):
    pairs = layer.size, layer.kernel, layer.stride, layer.padding, layer.dilation
    case = formula.Case(layer.batch, layer.in_channels, layer.out_channels, *pairs, layer.groups)
    grad, input, weight = operands
    return zip(contenders.PASSES, formula.adder_conv2d(case, input, weight, None, grad), strict=True)


@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_contenders_compute_the_adder_formulas(layer):
    operands = layer.tensors(torch.device("cpu"))
    for which, expected in expected_passes(layer, operands):
        calls = [contenders.by_formula(layer, which, operands, each, layer.batch) for each in EAGER]
        calls += [contenders.ours(layer, which, operands, layout) for layout in LAYOUTS]
        for call in calls:
            assert formula.relative_error(call(), expected) < formula.GRADIENT_TOLERANCE
