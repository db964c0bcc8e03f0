"""What every backend must do for fused adder convolution, with a kernel of its own or without.

A test module subclasses `FusedAdderConvSuite` and supplies the `device` fixture, which selects the backend.
"""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import formula
from adderops import backends
from adderops.ops.adder import fused_adder_conv
from backend_suite import CASES, LAYOUTS, SMALL, in_layout, over
from formula import Case

ACTIVATIONS = {
    "identity": lambda v: v,
    "relu": lambda v: v.clamp(min=0),
    "relu6": lambda v: v.clamp(0, 6),
    "silu": lambda v: v / (1 + (-v).exp()),
    "hardswish": lambda v: v * (v + 3).clamp(0, 6) / 6,
}
# The ranges that decide which terms a kernel may skip, given standard-normal values.
INPUTS = {
    "signed": lambda x: x,
    "rectified": torch.relu,
    "narrow": lambda x: x.relu() / 8,
    "sparse": lambda x: (x - 1.5).relu(),
    "above-zero": lambda x: x.abs() / 4 + 1,
    "negative": lambda x: -x.abs() - 0.5,
    "zero": torch.zeros_like,
    "uneven-channels": lambda x: x.relu() * torch.logspace(-2, 1, x.shape[1])[:, None, None],
    "uneven-samples": lambda x: x.relu() * torch.logspace(-2, 1, len(x))[:, None, None, None],
}
# Shaped like a network's layers, and so large enough for a kernel to choose its fastest path.
LAYERS = {
    "16-wide": Case(2, 16, 16, (32, 32)),
    "halving": Case(3, 16, 32, (16, 16), stride=(2, 2)),
    "64-wide": Case(5, 32, 64, (8, 8)),
}


def distance(case, input, weight):
    """`sum(abs(x - w))` in float64."""
    windows = torch.nn.functional.unfold(
        input.double(), case.kernel, case.dilation, case.padding, case.stride
    )
    windows = windows.unflatten(1, (case.groups, -1)).mT
    filters = weight.double().flatten(1).unflatten(0, (case.groups, -1))
    return torch.cdist(filters.expand(case.batch, -1, -1, -1), windows, p=1).reshape(case.output_shape)


def operands(case, dtype=torch.float32, residual=True, inputs=INPUTS["signed"], weights=lambda w: w):
    """The operator's tensors. As after training, the norm spreads the sums over the activations' kinks."""
    input, weight, shift, added = case.tensors(torch.float64 if dtype == torch.float64 else torch.float32)
    input, weight = inputs(input).to(dtype), weights(weight)
    sums = distance(case, input, weight).transpose(0, 1).flatten(1)
    spread = sums.std(1, correction=0) + 1e-3 * sums.mean(1)
    scale = 3 * shift.roll(1).sign() / spread
    bias, scale = sums.mean(1).to(weight.dtype), scale.to(weight.dtype)
    return [input, weight, bias, scale, shift, added.to(dtype) if residual else None]


def options(case, activation, sign=False):
    stride, padding, dilation, groups = case.arguments
    return stride, padding * 2, dilation, groups, sign, sign, backends.chosen(), activation


def run(case, device, tensors, activation):
    tensors = tuple(None if each is None else each.to(device) for each in tensors)
    return fused_adder_conv.forward(tensors, options(case, activation)).cpu()


def check(case, device, tensors, activation):
    """The sums keep their promised relative error, which the norm then scales. Only the result is 16-bit."""
    input, weight, *vectors, residual = tensors
    bias, scale, shift = (each.double()[:, None, None] for each in vectors)
    sums = distance(case, input, weight)
    total = (bias - sums) * scale + shift + (0 if residual is None else residual.double())
    expected, output = ACTIVATIONS[activation](total), run(case, device, tensors, activation)
    assert (output.dtype, output.shape) == (input.dtype, expected.shape)
    assert output[expected.isnan()].isnan().all()
    finite = expected.isfinite()
    assert torch.equal(output.isfinite(), finite)
    tolerance = formula.FLOAT64_TOLERANCE if input.dtype == torch.float64 else formula.OUTPUT_TOLERANCE
    # Sample by sample, so that a large one cannot hide the error of another.
    error, magnitude, size = (
        each.where(finite & total.isfinite(), 0).flatten(1).norm(dim=1)
        for each in (output.double() - expected, (sums * scale).abs() + total.abs(), expected)
    )
    assert (error <= tolerance * magnitude + torch.finfo(input.dtype).eps / 2 * size).all()


def laid_out(layout, tensors):
    return [None if each is None else in_layout(layout, [each])[0] for each in tensors]


class FusedAdderConvSuite:
    examples = 30  # random geometries; slow backends lower it
    layers = LAYERS  # slow backends take fewer

    @over("layout", LAYOUTS)
    @over("case", CASES)
    def test_matches_formula(self, device, case, layout):
        check(case, device, laid_out(layout, operands(case)), "relu")

    @pytest.mark.parametrize("residual", [False, True])
    @pytest.mark.parametrize("activation", ACTIVATIONS)
    def test_epilogues(self, device, activation, residual):
        for case in SMALL.values():
            check(case, device, operands(case, residual=residual), activation)

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
    @over("layout", LAYOUTS)
    def test_dtypes(self, device, layout, dtype):
        for case, activation in zip(SMALL.values(), ("relu", "silu", "identity", "hardswish"), strict=True):
            check(case, device, laid_out(layout, operands(case, dtype)), activation)

    @over("inputs", INPUTS)
    def test_input_ranges(self, device, inputs):
        for case, layout in zip(self.layers.values(), [*LAYOUTS.values()] * 2, strict=False):
            tensors = operands(case, inputs=inputs, weights=lambda w: 4 * w)
            check(case, device, laid_out(layout, tensors), "identity")

    @pytest.mark.parametrize(("factor", "offset"), [(1e-4, 0), (1e4, 0), (1, 1000)])
    def test_scales_and_shared_offset(self, device, factor, offset):
        for case in (*SMALL.values(), Case(2, 16, 16, (12, 18), padding=(0, 0))):
            moved = {"inputs": lambda x: x.relu() * factor + offset, "weights": lambda w: w * factor + offset}
            check(case, device, operands(case, **moved), "identity")

    def test_random_geometries(self, device):
        @settings(max_examples=self.examples, suppress_health_check=list(HealthCheck))
        @given(
            formula.cases(),
            st.lists(st.sampled_from(list(LAYOUTS)), min_size=6, max_size=6),
            st.sampled_from(list(ACTIVATIONS)),
            st.sampled_from(list(INPUTS)),
            st.booleans(),
        )
        def matches(case, layouts, activation, inputs, residual):
            tensors = zip(layouts, operands(case, residual=residual, inputs=INPUTS[inputs]), strict=True)
            check(case, device, [laid_out(LAYOUTS[name], [each])[0] for name, each in tensors], activation)

        matches()

    @pytest.mark.parametrize("operand", [0, 1, 5], ids=["input", "weight", "residual"])
    @pytest.mark.parametrize("activation", ACTIVATIONS)
    def test_nan_passes_to_exactly_its_outputs(self, device, activation, operand):
        for case in (SMALL["3x3"], SMALL["depthwise"]):
            tensors = operands(case, inputs=torch.relu, weights=lambda w: 4 * w)
            tensors[operand][1, 0, 0, -1] = torch.nan
            check(case, device, tensors, activation)

    @pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan, 1e30])
    @pytest.mark.parametrize("operand", [0, 1], ids=["input", "weight"])
    def test_extreme_values_spoil_nothing_else(self, device, operand, value):
        case = next(iter(self.layers.values()))
        tensors = operands(case, inputs=torch.relu, weights=lambda w: 4 * w)
        tensors[operand][1, 0, 0, -1] = value
        check(case, device, tensors, "identity")

    def test_repeatable_and_leaves_its_operands(self, device):
        case = SMALL["3x3"]
        tensors = [each.to(device) for each in operands(case, inputs=torch.relu)]
        before = [each.clone() for each in tensors]
        assert torch.equal(run(case, device, tensors, "relu"), run(case, device, tensors, "relu"))
        assert all(map(torch.equal, tensors, before))

    def test_operands_changed_in_place_are_seen(self, device):
        """A write through `.data` counts no version, so it would outwit a cache of packed weights."""
        case = next(iter(self.layers.values()))
        tensors = [each.to(device) for each in operands(case, inputs=torch.relu, weights=lambda w: 4 * w)]
        first = run(case, device, tensors, "identity")
        tensors[1].data.neg_()
        second = run(case, device, tensors, "identity")
        assert not torch.equal(first, second)
        assert torch.equal(second, run(case, device, [each.clone() for each in tensors], "identity"))
