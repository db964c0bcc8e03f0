import copy
import pickle

import pytest
import torch
from torch import fx, nn
from torch.testing import assert_close

import adderops
from adderops import AdderConv2d, StableBatchNorm1d, StableBatchNorm2d, models
from adderops.layers.adder import AdderLayer
from authors import adder2d

KINDS = {4: (StableBatchNorm2d, nn.BatchNorm2d), 3: (StableBatchNorm1d, nn.BatchNorm1d)}
KINDS[2] = KINDS[3]


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def results(norm, x, grad):
    x = x.detach().requires_grad_()
    output = norm(x)
    output.backward(grad)
    return [output, x.grad, *[each.grad for each in norm.parameters()], *norm.buffers()]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("arrange", [torch.Tensor.contiguous, channels_last])
@pytest.mark.parametrize("shape", [(128, 4, 32, 32), (128, 4, 1024), (131072, 4)])
def test_statistics_are_accurate_far_from_zero(shape, arrange, backend):
    """Like a layer of the authors' ResNet-20. A round mean would hide the error, since it sums exactly."""
    x, grad = arrange(torch.randn(shape) * 4 - 2247), torch.randn(shape)
    ours, theirs = (kind(4, momentum=1.0) for kind in KINDS[len(shape)])
    with adderops.use_backend(backend):
        found = results(ours, x, grad)
    for actual, expected in zip(found, results(theirs.double(), x.double(), grad.double()), strict=True):
        assert (actual - expected).double().norm() <= 2e-4 * expected.double().norm()
    assert (ours.running_mean - theirs.running_mean).abs().max() < 1e-3


@pytest.mark.parametrize("shape", [(3, 4, 5, 2), (3, 4, 1), (3, 4), (0, 4, 2, 2)])
@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}]
)
def test_every_mode_is_torchs(shape, options):
    ours, theirs = (kind(4, dtype=torch.float64, **options) for kind in KINDS[len(shape)])
    for training in (True, True, False):
        x, grad = torch.randn(2, *shape, dtype=torch.float64)
        assert_close(results(ours.train(training), x, grad), results(theirs.train(training), x, grad))
    assert_close(ours.state_dict(), theirs.state_dict())


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="expected 4D input"):
        StableBatchNorm2d(4)(torch.randn(2, 4))
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        StableBatchNorm1d(4)(torch.randn(1, 4))


@pytest.mark.parametrize("name", ["lenet5", "vgg_small", "vgg16", "resnet20", "resnet50", "regnet"])
def test_models_have_one_after_each_adder_layer_and_twins_have_none(name):
    with torch.device("meta"):
        adder, twin = (list(models.create(name, layer=layer).modules()) for layer in ("adder", "conv"))
    stable = StableBatchNorm1d | StableBatchNorm2d
    assert [isinstance(each, AdderLayer) for each in adder[:-1]] == [
        isinstance(each, stable) for each in adder[1:]
    ]
    assert not any(isinstance(each, stable) for each in twin)


@pytest.mark.parametrize(
    ("layer", "change"),
    [
        (nn.Conv2d, lambda model: adderops.convert(model, lambda *_: True, report=None)),
        (adder2d, adderops.accelerate),
        (AdderConv2d, adderops.accelerate),
    ],
)
def test_a_users_norm_becomes_accurate(layer, change):
    model = nn.Sequential(layer(2, 4, 1), nn.BatchNorm2d(4))
    changed = change(model)
    assert type(model[1]) is nn.BatchNorm2d
    assert changed[1].state_dict().keys() == model[1].state_dict().keys()
    output = changed(channels_last(torch.randn(128, 2, 32, 32) + 500))
    assert output.double().mean((0, 2, 3)).abs().max() < 1e-3


def test_a_model_without_adder_layers_keeps_its_norms():
    assert type(adderops.accelerate(nn.Sequential(nn.BatchNorm2d(4)))[0]) is nn.BatchNorm2d


@pytest.mark.parametrize(
    "change",
    [
        fx.symbolic_trace,
        lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
        lambda model: torch.export.export(model, (torch.randn(3, 2, 4, 4),)).module(),
        lambda model: pickle.loads(pickle.dumps(model)),
        nn.SyncBatchNorm.convert_sync_batchnorm,
    ],
)
def test_torchs_tools_take_them_in_training(change):
    block = models.resnet20().layer1[0]
    model = nn.Sequential(
        AdderConv2d(2, 16, 1), StableBatchNorm2d(16), block, nn.Flatten(), StableBatchNorm1d(256)
    )
    changed, x = change(copy.deepcopy(model)), torch.randn(3, 2, 4, 4)
    assert_close(changed(x), model(x), atol=1e-2, rtol=0)
    assert_close(list(changed.buffers()), list(model.buffers()), atol=1e-4, rtol=1e-4)


def test_a_traced_hook_runs_once():
    model, x = nn.Sequential(StableBatchNorm2d(2)), torch.randn(3, 2, 4, 4)
    model[0].register_forward_hook(lambda _, __, output: 2 * output)
    assert_close(fx.symbolic_trace(model)(x), model(x))


def test_transforms_are_accurate_too():
    x = channels_last(torch.randn(128, 4, 32, 32) * 4 - 2247)
    output, _ = torch.func.vjp(StableBatchNorm2d(4, track_running_stats=False), x)
    assert output.double().mean((0, 2, 3)).abs().max() < 1e-3
