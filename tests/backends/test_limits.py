"""Absurd shapes and failed allocations raise a Python error, and leave the process working."""

import os
import re
import subprocess
import sys

import pytest
import torch
from torch import nn

import adderops
from adderops import (
    AdderConv1d,
    AdderConv2d,
    AdderLinear,
    GhostBottleneck,
    GhostModule,
    GhostModuleV2,
    models,
)
from adderops.functional import adder_conv1d, adder_conv2d, adder_linear, l1_distance
from backend_suite import over
from stress import address_space

FAR = 2**31 - 1
MAPS = 2, 4, 5, 6
# Less than this might be granted, and then be the death of the process.
HOPELESS_BYTES = 2**40


def expanded(*shape):
    return torch.ones(()).expand(shape)


def unit(*arguments, **keywords):
    return (
        nn.Sequential(AdderConv2d(4, 4, *arguments, **keywords), nn.BatchNorm2d(4), nn.ReLU())
        .eval()
        .requires_grad_(False)
    )


def quantized(*arguments, **keywords):
    """Calibrated as an ordinary layer, since it cannot run with these settings."""
    model = adderops.quantize(unit(*arguments), [torch.randn(MAPS)])
    for layer in model.modules():
        if isinstance(layer, adderops.quantization.QuantizedAdder):
            vars(layer.layer).update({name: (value, value) for name, value in keywords.items()})
    return model


ADDER_FORMS = {"plain": unit, "fused": lambda *args, **kwargs: adderops.fuse(unit(*args, **kwargs))}
LAYERS = {
    "adder": lambda: unit(3),
    "adder-strided": lambda: unit(1, FAR),
    "adder-replicating": lambda: unit(3, padding=1, padding_mode="replicate"),
    "adder-fused": lambda: adderops.fuse(unit(3)),
    "adder-quantized": lambda: quantized(3),
    "ghost": lambda: GhostModule(4, 8),
    "ghost-eval": lambda: GhostModule(4, 8).eval().requires_grad_(False),
    "ghost-v2": lambda: GhostModuleV2(4, 8),
    "ghost-bottleneck": lambda: GhostBottleneck(4, 8, 4, se_ratio=0.5),
    "ghost-fused": lambda: adderops.fuse(GhostBottleneck(4, 8, 4).eval()),
    "norm": lambda: adderops.StableBatchNorm2d(4),
}
INPUTS = {
    "batch": (2**40, 4, 5, 6),
    "image": (1, 4, 2**21, 2**21),
    "bytes-overflow": (2**20, 4, 2**20, 2**20),
    "channels": (2, 2**40, 5, 6),
}
CALLS = {
    "filters": lambda: adder_conv2d(torch.ones(MAPS), expanded(2**40, 4, 3, 3)),
    "kernel": lambda: adder_conv2d(torch.ones(MAPS), expanded(1, 4, 2**21, 2**21), None, FAR, 2**20),
    "window": lambda: adder_conv2d(expanded(1, 2**42, 1, 1), expanded(1, 2**42, 1, 1)),
    "groups": lambda: adder_conv2d(expanded(1, FAR, 99, 99), expanded(FAR, 1, 1, 1), groups=FAR),
    "same": lambda: adder_conv2d(torch.ones(MAPS), torch.ones(1, 4, 5, 5), padding="same", dilation=FAR),
    "signal": lambda: adder_conv1d(expanded(1, 4, 2**50), torch.ones(2, 4, 3)),
    "signal-padding": lambda: adder_conv1d(torch.ones(99, 4, 9), torch.ones(99, 4, 3), padding=FAR),
    "rows": lambda: adder_linear(expanded(2**25, 2**25, 4), torch.ones(3, 4)),
    "outputs": lambda: adder_linear(torch.ones(2**20, 1), torch.ones(2**20, 1)),
    "distances": lambda: l1_distance(torch.ones(2**20, 1), torch.ones(2**20, 1)),
    "distance-batches": lambda: l1_distance(torch.ones(2**14, 1, 64, 1), torch.ones(2**14, 64, 1)),
    "featureless-distances": lambda: l1_distance(torch.ones(2**20, 0), torch.ones(2**20, 0)),
    "inner-maps": lambda: GhostBottleneck(1, 2**17, 1)(torch.ones(1, 1, 2**11, 2**11)),
    "fused-inner-maps": lambda: adderops.fuse(GhostBottleneck(1, 2**17, 1).eval())(
        torch.ones(1, 1, 2**11, 2**11)
    ),
    "new-conv2d": lambda: AdderConv2d(2**40, 2**40, 3),
    "new-conv1d": lambda: AdderConv1d(4, 4, 2**70),
    "new-linear": lambda: AdderLinear(2**20, 2**20),
    "new-ghost": lambda: GhostModule(4, 2**50),
    "new-ghost-ratio": lambda: GhostModule(4, 8, ratio=2**50),
    "new-ghost-window": lambda: GhostModule(4, 8, dw_size=2**21 + 1),
    "new-excitation": lambda: GhostBottleneck(4, 8, 4, se_ratio=1e12),
    "new-norm": lambda: adderops.StableBatchNorm1d(2**50),
    "new-model": lambda: models.resnet20(2**50),
    "new-model-width": lambda: models.ghostnet(width=1e12),
}


@pytest.fixture(params=["cpu", "reference"])
def backend(request):
    """With a limit, so that a fault cannot fill the machine's memory."""
    with adderops.use_backend(request.param), address_space.room_for(1 << 30):
        yield


def assert_refused(call):
    with pytest.raises((RuntimeError, ValueError, TypeError)) as caught:
        call()
    asked = re.search(r"tried to allocate (\d+) bytes", str(caught.value))
    assert not asked or int(asked[1]) >= HOPELESS_BYTES, "it began on a call that could never finish"
    assert adder_linear(torch.ones(3), torch.zeros(1, 3)).item() == -3


@over("shape", INPUTS)
@over("build", LAYERS)
def test_absurd_input(backend, build, shape):
    layer = build()
    assert_refused(lambda: layer(expanded(*shape)))


@over("call", CALLS)
def test_absurd_call(backend, call):
    assert_refused(call)


@pytest.mark.parametrize(
    "settings",
    [{"padding": size} for size in (2**20, 2**30, FAR, 2**63)]
    + [{"stride": 2**31}, {"stride": 2**64}, {"dilation": FAR}, {"dilation": 2**62}],
    ids=str,
)
@over("build", {**ADDER_FORMS, "quantized": quantized})
def test_absurd_geometry(backend, build, settings):
    assert_refused(lambda: build(3, **settings)(torch.ones(MAPS)))


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@over("build", ADDER_FORMS)
def test_absurd_padding_of_other_modes(backend, build, mode):
    assert_refused(lambda: build(3, padding=2**20, padding_mode=mode)(torch.ones(MAPS)))


@pytest.mark.parametrize("far", [20_000, FAR])
@pytest.mark.parametrize("setting", ["stride", "dilation"])
def test_far_padding_costs_nothing_where_the_output_is_small(backend, setting, far):
    def results(distance):
        x, weight = (each.clone().requires_grad_() for each in operands)
        y = adder_conv2d(x, weight, padding=distance, **{setting: distance})
        first = torch.autograd.grad(y.square().sum(), (x, weight), create_graph=True)
        return y, *first, *torch.autograd.grad(sum(each.square().sum() for each in first), (x, weight))

    operands = torch.randn(MAPS).double(), torch.randn(3, 4, 3, 3).double()
    torch.testing.assert_close(results(far), results(6))  # 6 is the input's larger side


def test_frames_of_half_a_million_samples():
    """Planning must not compare every tap with every other."""
    size = 2**19
    x, weight = torch.randn(1, 1, 13 * size, requires_grad=True), torch.randn(1, 1, size)
    y = adder_conv1d(x, weight, stride=size)
    differences = weight.view(-1) - x.detach().view(13, size)
    torch.testing.assert_close(y.view(-1), -differences.abs().sum(1), rtol=1e-4, atol=0)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0].view(13, size), differences.clamp(-1, 1))


@pytest.mark.parametrize("stride", [FAR, 2**40, 2**63 - 1, 2**70])
def test_far_stride_of_a_fused_ghost_module(backend, stride):
    module, x = GhostModule(4, 8, 3, stride=10).eval(), torch.randn(MAPS)
    wanted = module(x)
    module.primary_conv[0].stride = stride, stride
    try:
        found = adderops.fuse(module)(x)
    except (RuntimeError, ValueError, TypeError):
        assert stride > FAR
    else:
        torch.testing.assert_close(found, wanted)


def test_every_kernel_family_survives_running_out_of_address_space():
    result = subprocess.run(
        [sys.executable, "-m", address_space.__name__],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    rows = [line.split() for line in result.stdout.splitlines()[1:]]
    assert all(int(failed) for _, failed, _ in rows)
    assert any(int(inside) for _, _, inside in rows)
