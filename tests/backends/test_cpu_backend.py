"""The C++ adder kernels: every instruction set, Arm under qemu, and under the sanitizers."""

import dataclasses

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import adderops
import formula
from backend_suite import LAYOUTS, AdderConvSuite, check, in_layout, over, run
from bench import timing
from formula import Case
from native.variants import cpu_variant  # noqa: F401

POINTWISE = {"kernel": (1, 1), "padding": (0, 0)}

# Each is large enough to reach one of the ways in which the kernels cut up their work.
TILED = {
    "image-tiles": Case(41, 4, 9, (7, 7)),
    "row-tiles": Case(1, 3, 5, (70, 33)),
    "column-tiles": Case(1, 2, 4, (10, 301), stride=(1, 2)),
    "channel-blocks": Case(1, 40, 70, (4, 5)),
    "weight-slabs": Case(2, 107, 150, (3, 7), **POINTWISE),
    "bundles": Case(2, 74, 148, (6, 6), groups=37),
    "many-taps": Case(1, 2, 4, (20, 21), (17, 17), padding=(3, 2)),
    "many-phases": Case(2, 3, 4, (23, 22), (5, 7), (5, 6), (0, 1)),
    "far-dilation": Case(2, 3, 4, (9, 9), dilation=(40, 1000), padding=(40, 1000)),
    "column-signal": Case(2, 3, 5, (90, 1), (5, 3), (2, 1), (2, 1)),
    "whole-image-filters": Case(21, 6, 8, (3, 4), (3, 4), padding=(0, 0), groups=2),
    "few-pixels": Case(1, 140, 22, (2, 1), groups=2),
    "long-windows": Case(1, 9001, 37, (1, 1), **POINTWISE),
    "long-rows": Case(1, 8, 8, (1, 4500), (1, 3), padding=(0, 1), groups=8),
    "filter-lanes": Case(3, 70, 62, (9, 11)),
    "filter-lanes-strided": Case(9, 30, 96, (13, 12), (3, 4), (2, 2), (1, 2)),
    "filter-lanes-dilated": Case(1, 32, 32, (5, 170), dilation=(6, 2), padding=(6, 0)),
    "filter-lanes-pointwise": Case(1, 540, 31, (30, 30), **POINTWISE),
    "row-pairs": Case(1, 3, 21, (70, 83), (1, 83), padding=(0, 0), groups=3),
    "long-row-pairs": Case(1, 2, 10, (6, 4200), (1, 4200), padding=(0, 0), groups=2),
    "one-row-pairs": Case(1, 90, 45, (1, 1), **POINTWISE, groups=5),
    "few-filters": Case(3, 38, 10, (15, 13), **POINTWISE, groups=2),
    "filter-lanes-groups": Case(3, 48, 96, (13, 12), stride=(2, 2), groups=3),
    "filter-lanes-wide-groups": Case(1, 150, 154, (6, 7), groups=2),
    "filter-lanes-uneven": Case(2, 5, 77, (9, 10)),
    "source-lanes": Case(2, 70, 3, (13, 37), (3, 2), padding=(1, 0)),
    "source-lanes-groups": Case(1, 4, 72, (21, 30), (3, 4), (2, 2), groups=2),
    "shifted-rows": Case(2, 9, 1, (7, 90), (3, 5), padding=(1, 4), dilation=(1, 2)),
    "shifted-rows-gradient": Case(1, 2, 17, (1, 700), (1, 7), padding=(0, 3)),
    "tiles-in-place": Case(2, 5, 6, (96, 50), **POINTWISE),
    "tiny-output": Case(11, 3, 5, (9, 10), (8, 8), padding=(0, 0)),
    "depthwise-rows": Case(2, 5, 5, (23, 37), (3, 5), padding=(4, 1), dilation=(2, 3), groups=5),
    "wide-depthwise": Case(2, 83, 83, (9, 11), stride=(3, 2), groups=83),
}
# Past the 12 MB from which kernels prefetch.
PREFETCHED = {
    "filter-lanes": Case(5, 18, 32, (115, 115), **POINTWISE),
    "source-lanes": Case(2, 48, 2, (180, 180), (2, 2), (2, 2)),
    "dense": Case(26, 4, 4, (160, 160), stride=(2, 2)),
    "depthwise": Case(9, 16, 16, (140, 140), stride=(2, 2), groups=16),
}


@pytest.fixture
def device(cpu_variant):  # noqa: F811
    with adderops.use_backend("cpu"):
        yield "cpu"


@pytest.fixture
def threads():
    with timing.threads(torch.get_num_threads()):
        yield torch.set_num_threads


class TestCpu(AdderConvSuite):
    pass


@pytest.mark.parametrize("count", [1, 3])
@over("layout", LAYOUTS)
@over("case", TILED)
def test_tiling(device, threads, case, layout, count):
    threads(count)
    check(case, device, *in_layout(layout, case.tensors()), sign=count == 1)


class TestSkipping:
    """Inputs after a ReLU and widely spread weights, as in a trained network, let the kernels skip terms."""

    CASE = Case(3, 20, 17, (19, 18))

    def tensors(self, case=CASE, dtype=torch.float32):
        input, weight, bias, grad = case.tensors(dtype)
        return [input.relu() / 2, weight * 8, bias, grad]

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
    @over("layout", LAYOUTS)
    @over(
        "case",
        {
            "3x3": CASE,
            "5x5": Case(2, 24, 26, (25, 20), (5, 5), groups=2),
            "1x1": Case(2, 150, 33, (20, 20), **POINTWISE),
        },
    )
    def test_matches_formula(self, device, case, layout, dtype):
        check(case, device, *in_layout(layout, self.tensors(case, dtype)))

    @pytest.mark.parametrize("value", [-0.0, -1e-3, -7.0, 25.0, 1e4])
    def test_one_input_outside_the_usual_range(self, device, value):
        input, *others = self.tensors()
        input[1, 18, 4, 5] = value
        check(self.CASE, device, input, *others)

    def test_constant_upstream_gradient(self, device):
        case = Case(4, 8, 512, (14, 14))
        input, weight, bias, grad = self.tensors(case)
        check(case, device, input / 100, weight, bias, torch.full_like(grad, 0.1))

    def test_weights_on_the_edges_of_the_range(self, device):
        input, weight, bias, grad = self.tensors()
        check(self.CASE, device, input.clamp(max=1), weight.round(), bias, grad)

    @pytest.mark.parametrize("value", [float("nan"), float("inf"), float("-inf")])
    @pytest.mark.parametrize("operand", [0, 3], ids=["input", "upstream"])
    def test_non_finite_values(self, device, operand, value):
        tensors = self.tensors()
        tensors[operand][1, 2, 4, 5] = value
        output, input_grad, _ = run(self.CASE, device, *tensors)
        expected = formula.adder_conv2d(self.CASE, *tensors)
        assert torch.equal(output.isfinite(), expected[0].isfinite())
        assert formula.relative_error(input_grad[::2], expected[1][::2]) <= formula.GRADIENT_TOLERANCE
        if operand == 3:
            assert torch.equal(input_grad.isfinite(), expected[1].isfinite())


@pytest.mark.parametrize("cpu_variant", ["sanitized"], indirect=True)
@over("layout", LAYOUTS)
@over("case", PREFETCHED)
def test_layers_beyond_the_cache(device, threads, case, layout):
    threads(2)
    check(case, device, *in_layout(layout, case.tensors()))


@pytest.mark.parametrize("cpu_variant", ["sanitized"], indirect=True)
def test_random_wide_layers(device, threads):
    """Channel counts that fill whole vectors, which put channels in the lanes on AVX-512."""
    wide = st.sampled_from([29, 32, 58, 64])

    @settings(max_examples=100, suppress_health_check=list(HealthCheck))
    @given(
        formula.cases(),
        wide,
        wide,
        st.lists(st.sampled_from(list(LAYOUTS.values())), min_size=4, max_size=4),
        st.integers(1, 5),
    )
    def matches(case, in_channels, out_channels, layouts, count):
        threads(count)
        stride = tuple(min(s, k, 2) for s, k in zip(case.stride, case.kernel, strict=True))
        case = dataclasses.replace(
            case, in_channels=in_channels, out_channels=out_channels, groups=1, stride=stride
        )
        check(
            case,
            device,
            *(in_layout(each, [t])[0] for each, t in zip(layouts, case.tensors(), strict=True)),
            sign=count == 5,
        )

    matches()


@over("layout", LAYOUTS)
@pytest.mark.parametrize("value", [float("nan"), float("inf"), float("-inf")])
def test_wide_layer_passes_on_non_finite_values(device, layout, value):
    case = Case(2, 32, 32, (7, 7), stride=(2, 2))
    tensors = in_layout(layout, case.tensors())
    tensors[0][1, 3, 2, 3] = tensors[3][1, 0, 3, 3] = value
    output, input_grad, _ = run(case, device, *tensors)
    expected = formula.adder_conv2d(case, *tensors)
    assert torch.equal(output.isfinite(), expected[0].isfinite())
    assert input_grad[0].isfinite().all()
    assert not input_grad[1, :, 6, 6].isfinite().any()


def test_random_layers_on_any_number_of_threads(threads):
    @settings(max_examples=40, suppress_health_check=list(HealthCheck))
    @given(formula.cases(max_size=48, max_channels=70), st.sampled_from(list(LAYOUTS)), st.integers(2, 16))
    def matches(case, layout, count):
        threads(count)
        tensors = in_layout(LAYOUTS[layout], case.tensors())
        check(case, "cpu", *tensors)
        assert all(map(torch.equal, run(case, "cpu", *tensors), run(case, "cpu", *tensors)))

    with adderops.use_backend("cpu"):
        matches()


@pytest.mark.parametrize("sign", [False, True])
def test_row_pairs_split_a_long_sum_repeatably(device, threads, sign):
    case = Case(1, 2, 6, (1100, 37), (1, 37), padding=(0, 0), groups=2)
    tensors = case.tensors()
    threads(1)
    check(case, device, *tensors, sign=sign)
    threads(3)
    check(case, device, *tensors, sign=sign)
    first = run(case, device, *tensors, sign=sign)
    assert all(map(torch.equal, run(case, device, *tensors, sign=sign), first))


def test_huge_stride_along_an_axis_of_size_one(device):
    case = Case(2, 32, 32, (1, 40), (2, 1), padding=(1, 0))
    input, *others = (t.to(memory_format=torch.channels_last) if t.dim() == 4 else t for t in case.tensors())
    check(case, device, input.as_strided(input.shape, (32 * 40, 1, 2**33 + 5, 32)), *others)


def test_a_large_16_bit_input_gives_the_results_of_its_widened_copy(device):
    generator = torch.Generator().manual_seed(0)
    narrow = torch.randn(2, 2, 750, 750, generator=generator).bfloat16().requires_grad_()
    wide, weight = narrow.detach().float().requires_grad_(), torch.randn(1, 2, 1, 1, generator=generator)
    outputs = [adderops.functional.adder_conv2d(each, weight, stride=9) for each in (narrow, wide)]
    sum(outputs).sum().backward()
    assert torch.equal(*outputs)
    assert torch.equal(narrow.grad, wide.grad.bfloat16())
