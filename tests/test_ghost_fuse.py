import copy
import gc
import io
import weakref

import pytest
import timm
import torch
from torch import nn
from torch.nn.utils import prune

import adderops
from adderops import AdderConv2d
from adderops.layers.fused_ghost import FusedGhost
from ghost_models import operators, randomised
from ghost_program_suite import assert_near, block


@pytest.fixture(params=["cpu", "reference"])
def device(request):
    with adderops.use_backend(request.param):
        yield "cpu"


@pytest.fixture(scope="module", params=[adderops.models.ghostnet, adderops.models.ghostnet_v2])
def network(request):
    torch.manual_seed(0)
    model = randomised(request.param(num_classes=21, width=0.75))
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = 0.9  # so that the signal reaches the logits
    with torch.no_grad():
        model(torch.randn(4, 3, 96, 96))
    return adderops.fuse(model.eval()), model.double()


@pytest.mark.parametrize(("batch", "threads"), [(1, 1), (1, 2), (2, 5), (4, 2), (9, 2)])
def test_networks_on_any_number_of_threads(network, batch, threads):
    fused, model = network
    x = torch.randn(batch, 3, 150 if batch == 1 else 64, 131 if batch == 1 else 70)
    previous = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        found = fused(x)
    finally:
        torch.set_num_threads(previous)
    with torch.no_grad():
        assert_near(found, model(x.double()), 1e-4)
    assert operators(fused, x).count("adderops::ghost_program") == 2


def test_timms_network_fuses_block_by_block():
    model = randomised(timm.create_model("ghostnet_050", num_classes=5)).eval()
    fused, x = adderops.fuse(model), torch.randn(2, 3, 64, 64)
    assert sum(isinstance(each, FusedGhost) for each in fused.modules()) == 16
    assert_near(fused(x), model(x))


@pytest.mark.parametrize(
    "change",
    [
        lambda b: b.ghost2.register_forward_hook(lambda module, inputs, output: 2 * output),
        lambda b: b.bn_dw.register_forward_hook(lambda module, inputs, output: 2 * output),
        lambda b: prune.l1_unstructured(b.ghost1.primary_conv[0], "weight", 0.5),
        lambda b: b.ghost1.primary_conv.__setitem__(0, AdderConv2d(6, 11, 1)),
        lambda b: b.ghost1.cheap_operation.__setitem__(1, nn.BatchNorm2d(11, track_running_stats=False)),
        lambda b: setattr(b.se, "gate", nn.Tanh()),
        nn.SyncBatchNorm.convert_sync_batchnorm,
    ],
)
def test_what_cannot_be_fused_stays(change):
    model, x = block(), torch.randn(2, 6, 9, 8)
    change(model)
    fused = adderops.fuse(model.eval())
    assert any(isinstance(each, FusedGhost) for each in fused.modules())
    assert_near(fused(x), model(x))


def test_fuse_needs_eval_mode_and_leaves_its_argument():
    model = block()
    model.bn_dw.train()
    with pytest.raises(ValueError, match="bn_dw is in training mode"):
        adderops.fuse(model)
    before = copy.deepcopy(model.eval().state_dict())
    shared = adderops.fuse(nn.ModuleList([model, model]).eval())
    assert shared[0] is shared[1]
    torch.testing.assert_close(model.state_dict(), before)


def test_copies_and_pickles():
    fused, x = adderops.fuse(block()), torch.randn(2, 6, 9, 8)
    wanted, file = fused(x), io.BytesIO()
    torch.save(fused, file)
    file.seek(0)
    with torch.serialization.safe_globals([FusedGhost]):
        assert torch.equal(torch.load(file)(x), wanted)
    assert torch.equal(copy.deepcopy(fused)(x), wanted)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_new_weights_are_packed_anew(mode):
    with mode():
        fused, other, x = adderops.fuse(block()), adderops.fuse(block()), torch.randn(2, 6, 9, 8)
        assert not torch.equal(fused(x), other(x))
        fused.load_state_dict(other.state_dict())
        assert torch.equal(fused(x), other(x))


def test_packed_weights_die_with_the_model(device):
    fused = adderops.fuse(block())
    fused(torch.randn(1, 6, 4, 4))
    weights = weakref.ref(fused.dense)
    del fused
    gc.collect()
    assert weights() is None


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(1, 5, 4, 4), "6 channels"),
        (torch.ones(6, 4, 4), "4-D input"),
        (torch.ones(1, 6, 1, 4), "too small"),
        (torch.ones(1, 6, 4, 4).double(), "the input is torch.float64"),
        (torch.ones(1, 6, 4, 4, dtype=torch.uint8), "the input is torch.uint8"),
    ],
)
def test_bad_input(x, message):
    with pytest.raises(RuntimeError, match=message):
        adderops.fuse(block(mode="attn"))(x)


def test_a_damaged_program_is_refused():
    fused = adderops.fuse(block())
    fused.program = fused.program.replace('["mean",', '["mean",9')
    with pytest.raises(ValueError, match="does not fit the program"):
        fused(torch.ones(1, 6, 4, 4))
