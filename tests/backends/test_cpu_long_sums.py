"""Long sums of equal terms on the CPU. Their rounding errors add up, where those of random terms cancel."""

import pytest
import torch

import adderops
from adderops.functional import adder_conv2d, l1_distance
from backend_suite import over
from formula import GRADIENT_TOLERANCE, OUTPUT_TOLERANCE, Case, relative_error
from native.variants import IN_PROCESS, cpu_variant  # noqa: F401

pytestmark = pytest.mark.parametrize("cpu_variant", IN_PROCESS, indirect=True)


def depthwise(batch, channels, size, kernel):
    return Case(batch, channels, channels, size, kernel, padding=(0, 0), groups=channels)


CONTIGUOUS, LAST = torch.contiguous_format, torch.channels_last
CASES = {
    "frames": (depthwise(16, 16, (62, 62), (7, 7)), CONTIGUOUS),
    "streamed-pixels": (depthwise(64, 16, (1, 4096), (1, 3)), LAST),
    "streamed-rows": (depthwise(64, 2, (1, 32768), (1, 3)), CONTIGUOUS),
    "sliding-rows": (depthwise(1, 16, (160, 160), (3, 3)), LAST),
    "sliding-wide-rows": (depthwise(1, 16, (8, 4000), (3, 3)), LAST),
    "sliding-tall-columns": (depthwise(1, 2, (20000, 4), (3, 3)), CONTIGUOUS),
    "dense": (Case(20, 1, 2, (1000, 1000), (1, 1), padding=(0, 0)), CONTIGUOUS),
}


@pytest.fixture(autouse=True)
def one_thread(cpu_variant):  # noqa: F811
    """More threads would cut the sums shorter."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    with adderops.use_backend("cpu"):
        yield
    torch.set_num_threads(before)


@over("layer", CASES)
def test_weight_gradient(layer):
    case, layout = layer
    input = torch.empty(case.batch, case.in_channels, *case.size, memory_format=layout).zero_()
    shape = case.out_channels, 1, *case.kernel
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0), requires_grad=True)
    output = adder_conv2d(input, weight, None, *case.arguments)
    (found,) = torch.autograd.grad(output, weight, torch.full_like(output, 0.1))
    expected = -0.1 * output[:, 0].numel() * weight.detach().double()
    assert relative_error(found, expected) <= GRADIENT_TOLERANCE


def test_output_of_a_large_depthwise_filter():
    input, weight = torch.full((1, 2, 40, 40), 1000.3), torch.zeros(2, 1, 31, 31)
    expected = -(31**2) * input[..., :10, :10].double()
    assert relative_error(adder_conv2d(input, weight, groups=2), expected) <= OUTPUT_TOLERANCE


def test_distance_between_long_rows():
    size = 2**21 + 5
    a, b = torch.tensor([[0.1], [0.7]]), torch.tensor([[0.0], [0.2], [-0.6]])
    found = l1_distance(a.repeat(1, size), b.repeat(1, size))
    assert relative_error(found, size * (a.double() - b.double().T).abs()) <= OUTPUT_TOLERANCE
