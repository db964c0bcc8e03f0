import itertools

import pytest
import torch

import formula
import triton_support
from adderops import backends
from adderops.functional import l1_distance
from backend_suite import LAYOUTS, AdderConvSuite, check, in_layout, over, run
from formula import Case

pytest.importorskip("triton")
from adderops.kernels.adder import operands, plan, tiled_forward, tiled_input_grad

from adderops.kernels import launch

pytestmark = triton_support.marks
device = triton_support.device

POINTWISE = {"kernel": (1, 1), "padding": (0, 0)}
PATHS = {
    "tiled": Case(3, 18, 34, (3, 4), (2, 1), (2, 1), (1, 0), groups=2),
    "direct": Case(3, 3, 6, (9, 4), (2, 2), (1, 2), groups=3),
}


class TestTriton(AdderConvSuite):
    examples = 12 if triton_support.INTERPRETED else 30


@pytest.fixture
def tilings(monkeypatch):
    """The tilings that calls choose, from the constants that the test has set."""
    chosen, choose = [], plan.tiling
    monkeypatch.setattr(plan, "tiling", lambda *shape: chosen.append(choose(*shape)) or chosen[-1])
    return chosen


# The two widest take seconds to interpret, and differ from the next only in their number of panels.
@pytest.mark.parametrize(
    ("lanes", "layout"), [*itertools.product(plan.CHANNEL_LANES[:-2], LAYOUTS), (64, "nchw"), (128, "nhwc")]
)
def test_every_tile_shape_with_partial_tiles_on_both_axes(device, monkeypatch, tilings, lanes, layout):
    monkeypatch.setattr(plan, "CHANNEL_LANES", (lanes,))
    channels, size = plan.TILE * lanes + 3, (1, plan.TILE * plan.THREADS // lanes + 3)
    for case in Case(1, 4, channels, size, **POINTWISE), Case(1, channels, 4, size, **POINTWISE):
        monkeypatch.setattr(plan, "tiles_pay", lambda conv, dtype, reduced, *_: reduced == 4)
        check(case, device, *in_layout(LAYOUTS[layout], case.tensors()))
    assert [tiling[:3] for tiling in tilings] == [(lanes, 2, 2)] * 2


@pytest.mark.parametrize(
    ("pixels", "channels", "lanes"),
    [(256 * 32 * 32, 16, 2), (64 * 56 * 56, 64, 8), (64 * 49, 512, 8), (1, 4096, 128)],
)
def test_tiles_fit_the_layer_and_fill_the_gpu(pixels, channels, lanes):
    tiling = plan.tiling(pixels, channels, 1, channels // 4, 36, 132)
    assert tiling.channel_lanes == lanes
    assert tiling.pixel_tiles * tiling.channel_tiles * tiling.splits >= 128


@pytest.mark.parametrize("sign", [False, True])
@over("layout", LAYOUTS)
def test_split_reductions(device, monkeypatch, tilings, layout, sign):
    monkeypatch.setattr(plan, "MAX_RUN", 16)
    check(PATHS["tiled"], device, *in_layout(layout, PATHS["tiled"].tensors()), sign=sign)
    assert [tiling.splits > 1 for tiling in tilings] == [True, True]


def test_split_reduction_rounds_a_16_bit_gradient_once(device, monkeypatch, tilings):
    monkeypatch.setattr(plan, "MAX_RUN", 16)
    input, *rest = PATHS["tiled"].tensors()
    narrow, wide = (run(PATHS["tiled"], device, x, *rest)[1] for x in (input.half(), input.half().float()))
    assert torch.equal(narrow, wide.half())


def test_batch_in_several_passes(device, monkeypatch, tilings):
    monkeypatch.setattr(plan, "MAX_PACKED", 1)
    check(PATHS["tiled"], device, *PATHS["tiled"].tensors())
    assert len(tilings) == 2 * PATHS["tiled"].batch


@pytest.mark.parametrize("sign", [False, True])
@over("case", PATHS)
def test_64_bit_indices(device, monkeypatch, case, sign):
    monkeypatch.setattr(launch, "MAX_NARROW_INDEX", 0)
    check(case, device, *case.tensors(), sign=sign)


@over(
    "case",
    {
        "stride-shares-a-factor-with-dilation": Case(1, 8, 8, (13, 9), (3, 2), (4, 6), (3, 1), (2, 4)),
        "stride-beyond-the-image": Case(2, 8, 8, (2, 3), (2, 2), (5, 4), (2, 2)),
        "mostly-padding": Case(1, 8, 8, (3, 3), (3, 3), (1, 1), (50, 50), (50, 50)),
        "columns-in-several-runs": Case(1, 2, 2, (19, 2), (11, 1), (1, 1), (3, 0), groups=2),
        "ragged-runs-of-a-stride": Case(1, 2, 2, (29, 4), (7, 2), (3, 2), (2, 1), groups=2),
        "depthwise-row": Case(2, 5, 5, (1, 43), (1, 4), (1, 2), (1, 3), (1, 2), groups=5),
    },
)
def test_unusual_geometry(device, case):
    check(case, device, *case.tensors())


@pytest.mark.parametrize("filters", [144, 160, 1024])
def test_tiny_differences_under_a_constant_gradient(device, filters):
    """The saturating form's roundings do not average out here."""
    case = Case(1, 8, filters, (4, 4), **POINTWISE)
    input, weight, _, grad = case.tensors()
    check(case, device, input * 1e-4, weight * 1e-4, None, torch.full_like(grad, 0.7))


@pytest.mark.parametrize("offset", [1023.5, -1023.5, 2.0**20 - 0.5])
def test_offset_just_below_a_power_of_two(device, offset):
    case = Case(1, 8, 16, (4, 4), **POINTWISE)
    input, weight, _, grad = case.tensors()
    check(case, device, input + offset, weight + offset, None, grad, weight_tolerance=1e-3)


@pytest.mark.parametrize("groups", [1, 8])
def test_nan_input_has_a_nan_gradient_where_a_window_holds_it(device, groups):
    case = Case(1, 8, 8, (4, 4), stride=(2, 2), groups=groups, **POINTWISE)
    tensors = case.tensors()
    tensors[0][0, 1, 0, :2] = float("nan")
    tensors[0][0, 2, 0, 0] = float("inf")
    expected = formula.adder_conv2d(case, *tensors)[1].float()
    torch.testing.assert_close(run(case, device, *tensors)[1], expected, equal_nan=True)


@pytest.mark.parametrize("batch", [(), (2,)])
def test_l1_distance(device, batch):
    a, b = torch.randn(*batch, 9, 21), torch.randn(*batch, 12, 21)
    b[..., 3, :] = a[..., 5, :]
    grad, results = torch.randn(*batch, 9, 12), []
    for distance, like in (l1_distance, a.to(device)), (lambda a, b: torch.cdist(a, b, p=1), a.double()):
        operands = [each.to(like).detach().requires_grad_() for each in (a, b)]
        output = distance(*operands)
        results.append((output, *torch.autograd.grad(output, operands, grad.to(like))))
    assert not results[0][0][..., 5, 3].any()
    for actual, expected in zip(*results, strict=True):
        assert formula.relative_error(actual, expected.detach()) <= formula.OUTPUT_TOLERANCE


def test_says_what_runs_it():
    assert backends.load("triton").describe().startswith("Triton 3.")
    assert "CUDA tensors" in backends.load("triton").refusal(torch.device("meta"), torch.float32)


def reading(maps, filters):
    """How a tiled kernel gets each operand."""
    of_maps = "packed" if maps.tensor.dim() == 1 else "quads" if maps.channel is None else "floats"
    of_filters = "packed" if filters.kept is None else "quads" if filters.channel is None else "floats"
    return f"{of_maps}{'' if maps.top is None else ' masked'}, {of_filters}"


STRIDED = Case(2, 24, 32, (5, 4), (2, 3), (2, 1), (1, 2), (1, 2), groups=2)
UNPADDED = Case(2, 12, 16, (3, 5), stride=(2, 1), **POINTWISE)


@over(
    "way",
    {
        "small-nchw": (STRIDED, "nchw", True, "floats masked, floats", "floats masked, floats"),
        "small-nhwc": (STRIDED, "nhwc", True, "quads masked, quads", "quads masked, floats"),
        "padded-nchw": (STRIDED, "nchw", False, "packed, packed", "packed, packed"),
        "padded-nhwc": (STRIDED, "nhwc", False, "quads masked, packed", "packed, packed"),
        "unpadded-nchw": (UNPADDED, "nchw", False, "floats, packed", "floats, packed"),
        "unpadded-nhwc": (UNPADDED, "nhwc", False, "quads, packed", "quads, packed"),
    },
)
def test_every_way_to_read_the_operands(device, monkeypatch, way):
    case, layout, small, *expected = way
    seen = []

    def spy(*arguments, **keywords):
        seen.append(operands.operands(*arguments, **keywords))
        return seen[-1]

    for module in tiled_forward, tiled_input_grad:
        monkeypatch.setattr(module, "operands", spy)
    monkeypatch.setattr(plan, "is_small", lambda _: small)
    check(case, device, *in_layout(LAYOUTS[layout], case.tensors()))
    assert [reading(*each[:2]) for each in seen] == expected
