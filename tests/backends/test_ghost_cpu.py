"""The CPU's Ghost kernels, on every build of them."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import adderops
from adderops.ops.ghost import pointwise as products
from adderops.ops.ghost.ghost import ghost
from bench import timing
from fused_ghost_suite import FusedGhostSuite, assert_near
from ghost_models import randomised, step
from ghost_suite import DEPTHWISE, LAYOUTS, TOLERANCES, Case, GhostSuite, check, expected, layouts, run
from native.variants import IN_PROCESS, cpu_variant  # noqa: F401


@pytest.fixture
def device(cpu_variant):  # noqa: F811
    with timing.threads(1), adderops.use_backend("cpu"):
        yield "cpu"


@pytest.fixture
def threads(device):
    torch.set_num_threads(3)


class TestOperator(GhostSuite):
    pass


class TestPrograms(FusedGhostSuite):
    examples = 20


# Large enough for several threads, bands and groups of blocks. None has kinks, which rounding could cross.
LARGE = {
    "bands": Case((2, 20, 61, 27), cut=1, residual=True, activation="silu"),
    "swept": Case((3, 20, 61, 27), cut=1, residual=True, activation="identity"),
    "groups": Case((1, 200, 13, 15), kernel=(5, 5), activation="identity"),
    "filters": Case((1, 18, 75, 20), multiplier=2, cut=1, activation="identity"),
    "primary": Case((3, 24, 45, 20), multiplier=0, activation="identity"),
    "strided": replace(DEPTHWISE, shape=(1, 40, 91, 27), stride=2, kernel=(5, 5)),
    "strided_1": replace(DEPTHWISE, shape=(1, 40, 90, 28), stride=2, kernel=(1, 1)),
    "bundles": Case((37, 40, 2, 3), activation="identity"),
    "primary_few": Case((5, 3, 41, 43), multiplier=0, residual=True, activation="silu"),
    "primary_tiny": Case((701, 3, 1, 5), multiplier=0, activation="identity"),
    "narrow": Case((3, 20, 61, 27), cut=1, residual=True, activation="identity", dtype=torch.bfloat16),
    "narrow_filters": Case((1, 18, 75, 20), multiplier=2, activation="identity", dtype=torch.float16),
}


@layouts
@pytest.mark.parametrize("name", LARGE)
def test_large_maps(device, threads, name, layout):
    check(replace(LARGE[name], layout=layout), device)


quick_variants = pytest.mark.parametrize("cpu_variant", [*IN_PROCESS, "sanitized"], indirect=True)
best_variant = pytest.mark.parametrize("cpu_variant", IN_PROCESS[-1:], indirect=True)


@layouts
@best_variant
@pytest.mark.parametrize("changes", [{}, {"kernel": (1, 5)}, {"multiplier": 0}], ids=str)
def test_sums_over_a_long_row_stay_accurate(device, changes, layout):
    case = Case((1, 2, 1, 300_000), activation="identity", offset=50.0, layout=layout, **changes)
    tensors = case.tensors()
    tensors[-1].abs_()  # so that no sum cancels
    found, wanted = run(case, device, tensors), expected(case, tensors)
    for name in ("output", "first var", "second var", "bias2 grad" if case.multiplier else "bias1 grad"):
        assert_near(found[name], wanted[name])


@best_variant
def test_statistics_survive_a_bad_guess_at_the_mean(device):
    """The guess is the median of three values, here outliers."""
    x = torch.randn(100_000, 1)
    x[[int(100_000 * fraction) for fraction in (0.213, 0.537, 0.871)]] = 1e4
    norm = adderops.StableBatchNorm1d(1, momentum=1.0)
    norm(x)
    assert_near(norm.running_var, x.double().var(0), 1e-6)


@layouts
@best_variant
@pytest.mark.parametrize("shape", [(1, 20, 61, 47), (7, 70, 14, 14), (33, 40, 3, 2)])
def test_same_bits_on_any_number_of_threads(device, shape, layout):
    model = randomised(adderops.GhostModule(shape[1], 150))
    norm, x = adderops.StableBatchNorm2d(150), torch.randn(shape).contiguous(memory_format=LAYOUTS[layout])
    found = []
    for count in (1, 2, 3, 16):
        torch.set_num_threads(count)
        found.append(step(copy.deepcopy(nn.Sequential(model, norm)), x))
    for other in found[1:]:
        torch.testing.assert_close(other, found[0], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_value_is_widened_and_rounded_as_torch_does(device, dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(1, 1, 256, 256).expand(1, 4, -1, -1)
    scales, no_norm = torch.tensor([1, 1.5, 1 / 3, -1000]), (None, None, None, None, 0.0, False)
    found = ghost(x, None, None, scales, *no_norm[1:], *no_norm, 4, 1, True, "identity", "cpu")[0]
    wanted = (x.float() * scales[:, None, None]).to(dtype)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)


@layouts
@quick_variants
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("shape", "arguments"),
    [
        ((1, 9, 150, 47), (101,)),
        ((2, 9, 90, 40), (100, 1, 2, 7)),
        ((1, 5, 160, 50), (70, 3, 3, 3, 2)),
        ((41, 9, 2, 3), (120,)),
    ],
)
def test_modules_over_many_bands(device, threads, shape, arguments, dtype, layout):
    module = randomised(adderops.GhostModule(shape[1], *arguments)).eval()
    x = torch.randn(shape).to(dtype).contiguous(memory_format=LAYOUTS[layout])
    with torch.no_grad():
        wide = copy.deepcopy(module).double()
        y = wide.primary_conv(x.double())
        wanted = torch.cat([y, wide.cheap_operation(y)], 1)[:, : module.out_chs]
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            results = module(x), adderops.fuse(module)(x), module(x.float(), x.new_zeros(wanted.shape))
    for found in results:
        assert found.dtype == dtype
        assert_near(found, wanted, TOLERANCES[dtype][0])


@layouts
@quick_variants
@pytest.mark.parametrize("channels", [41, 42])
def test_streamed_results_equal_those_of_a_small_batch(device, threads, layout, channels):
    module = adderops.GhostModule(21, channels).eval()
    x = torch.randn(2, 21, 45, 67).contiguous(memory_format=LAYOUTS[layout])

    def results(x):
        x = x.contiguous(memory_format=LAYOUTS[layout]).requires_grad_()
        y = module(x)
        with torch.no_grad():
            return y, module(x), *torch.autograd.grad(y, x, y)

    for small, large in zip(results(x), results(x.repeat(34, 1, 1, 1)), strict=True):
        assert (large.unflatten(0, (34, 2)) == small).all()


def each_shape(check_one, *strategies):
    shapes = st.tuples(st.integers(1, 3), st.integers(1, 70), st.integers(1, 24), st.integers(1, 19))
    arguments = (
        shapes,
        st.sampled_from(tuple(LAYOUTS.values())),
        st.sampled_from((torch.float32, torch.float64)),
    )

    @settings(max_examples=25, suppress_health_check=list(HealthCheck))
    @given(st.tuples(*arguments), st.tuples(*strategies))
    def each(maps, rest):
        torch.manual_seed(0)
        check_one(torch.randn(maps[0], dtype=maps[2]).contiguous(memory_format=maps[1]), *rest)

    each()


def test_products_and_their_gradients(device, threads):
    def check_one(x, channels):
        weight, gates = x.new_empty(channels, x.shape[1], 1, 1).normal_(), torch.randn_like(x[:, :, :1, :1])
        coarse = torch.randn_like(x[:, :, : max(1, x.shape[2] // 2), : max(1, x.shape[3] // 2)])
        for operator, other, options, formula in (
            (products.pointwise, weight, (False, "cpu"), lambda x, w: (x[:, None] * w).sum(2)),
            (products.channel_scale, gates, ("cpu",), torch.mul),
            (products.channel_scale, coarse, ("cpu",), lambda x, g: x * F.interpolate(g, x.shape[2:])),
        ):
            # Positive terms, so that no sum cancels.
            ours = [each.abs().requires_grad_() for each in (x, other)]
            wide = [each.detach().double().requires_grad_() for each in ours]
            found, wanted = operator(tuple(ours), options), formula(*wide)
            grad = torch.rand_like(found)
            found, wanted = (
                (found, *torch.autograd.grad(found, ours, grad)),
                (wanted, *torch.autograd.grad(wanted, wide, grad)),
            )
            for pair in zip(found, wanted, strict=True):
                assert_near(*pair)

    each_shape(check_one, st.integers(1, 110))


def test_whole_modules_without_gradients(device, threads):
    def check_one(x, channels, ratio, size, act, adding):
        module = randomised(
            adderops.GhostModule(x.shape[1], channels, 1, ratio, size, 1, act, dtype=x.dtype)
        ).eval()
        residual = x.new_empty(len(x), channels, *x.shape[2:]).normal_() if adding else None
        with torch.no_grad():
            wide = copy.deepcopy(module).double()
            y = wide.primary_conv(x.double())
            wanted = torch.cat([y, wide.cheap_operation(y)], 1)[:, :channels]
            assert_near(module(x, residual), wanted + residual if adding else wanted)

    sizes, activations = st.sampled_from((3, 3, 5)), st.sampled_from((None, nn.ReLU, nn.SiLU))
    each_shape(check_one, st.integers(1, 260), st.integers(2, 3), sizes, activations, st.booleans())
