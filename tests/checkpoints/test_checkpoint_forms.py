"""A layer gets the right form from a state that was merged, filtered, averaged or edited."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load, save
from torch import nn
from torch.optim.swa_utils import update_bn
from torch.testing import assert_close

import adderops
from adderops import AdderConv2d

X = torch.randn(32, 3, 6, 6, generator=torch.Generator().manual_seed(0))
LAYERS = 3, 6

every_norm = pytest.mark.parametrize("norm", [nn.BatchNorm2d, lambda n: nn.GroupNorm(2, n)], ids=["BN", "GN"])


def network(centred, norm=nn.BatchNorm2d, seed=0):
    torch.manual_seed(seed)
    layers = nn.Conv2d(3, 32, 1), *(AdderConv2d(32, 32, 1, centred=centred) for _ in LAYERS)
    model = nn.Sequential(*(each for layer in layers for each in (layer, norm(32), nn.ReLU())))
    for index in LAYERS:
        model[index].weight.data *= 4
    update_bn([X], model)
    return model.eval()


def moved(model):
    """As by a little training."""
    for each in model.parameters():
        each.data += 0.05 * each.square().mean().sqrt().data * torch.randn_like(each)
    update_bn([X], model)
    return model


def forms(model):
    return [model[index].centred for index in LAYERS]


def assert_same(model, source):
    assert forms(model) == forms(source)
    assert torch.equal(model(X), source(X))


def cloned(state):
    return {key: value.clone() for key, value in state.items()}


def halved(state, dtype=torch.bfloat16):
    return {key: value.to(dtype) if value.is_floating_point() else value for key, value in state.items()}


@every_norm
@pytest.mark.parametrize("own", [dict, copy.deepcopy, cloned])
@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize("saved", [False, True])
def test_a_state_merged_into_the_models_own(norm, own, built, saved):
    source, model = network(saved, norm, seed=1), network(built, norm)
    model.load_state_dict(own(model.state_dict()) | source.state_dict())
    assert_same(model, source)


@every_norm
@pytest.mark.parametrize("own", [dict, cloned])
def test_a_part_that_is_merged_changes_only_its_layers(norm, own):
    model, raw = network(True, norm), network(False, norm, seed=1)
    model.load_state_dict(own(model.state_dict()) | raw[:6].state_dict())
    assert forms(model) == [False, True]


@pytest.mark.parametrize("train", [moved, lambda model: model])
def test_a_merged_raw_state_from_the_same_seed(train):
    source, model = train(network(False)), network(True)
    model.load_state_dict(model.state_dict() | source.state_dict())
    assert_same(model, source)


def test_a_merged_state_that_was_saved_or_copied_in_place():
    source, state = network(False, seed=1), network(True).state_dict()
    stored = load(save(state | source.state_dict()))
    for key, value in source.state_dict().items():
        state[key].copy_(value)
    for each in (stored, state):
        (model := network(True, seed=2)).load_state_dict(each)
        assert_same(model, source)
    (fused := adderops.fuse(network(True))).load_state_dict(stored)
    assert_close(fused(X), source(X), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_a_state_that_cannot_tell_is_refused_until_it_is_told(value):
    source, model = (network(each, lambda n: nn.GroupNorm(2, n)) for each in (False, True))
    state = model.state_dict() | moved(source).state_dict()
    with pytest.raises(RuntimeError, match=r"whether 3 is raw or centred.*torch\.zeros"):
        model.load_state_dict(state)
    model.load_state_dict(state | {f"{index}.centred_form": torch.tensor(value) for index in LAYERS})
    assert forms(model) == [bool(value)] * 2


@pytest.mark.parametrize(
    ("norm", "through"), [(nn.BatchNorm2d, cloned), (lambda n: nn.GroupNorm(2, n), copy.deepcopy)]
)
def test_dropping_the_keys_that_a_raw_model_lacks(norm, through):
    source, model = network(True, norm, seed=1), network(False, norm)
    model.load_state_dict({k: v for k, v in through(source.state_dict()).items() if k in model.state_dict()})
    assert_same(model, source)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize("saved", [False, True])
def test_distributed_checkpoints(tmp_path, built, saved):
    source, model = network(saved, seed=1), network(built)
    dcp.save({"model": source}, checkpoint_id=tmp_path)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=built and not saved)
    dcp.load({"model": model}, checkpoint_id=tmp_path, planner=planner)
    assert_same(model, source)


def pruned(state):
    return state | {f"{i}.weight": nn.functional.hardshrink(state[f"{i}.weight"], 1) for i in LAYERS}


def with_mean_of(keys):
    return lambda state, later: state | {key: (state[key] + later[key]) / 2 for key in state if keys(key)}


EDITS = {
    "bfloat16": lambda state, _: halved(state),
    "float16": lambda state, _: halved(state, torch.float16),
    "16-bit weights": lambda state, _: state | halved({k: v for k, v in state.items() if v.dim() > 1}),
    "averaged": with_mean_of(lambda key: True),
    "parameters averaged": with_mean_of(lambda key: key.endswith(("weight", "bias"))),
    "pruned": lambda state, _: pruned(state),
    "with keys of 1": lambda state, _: state | {f"{i}.centred_form": torch.ones(()) for i in LAYERS},
}


@every_norm
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edited_centred_state_stays_centred(norm, edit):
    source = network(True, norm)
    first = copy.deepcopy(source.state_dict())
    state = edit(first, moved(source).state_dict())
    for each in (state, load(save(cloned(state)))):
        (model := network(False, norm, seed=1)).load_state_dict(each)
        assert all(forms(model))


@every_norm
def test_a_models_own_state_stays_centred_when_its_weights_change(norm):
    model, other = network(True, norm), network(True, norm, seed=1)
    model.load_state_dict(pruned(model.state_dict()))
    model.load_state_dict(model.state_dict() | dict(other.named_parameters()))
    state = model.state_dict()  # its tensors are the model's, but for the form's entries
    moved(moved(model))
    for each in (model, other):
        each.load_state_dict(state)
        assert all(forms(each))
