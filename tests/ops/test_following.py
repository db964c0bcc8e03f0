"""The running mean takes each step's change in the raw offset, however a weight is kept, stepped or used."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

import adderops
from adderops import AdderConv2d, AdderLinear, StableBatchNorm2d


class Net(nn.Module):
    """A norm of what `between` makes of a layer's output. It is registered first, so it is saved first."""

    def __init__(self, between=lambda y, net: y, norm=nn.BatchNorm2d, centred=False):
        super().__init__()
        self.norm, self.between = None, between
        self.gains = nn.Parameter(torch.linspace(0.5, 2, 8))
        layer = AdderConv2d(16, 8, 3, bias=False, centred=centred)
        self.norm = norm(between(layer(maps()), self).shape[1])
        self.layer = layer

    def features(self, x):
        return self.between(self.layer(x), self)

    def forward(self, x):
        return self.norm(self.features(x))


def maps():
    return torch.randn(8, 16, 6, 6).relu()


def channel_means(y):
    return y.detach().transpose(0, 1).flatten(1).double().mean(1)


def step_with_optimizer(model):
    torch.optim.SGD(model.parameters(), 0.1, weight_decay=1).step()


def step_by_hand(model):
    adderops.rescale_gradients(model)
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.data -= 0.1 * (parameter.grad + parameter.data)


def assert_follows(model, run=None, step=step_with_optimizer, read=lambda model: model.norm.running_mean):
    """On an input of zeros a raw layer gives its offset alone, so the mean must move as its features do."""
    zeros, probe = torch.zeros(2, 16, 6, 6), model.features
    for _ in range(2):
        (model if run is None else run)(maps()).sin().sum().backward()
        with torch.no_grad():
            model.eval()
            old = channel_means(probe(zeros))
            before = model.norm.running_mean - old
            model.train()
            step(model)
            found = read(model).clone()
            model.eval()
            new = channel_means(probe(zeros))
            model.train()
        assert (new - old).abs().max() > 0.01
        assert_close(found - new, before, atol=2e-3, rtol=0)


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager", fullgraph=True)


class LowRank(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.randn(8, 2)), nn.Parameter(torch.randn(2, 144))

    def forward(self, weight):
        return weight + (self.a @ self.b).view_as(weight)


def low_rank(layer):
    parametrize.register_parametrization(layer.requires_grad_(False), "weight", LowRank())


def pruned(layer):
    prune.l1_unstructured(layer, "weight", 0.5)


WEIGHTS = {
    "pruned": pruned,
    "pruned for good": lambda layer: (pruned(layer), prune.remove(layer, "weight")),
    "weight norm": parametrizations.weight_norm,
    "spectral norm": parametrizations.spectral_norm,
    "old weight norm": nn.utils.weight_norm,
    "old spectral norm": nn.utils.spectral_norm,
    "low rank": low_rank,
}


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("step", [step_with_optimizer, step_by_hand])
@pytest.mark.parametrize("change", WEIGHTS.values(), ids=WEIGHTS)
def test_a_derived_weight(change, step):
    model = Net()
    change(model.layer)
    assert_follows(model, step=step, read=lambda model: model.state_dict()["norm.running_mean"])


def test_a_derived_weight_in_a_compiled_model():
    model = Net(norm=StableBatchNorm2d)
    pruned(model.layer)
    assert_follows(model, compiled(model))


def test_a_weight_that_no_layer_derives_is_reported():
    model = Net()
    model.features = lambda x: adderops.functional.adder_conv2d(x, 2 * model.layer.weight)
    for _ in range(10):
        model(maps()).sin().sum().backward()
        step_with_optimizer(model)
    with pytest.warns(RuntimeWarning, match="centred=True"):
        model(maps())


def test_measuring_a_weight_leaves_its_parametrization_alone():
    model = Net()
    parametrizations.spectral_norm(model.layer)
    model(maps()).sin().sum().backward()
    before = copy.deepcopy(list(model.layer.buffers()))
    step_with_optimizer(model)
    assert_close(list(model.layer.buffers()), before, rtol=0, atol=0)
    assert all(each.training for each in model.modules())


def after_a_pass(model):
    model.norm.eval()(model.features(maps()))
    return model.norm.train().running_mean


READS = {
    "eval": lambda model: model.eval().norm.running_mean,
    "pass": after_a_pass,
    "copy": lambda model: copy.deepcopy(nn.Sequential(model.layer, model.norm))[1].running_mean,
    "pickle": lambda model: pickle.loads(pickle.dumps([model.layer, model.norm]))[1].running_mean,
    "cast": lambda model: nn.Sequential(model.layer, model.norm).double().float()[1].running_mean,
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_an_update_by_hand_shows_in_every_use(read):
    assert_follows(Net(), step=step_by_hand, read=read)


def test_a_state_loaded_after_an_update_by_hand_stays():
    model, state = Net(), Net().state_dict()
    model(maps()).sin().sum().backward()
    step_by_hand(model)
    model.load_state_dict(state)
    assert_close(model.eval().state_dict(), state, rtol=0, atol=0)


BETWEEN = {
    "scaled": lambda y, net: -(0.5 * y) / 4 + 1,
    "subtracted": lambda y, net: torch.add(1 - y, y, alpha=3) - y * 0.25,
    "learnt scale": lambda y, net: net.gains.view(-1, 1, 1) * y,
    "fixed scale": lambda y, net: y / torch.arange(1.0, 9).view(1, 8, 1, 1) * torch.tensor(2.0),
    "bent": lambda y, net: F.leaky_relu(y, 0.2).abs().relu() + F.prelu(y, net.gains),
    "split": lambda y, net: torch.cat([y.chunk(2, 1)[1], 2 * y.split([3, 5], dim=1)[0]], 1),
    "sliced": lambda y, net: (y * net.gains[:, None, None])[:, -6:].narrow(1, 1, 3)[1:, ..., :2],
    "two batches": lambda y, net: torch.cat([y, y]).chunk(2)[1],
    "moved": lambda y, net: y.flip(2, 3).roll(1, dims=-1).swapaxes(2, 3),
    "summed": lambda y, net: y.sum((2, 3), keepdim=True) / 8,
    "flattened": lambda y, net: torch.cat([y.flatten(1), y.mean((2, 3))], 1)[..., None, None],
    "shuffled": lambda y, net: F.pixel_shuffle(y, 2),
    "transposed": lambda y, net: (y.permute(0, 2, 3, 1) * net.gains)[..., 2:].permute(0, 3, 1, 2),
}


@pytest.mark.parametrize("between", BETWEEN.values(), ids=BETWEEN)
def test_operations_before_the_norm(between):
    assert_follows(Net(between))


def test_operations_in_a_compiled_model():
    names = "learnt scale", "split"
    model = Net(lambda y, net: torch.cat([BETWEEN[name](y, net) for name in names], 1))
    assert_follows(model, compiled(model))


def in_place(y, _):
    y.mul_(0.5)
    return y


def test_an_operation_in_place_in_a_compiled_model():
    model = Net(in_place)
    assert_follows(model, compiled(model))


def test_a_linear_layers_channels_come_last():
    class Points(Net):
        def features(self, x):
            return self.layer(x.flatten(2).mT).chunk(2, -1)[1].transpose(1, 2)

    model = Points(norm=nn.BatchNorm1d)
    model.layer = AdderLinear(16, 16, bias=False)
    assert_follows(model)


def test_every_layer_of_a_stream_is_followed_across_graphs():
    model = Net()
    model.more = nn.ModuleList([AdderConv2d(16, 8, 3, bias=False) for _ in range(2)])
    torch.compiler.reset()
    join = torch.compile(lambda y, z: 0.5 * y + z, backend="aot_eager", fullgraph=True)

    def features(x):
        y = model.layer(x)
        for layer in model.more:
            y = join(y, layer(x))
        return y

    model.features = features
    assert_follows(model)


class Tagged(torch.Tensor):
    """As MONAI's and fastai's tensors do, it hands its attributes on."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, cls) and args and isinstance(args[0], cls) and result is not args[0]:
            result.__dict__ = copy.deepcopy(vars(args[0]))
            result.seen = (*result.seen, func) if hasattr(result, "seen") else (func,)
        return result


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, StableBatchNorm2d])
def test_another_tensor_subclass(norm):
    model = Net(lambda y, net: 0.5 * F.dropout(y, 0), norm)
    assert_follows(model, lambda x: model(x.as_subclass(Tagged)))


def test_another_subclass_sees_its_norm_and_nothing_of_ours():
    model, x = Net(), maps().as_subclass(Tagged)
    x.label = "scan"
    y = model.layer(x)
    output = model.norm(y)
    assert (type(y), type(output), output.seen[-1]) == (Tagged, Tagged, F.batch_norm)
    assert vars(output).keys() == {"label", "seen"}
    y = y.detach()
    y.seen = ()
    assert b"adderops" not in pickle.dumps(y)


def shared(model, run, shifts):
    """The distance, in deviations, from the running mean to the average over the calls of a step."""
    optimizer, found = torch.optim.SGD(model.parameters(), 1e-3, weight_decay=10), []
    for _ in range(4):
        optimizer.zero_grad()
        for shift in shifts:
            run(maps() + shift).sin().sum().backward()
        optimizer.step()
    for shift in shifts:
        found.append(
            torch.var_mean(model.features(torch.cat([maps() for _ in range(16)]) + shift), (0, 2, 3))
        )
    var, mean = (torch.stack(each).mean(0) for each in zip(*found, strict=True))
    assert_close(model.norm.running_var, var, rtol=0.5, atol=0)
    return ((model.norm.running_mean - mean) / var.sqrt()).abs().max()


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("norm", [nn.BatchNorm2d, StableBatchNorm2d])
def test_a_shared_norm_averages_its_calls(norm, momentum, centred):
    model = Net(norm=lambda count: norm(count, momentum=momentum), centred=centred)
    assert shared(model, model, (0, 0.5, 2)) < 0.4
    assert model.norm.num_batches_tracked == 12
    assert shared(model, model, (2, 0)) < 0.4
    assert shared(model, model, (1,)) < 0.4


@pytest.mark.parametrize("centred", [False, True])
def test_a_shared_norm_in_a_compiled_model(centred):
    model = Net(centred=centred)
    assert shared(model, compiled(model), (0, 2)) < 0.4


def test_a_shared_norm_follows_each_step():
    model = Net()
    assert_follows(model, lambda x: model(x) + model(x + 1))


def test_a_shared_norm_after_a_frozen_layer():
    model = Net()
    model.layer.requires_grad_(False)
    assert shared(model, lambda x: model(x.requires_grad_()), (0, 2)) < 0.4


def test_a_discriminator_keeps_its_average_through_the_generators_step():
    model, fake = Net(), nn.Parameter(torch.tensor(2.0))
    ours, theirs = torch.optim.SGD(model.parameters(), 1e-3), torch.optim.SGD([fake], 0)
    for _ in range(4):
        (model(maps()) + model(maps() + fake)).sin().sum().backward()
        ours.step()
        model.requires_grad_(False)(maps() + fake).sin().sum().backward()
        model.requires_grad_()
        theirs.step()
    features = [model.features(maps() + shift) for shift in (0, 2, 2)]
    error = model.norm.running_mean - channel_means(torch.cat(features))
    assert error.abs().max() < features[0].std((0, 2, 3)).min()


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, StableBatchNorm2d])
def test_a_cumulative_average_needs_no_no_grad(norm):
    model, batches = Net(norm=lambda count: norm(count, momentum=None)), [maps() + each for each in range(4)]
    for _ in range(2):
        model.norm.reset_running_stats()
        for batch in batches:
            loss = model(batch).sin().sum()
        assert_close(model.norm.running_mean, channel_means(model.features(torch.cat(batches))).float())
        loss.backward()
        step_with_optimizer(model)
