"""Where `accelerate` probes a layer, and what the probe leaves behind."""

import contextlib
from unittest import mock

import pytest
import torch
from torch import nn
from torch._lazy import ts_backend

import adderops
from adderops.acceleration import probe
from authors import adder2d
from test_accelerate_ghost import foreign, network


def test_the_copy_and_its_input_are_on_the_layers_device():
    """Lazy tensors stand in for a GPU's: they hold values, on a device that is not the CPU."""
    ts_backend.init()
    layer, seen = nn.Conv2d(2, 3, 1).to("lazy"), set()

    def objection(copy):
        seen.update((each.device, each.dtype) for each in (copy.weight, probe.samples(copy, 2, 3, 3)))

    assert probe.passes("", layer, objection)
    assert seen == {(layer.weight.device, torch.float64)}


def test_only_the_layers_card_is_seeded_and_it_is_restored():
    card, cuda = torch.device("cuda", 1), mock.Mock()
    cuda.device.return_value = contextlib.nullcontext()
    names = "device", "get_rng_state", "manual_seed", "manual_seed_all", "set_rng_state"
    with (
        mock.patch.multiple(torch.cuda, **{name: getattr(cuda, name) for name in names}),
        pytest.raises(KeyError),
        probe._seeded_on(card),
    ):
        raise KeyError
    assert cuda.mock_calls == [
        mock.call.device(card),
        mock.call.get_rng_state(card),
        mock.call.manual_seed(0),
        mock.call.set_rng_state(cuda.get_rng_state.return_value, card),
    ]


def test_a_layer_on_the_meta_device_is_left_and_reported():
    with pytest.warns(UserWarning, match="it is on the meta device"):
        assert type(adderops.accelerate(adder2d(2, 3, 3).to("meta"))) is adder2d


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.filterwarnings("error:accelerate left")
def test_layers_that_run_only_on_a_gpu_are_replaced_under_tf32():
    def forward(self, input):
        assert (input.is_cuda, self.adder.is_cuda) == (True, True)
        return adder2d.forward(self, input)

    extension = type("adder2d", (adder2d,), {"forward": forward})
    model = nn.Sequential(extension(3, 4, 3), network()).to("cuda", torch.float32)
    states = torch.get_rng_state(), torch.cuda.get_rng_state()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True), torch.autocast("cuda"):
        ours = adderops.accelerate(model)
    assert (type(ours[0]), foreign(ours)) == (adderops.AdderConv2d, [])
    assert all(map(torch.equal, states, (torch.get_rng_state(), torch.cuda.get_rng_state())))
