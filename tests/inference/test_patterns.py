"""What `fuse` merges, and that what it cannot merge stays right."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

import adderops
import authors
from adder_models import MAPS, Block, Residual, adder, assert_same, block, calls, how_it_runs, merges, trained
from adderops import AdderConv1d, AdderConv2d, AdderLinear


def statements(s, x):
    y = s.first(x)
    y.add_(x)
    F.relu(y, inplace=True)
    return y


def raw_is_returned(s, x):
    y = s.a(x)
    return s.m(y).relu(), y


def normed_is_returned(s, x):
    y = s.first(x)
    return y.relu(), y


def view_sees_the_activation(s, x):
    y = s.first(x)
    view = y.flatten(1)
    y.relu_()
    return view


def adds_into_the_input(s, x):
    x += s.first(x)
    return x.relu()


def input_changes_before_the_add(s, x):
    y = s.first(x)
    view = x.mT
    view *= 2
    return (y + x).relu()


def attribute_is_written_to(s, x):
    view = x.data
    view += 1
    return s.first(x)


def sizes_are_not_aliased(s, x):
    rows = count = x.shape[2]
    count += 1
    return s.first(x) * rows + count


def functional_norm(s, x):
    return F.batch_norm(s.a(x), s.m.running_mean, s.m.running_var, s.m.weight, s.m.bias, s.training, 1.0)


def collects_a_list(s, x):
    outputs = []
    for layer, norm in ((s.a, s.m), (s.b, s.n)):
        outputs.append(norm(layer(x)))
    return torch.cat(outputs, 1)


def counts_its_training_steps(s, x):
    if s.training:
        s.steps = random.random()
    return s.first(x)


def reads_an_optional_part(s, x):
    pool = getattr(s, "pool", None)
    return s.first(x if pool is None else pool(x)).relu()


FORMS = {
    "effects-in-training": (counts_its_training_steps, ["identity"]),
    "function": (lambda s, x: F.relu(s.first(x)), ["relu"]),
    "torch": (lambda s, x: torch.relu_(torch.add(s.first(x), x)), ["relu+"]),
    "methods": (lambda s, x: s.first(x).add(x).relu(), ["relu+"]),
    "residual-first": (lambda s, x: F.hardswish(x + s.first(x)), ["hardswish+"]),
    "relu6": (lambda s, x: F.relu6(s.skip(s.first(x)), True), ["relu6"]),
    "silu": (lambda s, x: F.silu(s.first(x)), ["silu"]),
    "other-activation": (lambda s, x: F.gelu(s.first(x) + x), ["identity+"]),
    "activation-before-add": (lambda s, x: s.relu(s.first(x)) + x, ["relu"]),
    "scaled-add": (lambda s, x: s.first(x).add(x, alpha=2).relu(), ["identity"]),
    "constant-add": (lambda s, x: (s.first(x) + 1).relu(), ["identity"]),
    "size-add": (lambda s, x: (s.first(x) + x.shape[0]).relu(), ["identity"]),
    "doubled": (lambda s, x: (y := s.first(x)) + y, ["identity"]),
    "two-branches": (lambda s, x: (s.first(x) + s.n(s.b(x))).relu(), ["identity", "relu+"]),
    "in-place-branch": (lambda s, x: s.first(x) + s.relu(s.n(s.b(x))), ["relu", "identity+"]),
    "in-place-shortcut": (lambda s, x: s.first(x) + s.relu(x), ["identity"]),
    "broadcast-residual": (lambda s, x: (s.first(x) + x.mean((2, 3), True)).relu(), ["identity"]),
    "broadcast-output": (lambda s, x: (s.first(x[:1]) + x).relu(), ["identity"]),
    "promoting-residual": (lambda s, x: (s.first(x) + x.double()).relu(), ["identity"]),
    "in-place-keeps-dtype": (lambda s, x: s.first(x).add_(x.double()), ["identity"]),
    "strided-residual": (lambda s, x: s.first(x) + x.mT.contiguous().mT, ["identity"]),
    "shared-layer": (lambda s, x: s.n(s.a(s.first(x).relu())), ["relu", "identity"]),
    "shared-and-bare": (lambda s, x: (s.first(x), s.a(x)), ["identity"]),
    "weight-is-read": (lambda s, x: s.first(x) * s.a.weight.mean() * s.a.out_channels, ["identity"]),
    "dropout": (lambda s, x: F.dropout(s.first(x), 0.5, s.training), ["identity"]),
    "no-norm": (lambda s, x: s.a(x).abs(), []),
    "keyword-call": (lambda s, x: s.m(input=s.a(x)), ["identity"]),
    "statements": (statements, ["relu+"]),
    "raw-is-returned": (raw_is_returned, []),
    "normed-is-returned": (normed_is_returned, ["identity"]),
    "view": (view_sees_the_activation, ["identity"]),
    "adds-into-the-input": (adds_into_the_input, ["identity"]),
    "input-changes": (input_changes_before_the_add, ["identity"]),
    "attribute-is-written-to": (attribute_is_written_to, ["identity"]),
    "sizes": (sizes_are_not_aliased, ["identity"]),
    "rank-is-read": (lambda s, x: s.m(y := s.a(x)) * y.dim() + y.ndim, ["identity"]),
    "optional-part": (reads_an_optional_part, ["relu"]),
    "functional-norm": (functional_norm, ["identity"]),
    "list": (collects_a_list, ["identity", "identity"]),
}


@pytest.mark.parametrize(("forward", "expected"), FORMS.values(), ids=FORMS.keys())
def test_forms(forward, expected):
    assert merges(block(forward)) == expected


def chain(*more):
    return nn.Sequential(adder(), nn.BatchNorm2d(4), *more)


def test_chains_cross_module_boundaries():
    body = nn.Sequential(chain(nn.SiLU()), chain(), nn.ReLU6(), chain())
    model = block(lambda s, x: s.body(x) + s.shortcut(x), body=body, shortcut=chain())
    assert merges(nn.Sequential(model, nn.ReLU())) == ["silu", "relu6", "identity", "relu+"]


def test_a_shared_block_stays_shared():
    shared = Residual()
    model = nn.Sequential(shared, shared)
    assert merges(model) == ["relu", "relu+"] * 2
    fused = adderops.fuse(model)
    assert fused[0] is fused[1]


def with_context(s, x):
    with torch.no_grad():
        y = s.first(x)
    return s.inner(y)


def keeps_a_value(s, x):
    s.kept = s.first(x)
    return s.inner(s.kept)


def logs_a_value(s, x):
    s.log.append(s.first(x))
    return s.inner(x) + len(s.log) * 0


def catches(s, x):
    try:
        return s.inner(s.first(x).view(7, 7))
    except RuntimeError:
        return s.inner(x)


def asks_a_child(s, x):
    extra = s.nothing(x)
    return s.inner(s.first(x) if extra is None else x)


def asks_a_child_for_an_optional_part(s, x):
    extra = getattr(s, "extra", None)
    extra = s.nothing(x) if extra is None else extra
    return s.inner(s.first(x) if extra is None else x)


class Nothing(nn.Module):
    def forward(self, x):
        return None if x.numel() else x


def keeps_a_value_in_either_mode(s, x):
    if s.log is not None or s.training:
        s.kept = x
    return s.inner(s.first(x))


DYNAMIC = {
    "flag-among-others": keeps_a_value_in_either_mode,
    "data-dependent": lambda s, x: s.inner(s.first(x) if x.abs().sum() > 0 else x),
    "isinstance": lambda s, x: s.inner(s.first(x) * (2 if isinstance(x, torch.Tensor) else 3)),
    "is-tensor": lambda s, x: s.inner(s.first(x) * (2 if torch.is_tensor(x) else 3)),
    "grad-mode": lambda s, x: s.inner(s.first(x) * (2 if torch.is_grad_enabled() else 3)),
    "python-random": lambda s, x: s.inner(s.first(x) + 0 * random.random()),
    "torch-random": lambda s, x: s.inner(s.first(x) + 0 * torch.rand(1).item()),
    "context": with_context,
    "attribute-write": keeps_a_value,
    "list-write": logs_a_value,
    "exception": catches,
    "none": asks_a_child,
    "none-in-an-optional-part": asks_a_child_for_an_optional_part,
    "none-directly": lambda s, x: s.inner(s.first(x) if s.nothing(x) is None else x),
    "reaches-inside": lambda s, x: s.inner(x) + s.inner.first(x) if x.numel() else x,
}


@pytest.mark.parametrize("forward", DYNAMIC.values(), ids=DYNAMIC.keys())
def test_code_that_a_plain_trace_would_change(forward):
    model = block(forward, inner=Residual(), log=[], nothing=Nothing())
    assert "relu, relu+" in ", ".join(merges(model))


def test_code_may_walk_and_slice_a_sequential():
    def forward(s, x):
        taps = [x]
        for layer in s.body if x.numel() else ():
            taps.append(layer(taps[-1]))
        return taps, s.body[:2](x), s.body(x)

    assert merges(block(forward, body=chain(nn.ReLU()))) == ["identity", "relu"]


@pytest.mark.parametrize(
    ("index", "expected"), [(0, ["relu"]), (1, ["relu"]), (2, ["identity", "relu"]), (3, ["relu", "relu"])]
)
@pytest.mark.parametrize("before", [False, True])
def test_hooks_still_run(index, expected, before):
    model, other = chain(nn.ReLU(), chain(nn.ReLU())), Residual()
    for hooked in (model[index], [*other.children()][index]):
        if before:
            hooked.register_forward_pre_hook(lambda module, args: 2 * args[0])
        else:
            hooked.register_forward_hook(lambda module, args, output: 2 * output)
    assert merges(model) == expected
    assert merges(other) == []


def test_a_hooked_block_fuses_inside():
    inner = chain()
    inner.register_forward_hook(lambda module, args, output: -output)
    assert merges(nn.Sequential(inner, nn.ReLU())) == ["identity"]


@pytest.mark.parametrize("name", ["a", "m"])
@pytest.mark.parametrize(
    "change",
    [
        lambda module: prune.l1_unstructured(module, "weight", 0.5),
        lambda module: prune.l1_unstructured(module, "bias", 0.5),
        parametrizations.weight_norm,
    ],
)
def test_pruning_and_parametrizations_are_applied(name, change):
    model = Residual()
    change(model.get_submodule(name))
    assert merges(model) == ["relu", "relu+"]


def test_a_pruned_weight_is_brought_up_to_date():
    model, x = chain(), torch.randn(MAPS)
    prune.l1_unstructured(model[0], "weight", 0.5)
    trained(model)[0].weight_orig.data.mul_(1.1)
    assert_same(adderops.fuse(model)(x), model(x))


class Doubling(nn.BatchNorm2d):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("norm", "expected"),
    [
        (lambda: nn.BatchNorm2d(4, affine=False, eps=0.5), ["relu"]),
        (lambda: nn.SyncBatchNorm(4), ["relu"]),
        (lambda: nn.BatchNorm2d(4, track_running_stats=False), []),
        (lambda: nn.GroupNorm(2, 4), []),
        (lambda: Doubling(4), ["identity"]),
    ],
)
def test_norms(norm, expected):
    assert merges(nn.Sequential(adder(), norm(), nn.ReLU())) == expected


def with_residual(layer, norm):
    return block(lambda s, x, r: (s.first(x) + r).relu(), a=layer, m=norm)


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize(
    "options", [{"padding": "same", "dilation": 3}, {"padding": 1, "stride": 2, "groups": 2}]
)
@pytest.mark.parametrize("axes", [1, 2])
def test_geometries(axes, options, mode):
    kind, norm = ((AdderConv1d, nn.BatchNorm1d), (AdderConv2d, nn.BatchNorm2d))[axes - 1]
    layer, shape = kind(4, 6, (2, 3)[:axes], padding_mode=mode, **options), (2, 4, 7, 8)[: axes + 2]
    output = layer(torch.zeros(shape)).shape
    assert merges(with_residual(layer, norm(6)), shape, output) == ["relu+"]


@pytest.mark.parametrize(
    ("layer", "shapes", "expected"),
    [
        (lambda: AdderLinear(5, 6), [(9, 5), (9, 6)], ["relu+"]),
        (lambda: AdderLinear(5, 6), [(9, 5), (6,)], ["identity"]),
        # In these the norm's channels are not the layer's, though there are as many.
        (lambda: AdderLinear(5, 6), [(9, 6, 5), (9, 6, 6)], []),
        (lambda: AdderConv1d(5, 6, 3), [(5, 8), (6, 6)], []),
    ],
)
def test_the_norm_works_on_dimension_1(layer, shapes, expected):
    assert merges(with_residual(layer(), nn.BatchNorm1d(6)), *shapes) == expected


def test_a_norm_over_another_dimension_stays():
    assert merges(nn.Sequential(AdderLinear(5, 6), nn.BatchNorm1d(3)), (9, 3, 5)) == []


@pytest.mark.parametrize("bias", [False, True])
def test_ordinary_convolutions_take_in_their_norms(bias):
    stem = nn.Conv2d(4, 4, (3, 2), padding="same", groups=2, bias=bias)
    model, x = trained(nn.Sequential(stem, nn.BatchNorm2d(4), nn.ReLU(), chain())), torch.randn(MAPS)
    found, (plan,), _ = how_it_runs(adderops.fuse(model), x)
    assert_same(found, model(x))
    assert [type(step).__name__ for step in plan.steps] == ["Conv", "Adder"]


def test_the_module_keeps_its_class_methods_and_arguments():
    model, x = trained(Residual()), torch.randn(MAPS)
    fused = adderops.fuse(model)
    assert isinstance(fused, Residual)
    assert_same(fused.first(x), model.first(x))
    for args, keywords, expected in (((), {"x": x}, 2), ((x, None), {}, 2), ((x,), {"gain": 2}, 2)):
        found, seen = calls(fused, *args, **keywords)
        assert_same(found, model(*args, **keywords))
        assert len(seen) == expected
    with pytest.raises(TypeError, match="positional arguments"), torch.no_grad():
        fused(x, None, None)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.append(nn.Tanh()),
        lambda m: m.__setitem__(2, nn.Tanh()),
        lambda m: m.pop(2),
        lambda m: m.insert(1, nn.Tanh()),
    ],
)
def test_later_changes_take_effect(change):
    model, x = trained(chain(nn.ReLU())), torch.randn(MAPS)
    fused = adderops.fuse(model)
    change(model), change(fused)
    assert_same(fused(x), model(x))


def test_sharing_and_requires_grad_are_kept():
    model = Residual()
    model.b.weight = model.a.weight.requires_grad_(False)
    fused = adderops.fuse(trained(model))
    first, second = fused.a, fused.b
    assert first.weight is second.weight
    assert not first.weight.requires_grad


def test_fuse_leaves_its_argument_and_can_be_repeated():
    model = trained(nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), Residual(), adder()))
    text, x = repr(model), torch.randn(MAPS)
    twice = adderops.fuse(adderops.fuse(model))
    assert repr(model) == text
    found, seen = calls(twice, x)
    assert_same(found, model(x))
    assert seen == ["relu", "relu+"]


def test_a_module_without_forward_fuses_its_children():
    fused = adderops.fuse(nn.ModuleList([Block(inner=trained(Residual()))]).eval())
    assert calls(fused[0].inner, torch.randn(MAPS))[1] == ["relu", "relu+"]


@pytest.mark.parametrize("shape", [(9, 5), (4, 6, 5), (2, 3, 4, 5)])
def test_the_norm_that_convert_adds_works_on_the_last_dimension(shape):
    model = adderops.convert(nn.Sequential(nn.Linear(5, 6), nn.ReLU()), lambda *_: True, report=None)
    assert merges(model, shape) == ["relu"]


@pytest.mark.parametrize(
    ("package", "create"),
    [
        ("torchvision.models.resnet", lambda p: p.ResNet(p.Bottleneck, [1] * 4, 3, width_per_group=2)),
        ("torchvision.models", lambda p: p.mobilenet_v2(width_mult=0.25, num_classes=3)),
        ("timm", lambda p: p.create_model("test_resnet", num_classes=3)),
        ("timm", lambda p: p.create_model("test_efficientnet", num_classes=3)),
        ("timm", lambda p: p.create_model("test_byobnet", num_classes=3)),
    ],
)
def test_every_layer_of_others_networks_merges(package, create):
    model = adderops.convert(create(pytest.importorskip(package)), report=None)
    model = trained(model.double(), (2, 3, 64, 64))
    x = torch.randn(1, 3, 64, 64, dtype=torch.float64)
    found, seen = calls(adderops.fuse(model), x)
    assert_same(found, model(x))
    assert len(seen) == sum(isinstance(each, AdderConv2d) for each in model.modules())


def test_the_authors_layer_merges():
    assert merges(nn.Sequential(authors.adder2d(4, 4, 3, bias=True), nn.BatchNorm2d(4), nn.ReLU())) == [
        "relu"
    ]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_child_may_write_to_its_input():
    model = Residual(skip=torch.jit.script(nn.ReLU(inplace=True)))
    assert merges(model) == ["relu", "identity"]
