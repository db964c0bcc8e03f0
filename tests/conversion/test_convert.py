import copy
import functools
import pickle
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import adderops
from adder_models import calls
from adderops import AdderConv1d, AdderConv2d, AdderLinear, GhostBottleneck
from adderops.layers.adder import AdderLayer


def everything(name, layer):
    return True


def convert(model, *arguments, **keywords):
    """The new model, the names of its adder layers, and the report with single spaces."""
    reports = []
    result = adderops.convert(model, *arguments, report=reports.append, **keywords)
    names = [name for name, module in result.named_modules() if isinstance(module, AdderLayer)]
    return result, names, re.sub(" +", " ", reports[0])


def ordinary(model):
    return [name for name, module in model.named_modules() if type(module) in (nn.Conv2d, nn.Linear)]


class Net(nn.Module):
    """Runs `forward(self, x)` on the given modules."""

    def __init__(self, forward, **modules):
        super().__init__()
        self.run = forward
        for name, module in modules.items():
            setattr(self, name, module)

    def forward(self, x):
        return self.run(self, x)


def linears(names):
    return {name: nn.Linear(4, 4) for name in names.split()}


def conv(inputs=4, outputs=4):
    return nn.Conv2d(inputs, outputs, 1)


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
        "    2  given a BatchNorm   5, 7\n"
        "    1  kept: first layer   0\n"
        "    1  kept: output layer  8\n"
    )
    assert [type(layer) for layer in (result[1], result[5][0], result[7][0])] == (
        [AdderConv2d, AdderConv1d, AdderLinear]
    )
    expected = AdderConv2d(4, 6, (3, 1), 2, (1, 0), 1, 2, False, "reflect", centred=True, eta=0.1)
    assert repr(result[1]) == repr(expected)
    assert not convert(model, centred=False)[0][1].centred
    assert 3 < result[7][0].weight.std() < 5
    assert not any(module.training for module in result.modules())
    assert result(torch.randn(2, 1, 8, 8).double()).shape == (2, 5, 2)
    assert_close(result[0].weight, model[0].weight)
    assert_close(model.state_dict(), before)


def test_filter_overrides_first_and_last():
    _, names, report = convert(mixed(), lambda name, layer: name != "1" and not isinstance(layer, nn.Conv1d))
    assert names == ["0.0", "7.0", "8.0"]
    assert "by the filter 1, 5" in report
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
    assert "used from outside 0.layers.read" in report
    assert "never called 0.layers.unused" in report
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
    assert "tied to a kept module 3, 4" in report
    assert "parametrized or hooked 2" in report


def test_keeps_sharing_and_layout_but_not_freezing():
    twice, tied, frozen = (nn.Conv2d(2, 2, 3) for _ in range(3))
    tied.weight = twice.weight
    model = nn.Sequential(twice, tied, twice, frozen.requires_grad_(False)).to(
        memory_format=torch.channels_last
    )
    result = convert(model, everything, missing_norm="ignore")[0]
    assert result[0] is result[2]
    assert result[0].weight is result[1].weight
    assert result[0].bias is not result[1].bias
    assert all(each.requires_grad for each in result.parameters())
    assert not frozen.weight.requires_grad
    assert result[0].weight.is_contiguous(memory_format=torch.channels_last)


def test_ghost_layers_keep_their_own_norms():
    result, names, report = convert(GhostBottleneck(4, 8, 6, stride=2), everything)
    assert len(names) == 7
    assert "BatchNorm" not in report
    assert result(torch.randn(2, 4, 6, 6)).shape == (2, 6, 3, 3)


def test_residual_branches_start_at_zero_but_projections_do_not():
    model = adderops.models.resnet20(layer="conv")
    model.layer1[1].bn2.requires_grad_(False)

    def zeroed(result):
        return [
            name for name, m in result.named_modules() if isinstance(m, nn.BatchNorm2d) and not m.weight.any()
        ]

    result, _, report = convert(model)
    expected = [f"layer{block}.bn2" for block in (1.0, 1.1, 1.2, 2.1, 2.2, 3.1, 3.2)]
    assert zeroed(result) == expected
    assert "7 norms that start at 0 layer1.0.bn2, " in report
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
    assert len(list(result.parameters())) - len(list(model.parameters())) == 2 * added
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


@pytest.mark.parametrize(
    "hold",
    [
        lambda layer: [layer],
        lambda layer: {0: layer},
        lambda layer: (layer.forward,),
        lambda layer: [layer.__call__],
        lambda layer: [functools.partial(layer)],
        lambda layer: [nn.Sequential(layer)],
    ],
)
def test_a_layer_that_is_also_held_elsewhere_runs(hold):
    model = Net(lambda self, x: self.c(self.held[0](self.a(x))), **linears("a b c"))
    model.held = hold(model.b)
    result, names, _ = convert(model)
    assert names == ["b.0"]
    result(torch.randn(3, 4)).square().sum().backward()
    assert all(each.grad is not None for each in result.parameters())


SOURCES = []


def test_layers_out_of_reach_are_reported_as_kept():
    model = Net(lambda self, x: self.d(self.c(self.plain[0](self.function(self.a(x))))), **linears("a b c d"))
    model.norm = nn.BatchNorm1d(4)
    SOURCES[:] = [model]
    model.function, model.plain = lambda x: SOURCES[0].norm(SOURCES[0].b(x)), [nn.Linear(4, 4)]
    _, names, report = convert(model)
    assert names == ["c.0"]
    assert "1 of 5" in report
    assert "runs the source's b" in report
    assert "not a registered submodule plain[0]" in report
    assert model.norm.num_batches_tracked == 0


def test_a_closure_runs_the_copys_layer():
    model = Net(lambda self, x: self.c(self.closure(self.a(x))), **linears("a b c"))
    model.closure = lambda x: model.b(x)
    result, names, _ = convert(model)
    assert names == ["b.0"]
    result(torch.randn(3, 4)).square().sum().backward()
    assert all(each.grad is not None for each in result.parameters())
    assert model.b.weight.grad is None


def untraceable(self, x):
    assert len(x.shape) == 2
    if x.isnan().any():
        raise ValueError
    rows, _ = x.shape
    x = self.a(x.view(x.shape[:0] + (rows, -1)))  # noqa: RUF005
    while x.norm() > 9:
        x = self.b(x) / 2
    return [SimpleNamespace(one=self.c(row), other=self.d(row)) for row in self.e(x)]


def filled_in(self, x):
    y, out = self.b(self.a(x)), torch.zeros(2, 4)
    out[0] = self.c(y)
    self.kept = self.d(y)
    return self.e(out)


def by_mode(self, x):
    x = self.b(self.a(x))
    return {"main": self.e(self.c(x)), "aux": self.d(x) if self.training else None}


def supervised_twice(self, x):
    coarse = self.c(self.b(self.a(x)))
    return coarse, self.e(self.d(coarse))


def headless(self, x):
    x = self.a(x)
    x = x + self.c(self.b(x))
    return x + self.e(self.d(x))


def refined(self, x):
    guess = self.c(self.b(self.a(x)))
    return guess + self.e(self.d(guess))


def only_shapes(self, x):
    y = self.b(self.a(x))
    return self.e(self.d(self.c(y))).view(y.shape).type_as(y) + torch.zeros_like(y)


@pytest.mark.parametrize(
    ("forward", "kept"),
    [
        (untraceable, "acd"),
        (filled_in, "ade"),
        (by_mode, "ade"),
        (supervised_twice, "ace"),
        (headless, "ae"),
        (refined, "ace"),
        (only_shapes, "ae"),
    ],
)
def test_exactly_the_first_and_the_output_layers_stay(forward, kept):
    assert ordinary(convert(Net(forward, **linears("e d c b a")))[0]) == list(kept)[::-1]


def test_where_forward_cannot_be_followed_the_widths_decide():
    def forward(self, x):
        x = self.b(self.a(torch.from_numpy(x.numpy())))
        return self.classes(x), self.boxes(x)

    layers = {
        "a": nn.Linear(3, 6),
        "b": nn.Linear(6, 8),
        "boxes": nn.Linear(8, 4),
        "classes": nn.Linear(8, 5),
    }
    _, names, report = convert(Net(forward, **layers))
    assert names == ["b.0"]
    assert "4 place guessed from widths" in report


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_and_compiled_parts_are_not_run():
    def backend(graph, inputs):
        pytest.fail("convert compiled the model")

    compiled = torch.compile(nn.Sequential(nn.Linear(4, 4)), backend=backend)
    model = nn.Sequential(nn.Linear(4, 4), compiled, nn.Linear(4, 4), torch.jit.script(nn.ReLU()))
    assert convert(model)[1] == ["1._orig_mod.0.0"]


@pytest.mark.parametrize(
    ("cast", "kept"),
    [
        (lambda self, x: x.to(self.bare.weight.dtype), ["bare"]),
        (lambda self, x: x.type_as(self.normed[0].weight), []),
        (lambda self, x: x.to(next(self.parameters())), []),
    ],
)
def test_untraceable_code_may_ask_for_a_weights_type(cast, kept):
    model = Net(
        lambda self, x: self.normed(self.bare(cast(self, x))) if len(x) else x,
        bare=nn.Linear(4, 4),
        normed=nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)),
    )
    model = convert(model, everything)[0]
    assert model(torch.randn(2, 4)).shape == (2, 4)
    assert ordinary(model) == kept


def test_a_weight_that_untraceable_code_uses_is_kept():
    def forward(self, x):
        return self.c(F.linear(self.b(self.a(x)), self.b.weight.t()) if x.sum() > 0 else x)

    assert "used from outside b" in convert(Net(forward, **linears("a b c")))[2]


ROI_OUTPUTS = r"rpn.head.(cls_logits|bbox_pred)|.*_predictor.(cls_score|bbox_pred|mask_fcn_logits)"


@pytest.mark.parametrize(
    ("name", "outputs", "count"),
    [
        ("retinanet_resnet50_fpn", r".*(cls_logits|bbox_reg)", 2),
        ("fcos_resnet50_fpn", r".*(cls_logits|bbox_reg|bbox_ctrness)", 3),
        ("ssd300_vgg16", r"head.*", 12),
        ("fasterrcnn_mobilenet_v3_large_fpn", ROI_OUTPUTS, 4),
        ("maskrcnn_resnet50_fpn", ROI_OUTPUTS, 5),
        ("fcn_resnet50", r"(aux_)?classifier.4", 2),
        ("googlenet", r"aux..fc2|fc", 3),
        ("inception_v3", r"(AuxLogits.)?fc", 2),
        ("efficientnet_b0", r"classifier.1", 1),
    ],
)
def test_the_output_layers_of_torchvision_models_stay(name, outputs, count):
    options = {"weights_backbone": None} if re.search("net50|vgg|fpn", name) else {}
    options |= {
        "fcn": {"aux_loss": True},
        "goo": {"init_weights": False},
        "inc": {"init_weights": False},
    }.get(name[:3], {})
    with torch.device("meta"):
        model = pytest.importorskip("torchvision.models").get_model(name, **options)
    result, _, report = convert(model)
    first, *others = ordinary(result)
    assert first == ordinary(model)[0]
    assert others == [each for each in ordinary(model) if re.fullmatch(outputs, each)]
    assert len(others) == count
    assert report.count("\n") < 8
    assert len(report) < 600


def test_the_report_lists_the_kinds_that_have_no_adder_form():
    others = nn.ConvTranspose2d(1, 1, 1), nn.Conv3d(1, 1, 1), nn.MultiheadAttention(2, 1), nn.LSTM(1, 1)
    report = convert(nn.ModuleList([*others, nn.LSTM(1, 1), nn.LayerNorm((2, 2)), nn.PReLU()]))[2]
    assert re.findall(r"(\d) cannot convert (\w+)", report) == (
        [("1", "ConvTranspose2d"), ("1", "Conv3d"), ("1", "MultiheadAttention"), ("2", "LSTM")]
    )


@pytest.mark.parametrize(
    ("end", "is_zero"),
    [
        (lambda self, y: y, True),
        (lambda self, y: 0.1 * F.dropout(F.gelu(y)), True),
        (lambda self, y: y * self.gate(y.mean(0)).sigmoid(), True),
        (lambda self, y: y.relu(), False),  # from 0 it would get no gradient
    ],
)
def test_a_branch_with_an_added_norm_starts_at_zero_and_learns(end, is_zero):
    block = Net(lambda self, x: x + end(self, self.b(self.a(x).relu())), **linears("a b gate"))
    block, x = convert(nn.Sequential(nn.Linear(4, 4), block, nn.Linear(4, 4)))[0][1], torch.randn(8, 4)
    assert torch.equal(block(x), x) == is_zero
    block(x).square().sum().backward()
    assert block.b[1].norm.weight.grad.all()


@pytest.mark.parametrize(
    "factor",
    [
        lambda self, x: self.scale,
        lambda self, x: self.scale.tanh() + 1e-6,
        lambda self, x: self.gate(x).chunk(1, 1)[0],
    ],
    ids=["ReZero", "LayerScale", "adaLN-Zero"],
)
def test_a_branch_that_its_own_factor_starts_at_zero_learns(factor):
    block = Net(lambda self, x: x + factor(self, x) * self.b(x), **linears("b gate"))
    block.scale = nn.Parameter(torch.zeros(4))
    for each in block.gate.parameters():
        nn.init.zeros_(each)
    block, x = convert(block, lambda name, _: name == "b")[0], torch.randn(8, 4)
    assert_close(block(x), x, atol=1e-4, rtol=0)
    block(x).square().sum().backward()
    assert any(each.grad is not None and each.grad.abs().max() > 0.01 for each in block.parameters())


def test_a_layer_that_also_runs_outside_a_branch_does_not_start_at_zero():
    model = Net(lambda self, x: self.b(x + self.b(x)), **linears("b"))
    assert convert(model, everything)[0].b[1].norm.weight.all()


def test_a_norm_with_a_relu_inside_does_not_start_at_zero():
    norm = pytest.importorskip("timm.layers").BatchNormAct2d(4)
    model = Net(lambda self, x: x + self.norm(self.conv(x)), conv=conv(), norm=norm)
    assert convert(model, everything)[0].norm.weight.all()


def trained_norm():
    norm = nn.BatchNorm2d(4)
    norm(torch.randn(2, 4, 3, 3) + 9)
    return norm


@pytest.mark.parametrize(
    "make",
    [
        lambda: pytest.importorskip("torchvision.ops").FrozenBatchNorm2d(4),
        lambda: pytest.importorskip("timm.layers.norm_act").FrozenBatchNormAct2d(4, act_layer=nn.Tanh),
        lambda: nn.BatchNorm2d(4).requires_grad_(False).eval(),
        lambda: nn.BatchNorm2d(4, momentum=0),
        trained_norm,
    ],
)
@pytest.mark.parametrize("between", [(), (nn.ReLU(),)], ids=["directly", "later"])
def test_no_stale_norm_stays_behind_a_new_layer(make, between):
    model = nn.Sequential(conv(), make(), conv(), *between, make(), conv())
    result, names, report = convert(model)
    norm = result[-2]
    assert names == ["2.0" if between else "2"]
    assert f"1 norms reset or unfrozen {len(model) - 2}" in report
    assert [type(each) for each in norm.children()] == [type(each) for each in model[-2].children()]
    assert_close(result[1].state_dict(), model[1].state_dict())  # which is behind a kept layer
    assert not norm.running_mean.any()
    result(torch.randn(8, 4, 3, 3)).square().sum().backward()
    assert norm.weight.grad is not None
    assert norm.running_mean.any()


def gated():
    """Squeeze-and-excite and a linear layer, whose norms get one value for each channel at batch 1."""
    gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), conv(8, 4), nn.ReLU(), conv(4, 8), nn.Sigmoid())
    head = nn.Flatten(), nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 4)
    return nn.Sequential(conv(3, 8), nn.ReLU(), Net(scaled, gate=gate), *head)


def scaled(self, x):
    return x * self.gate(x)


def test_added_norms_train_on_single_samples():
    model, patterns = convert(gated())[0], torch.randn(4, 3, 2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.005, momentum=0.9)
    for label in torch.randint(4, (250, 1)):
        optimizer.zero_grad()
        F.cross_entropy(model(patterns[label] + 0.3 * torch.randn(1, 3, 2, 2)), label).backward()
        optimizer.step()
    labels = torch.arange(64) % 4
    logits = model.eval()(patterns[labels] + 0.3 * torch.randn(64, 3, 2, 2))
    assert (logits.argmax(1) == labels).float().mean() > 0.9


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(
    "change",
    [
        lambda model, x: pickle.loads(pickle.dumps(model)),
        lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.fx.symbolic_trace(model),
    ],
)
def test_converted_models_work_with_torchs_tools(change, batch):
    model, x = convert(gated())[0], torch.randn(batch, 3, 2, 2)
    changed = change(copy.deepcopy(model), x)
    for _ in range(2):
        found, expected = changed(x), model(x)
        assert_close(found, expected, atol=1e-4, rtol=1e-4)
        found.sum().backward()


def test_added_norms_merge():
    model, x = convert(gated())[0], torch.randn(16, 3, 2, 2)
    torch.optim.swa_utils.update_bn([x], model)
    fused = adderops.fuse(model.eval())
    found, merged = calls(fused, x)
    assert len(merged) == repr(fused).count("FusedAdder") == 3
    assert_close(found, model(x), atol=1e-4, rtol=1e-4)
    assert_close(adderops.quantize(model, x)(x), model(x), atol=0.1, rtol=0.1)


def test_a_group_norm_network_learns_as_its_twin_does(data):
    with np.load(data / "mnist_test.npz") as file:
        images = F.avg_pool2d((torch.tensor(file["images"])[:, None] / 255 - 0.13) / 0.31, 2)
        labels = torch.tensor(file["labels"]).long()
    twin = nn.Sequential()
    for inputs, outputs, stride in ((1, 16, 1), (16, 32, 2), (32, 32, 1), (32, 64, 2)):
        twin.extend([nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(4, outputs), nn.ReLU()])
    twin.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)])

    def accuracy(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 300)
        for batch in torch.randint(8000, (300, 32)):
            optimizer.zero_grad()
            F.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
            schedule.step()
        return (model.eval()(images[8000:]).argmax(1) == labels[8000:]).float().mean()

    assert accuracy(convert(twin)[0]) > accuracy(twin) - 0.05


class Freezing(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        for each in list(self)[:4]:
            each.eval().requires_grad_(False)
        return self


def test_a_models_own_train_method_freezes_no_new_layer_or_its_norm():
    layers = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1)
    model = copy.deepcopy(adderops.convert(nn.Sequential(Freezing(*layers)), report=None)).eval()
    assert not any(each.training for each in adderops.fuse(model).modules())
    expected = [False, False, True, True, True]
    assert [each.training for each in model.train()[0]] == expected
    assert [each.weight.requires_grad for each in model[0]] == expected
