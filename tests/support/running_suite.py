"""Running statistics on any backend, against their formula in float64."""

import copy

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import adderops
from adderops.ops.norm.adder_output import wrap


def expected_statistics(input, running_mean, running_var, momentum):
    """The update in float64. Its noise is twice the variance of the mean, as the first 8 samples show it."""
    rows = input.double().reshape(*input.shape[:2], -1)
    mean, var, count = rows.mean((0, 2)), rows.var((0, 2), correction=0), rows[:, 0].numel()
    noise = 2 * (rows[:8].mean(2) - mean).square().sum(1).mean() / (len(rows) - 1)
    drift = max((mean - running_mean).square().sum() - noise, 0) + 0.15**2 * var.sum()
    gain = max(drift / (drift + noise), momentum)
    unbiased = var * count / (count - 1)
    return running_mean + gain * (mean - running_mean), running_var + gain * (unbiased - running_var)


def check_update(shape, channels_last, device, tolerance=1e-4):
    batch, channels, *size = shape
    input = torch.randn(shape) + torch.randn(batch, channels, *[1] * len(size)) - 50
    input = input.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else input
    running = torch.randn(channels) / 2 - 50, torch.rand(channels) + 1
    expected = expected_statistics(input, *running, 0.2)
    input, *running = (each.to(device) for each in (input, *running))
    F.batch_norm(wrap(input.requires_grad_().clone()), *running, training=True, momentum=0.2)
    assert_close(running, expected, atol=tolerance, rtol=0, check_dtype=False, check_device=False)


def check_updates_after_an_adder_layer(device, examples=40):
    sizes = st.lists(st.integers(1, 7), max_size=3)

    @settings(max_examples=examples)
    @given(st.integers(2, 20), st.integers(1, 40), sizes, st.booleans())
    def matches(batch, channels, size, channels_last):
        check_update((batch, channels, *size), channels_last, device)

    matches()
    check_update((9, 530), True, device)  # more channels than a block has threads
    for channels_last in (False, True):  # kernels take only some of these pixels
        check_update((9, 5, 40, 53), channels_last, device, tolerance=0.02)


def check_updates_in_a_ghost_module(device, ratio):
    module = adderops.GhostModule(3, 7, ratio=ratio)
    torchs, x = copy.deepcopy(module).double(), torch.randn(3, 3, 5, 6)
    module.to(device)
    for _ in range(2):
        torchs.cheap_operation(torchs.primary_conv(x.double()))
        module(x.to(device))
    assert_close(
        list(module.buffers()),
        list(torchs.buffers()),
        atol=1e-6,
        rtol=0,
        check_dtype=False,
        check_device=False,
    )
