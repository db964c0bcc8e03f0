"""Ghost layers and models against timm's, in float64 so that no ReLU flips."""

import copy

import pytest
import timm
import torch
from timm.models import ghostnet as theirs
from torch import nn
from torch.nn.utils import parametrizations, prune

import adderops
from adderops import AdderConv2d, GhostBottleneck, GhostModule, GhostModuleV2
from ghost_models import assert_same_step, operators, randomised, step

modes = pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])


def pair(kind, *args, **kwargs):
    reference = randomised(getattr(theirs, kind.__name__)(*args, **kwargs)).double()
    ours = kind(*args, **kwargs, dtype=torch.float64)
    ours.load_state_dict(reference.state_dict())
    return ours, reference


def images(channels=6, size=(9, 8), batch=3):
    return torch.randn(batch, channels, *size, dtype=torch.float64)


@modes
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"])
@pytest.mark.parametrize(
    ("kind", "args", "kwargs"),
    [
        (GhostModule, (6, 16), {}),
        (GhostModule, (6, 37), {"ratio": 3, "dw_size": 5, "act_layer": nn.Hardswish}),
        (GhostModule, (6, 9), {"kernel_size": 3, "stride": 2, "dw_size": 7, "act_layer": nn.SiLU}),
        (GhostModule, (6, 8), {"dw_size": 9, "act_layer": nn.ReLU6}),
        (GhostModule, (6, 8), {"act_layer": nn.LeakyReLU}),
        (GhostModuleV2, (6, 11), {}),
        (GhostBottleneck, (6, 20, 6), {}),
        (GhostBottleneck, (6, 20, 10), {"dw_kernel_size": 5, "stride": 2, "se_ratio": 0.25}),
        (GhostBottleneck, (6, 20, 10), {"stride": 3, "mode": "attn"}),
    ],
)
def test_layers_agree_with_timm(kind, args, kwargs, layout, training):
    ours, reference = pair(kind, *args, **kwargs)
    x = images().contiguous(memory_format=layout)
    assert_same_step(ours.train(training), reference.train(training), x)
    assert ours(x).is_contiguous(memory_format=layout)


@pytest.mark.parametrize(
    ("name", "build"),
    [
        ("ghostnet_100", adderops.models.ghostnet),
        ("ghostnetv2_100", adderops.models.ghostnet_v2),
    ],
)
def test_networks_agree_with_timm(name, build):
    reference = randomised(timm.create_model(name, num_classes=7, drop_rate=0.0)).double()
    ours = build(num_classes=7, drop_rate=0.0).double()
    ours.load_state_dict(reference.state_dict())
    for training in (False, True):
        assert_same_step(ours.train(training), reference.train(training), images(3, (64, 72), 2), 1e-6)


@pytest.mark.parametrize(("name", "width"), [("ghostnet_050", 0.5), ("ghostnet_130", 1.3)])
def test_other_widths_have_timms_shapes(name, width):
    with torch.device("meta"):
        adderops.models.ghostnet(width=width).load_state_dict(timm.create_model(name).state_dict())


def test_a_module_is_one_operator_after_its_convolution():
    names = operators(GhostModule(6, 9).double().eval(), images())
    assert names[-1] == "adderops::ghost"
    assert not {"aten::cat", "aten::native_batch_norm", "aten::slice.Tensor"} & set(names)


def _replace_norms(module, make):
    for branch in (module.primary_conv, module.cheap_operation):
        branch[1] = make(branch[1].num_features).double()


def _doubles(module, inputs, output):
    return 2 * output


CHANGES = {
    "cumulative": lambda m: _replace_norms(m, lambda c: nn.BatchNorm2d(c, momentum=None)),
    "untracked": lambda m: _replace_norms(m, lambda c: nn.BatchNorm2d(c, track_running_stats=False)),
    "tracking_turned_off": lambda m: setattr(m.primary_conv[1], "track_running_stats", False),
    "not_affine": lambda m: _replace_norms(m, lambda c: nn.BatchNorm2d(c, 1e-2, 0.3, affine=False)),
    "no_norm": lambda m: _replace_norms(m, nn.Identity),
    "group_norm": lambda m: _replace_norms(m, lambda c: nn.GroupNorm(2, c)),
    "sync_norm": nn.SyncBatchNorm.convert_sync_batchnorm,
    "one_frozen": lambda m: m.primary_conv[1].eval().requires_grad_(False),
    "two_activations": lambda m: m.cheap_operation.__setitem__(2, nn.SiLU()),
    "appended": lambda m: m.primary_conv.append(nn.Tanh()),
    "dilated": lambda m: vars(m.cheap_operation[0]).update(dilation=(2, 2), padding=(2, 2)),
    "pruned_primary": lambda m: prune.l1_unstructured(m.primary_conv[0], "weight", 0.5),
    "pruned_cheap": lambda m: prune.l1_unstructured(m.cheap_operation[0], "weight", 0.5),
    "parametrized": lambda m: parametrizations.weight_norm(m.cheap_operation[0]),
    "hooked_branch": lambda m: m.cheap_operation.register_forward_hook(_doubles),
    "hooked_norm": lambda m: m.primary_conv[1].register_forward_hook(_doubles),
    "hooked_activation": lambda m: m.cheap_operation[2].register_forward_hook(_doubles),
}


@modes
@pytest.mark.parametrize("change", CHANGES)
def test_changed_submodules_agree_with_timm(change, training):
    ours, reference = pair(GhostModule, 6, 8)
    for module in (ours, reference):
        CHANGES[change](module.train(training))
    for _ in range(2):
        assert_same_step(ours, reference, images())


def test_a_hook_on_the_second_module_sees_no_shortcut():
    ours, reference = pair(GhostBottleneck, 6, 12, 6)
    for block in (ours, reference):
        block.ghost2.register_forward_hook(_doubles)
    assert_same_step(ours, reference, images())


def test_global_hooks_see_every_submodule():
    module, seen = GhostModule(6, 8).double(), []
    with nn.modules.module.register_module_forward_hook(lambda each, *_: seen.append(each)):
        module(images())
    assert set(seen) == set(module.modules())


def test_eval_mode_never_uses_stale_weights():
    ours, reference = pair(GhostModule, 6, 8)
    x = images()
    with torch.no_grad():
        ours.eval()(x)
        for module in (ours, reference.eval()):
            for tensor in module.state_dict().values():
                tensor.data.mul_(2)
        torch.testing.assert_close(ours(x), reference(x))


def test_ratio_one_has_no_cheap_branch():
    module = randomised(GhostModule(6, 5, ratio=1)).double()
    assert all(key.startswith("primary_conv.") for key in module.state_dict())
    reference = copy.deepcopy(module)
    torch.testing.assert_close(step(module, x := images()), step(reference, x, reference.primary_conv))


@pytest.mark.parametrize("cheap", [nn.Conv2d, AdderConv2d])
def test_adder_layers_as_primary_and_cheap(cheap):
    ours = randomised(GhostModule(6, 9, 3, primary_layer=AdderConv2d, cheap_layer=cheap)).double()
    reference = theirs.GhostModule(6, 9)
    reference.primary_conv, reference.cheap_operation = copy.deepcopy(list(ours.children()))
    assert type(ours.cheap_operation[0]) is cheap
    assert_same_step(ours, reference, images())


@pytest.mark.parametrize("shape", [(3, 8, 9, 8), (8, 1, 1)])
def test_residual(shape):
    module, x, residual = GhostModule(6, 8).double().eval(), images(), torch.randn(shape).double()
    torch.testing.assert_close(module(x, residual), module(x) + residual)


def test_empty_batch_leaves_the_statistics():
    ours, reference = pair(GhostModule, 6, 8)
    assert ours(images(batch=0)).shape == reference(images(batch=0)).shape
    torch.testing.assert_close(ours.state_dict(), reference.state_dict())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: GhostModule(4, 8, dw_size=4), "dw_size must be odd"),
        (lambda: GhostModule(4, 8, ratio=0), "ratio must be a positive integer"),
        (lambda: GhostBottleneck(4, 8, 4, mode="v3"), "mode must be"),
        (lambda: GhostModule(4, 8)(torch.ones(1, 4, 1, 1)), "more than 1 value per channel"),
        (lambda: adderops.models.ghostnet(width=0), "must be positive"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("mode", ["original", "attn"])
def test_accelerate_swaps_timms_layers(mode):
    block = theirs.GhostBottleneck(6, 16, 6, se_ratio=0.25, mode=mode)
    model = randomised(nn.Sequential(block, block, theirs.GhostModule(6, 8))).double()
    block.ghost1.cheap_operation[0].requires_grad_(False)
    prune.l1_unstructured(model[2].cheap_operation[0], "weight", 0.5)
    fast = adderops.accelerate(model)
    assert fast[0] is fast[1]
    assert type(model[0]) is theirs.GhostBottleneck
    assert not any(type(each).__module__.startswith("timm") for each in fast.modules())
    assert_same_step(fast, model, images())
