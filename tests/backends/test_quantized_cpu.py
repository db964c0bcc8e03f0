"""The quantized kernels in plain PyTorch and in C++: every instruction set, Arm, and under the sanitizers."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import adderops
import formula
from backend_suite import LAYOUTS, over
from formula import Case
from native.variants import cpu_variant  # noqa: F401
from quantized_suite import SIGNED, QuantizedSuite, check, check_finished, operands, run
from test_cpu_backend import POINTWISE, device, threads  # noqa: F401

# Each reaches one of the ways in which the kernel cuts up its work.
TILED = {
    "image-tiles": Case(41, 4, 9, (3, 3)),
    "row-tiles": Case(1, 40, 3, (100, 33), (3, 1), padding=(1, 0)),
    "column-tiles": Case(1, 450, 2, (2, 601), (2, 3), (1, 2)),
    "rows-and-columns": Case(2, 200, 2, (11, 300), (3, 1), padding=(1, 0)),
    "shared-filters": Case(1, 2, 74, (20, 31), (2, 2), groups=2),
    "shared-panels": Case(1, 300, 200, (2, 2)),
    "many-chunks": Case(2, 1203, 5, (2, 2), (2, 2)),
    "bundles": Case(2, 21, 14, (6, 6), groups=7),
    "wide-groups": Case(1, 40, 44, (5, 5), groups=2),
    "wide-depthwise": Case(2, 83, 83, (9, 11), stride=(3, 2), groups=83),
    "paired-bundles": Case(2, 36, 36, (3, 3), groups=9),
    "paired-groups": Case(2, 33, 24, (3, 3), groups=3),
    "half-a-panel": Case(2, 9, 24, (4, 5)),
    "plane-tiles": Case(1, 2, 7, (12, 1700)),
    "strided-planes": Case(3, 5, 10, (37, 70), stride=(2, 2), groups=5),
    "narrow-planes": Case(2, 2, 3, (40, 13), (5, 4), (1, 2), (7, 1), (2, 1)),
    "signal": Case(1, 1, 2, (1, 9000), (1, 15), padding=(0, 7)),
    "pointwise-column": Case(2, 3, 2, (70, 1), **POINTWISE),
    "far-dilation": Case(2, 3, 4, (9, 9), dilation=(40, 300), padding=(40, 300)),
    "unread-rows": Case(2, 9, 4, (30, 30), stride=(4, 3), dilation=(2, 3)),
    "far-stride": Case(2, 19, 4, (9, 30), stride=(4, 7), **POINTWISE),
}


class TestReference(QuantizedSuite):
    @pytest.fixture
    def device(self):
        with adderops.use_backend("reference"):
            yield "cpu"


class TestCpu(QuantizedSuite):
    examples = 15


@over("layout", LAYOUTS)
@over("case", TILED)
def test_tiling(device, threads, case, layout):  # noqa: F811
    threads(3)
    check(case, device, *operands(case, layout))
    threads(1)
    check_finished(case, device, *operands(case, layout))


@pytest.mark.parametrize("taps", [257, 258])
@pytest.mark.parametrize("levels", [(-100, 255), (100, 0), (100, 255)])
def test_sums_around_16_bits(device, taps, levels):  # noqa: F811
    case = Case(1, 1, 1, (1, 600), (1, taps), padding=(0, 0))
    input, weight = operands(case)
    check(case, device, input.fill_(levels[0]), weight.fill_(levels[1]))


def test_random_layers_on_any_number_of_threads(threads):  # noqa: F811
    @settings(max_examples=40, suppress_health_check=list(HealthCheck))
    @given(formula.cases(max_size=40, max_channels=70), st.sampled_from(list(LAYOUTS)), st.integers(2, 16))
    def exact(case, layout, count):
        threads(count)
        check(case, "cpu", *operands(case, LAYOUTS[layout]))

    with adderops.use_backend("cpu"):
        exact()


def test_padding_and_strides_beyond_any_buffer():
    far = 2**30
    case = Case(1, 2, 3, (1, 1), (1, 1), (far, far), (far, far))
    near = Case(1, 2, 3, (1, 1), (1, 1))
    input, weight = operands(case)
    with adderops.use_backend("cpu"):
        assert torch.equal(run(case, "cpu", input, weight, SIGNED), run(near, "cpu", input, weight, SIGNED))
