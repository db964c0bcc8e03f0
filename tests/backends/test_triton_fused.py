import pytest

import triton_support
from backend_suite import LAYOUTS, over
from formula import Case
from fused_suite import LAYERS, FusedAdderConvSuite, check, laid_out, operands

pytest.importorskip("triton")
from adderops.kernels.adder import plan

from adderops.kernels import launch

pytestmark = triton_support.marks
device = triton_support.device

TILED = Case(3, 18, 34, (3, 4), (2, 1), (2, 1), (1, 0), groups=2)


class TestTriton(FusedAdderConvSuite):
    examples = 6 if triton_support.INTERPRETED else 30
    layers = {"small": Case(2, 8, 8, (4, 5), (2, 2))} if triton_support.INTERPRETED else LAYERS


@over("layout", LAYOUTS)
@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("packed", [1, plan.MAX_PACKED], ids=["image-by-image", "one-pass"])
def test_epilogue_follows_whole_sums(device, monkeypatch, packed, splits, layout):
    monkeypatch.setattr(plan, "MAX_PACKED", packed)
    monkeypatch.setattr(plan, "tiling", lambda *_: plan.Tiling(8, 1, 1, splits, 3 // splits))
    monkeypatch.setattr(launch, "MAX_NARROW_INDEX", 0)
    check(TILED, device, laid_out(layout, operands(TILED)), "hardswish")
