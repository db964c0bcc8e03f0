"""The CPU's Ghost kernels, on every build of them."""

import copy
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import adderops
from adderops.ops import pointwise as products
from ghost_models import randomised
from ghost_program_suite import GhostProgramSuite, assert_near
from ghost_suite import DEPTHWISE, LAYOUTS, Case, GhostSuite, check, layouts
from native.variants import IN_PROCESS, cpu_variant  # noqa: F401


@pytest.fixture
def device(cpu_variant):  # noqa: F811
    previous = torch.get_num_threads()
    torch.set_num_threads(1)
    with adderops.use_backend("cpu"):
        yield "cpu"
    torch.set_num_threads(previous)


@pytest.fixture
def threads(device):
    torch.set_num_threads(3)


class TestOperator(GhostSuite):
    pass


class TestPrograms(GhostProgramSuite):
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
}


@layouts
@pytest.mark.parametrize("name", LARGE)
def test_large_maps(device, threads, name, layout):
    check(replace(LARGE[name], layout=layout), device)


@layouts
@pytest.mark.parametrize("cpu_variant", [*IN_PROCESS, "sanitized"], indirect=True)
@pytest.mark.parametrize("channels", [41, 42])
def test_streamed_results_equal_those_of_a_small_batch(device, threads, layout, channels):
    module = adderops.GhostModule(21, channels).eval()
    x = torch.randn(2, 21, 45, 67).contiguous(memory_format=LAYOUTS[layout])

    def run(x):
        x = x.contiguous(memory_format=LAYOUTS[layout]).requires_grad_()
        y = module(x)
        with torch.no_grad():
            return y, module(x), *torch.autograd.grad(y, x, y)

    for small, large in zip(run(x), run(x.repeat(34, 1, 1, 1)), strict=True):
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
        for operator, other, options, formula in (
            (products.pointwise, weight, (False, "cpu"), lambda x, w: (x[:, None] * w).sum(2)),
            (products.channel_scale, gates, ("cpu",), torch.mul),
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
