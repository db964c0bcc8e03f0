import pytest
import torch

import formula
from adderops.backends import convolution_weight_grad
from adderops.backends.interface import ConvGeometry
from backend_suite import CASES, LAYOUTS, SMALL, in_layout, over


def both(case, input, weight, bias, grad):
    out = torch.empty_like(weight)
    geometry = ConvGeometry(case.stride, case.padding * 2, case.dilation, case.groups)
    convolution_weight_grad.weight_grad(grad, input, weight, geometry, out)
    return out, formula.adder_conv2d(case, input, weight, bias, grad)[2]


@over("layout", LAYOUTS)
@over("case", CASES)
def test_matches_formula_under_autocast(case, layout):
    input, *rest = in_layout(layout, case.tensors())
    with torch.autocast("cpu"):
        actual, expected = both(case, input.bfloat16(), *rest)
    assert formula.relative_error(actual, expected) <= formula.GRADIENT_TOLERANCE


@pytest.mark.parametrize("elements", [1, 900])
def test_batch_in_several_passes(monkeypatch, elements):
    monkeypatch.setattr(convolution_weight_grad, "CHUNK_ELEMENTS", elements)
    case = CASES["odd-channels"]
    assert formula.relative_error(*both(case, *case.tensors())) <= formula.GRADIENT_TOLERANCE


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@over("case", SMALL)
def test_non_finite_weight_spoils_only_its_own_gradient(case, value):
    input, weight, bias, grad = case.tensors()
    weight[1, 0, 0, 0] = value
    actual, expected = both(case, input, weight, bias, grad)
    finite = weight.isfinite()
    assert torch.equal(actual.isfinite(), finite)
    assert formula.relative_error(actual[finite], expected[finite]) <= formula.GRADIENT_TOLERANCE
