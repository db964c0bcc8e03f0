"""A fused model gives its source's result for any code, and after any change."""

import copy
import random
import types

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.utils.checkpoint import checkpoint

import adderops
from adder_models import MAPS, Residual, adder, assert_same, block, how_it_runs, trained
from adderops.inference.program import Plans, Program
from adderops.models.resnet import BasicBlock

BRANCHES = {
    "set": lambda s, x: s.first(x) * (2 if x.shape[-1] in {6, 16} else 1),
    "dict": lambda s, x: s.first(x) * {6: 2.0}.get(x.shape[-1], 1.0),
    "dtype": lambda s, x: s.first(x) * (2 if x.dtype is torch.float32 else 1),
    "name": lambda s, x: s.first(x) * (2 if str(x.device) == "cpu" else 1),
    "negative base": lambda s, x: s.first(x) * (-1) ** x.shape[-1],
    "numpy": lambda s, x: (s.first(x) + x) * (1 / np.sqrt(2)),
}


@pytest.mark.parametrize("forward", BRANCHES.values(), ids=BRANCHES)
@torch.no_grad()
def test_branches(forward):
    model = trained(block(forward))
    fused = adderops.fuse(model)
    for x in (torch.randn(MAPS), torch.randn(3, 4, 5, 7)):
        assert_same(fused(x), model(x))


class Configured(Residual):
    def __init__(self):
        super().__init__(temperature=1.0, mask=None, _gain=1.0, config=types.SimpleNamespace(scale=1.0))
        self.heads = nn.ModuleList([nn.Identity()])

    def forward(self, x):
        y = super().forward(x) / self.temperature * self._gain * self.config.scale
        return self.heads[0](y if self.mask is None else y * self.mask)


def follows(model, changes):
    fused, x = adderops.fuse(trained(model)), torch.randn(MAPS)
    with torch.no_grad():
        for change in changes:
            before = fused(x)
            for each in (model, fused):
                torch.manual_seed(1)
                exec(change, globals(), {"m": each})
            assert_same(fused(x), model(x))
            assert before.shape != model(x).shape or not torch.allclose(model(x), before, atol=1e-3), change


def test_changes_to_others_code():
    follows(
        Configured(),
        [
            "m.temperature = 2.0",
            "m.temperature = torch.tensor(3.0)",
            "m.mask = torch.full((4, 1, 1), 0.5)",
            "m._gain = 5.0",
            "m.config.scale = 0.5",
            "m.a.weight.data.mul_(1.02)",
            "m.m.bias = nn.Parameter(torch.ones(4))",
            "m.heads[0] = nn.Hardtanh(0, 0.3).eval()",
            "m.n.register_forward_hook(lambda _, args, output: -output)",
        ],
    )


@pytest.mark.parametrize(
    "changes",
    [
        [
            "m[0].conv1.weight.mul_(1.02)",
            "m[0].conv1.weight.data.mul_(1.02)",
            "m[0].bn1.running_var.data *= 2",
        ],
        ["m[0].conv1.weight.data = m[0].conv1.weight.data.mT", "m[1].weight.data = torch.randn(4, 4, 1, 1)"],
        ["m[1].bias = None", "m[1].weight.data = m[1].weight.data[:2]"],
        ["m.array = m[1].weight.detach().numpy(); m.array *= 2", "m.array *= 2"],
        ["m.share_memory(); m[1].weight.mul_(2)", "m[1].weight.data.mul_(2)"],
        [
            "m.pool = torch.randn(2, 20); nn.utils.vector_to_parameters(m.pool[0], m[1].parameters())",
            "nn.utils.vector_to_parameters(m.pool[1], m[1].parameters())",
        ],
        ["m[0].bn1.eps = 10.0", "m[1].stride = (2, 2)", "m[0].relu = nn.SiLU().eval()", "m[0].bn2.train()"],
        [
            "m[0].relu.__class__ = nn.SiLU",
            "m[0].relu.forward = torch.cos",
            "m.insert(1, nn.Tanh())",
            "del m[0]",
        ],
        ["m.handle = m[0].bn1.register_forward_hook(lambda _, args, output: -output)", "m.handle.remove()"],
        ["torch.nn.utils.prune.l1_unstructured(m[1], 'weight', 0.5)", "m[1].weight_mask.fill_(1)"],
    ],
)
def test_changes_to_our_own(changes):
    follows(nn.Sequential(BasicBlock(4, 4, 1, "adder"), nn.Conv2d(4, 4, 1)), changes)


@torch.inference_mode()
def test_weights_that_were_made_in_inference_mode():
    model, x = trained(nn.Sequential(adder(), nn.BatchNorm2d(4))), torch.randn(MAPS)
    fused = copy.deepcopy(adderops.fuse(model))
    fused(x)
    for each in (model, fused):
        each[0].weight.mul_(1.1)
    assert_same(fused(x), model(x))


class Extractor(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.features = nn.Sequential(adder(), nn.BatchNorm2d(4), nn.ReLU()), {}
        self.body[1].register_forward_hook(lambda _, __, out: self.features.update(normed=out.detach()))

    def forward(self, x):
        self.body(x)
        return self.features["normed"]


@pytest.mark.parametrize(
    "copied",
    [adderops.accelerate, adderops.fuse, lambda model: adderops.quantize(model, torch.randn(8, 4, 9, 9))],
)
@torch.no_grad()
def test_a_hook_that_closes_over_its_model_writes_to_the_copy(copied):
    model, x = trained(Extractor()), torch.randn(MAPS)
    before = model.features["normed"]
    found = copied(model)(x)
    assert model.features["normed"] is before
    torch.testing.assert_close(found, model(x), atol=0.2, rtol=0)


# Statements of generated code, in which `a` and `b` stand for earlier tensors.
STATEMENTS = """
    F.conv2d(a, w, v, padding=1)
    F.conv2d(a, w[:, :1].clone(), None, 1, 1, 1, 4)
    F.conv2d(a, w, None, 1, 1)
    torch.ops.adderops.adder_layer(a, w, v, [1, 1], [1, 1], False, [1, 1], 1, True, "sign", "sign")
    F.batch_norm(a, v, u, v, u)
    F.batch_norm(a, u, u)
    F.relu(a)
    F.relu(a, inplace=True)
    F.silu(a, True)
    a.relu_()
    a.sigmoid_()
    F.hardsigmoid(a)
    a + b
    a.add_(b)
    a * b
    a.mul_(b)
    a * b.mean((2, 3), True).sigmoid()
    a.tanh()
    a.neg_()
    F.dropout(a, 0.5, False)
    a.reshape(a.shape)
    a.flatten(1).relu_().view_as(a)
    a[:, :]
    a[:, :2].relu_().mean() + a
    torch.cat([a, b], 1)[:, 2:6]
    torch.cat([a[:, 2:], b[:, :2]], 1)
    torch.cat([a.split(2, 1)[1], b.chunk(2, 1)[0]], 1)
    F.max_pool2d(a, 3, 1, 1)
    F.interpolate(F.avg_pool2d(a, 2), a.shape[2:])
""".strip().splitlines()


def generated(seed):
    """A function of two maps and three weights, which returns some of its tensors."""
    chance, names, lines = random.Random(seed), ["x", "y"], []
    for index in range(chance.randint(3, 12)):
        statement = chance.choice(STATEMENTS[:6] if index % 3 == 0 else STATEMENTS).strip()
        lines.append(f"a, b = {chance.choice(names[-2:])}, {chance.choice(names)}; t{index} = {statement}")
        names.append(f"t{index}")
    results = [names[-1], *chance.sample(names, chance.randint(0, 2))]
    source = "def f(x, y, w, v, u):\n    " + "\n    ".join([*lines, f"return {', '.join(results)},"])
    exec(source, scope := {"torch": torch, "F": F})
    return scope["f"], source


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@torch.no_grad()
def test_generated_code(backend):
    """Also what becomes of the inputs, and which results share their memory."""
    weights = torch.randn(4, 4, 3, 3).double() / 6, torch.randn(4).double(), torch.rand(4).double() + 0.5
    for seed in range(400):
        function, source = generated(seed)
        program, plans = Program(torch.fx.symbolic_trace(function).graph), Plans()
        layout = (torch.contiguous_format, torch.channels_last)[seed % 2]
        inputs = [torch.randn(MAPS).double().contiguous(memory_format=layout) for _ in range(2)]
        runs = []
        for run in (function, lambda *args: program.run(args, plans)):  # noqa: B023
            own = copy.deepcopy(inputs)
            with adderops.use_backend(backend):
                tensors = [*run(*own, *weights), *own]
            values = [each.as_subclass(torch.Tensor).clone() for each in tensors]
            for index, each in enumerate(tensors):
                each.add_(2**index)
            runs.append((values, [each.as_subclass(torch.Tensor) for each in tensors]))
        torch.testing.assert_close(*runs, msg=lambda text: f"{source}\n{text}")  # noqa: B023


ZOO = {
    "shufflenet": lambda: torchvision.models.ShuffleNetV2([2, 1, 1], [8, 8, 16, 16, 16], 3),
    "densenet": lambda: torchvision.models.DenseNet(4, (2, 2), 8, num_classes=3),
    "squeezenet": lambda: torchvision.models.squeezenet1_1(num_classes=3),
    "convnext": lambda: timm.create_model("test_convnext", num_classes=3),
    "vit": lambda: timm.create_model("test_vit", num_classes=3, img_size=64, depth=1),
}


@pytest.mark.parametrize("create", ZOO.values(), ids=ZOO)
def test_others_networks(create):
    model = trained(create().double(), (4, 3, 64, 64))
    x = torch.randn(2, 3, 64, 64, dtype=torch.float64)
    found, plans, _ = how_it_runs(adderops.fuse(model), x)
    assert plans
    torch.testing.assert_close(found, model(x))


def transposed_tokens(s, x):
    tokens = x.flatten(2).transpose(1, 2)
    return (tokens + s.fc(tokens)).transpose(1, 2).view(x.shape)


CODE = {
    "an option that varies": lambda s, x, n: F.conv2d(x, s.a.weight, padding=n, dilation=n),
    "a permuted view": lambda s, x, n: transposed_tokens(s, x),
    "a frozen module in a subgraph": lambda s, x, n: checkpoint(s.ghost, x, use_reentrant=False),
}


@pytest.mark.parametrize("forward", CODE.values(), ids=CODE)
@torch.no_grad()
def test_repeated_calls(forward):
    model = block(forward, fc=nn.Linear(4, 4), ghost=adderops.GhostModule(4, 6)).eval()
    fused, x = adderops.fuse(model), torch.randn(MAPS)
    for n in range(1, 5):
        assert_same(fused(x, n), model(x, n))


@torch.no_grad()
def test_a_shallow_copy_has_its_own_attributes():
    model, x = trained(Configured()), torch.randn(MAPS)
    shallow = copy.copy(adderops.fuse(model))
    shallow.temperature = model.temperature = 2.0
    assert_same(shallow(x), model(x))


@torch.no_grad()
def test_a_new_child_brings_its_hook():
    model, x, other = trained(Residual()), torch.randn(MAPS), nn.Identity().eval()
    other.register_forward_hook(lambda _, args, output: -output)
    fused = adderops.fuse(model)
    fused(x)
    fused.skip = model.skip = other
    assert_same(fused(x), model(x))


def test_a_layer_that_is_unfrozen_later_gets_its_gradient():
    fused = adderops.fuse(nn.Sequential(adder(), nn.Conv2d(4, 4, 1)).eval().requires_grad_(False))
    assert not fused(torch.randn(MAPS)).requires_grad
    fused[1].requires_grad_()
    assert fused(torch.randn(MAPS)).requires_grad


@torch.no_grad()
def test_reading_a_weight_packs_nothing_anew():
    fused, x = adderops.fuse(nn.Sequential(adder()).eval()), torch.randn(MAPS)
    (before,) = how_it_runs(fused, x)[1]
    fused[0](x)
    assert how_it_runs(fused, x)[1][0] is before
    assert not before.steps[0].weight.requires_grad
