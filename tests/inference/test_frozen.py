"""Ghost modules, and models that were given an example, which `fuse` freezes."""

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
from adder_models import MAPS, Residual, assert_same, how_it_runs, runs_as_one_plan, trained
from adder_models import block as users_block
from adderops import AdderConv2d
from adderops.inference.frozen import Frozen
from fused_ghost_suite import assert_near, block
from ghost_models import randomised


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
    assert runs_as_one_plan(fused, x)


@pytest.mark.parametrize("with_example", [False, True])
def test_timms_network_is_one_plan(with_example):
    model, x = randomised(timm.create_model("ghostnet_050", num_classes=5)).eval(), torch.randn(2, 3, 64, 64)
    found, plans, left = how_it_runs(adderops.fuse(model, x if with_example else None), x)
    assert (len(plans), left) == (1, [])
    assert_near(found, model(x))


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
    found, plans, _ = how_it_runs(fused, x)
    assert any(type(step).__name__ == "Ghost" for plan in plans for step in plan.steps)
    assert_near(found, model(x))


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
    assert torch.equal(torch.load(file, weights_only=False)(x), wanted)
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
    weights = weakref.ref(how_it_runs(fused, torch.randn(1, 6, 4, 4))[1][0].steps[0].weight)
    del fused
    gc.collect()
    assert weights() is None


@pytest.mark.parametrize("shape", [(1, 5, 4, 4), (6, 4, 4), (1, 6, 1, 4)])
def test_bad_input_gets_the_sources_error(shape):
    model = block(mode="attn")
    with pytest.raises((RuntimeError, ValueError)) as expected:
        model(torch.ones(shape))
    with pytest.raises(expected.type):
        adderops.fuse(model)(torch.ones(shape))


@pytest.mark.parametrize(
    "around", [lambda m: m, nn.Sequential, lambda m: users_block(lambda s, x: s.m(x), m=m)]
)
@torch.no_grad()
def test_writes_to_the_state_take_effect(around):
    model, x = around(block()).eval(), torch.randn(2, 6, 9, 8)
    fused = adderops.fuse(model)
    states = model.state_dict(), fused.state_dict()
    for _ in range(2):
        fused(x)
        for state in states:
            state[next(key for key in state if key.endswith("conv_dw.weight"))].data.neg_()
        assert_near(fused(x), model(x))
    fused.load_state_dict(model.double().state_dict())
    assert_near(fused.double()(x.double()), model(x.double()), 1e-6)


@torch.no_grad()
def test_torch_compile_calls_its_plan():
    fused, x, graphs = adderops.fuse(block()), torch.randn(2, 6, 9, 8), []
    compiled = torch.compile(fused, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    assert runs_as_one_plan(compiled, x)
    assert "adderops.frozen" in graphs[0].code
    torch.library.opcheck(torch.ops.adderops.frozen, ([x], fused._number, ""))


def test_a_frozen_module_refuses_changes():
    fused = adderops.fuse(block())
    assert (type(fused), fused.stride) == (Frozen, 2)
    with pytest.raises(AttributeError, match="frozen, so its se cannot change"):
        fused.se = nn.Identity()
    with pytest.raises(RuntimeError, match="frozen, which hides its ghost1"):
        fused.ghost1.register_forward_hook(print)
    with pytest.raises(RuntimeError, match="call eval"):
        fused.train()(torch.ones(1, 6, 4, 4))


@torch.no_grad()
def test_a_module_with_a_shared_part_is_not_frozen():
    ghost, x = adderops.GhostModule(4, 8), torch.randn(MAPS)
    model = nn.ModuleDict({"ghost": ghost, "conv": ghost.primary_conv[0]}).eval()
    fused = adderops.fuse(model)
    for each in (model, fused):
        each.conv.weight.neg_()
    assert_near(fused.ghost(x), model.ghost(x))


@torch.no_grad()
def test_an_example_fixes_no_shape_or_argument():
    model = trained(users_block(lambda s, x, gain=1: s.first(x) * (gain if len(x) == 2 else -1)))
    fused = adderops.fuse(model, torch.randn(MAPS))
    for each in (fused, copy.deepcopy(fused)):
        for args in [(torch.randn(MAPS),), (torch.randn(3, 4, 7, 7),), (torch.randn(MAPS), 3)]:
            assert_same(each(*args), model(*args))
    with pytest.raises(AttributeError, match="frozen"):
        fused.mask = torch.ones(4)


def counts(s, x):
    s.calls += 1
    return s.inner(x) * s.calls


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda s, x: s._log.append(1) or s.inner(x) * len(s._log), "changes the model"),
        (counts, "the forward pass changes the model"),
        (lambda s, x: s.inner(x if x.sum() > 0 else -x), "torch.export cannot capture"),
    ],
)
@torch.no_grad()
def test_code_that_no_graph_can_stand_for_keeps_its_guards(forward, reason):
    model, x, texts = trained(users_block(forward, inner=Residual(), calls=0, _log=[])), torch.randn(MAPS), []
    fused = adderops.fuse(model, x, report=texts.append)
    assert reason in texts[0]
    for each in (x, -x):
        assert_same(fused(each), model(each))
