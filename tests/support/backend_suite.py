"""What every adder convolution backend must do.

A test module subclasses `AdderConvSuite` and supplies the `device` fixture, which also selects the backend.
"""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import formula
from adderops.functional import adder_conv2d
from formula import Case, relative_error

LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}

CASES = {
    "3x3": Case(2, 16, 16, (9, 10)),
    "odd-channels": Case(3, 5, 19, (7, 7)),
    "1x1": Case(2, 35, 9, (5, 7), (1, 1), padding=(0, 0)),
    "strided": Case(2, 6, 18, (11, 37), stride=(2, 2)),
    "strided-1x1": Case(2, 17, 7, (8, 8), (1, 1), (2, 2), (0, 0)),
    "one-channel": Case(2, 1, 6, (12, 21), (5, 5), padding=(0, 0)),
    "one-filter": Case(2, 4, 1, (6, 7)),
    "depthwise": Case(2, 19, 19, (7, 18), groups=19),
    "depthwise-strided": Case(2, 18, 18, (9, 8), (5, 5), (2, 2), (2, 2), groups=18),
    "depthwise-multiplier": Case(2, 5, 15, (6, 6), groups=5),
    "grouped": Case(2, 12, 18, (6, 5), groups=3),
    "rectangular-dilated": Case(2, 3, 4, (13, 17), (2, 4), (3, 1), (2, 0), (2, 3)),
    "padding-beyond-kernel": Case(1, 2, 5, (2, 3), (2, 2), padding=(4, 5)),
    "one-pixel": Case(3, 6, 21, (5, 5), (5, 5), padding=(0, 0)),
    "one-row": Case(2, 3, 5, (1, 150), (1, 9), padding=(0, 4)),
}
SMALL = {name: CASES[name] for name in ("3x3", "strided", "depthwise", "one-pixel")}


def over(name, values):
    return pytest.mark.parametrize(name, values.values(), ids=values.keys())


def run(case, device, input, weight, bias, grad, sign=False, centred=False):
    """The output and the gradients of the input and the weight, through the public function."""
    input, weight = (t.to(device).detach().requires_grad_() for t in (input, weight))
    modes = {"input_grad": "sign", "weight_grad": "sign"} if sign else {}
    modes["centred"] = centred
    output = adder_conv2d(input, weight, None if bias is None else bias.to(device), *case.arguments, **modes)
    return [
        t.detach().cpu() for t in (output, *torch.autograd.grad(output, (input, weight), grad.to(device)))
    ]


def check(case, device, input, weight, bias, grad, sign=False, weight_tolerance=formula.GRADIENT_TOLERANCE):
    output, input_grad, weight_grad = run(case, device, input, weight, bias, grad, sign)
    expected = formula.adder_conv2d(case, input, weight, bias, grad, sign)
    if input.dtype == torch.float64:
        for actual, wanted in zip((output, input_grad, weight_grad), expected, strict=True):
            assert relative_error(actual, wanted) <= formula.FLOAT64_TOLERANCE
        return
    assert relative_error(output, expected[0]) <= formula.OUTPUT_TOLERANCE
    assert relative_error(weight_grad, expected[2]) <= weight_tolerance
    # An element may be off by a further 1e-6 times the L2 norm of the gradients that reach it.
    ones = torch.ones(weight.shape, dtype=torch.float64)
    reaching = torch.nn.grad.conv2d_input(input.shape, ones, grad.double() ** 2, *case.arguments).sqrt()
    excess = ((input_grad - expected[1]).abs() - 1e-6 * reaching).clamp(min=0)
    assert excess.norm() <= formula.GRADIENT_TOLERANCE * expected[1].norm()


def in_layout(layout, tensors):
    return [t.contiguous(memory_format=layout) if t.dim() == 4 else t for t in tensors]


class AdderConvSuite:
    examples = 60  # random geometries; slow backends lower it

    @over("layout", LAYOUTS)
    @over("case", CASES)
    def test_matches_formula(self, device, case, layout):
        check(case, device, *in_layout(layout, case.tensors()))

    @over("case", CASES)
    def test_sign_gradients_with_ties(self, device, case):
        input, weight, bias, grad = case.tensors()
        check(case, device, input.round(), weight.round(), bias, grad, sign=True)

    @pytest.mark.parametrize("sign", [False, True])
    @over("layout", LAYOUTS)
    @over("case", SMALL)
    def test_float64(self, device, case, layout, sign):
        check(case, device, *in_layout(layout, case.tensors(torch.float64)), sign=sign)

    def test_random_geometries(self, device):
        @settings(max_examples=self.examples, suppress_health_check=list(HealthCheck))
        @given(
            formula.cases(), st.lists(st.sampled_from(list(LAYOUTS)), min_size=4, max_size=4), st.booleans()
        )
        def matches(case, layouts, sign):
            tensors = [
                in_layout(LAYOUTS[name], [t])[0] for name, t in zip(layouts, case.tensors(), strict=True)
            ]
            check(case, device, *tensors, sign=sign)

        matches()

    @pytest.mark.parametrize("sign", [False, True])
    @over("layout", LAYOUTS)
    @over("case", SMALL)
    def test_centred_form(self, device, case, layout, sign):
        """Its output has the raw form's absolute error. A small input shows that the weight's gradient is no
        difference of large sums."""
        input, weight, bias, grad = in_layout(layout, case.tensors())
        input = input / 1000
        output, input_grad, weight_grad = run(case, device, input, weight, bias, grad, sign, centred=True)
        raw, *expected = formula.adder_conv2d(case, input, weight, bias, grad, sign)
        offset = weight.double().abs().sum((1, 2, 3))[:, None, None]
        slope = weight.double().sign() if sign else weight.double()
        expected[1] += slope * grad.double().sum((0, 2, 3))[:, None, None, None]
        assert relative_error(output - offset, raw) <= formula.OUTPUT_TOLERANCE
        assert relative_error(input_grad, expected[0]) <= formula.GRADIENT_TOLERANCE
        assert (weight_grad - expected[1]).norm() <= formula.GRADIENT_TOLERANCE * (
            grad.norm() * weight[0].numel() ** 0.5 if sign else expected[1].norm()
        )

    @pytest.mark.parametrize("scales", [(1e-4, 1e-4), (1e4, 1e4), (1e-4, 1e4), (1e4, 1e-4), (1e-2, 1)])
    @over("case", SMALL)
    def test_operand_scales(self, device, case, scales):
        input, weight, _, grad = case.tensors()
        check(case, device, input * scales[0], weight * scales[1], None, grad)

    @pytest.mark.parametrize("constant_grad", [False, True])
    @over("case", {**SMALL, "unpadded": Case(4, 8, 8, (18, 18), padding=(0, 0))})
    def test_shared_offset(self, device, case, constant_grad):
        input, weight, _, grad = case.tensors()
        grad = torch.ones_like(grad) if constant_grad else grad
        check(case, device, input + 1000, weight + 1000, None, grad, weight_tolerance=1e-3)

    def test_input_close_to_every_filter(self, device):
        case = Case(20, 4, 8, (3, 3), padding=(0, 0))
        input, weight, _, grad = case.tensors()
        template = 100 * torch.randn(4, 3, 3, generator=torch.Generator().manual_seed(1))
        check(case, device, input + template, weight + template, None, grad, weight_tolerance=1e-3)

    def test_long_reduction(self, device):
        case = Case(1, 1024, 8, (4, 5))
        input, weight, _, grad = case.tensors()
        check(case, device, input.relu(), weight, None, grad)

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
    @over("layout", LAYOUTS)
    @over("case", SMALL)
    def test_16_bit_input(self, device, case, layout, dtype):
        input, weight, bias, grad = in_layout(layout, case.tensors())
        input = input.to(dtype)
        output, input_grad, weight_grad = run(case, device, input, weight, bias, grad)
        expected = formula.adder_conv2d(case, input, weight, bias, grad)
        assert (output.dtype, input_grad.dtype, weight_grad.dtype) == (torch.float32, dtype, torch.float32)
        assert relative_error(output, expected[0]) <= formula.OUTPUT_TOLERANCE
        assert relative_error(input_grad, expected[1]) <= torch.finfo(dtype).eps
        assert relative_error(weight_grad, expected[2]) <= formula.GRADIENT_TOLERANCE

    @pytest.mark.parametrize("value", [float("nan"), float("inf"), float("-inf")])
    @pytest.mark.parametrize("operand", [0, 1], ids=["input", "weight"])
    @over("case", SMALL)
    def test_non_finite_operand_reaches_exactly_its_outputs(self, device, case, operand, value):
        tensors = case.tensors()
        tensors[operand][1, 0, 0, -1] = value
        with torch.no_grad():
            output = adder_conv2d(*(t.to(device) for t in tensors[:3]), *case.arguments).cpu()
        expected = formula.adder_conv2d(case, *tensors)[0]
        finite = expected.isfinite()
        assert not finite.all()
        assert torch.equal(output.isfinite(), finite)
        assert relative_error(output[finite], expected[finite]) <= formula.OUTPUT_TOLERANCE

    @pytest.mark.parametrize("sign", [False, True])
    @pytest.mark.parametrize("value", [float("nan"), float("inf")])
    @over("case", SMALL)
    def test_non_finite_upstream_gradient_reaches_both_gradients(self, device, case, value, sign):
        tensors = case.tensors()
        tensors[3][0, 1, -1, -1] = value
        _, input_grad, weight_grad = run(case, device, *tensors, sign=sign)
        assert not input_grad[0].isfinite().all()
        assert not weight_grad[1].isfinite().all()
        assert input_grad[1:].isfinite().all()

    @pytest.mark.parametrize("value", [1e30, float("nan")])
    @over("case", SMALL)
    def test_no_sample_spoils_another(self, device, case, value):
        tensors = case.tensors()
        expected = formula.adder_conv2d(case, *tensors)
        tensors[0][0] = value
        output, input_grad, _ = run(case, device, *tensors)
        assert relative_error(output[1:], expected[0][1:]) <= formula.OUTPUT_TOLERANCE
        assert relative_error(input_grad[1:], expected[1][1:]) <= formula.GRADIENT_TOLERANCE

    @over("case", SMALL)
    def test_repeatable(self, device, case):
        first, second = (run(case, device, *case.tensors()) for _ in range(2))
        assert all(map(torch.equal, first, second))

    def test_same_padding_with_an_even_kernel(self, device):
        case = Case(2, 3, 5, (9, 9), (2, 4), padding=(0, 0))
        padded, weight, _, grad = case.tensors()
        input = padded[:, :, :8, 1:7].clone()
        padded = torch.nn.functional.pad(input, (1, 2, 0, 1))
        expected = formula.adder_conv2d(case, padded, weight, None, grad)
        input, weight = (t.to(device).requires_grad_() for t in (input, weight))
        output = adder_conv2d(input, weight, padding="same")
        output.backward(grad.to(device))
        assert relative_error(output, expected[0]) <= formula.OUTPUT_TOLERANCE
        assert relative_error(input.grad, expected[1][:, :, :8, 1:7]) <= formula.GRADIENT_TOLERANCE
        assert relative_error(weight.grad, expected[2]) <= formula.GRADIENT_TOLERANCE
