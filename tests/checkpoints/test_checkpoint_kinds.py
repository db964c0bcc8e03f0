"""`load_checkpoint` refuses the other kind of layer's file where it can tell, and passes every valid one."""

import copy
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

import adderops
from adderops import AdderConv2d, load_checkpoint

ORDINARY, ADDER = "was saved from an ordinary layer", "was saved from an adder layer"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def sequential(kind=nn.Conv2d, last=None):
    layers = nn.Conv2d(3, 16, 3), kind(16, 16, 3), (last or kind)(16, 32, 1)
    units = (each for layer in layers for each in (layer, nn.BatchNorm2d(layer.out_channels), nn.ReLU()))
    return nn.Sequential(*units, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 4))


class NormsLast(nn.Module):
    def __init__(self, kind=nn.Conv2d):
        super().__init__()
        self.conv1, self.conv2, self.conv3 = nn.Conv2d(3, 16, 3), kind(16, 32, 3), nn.Conv2d(32, 4, 1)
        self.bn1, self.bn2 = nn.BatchNorm2d(16), nn.BatchNorm2d(32)

    def forward(self, x):
        return self.conv3(self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())).relu()).mean((2, 3))


class Summed(nn.Module):
    def __init__(self):
        super().__init__()
        self.adder_branch, self.conv, self.bn = AdderConv2d(3, 16, 3), nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16)

    def forward(self, x):
        return self.bn(self.adder_branch(x) + self.conv(x)).mean((2, 3))


def trained(model, steps=12):
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
    for _ in range(steps):
        optimizer.zero_grad()
        F.cross_entropy(model(torch.randn(8, 3, 8, 8)), torch.arange(8) % 4).backward()
        optimizer.step()
    return model


def converted(model, **options):
    return adderops.convert(model, report=None, **options)


def as_released(state, path):
    """Adder layers then had version 1, like ordinary ones."""
    for name, each in state._metadata.items():
        if state.get(f"{name}.weight", torch.ones(1)).dim() > 1:
            each["version"] = 1
    torch.save(state, path)


either = pytest.mark.parametrize("save", [as_released, save_file], ids=["torch", "safetensors"])


def assert_refused(model, message, path="file"):
    before, modules = copy.deepcopy(model.state_dict()), list(model.modules())
    parameters = list(map(id, model.parameters()))
    with pytest.raises(RuntimeError, match=message):
        load_checkpoint(model, path)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (list(model.modules()), list(map(id, model.parameters()))) == (modules, parameters)


def assert_loads(model, source):
    load_checkpoint(model, "file")
    input = torch.randn(2, 3, 8, 8)
    assert_close(model.eval()(input), source.eval()(input), rtol=1e-3, atol=1e-3)


@either
@pytest.mark.parametrize("network", [sequential, NormsLast])
def test_a_trained_conv_models_file_is_refused(save, network):
    source = trained(network())
    save(source.state_dict(), "file")
    for model in (converted(source), network(AdderConv2d), adderops.fuse(network(AdderConv2d).eval())):
        assert_refused(model, ORDINARY)
    assert_loads(network(), source)


@either
@pytest.mark.parametrize("network", [sequential, NormsLast])
def test_a_trained_adder_models_file_is_refused_only_for_its_twin(save, network):
    source = trained(network(AdderConv2d))
    save(source.state_dict(), "file")
    assert_refused(network(), ADDER)
    for model in (converted(network()), network(AdderConv2d), adderops.fuse(network(AdderConv2d).eval())):
        assert_loads(model, source)


@either
def test_one_layer_of_the_other_kind_is_named(save):
    save(trained(sequential(AdderConv2d, last=nn.Conv2d)).state_dict(), "file")
    assert_refused(sequential(AdderConv2d), f"6 is an adder layer, but {ORDINARY}")
    assert_refused(sequential(), f"3 is an ordinary layer, but {ADDER}")


def test_keys_and_versions_tell_without_training():
    torch.save(sequential(AdderConv2d).state_dict(), "file")
    assert_refused(sequential(), ADDER)
    torch.save(sequential(AdderConv2d, last=nn.Conv2d).state_dict(), "file")
    assert_refused(sequential(AdderConv2d), ORDINARY)
    save_file(converted(sequential()).state_dict(), "file")
    assert_refused(sequential(), ADDER)
    save_file({key.replace("3.weight", "3.adder"): v for key, v in sequential().state_dict().items()}, "file")
    assert_refused(sequential(), ADDER)


@either
@pytest.mark.parametrize("steps", [0, 1, 12])
@pytest.mark.parametrize("std", [4, 0.05])
@pytest.mark.parametrize("norms", ["fresh", "from the conv model", "frozen"])
def test_released_adder_states_load_whatever_their_norms_have_seen(save, steps, std, norms):
    source = sequential(AdderConv2d)
    if norms != "fresh":
        source.load_state_dict(trained(sequential()).state_dict())
    for layer in (source[3], source[6]):
        nn.init.normal_(layer.weight, std=std)
    save(trained(source.train(norms != "frozen"), steps).state_dict(), "file")
    # Narrow weights that no norm has seen could be a convolution's, unless the model has such weights too.
    is_seen = steps and norms != "frozen"
    assert_loads(converted(sequential(), weight_std=4 if is_seen else std), source)


@either
@pytest.mark.parametrize("steps", [0, 3])
def test_a_conv_models_file_is_refused_without_any_trained_batch_norm(save, steps):
    source = sequential()
    for index in (1, 4, 7) if steps else ():
        source[index] = nn.GroupNorm(2, source[index].num_features)
    save(trained(source, steps).state_dict(), "file")
    assert_refused(converted(source), f"{ORDINARY}, as the size of its weights shows")


@either
def test_a_convolution_may_share_its_norm_with_an_adder_layer(save):
    source = trained(Summed())
    save(source.state_dict(), "file")
    assert_loads(Summed(), source)


def test_a_convolution_may_lie_far_below_zero():
    """Smoothing filters on decibels, and a large bias."""
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8, momentum=1))
    for least, offset, bias in ((0, -80, 0), (-1, 0, -100)):
        nn.init.uniform_(model[0].weight, least, 1)
        nn.init.constant_(model[0].bias, bias)
        model(torch.randn(8, 3, 8, 8) + offset)
        torch.save(model.state_dict(), "file")
        load_checkpoint(model, "file")


def test_the_authors_weights_tell_even_under_our_names(data):
    state = torch.load(data / "ResNet20-AdderNet.pth", map_location="cpu", weights_only=True)
    torch.save({re.sub("adder$", "weight", key): value for key, value in state.items()}, "file")
    assert_refused(adderops.models.resnet20(layer="conv"), ADDER)
    load_checkpoint(adderops.models.resnet20(), "file")


def test_the_trainers_record_holds_for_converted_and_fused_models():
    path = Path(__file__).parents[1] / "fixtures" / "checkpoint_v1.pt"
    torch.save(torch.load(path, weights_only=True) | {"layer": "conv"}, "file")
    adder, conv = (adderops.models.regnet(10, each, 1, 16, group_width=4) for each in ("adder", "conv"))
    for model in (converted(conv), adderops.fuse(adder.eval())):
        assert_refused(model, "weights of conv layers")
        load_checkpoint(model, path)


class TwoHeads(nn.Module):
    """The released `convert` made an adder layer of the first head. Today's keeps both ordinary."""

    def __init__(self, head):
        super().__init__()
        self.trunk, self.boxes, self.scores = sequential()[:9], head, nn.Conv2d(32, 4, 1)

    def forward(self, x):
        maps = self.trunk(x)
        return self.boxes(maps), self.scores(maps)


def released_heads():
    model = TwoHeads(nn.Sequential(AdderConv2d(32, 4, 1), nn.BatchNorm2d(4)))
    model.trunk = trained(sequential(AdderConv2d))[:9]
    return model


@pytest.mark.parametrize("prefix", ["", "module."])
def test_a_state_that_rebuilds_the_model_loads(prefix):
    source = released_heads()
    save_file({prefix + key: value for key, value in source.state_dict().items()}, "file")
    assert_loads(converted(TwoHeads(nn.Conv2d(32, 4, 1))), source)


def test_a_refusal_undoes_the_rebuilding():
    source, model = released_heads(), converted(TwoHeads(nn.Conv2d(32, 4, 1)))
    torch.save(source.state_dict(), "valid")
    wrong = copy.deepcopy(source)
    wrong.trunk = trained(sequential())[:9]
    save_file(wrong.state_dict(), "file")
    assert_refused(model, ORDINARY)
    Path("valid").replace("file")
    assert_loads(model, source)
