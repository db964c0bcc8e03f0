"""The max-pooling of fused models, against torch's own."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import adderops
from adder_models import MAPS, adder, assert_same, trained
from adderops.layers.pooling import FusedMaxPool2d
from adderops.ops import max_pool
from backend_suite import LAYOUTS, over
from native.variants import cpu_variant  # noqa: F401
from test_cpu_backend import device, threads  # noqa: F401


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, atol=0, rtol=0, equal_nan=True, check_stride=True)


def pairs(least, most):
    return st.tuples(*[st.integers(least, most)] * 2)


@over("layout", LAYOUTS)
def test_random_windows(device, layout):  # noqa: F811
    @settings(max_examples=20, suppress_health_check=list(HealthCheck))
    @given(pairs(1, 4), pairs(1, 3), pairs(0, 2), pairs(0, 40), st.sampled_from([1, 3, 21]), st.booleans())
    def identical(kernel, stride, padding, spare, channels, ceil_mode):
        x = torch.randn(2, channels, kernel[0] + spare[0] // 8, kernel[1] + spare[1]) - 3
        x[x > -1], x[x < -4] = torch.nan, -torch.inf
        x = x.contiguous(memory_format=layout)
        options = kernel, stride, (min(padding[0], kernel[0] // 2), min(padding[1], kernel[1] // 2)), 1
        expected = nn.functional.max_pool2d(x, *options, ceil_mode)
        assert_identical(max_pool.forward(x, (*options, ceil_mode)), expected)

    identical()


@over("layout", LAYOUTS)
def test_threads_share_the_rows(threads, layout):  # noqa: F811
    threads(3)
    x = torch.randn(3, 7, 61, 130).contiguous(memory_format=layout)
    assert_identical(FusedMaxPool2d(3, 2, 1)(x), nn.MaxPool2d(3, 2, 1)(x))


@pytest.mark.parametrize(
    "options",
    [{}, {"dilation": 2}, {"return_indices": True}, {"stride": [1, 2]}, {"stride": ()}, {"stride": (1,)}],
)
def test_every_other_call_is_torchs(options):
    x = torch.randn(MAPS)
    for each in (x, x[0], x[:0], x.mT, x[:, 1:], x.bfloat16(), x.double()):
        assert_identical(FusedMaxPool2d(2, **options)(each), nn.MaxPool2d(2, **options)(each))
    with pytest.raises(RuntimeError, match="too small"):
        FusedMaxPool2d(9, **options)(x)


def test_fuse_uses_it_and_keeps_the_gradient():
    model, x = trained(nn.Sequential(adder(), nn.BatchNorm2d(4), nn.MaxPool2d(2))), torch.randn(MAPS)
    fused = adderops.fuse(model)
    assert type(fused[2]) is FusedMaxPool2d
    with torch.no_grad():
        assert_same(fused(x), model(x))
    assert_same(*(torch.autograd.grad(each(x.requires_grad_()).sum(), x) for each in (fused, model)))


def test_one_pixel_pooled_into_several():
    """Such an input has both layouts, and its output only one."""
    x = torch.randn(1, 4, 1, 1)
    with torch.no_grad():
        assert torch.equal(FusedMaxPool2d(2, 1, 1)(x), x.expand(1, 4, 2, 2))
