from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import triton_support
from backend_suite import over
from fused_ghost_suite import FusedGhostSuite
from ghost_suite import DEPTHWISE, LAYOUTS, Case, GhostSuite, check, layouts

pytest.importorskip("triton")
from adderops.kernels.ghost import walk

from adderops.kernels import ghost, launch

pytestmark = triton_support.marks
device = triton_support.device


class TestTriton(GhostSuite):
    examples = 4  # on a GPU, each compiles seven kernels


class TestTritonProgram(FusedGhostSuite):
    examples = 6


@pytest.fixture
def plans(monkeypatch):
    """The plans that calls choose on a GPU of one multiprocessor, with 64-bit indices."""
    chosen, choose = [], walk.plan
    monkeypatch.setattr(launch, "multiprocessors", lambda device: 1)
    monkeypatch.setattr(walk, "MAX_RUN", 8)
    monkeypatch.setattr(walk, "plan", lambda *shape: chosen.append(choose(*shape)) or chosen[-1])
    monkeypatch.setattr(launch, "MAX_NARROW_INDEX", 0)
    return chosen


@over(
    "case",
    {
        "nchw": Case((6, 2, 13, 45), cut=1, residual=True, activation="silu"),
        "nhwc": Case((2, 41, 13, 7), cut=1, residual=True, activation="silu", layout="nhwc"),
        "strided": replace(DEPTHWISE, shape=(2, 21, 26, 27), stride=2, layout="nhwc"),
    },
)
def test_several_blocks_parts_strips_and_steps(device, plans, case):
    check(case, device)
    batch, _, height, width = case.output_shape
    plan = plans[0]
    assert plan.lanes < plan.channels or case.stride == 2
    assert plan.parts > 1
    assert plan.slots * plan.parts < batch * width * -(-height // plan.run)
    assert plan.run == 8


def test_more_parts_than_slots(device, plans, monkeypatch):
    monkeypatch.setattr(walk, "SUMMING_LANES", 128)
    check(Case((2, 100, 3, 3), layout="nhwc", offset=3.0), device)
    assert plans[0].parts > plans[0].slots


def test_statistics_with_an_outlier_first(device):
    x = torch.randn(1, 1, 4, 250)
    x[0, 0, 0, 0] = 1e4
    mean, var, out = (torch.empty(size, device=device) for size in (1, 1, x.shape))
    norm = None, None, mean, var, 0.0, True
    ghost.forward(x.to(device), None, None, norm, norm, (1, True, "identity", False), out)
    wanted = torch.var_mean(x.double(), correction=0)
    assert (var.item(), mean.item()) == pytest.approx([each.item() for each in wanted], rel=2e-6)


@layouts
@pytest.mark.parametrize(
    ("small", "name"), [((1, 1), "hardsigmoid"), ((6, 3), "sigmoid"), ((15, 9), "sigmoid")]
)
def test_gate(device, plans, small, name, layout):
    x, logits = (
        torch.randn(2, 5, *size).mul(3).contiguous(memory_format=LAYOUTS[layout]) for size in ((13, 7), small)
    )
    logits[1, 2, 0, 0] = torch.nan
    out = torch.empty_like(x, device=device)
    ghost.gate(x.to(device), logits.to(device), name, layout == "nhwc", out)
    gates = logits.sigmoid() if name == "sigmoid" else F.hardsigmoid(logits)
    torch.testing.assert_close(out.cpu(), x * F.interpolate(gates, (13, 7)), equal_nan=True)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("channels", "size"), [(8, 112), (36, 56), (60, 28), (100, 14), (336, 14), (480, 7)])
def test_ghostnet_keeps_the_threads_busy(channels, size, channels_last):
    plan = walk.plan((128, channels, size, size), channels_last, 4, 3, launch.NOMINAL_MULTIPROCESSORS)
    assert plan.lanes * plan.slots >= 0.85 * walk.THREADS.value
    assert plan.programs >= 1.5 * launch.NOMINAL_MULTIPROCESSORS
