"""The C++ adder kernels: every instruction set, Arm under qemu, and under the sanitizers."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import adderops
import formula
from backend_suite import LAYOUTS, AdderConvSuite, check, in_layout, over, run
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
    "wide-depthwise": Case(2, 83, 83, (9, 11), stride=(3, 2), groups=83),
}
PREFETCHED = {
    "dense": Case(9, 4, 4, (160, 160), stride=(2, 2)),
    "depthwise": Case(3, 16, 16, (140, 140), stride=(2, 2), groups=16),
}


@pytest.fixture
def device(cpu_variant):  # noqa: F811
    with adderops.use_backend("cpu"):
        yield "cpu"


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


class TestCpu(AdderConvSuite):
    pass


@pytest.mark.parametrize("count", [1, 3])
@over("layout", LAYOUTS)
@over("case", TILED)
def test_tiling(device, threads, case, layout, count):
    threads(count)
    check(case, device, *in_layout(layout, case.tensors()), sign=count == 1)


@pytest.mark.parametrize("cpu_variant", ["sanitized"], indirect=True)
@over("layout", LAYOUTS)
@over("case", PREFETCHED)
def test_layers_beyond_the_cache(device, threads, case, layout):
    threads(2)
    check(case, device, *in_layout(layout, case.tensors()))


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
