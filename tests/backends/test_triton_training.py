"""What only training runs on Triton: the kernels around cuDNN's weight gradient, and running statistics."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import triton_support
from adderops.backends.batch_norm_interface import Norm, Running, Tracking
from adderops.backends.ghost_interface import GhostGeometry
from backend_suite import LAYOUTS, over

pytest.importorskip("triton")
from adderops.backends.triton import centring, ghost
from adderops.kernels import launch

pytestmark = triton_support.marks
device = triton_support.device


@over("layout", LAYOUTS)
@pytest.mark.parametrize("value", [1e30, float("inf"), float("nan")])
def test_no_outlier_moves_a_centre(device, layout, value):
    """Each channel has one, at a pixel of its own. The last channel has nothing else."""
    input = torch.randn(1, 61, 60) + 100
    input[0, :60].diagonal().fill_(value)
    input[0, 60] = float("nan")
    input = input.view(1, 61, 6, 10).to(device, memory_format=layout)
    grad = torch.ones(1, 2, 6, 10).to(device, memory_format=layout)
    centred = torch.empty(1, 61, 7, 12, device=device, memory_format=layout)
    centring.centre(input, grad, (1, 0), centred)
    centres = -centred[:, :, :1, :1]
    assert_close(centres.flatten().cpu(), torch.tensor([100.0] * 60 + [0.0]), atol=2, rtol=0)
    assert_close(centred, F.pad(input, (0, 2, 1, 0)) - centres, atol=0, rtol=0, equal_nan=True)


def moved(running, maps):
    """The running mean and variance that `Tracking` defines, in float64."""
    momentum, samples, step, noise_per_scatter, drift_per_variance = running.tracking
    old_mean, old_var, rows = running.mean.double(), running.var.double(), maps.double().flatten(2)
    var, mean = torch.var_mean(rows, (0, 2), correction=0)
    noise = noise_per_scatter * (rows[:samples, :, ::step].mean(2) - mean).square().sum()
    drift = ((mean - old_mean).square().sum() - noise).clamp(min=0) + drift_per_variance * var.sum()
    gain = max(momentum, drift / (drift + noise)) if samples else momentum
    return old_mean.lerp(mean, gain), old_var.lerp(rows.var((0, 2)), gain)


@over(
    "case",
    {
        "norm": ((5, 3, 19, 23), 0, 4, torch.contiguous_format, torch.float32),
        "several-blocks": ((3, 260, 1, 2), 0, 2, torch.channels_last, torch.float32),
        "module": ((4, 5, 6, 7), 2, 3, torch.channels_last, torch.bfloat16),
        "momentum-alone": ((2, 35, 2, 3), 1, 0, torch.contiguous_format, torch.float16),
    },
)
def test_running_statistics(device, monkeypatch, case):
    shape, multiplier, samples, layout, dtype = case
    monkeypatch.setattr(launch, "multiprocessors", lambda _: 2)
    x = (torch.randn(shape) + torch.randn(*shape[:2], 1, 1) - 20).to(device, dtype, memory_format=layout)
    sizes = shape[1], shape[1] * multiplier
    weight = torch.randn(sizes[1], 1, 1, 1, device=device) if multiplier else None
    norms = [Norm(None, None, *torch.empty(2, n, device=device), 1e-5, True) if n else Norm() for n in sizes]
    trackings = Tracking(0.1, samples, 3, 0.2, 0.02), Tracking(0.3)
    running = [
        Running(*torch.rand(2, n).sub(torch.tensor([[20], [0]])).to(device), torch.tensor(7).to(device), each)
        for n, each in zip(sizes, trackings, strict=True)
    ]
    expected = [moved(running[0], x)]
    if multiplier:
        y = F.batch_norm(x.double(), None, None, training=True)
        expected.append(moved(running[1], F.conv2d(y, weight.double(), groups=shape[1])))
    else:
        running[1] = Running()

    out = torch.empty(shape[0], sum(sizes), *shape[2:], dtype=dtype, device=device, memory_format=layout)
    geometry = GhostGeometry(1, True, "identity", layout == torch.channels_last)
    ghost.forward(x, weight, None, *norms, geometry, out, tuple(running))
    for actual, wanted in zip(running, expected, strict=False):
        assert_close(actual[:2], wanted, atol=2e-5, rtol=2e-5, check_dtype=False)
        assert actual.count.item() == 8
