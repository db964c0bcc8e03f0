"""Ghost layers with the attributes of the GhostNet authors' classes, and forks of them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import adderops
from adderops.layers import ghost
from ghost_models import assert_same_step, randomised


class GhostModule(nn.Module):
    """Each stand-in takes its children from our layer, and spells them as the authors do."""

    def __init__(self, source):
        super().__init__()
        self.oup = source.out_chs
        self._modules.update(source._modules)
        for branch in (self.primary_conv, self.cheap_operation):
            if isinstance(branch[2], nn.Identity):
                branch[2] = nn.Sequential()

    def forward(self, x):
        first = self.primary_conv(x)
        maps = torch.cat([first, self.cheap_operation(first)], 1).narrow(1, 0, self.oup)
        if hasattr(self, "short_conv"):
            return maps * F.interpolate(self.short_conv(F.avg_pool2d(x, 2)).sigmoid(), maps.shape[2:])
        return maps


def hard_gate(x):
    return (x / 6 + 0.5).clamp(0, 1)


class SqueezeExcite(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.gate_fn, self.avg_pool = hard_gate, nn.AdaptiveAvgPool2d(1)
        self.conv_reduce, self.act1, self.conv_expand = source.conv_reduce, source.act1, source.conv_expand

    def forward(self, x):
        return x * self.gate_fn(self.conv_expand(self.act1(self.conv_reduce(self.avg_pool(x)))))


class GhostBottleneck(nn.Module):
    def __init__(self, *arguments, **keywords):
        super().__init__()
        source = adderops.GhostBottleneck(*arguments, **keywords)
        self.ghost1 = GhostModule(source.ghost1)
        if source.stride > 1:
            self.conv_dw, self.bn_dw = source.conv_dw, source.bn_dw
        self.se = source.se and SqueezeExcite(source.se)
        self.ghost2, self.shortcut = GhostModule(source.ghost2), source.shortcut

    def _branch(self, x):
        x = self.ghost1(x)
        for name in ("conv_dw", "bn_dw", "se", "ghost2"):
            x = layer(x) if (layer := getattr(self, name, None)) else x
        return x

    def forward(self, x):
        return self._branch(x) + self.shortcut(x)


def network():
    first = GhostBottleneck(4, 9, 6, 5, 2, se_ratio=0.5, mode="attn")
    return randomised(nn.Sequential(first, GhostBottleneck(6, 8, 6))).double()


def foreign(model):
    return [name for name, each in model.named_modules() if type(each).__module__ == __name__]


@pytest.mark.filterwarnings("error")
def test_keeps_keys_and_results_and_fuses_whole_blocks():
    theirs, x = network(), torch.randn(3, 4, 8, 8).double()
    ours = adderops.accelerate(theirs)
    assert (foreign(ours), len(foreign(theirs))) == ([], 7)
    assert type(ours[0].ghost1) is ghost.GhostModuleV2
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_same_step(ours, theirs, x, tolerance=1e-5)
    fused = adderops.fuse(theirs.float().eval())
    assert [type(block).__name__ for block in fused] == ["Frozen"] * 2
    torch.testing.assert_close(fused(x.float()), theirs(x.float()), rtol=1e-4, atol=1e-4)


def fork(module, **methods):
    module.__class__ = type(type(module).__name__, (type(module),), {"__module__": __name__, **methods})


def shuffled(self, x):
    return F.channel_shuffle(GhostModule.forward(self, x), 2)


def with_dropout(self, x):
    return F.dropout(self._branch(x), 0.1, self.training) + x


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("1.ghost1", lambda m: fork(m, forward=shuffled), "output differs"),
        ("0.se", lambda m: setattr(m, "gate_fn", torch.sigmoid), "output differs"),
        ("1", lambda m: fork(m, forward=with_dropout), "train mode"),
        ("1", lambda m: m.register_forward_hook(lambda *_: None), "it has hooks"),
    ],
)
def test_forks_are_left_and_reported(name, change, reason):
    model = network()
    change(model.get_submodule(name))
    with pytest.warns(UserWarning, match=f"left {name} as it is.*{reason}"):
        assert foreign(adderops.accelerate(model)) == [name]


@pytest.mark.filterwarnings("error")
def test_a_class_with_more_to_it_is_another_layer():
    model = network()
    fork(model[0].ghost1, reparameterize=lambda self: None)
    model[1].ghost2.extra = nn.ReLU()
    assert foreign(adderops.accelerate(model)) == ["0.ghost1", "1.ghost2"]
