"""The running statistics after an adder layer describe its present weights. Other norms' are torch's."""

import copy

import pytest
import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d
from torch import nn
from torch.optim.swa_utils import update_bn
from torch.testing import assert_close

import adderops
from adderops import AdderConv2d, StableBatchNorm2d
from learning import cnn, top1, train
from native.variants import cpu_variant  # noqa: F401
from running_suite import check_updates_after_an_adder_layer


class Then(nn.Module):
    """Two adder layers, and a norm of what `join` makes of their outputs."""

    def __init__(self, join=lambda a, b: a, norm=nn.BatchNorm2d, channels=8):
        super().__init__()
        self.a, self.b = AdderConv2d(32, 8, 3), AdderConv2d(32, 8, 3)
        self.join, self.norm = join, norm(channels)

    def forward(self, x):
        return self.norm(self.join(self.a(x), self.b(x)))


def maps(count=32):
    return torch.randn(count, 32, 8, 8).relu()


def lag(model, run=None, closure=False):
    """In deviations, after three steps whose weight decay alone moves each output by several."""
    optimizer = torch.optim.SGD([model.a.weight, model.b.weight], 0.1, weight_decay=1)

    def backward():
        optimizer.zero_grad()
        (model if run is None else run)(maps()).sin().sum().backward()

    for _ in range(3):
        optimizer.step(backward if closure else backward())
    x = maps(256)
    var, mean = torch.var_mean(model.join(model.a(x), model.b(x)), (0, 2, 3))
    running = dict(model.named_buffers())
    assert_close(running["norm.running_var"], var, rtol=0.5, atol=0)
    return ((running["norm.running_mean"] - mean) / var.sqrt()).abs().max()


def in_place(a, b):
    a += b
    return a


MODELS = {
    "torch's": Then,
    "stable": lambda: Then(norm=StableBatchNorm2d),
    "timm's": lambda: Then(norm=BatchNormAct2d),
    "instance": lambda: Then(norm=lambda count: nn.InstanceNorm2d(count, track_running_stats=True)),
    "pooled": lambda: Then(lambda a, b: F.max_pool2d(a, 2)),
    "added": lambda: Then(in_place),
    "joined": lambda: Then(lambda a, b: torch.cat([a, b], 1), channels=16),
}
TOOLS = {
    "eager": lambda model: model,
    "compiled": lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
    "exported": lambda model: torch.export.export(model, (maps(),)).module(),
}


@pytest.mark.parametrize("tool", TOOLS.values(), ids=TOOLS)
@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_the_running_mean_follows_each_step(make, tool):
    torch.compiler.reset()
    model = make()
    assert lag(model, tool(model)) < 1


def test_under_inductor():
    model = Then()
    assert lag(model, torch.compile(model, fullgraph=True)) < 1


def test_with_a_closure():
    assert lag(Then(), closure=True) < 1


def test_across_a_graph_break():
    def join(a, b):
        torch._dynamo.graph_break()
        return a + b

    torch.compiler.reset()
    compiled = Then(join)
    eager, lags = copy.deepcopy(compiled), []
    for model, run in ((compiled, torch.compile(compiled, backend="aot_eager")), (eager, None)):
        torch.manual_seed(0)
        lags.append(lag(model, run))
    assert_close(*lags, atol=1e-2, rtol=0)


def test_blocks_that_are_compiled_one_by_one_share_their_code():
    class Block(nn.Sequential):
        def forward(self, x):
            return x + self[1](self[0](x))

    torch.compiler.reset()
    blocks = [Block(nn.BatchNorm2d(32), AdderConv2d(32, 32, 1)) for _ in range(5)]
    compiled = nn.Sequential(*[torch.compile(each, backend="aot_eager", fullgraph=True) for each in blocks])
    stream = compiled[:2](maps(2).requires_grad_())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(compiled[2:](stream), nn.Sequential(*blocks[2:])(stream), atol=1e-3, rtol=1e-3)


def test_a_pass_in_eval_mode_survives_one_in_training_mode():
    model, x = Then(), maps().requires_grad_()
    loss = model.eval()(x).sum() + model.train()(x).sin().sum()
    assert torch.autograd.grad(loss, x)[0].isfinite().all()


def test_a_stable_norm_follows_another_tensor_subclass():
    class Other(torch.Tensor):
        pass

    model = Then(norm=StableBatchNorm2d)
    assert lag(model, lambda x: model(x.as_subclass(Other))) < 1


def test_a_synchronised_norm():
    """The call that SyncBatchNorm makes on a GPU, here with a stand-in for its kernel and one process."""

    def gather(input, means, invstds, running_mean, running_var, momentum, eps, counts):
        running_mean.lerp_(means[0], momentum)
        return means[0].clone(), invstds[0].clone()

    class Synchronised(nn.BatchNorm2d):
        def forward(self, input):
            with torch.no_grad():
                input = input.contiguous()
                var, mean = torch.var_mean(input, (0, 2, 3), correction=0)
                state = self.running_mean, self.running_var, self.momentum, self.eps
                counts = torch.tensor([float(input[:, 0].numel())])
                torch.batch_norm_gather_stats_with_counts(
                    input, mean[None], var.rsqrt()[None], *state, counts
                )
            return F.batch_norm(input, None, None, training=True)

    library = torch.library.Library("aten", "IMPL")
    library.impl("batch_norm_gather_stats_with_counts", gather, "CPU")
    assert lag(Then(norm=Synchronised)) < 1


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, StableBatchNorm2d])
@pytest.mark.parametrize("freeze", [nn.Module.eval, lambda norm: setattr(norm, "momentum", 0.0)])
def test_frozen_statistics_stay(norm, freeze):
    model = Then(norm=norm)
    freeze(model.norm)
    model(maps()).sin().sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert not model.norm.running_mean.any()


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, StableBatchNorm2d])
def test_update_bn_gives_the_exact_average(norm):
    model, batches = Then(norm=norm), [maps() + shift for shift in range(3)]
    update_bn(batches, model)
    assert_close(model.norm.running_mean, model.a(torch.cat(batches)).double().mean((0, 2, 3)).float())


def test_a_norm_after_an_ordinary_layer_is_torchs():
    model = nn.Sequential(AdderConv2d(32, 8, 3), nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8))
    x, torchs = maps(), copy.deepcopy(model[2])
    torchs(model[:2](x))
    model(x).sin().sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert_close(list(model[2].buffers()), list(torchs.buffers()), rtol=0, atol=0)


def test_the_cpu_kernel(cpu_variant):  # noqa: F811
    with adderops.use_backend("cpu"):
        check_updates_after_an_adder_layer("cpu")


def test_noisy_batches_are_still_averaged():
    """With 8 rows, one batch's mean is off by 0.35 deviations."""
    model = nn.Sequential(adderops.AdderLinear(16, 64), nn.BatchNorm1d(64))
    errors, exact = [], model[0](torch.randn(8192, 16)).detach()
    for _ in range(200):
        model(torch.randn(8, 16))
        errors.append((model[1].running_mean - exact.mean(0)) / exact.std(0))
    assert torch.stack(errors[20:]).square().mean().sqrt() < 0.17


@pytest.mark.parametrize("centred", [False, True])
def test_eval_mode_scores_as_fresh_statistics_do(mnist, centred):
    model = cnn(lambda *shape: AdderConv2d(*shape, centred=centred))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=5e-4)
    gaps = []
    for steps in (120, 20, 20):
        train(model, optimizer, mnist, steps, 128)
        fresh = copy.deepcopy(model)
        update_bn(mnist[0][:2048].split(256), fresh)
        best = top1(fresh, mnist)
        assert best > 87
        gaps.append(best - top1(model, mnist))
    # A single step's gap varies with the processor's rounding. With torch's statistics it is tens of points.
    assert sum(gaps) / len(gaps) <= 2
    assert max(gaps) <= 4
