from dataclasses import replace

import pytest
import torch

import adderops
from ghost_suite import DEPTHWISE, Case, GhostSuite, check, layouts


@pytest.fixture
def device():
    with adderops.use_backend("cpu"):
        yield "cpu"


class TestCpu(GhostSuite):
    examples = 150


# Large enough for several threads, bands and groups of blocks.
LARGE = {
    "bands": Case((2, 20, 61, 57), cut=1, residual=True, activation="silu"),
    "streamed": Case((5, 21, 150, 135), cut=1, activation="identity"),
    "swept": Case((2, 20, 61, 57), cut=1, residual=True, activation="identity"),
    "groups": Case((1, 300, 13, 15), kernel=(5, 5), activation="silu"),
    "filters": Case((1, 18, 75, 40), multiplier=2, cut=1, activation="silu"),
    "primary": Case((3, 24, 45, 40), multiplier=0, activation="silu"),
    "strided": replace(DEPTHWISE, shape=(1, 40, 91, 47), stride=2, kernel=(5, 5)),
    "strided_1": replace(DEPTHWISE, shape=(1, 40, 90, 48), stride=2, kernel=(1, 1)),
}


@pytest.fixture
def threads():
    previous = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(previous)


@layouts
@pytest.mark.parametrize("name", LARGE)
def test_large_maps(device, threads, name, layout):
    check(replace(LARGE[name], layout=layout), device)
