import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import adderops
from adderops import AdderConv1d, AdderConv2d, AdderLinear, GhostBottleneck
from adderops.layers.adder import AdderLayer


def everything(name, layer):
    return True


def convert(model, *arguments, **keywords):
    """The new model, the names of its adder layers, and the report."""
    reports = []
    result = adderops.convert(model, *arguments, report=reports.append, **keywords)
    return result, [name for name, m in result.named_modules() if isinstance(m, AdderLayer)], reports[0]


def mixed():
    return nn.Sequential(
        nn.Conv2d(1, 4, 3),
        nn.Conv2d(4, 6, (3, 1), 2, (1, 0), 1, 2, False, "reflect"),
        nn.MaxPool2d(1),
        nn.BatchNorm2d(6),
        nn.Flatten(2),
        nn.Conv1d(6, 5, 3, padding="same"),
        nn.ReLU(),
        nn.Linear(9, 7),
        nn.Linear(7, 2),
    )


def test_defaults(capsys):
    model = mixed().double().eval()
    before = copy.deepcopy(model.state_dict())
    result = adderops.convert(model, eta=0.1)
    assert capsys.readouterr().out == (
        "convert: 3 of 5 layers are now adder layers\n"
        "  added a BatchNorm after: 5, 7\n"
        "  kept layers as first or last: 0, 8\n"
    )
    assert [type(layer) for layer in (result[1], result[5][0], result[7][0])] == (
        [AdderConv2d, AdderConv1d, AdderLinear]
    )
    assert repr(result[1]) == repr(AdderConv2d(4, 6, (3, 1), 2, (1, 0), 1, 2, False, "reflect", eta=0.1))
    assert 3 < result[7][0].weight.std() < 5
    assert not any(module.training for module in result.modules())
    assert result(torch.randn(2, 1, 8, 8).double()).shape == (2, 5, 2)
    assert_close(result[0].weight, model[0].weight)
    assert_close(model.state_dict(), before)


def test_filter_overrides_first_and_last():
    _, names, report = convert(mixed(), lambda name, layer: name != "1" and not isinstance(layer, nn.Conv1d))
    assert names == ["0.0", "7.0", "8.0"]
    assert "by the filter: 1, 5" in report
    assert convert(nn.Linear(2, 2), everything)[1] == ["0"]


def test_missing_norm_choices():
    assert convert(mixed(), missing_norm="skip")[1] == ["1"]
    assert convert(mixed(), missing_norm="ignore")[1] == ["1", "5", "7"]
    with pytest.raises(ValueError, match="missing_norm must be one of"):
        convert(mixed(), missing_norm=True)
    with pytest.raises(TypeError, match=r"unexpected keywords \['bias'\]"):
        convert(mixed(), bias=False)


class Tangled(nn.Module):
    """Defined in another order than it runs."""

    def __init__(self):
        super().__init__()
        names = "head", "normed", "leaky", "read", "unused", "stem"
        self.layers = nn.ModuleDict({name: nn.Linear(4, 4) for name in names})
        self.norm = nn.BatchNorm1d(4)

    def forward(self, x, extra=None):
        x = self.norm(self.layers.normed(self.layers.stem(x if extra is None else x + extra)))
        y = self.layers.leaky(x)
        return self.layers.head(F.linear(self.layers.read(self.norm(y) + y), self.layers.read.weight))


def test_follows_the_data_not_the_definitions():
    seen = []
    model = nn.Sequential(Tangled())
    model[0].register_forward_hook(lambda *arguments: seen.append(arguments))
    _, names, report = convert(model)
    assert names == ["0.layers.normed", "0.layers.leaky.0"]
    assert "used from outside: 0.layers.read" in report
    assert "never calls: 0.layers.unused" in report
    assert convert(model[0])[1] == ["layers.normed", "layers.leaky.0"]
    assert seen == []


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.bare, self.block = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))

    def forward(self, x):
        return self.block(self.bare(x)) if x.sum() > 0 else x


def test_untraceable_modules_get_norms_where_none_is_certain():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), Branching())
    assert convert(model, everything)[1] == ["0", "2.bare.0", "2.block.0"]
    assert convert(model[2], everything)[1] == ["bare.0", "block.0"]


def test_layers_that_cannot_be_swapped_are_kept():
    model = nn.Sequential(
        nn.Embedding(4, 4),
        nn.TransformerEncoderLayer(4, 1, 4),
        nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
        nn.Linear(4, 4),
        nn.Linear(4, 4),
    )
    model[3].weight, model[4].bias = model[0].weight, model[3].bias
    _, names, report = convert(model, everything)
    assert names == []
    assert "share weights with a kept module: 3, 4" in report
    assert "parametrized or hooked: 2" in report


def test_keeps_sharing_freezing_and_layout():
    twice, tied, frozen = (nn.Conv2d(2, 2, 3) for _ in range(3))
    tied.weight = twice.weight
    model = nn.Sequential(twice, tied, twice, frozen.requires_grad_(False)).to(
        memory_format=torch.channels_last
    )
    result = convert(model, everything, missing_norm="ignore")[0]
    assert result[0] is result[2]
    assert result[0].weight is result[1].weight
    assert result[0].bias is not result[1].bias
    assert [p.requires_grad for p in result.parameters()] == [True, True, True, False, False]
    assert result[0].weight.is_contiguous(memory_format=torch.channels_last)


def test_ghost_layers_keep_their_own_norms():
    result, names, report = convert(GhostBottleneck(4, 8, 6, stride=2), everything)
    assert len(names) == 7
    assert "BatchNorm" not in report
    assert result(torch.randn(2, 4, 6, 6)).shape == (2, 6, 3, 3)


def test_residual_branches_start_at_zero_but_projections_and_frozen_norms_do_not():
    model = adderops.models.resnet20(layer="conv")
    model.layer1[1].bn2.requires_grad_(False)

    def zeroed(result):
        return [
            name for name, m in result.named_modules() if isinstance(m, nn.BatchNorm2d) and not m.weight.any()
        ]

    result, _, report = convert(model)
    expected = [f"layer{block}.bn2" for block in (1.0, 1.2, 2.1, 2.2, 3.1, 3.2)]
    assert zeroed(result) == expected
    assert f"set to 0 the scale of: {', '.join(expected)}" in report
    result = convert(model, zero_init_residual=False, weight_std=1)[0]
    assert zeroed(result) == zeroed(model) == []
    assert 0.9 < result.layer3[0].conv1.weight.std() < 1.1


def narrow_vgg11(models):
    """VGG-11 has no norms. At a quarter of its width and with a small head it trains in seconds."""
    widths = [each if each == "M" else each // 4 for each in models.vgg.cfgs["A"]]
    head = nn.Linear(128, 128), nn.ReLU(), nn.Dropout(), nn.Linear(128, 4)
    return nn.Sequential(models.vgg.make_layers(widths), nn.Flatten(), *head)


@pytest.mark.parametrize(
    ("make", "size", "steps", "added"),
    [
        (lambda models: models.resnet18(num_classes=4), 16, 12, 0),
        (narrow_vgg11, 32, 20, 8),
        (lambda models: models.mobilenet_v2(num_classes=4, width_mult=0.5), 32, 80, 0),
    ],
    ids=["resnet18", "vgg11", "mobilenet_v2"],
)
def test_torchvision_models_learn(make, size, steps, added):
    model = make(pytest.importorskip("torchvision.models"))
    result, names, _ = convert(model)
    layers = [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.Linear)]
    assert len(names) == len(layers) - 2
    assert len(list(result.buffers())) - len(list(model.buffers())) == 3 * added
    optimizer = torch.optim.SGD(result.parameters(), 0.01, momentum=0.9, fused=True)
    patterns, labels = F.interpolate(torch.randn(4, 3, 4, 4), size), torch.arange(32) % 4
    correct = []
    for _ in range(steps):
        optimizer.zero_grad()
        logits = result(patterns[labels] + 0.3 * torch.randn(32, 3, size, size))  # unseen images every time
        F.cross_entropy(logits, labels).backward()
        optimizer.step()
        correct.append(logits.argmax(1) == labels)
    assert torch.cat(correct[-5:]).float().mean() > 0.5  # chance is 0.25


def test_a_layer_with_an_added_norm_keeps_its_attributes():
    model = torch.nn.Sequential(*(torch.nn.Linear(size, size + 1) for size in (3, 4, 5)))
    middle = adderops.convert(model, report=None)[1]
    assert isinstance(middle[0], adderops.AdderLinear)
    assert (middle.in_features, middle.out_features) == (4, 5)
