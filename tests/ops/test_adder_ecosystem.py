"""Compilers, exporters, serialisers and the rest of torch, on adder layers and beside Ghost layers."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_model, save_model
from torch import func, nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import adderops
from adderops import AdderConv1d, AdderConv2d, AdderLinear
from adderops.backends.reference import adder_conv as reference
from adderops.functional import adder_conv2d, l1_distance
from formula import Case
from networks import batch, network
from placements import on_every_backend, on_fast_backends


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()


class Family(nn.Module):
    """Every adder layer and function, for images of any size."""

    def __init__(self, device="cpu"):
        super().__init__()
        self.conv2d = AdderConv2d(3, 4, (2, 3), padding="same", padding_mode="reflect")
        self.conv1d = AdderConv1d(4, 6, 3, 2, 1, groups=2, bias=False, input_grad="sign")
        self.linear, self.keys = AdderLinear(6, 5), nn.Parameter(torch.randn(3, 5))
        self.to(device)

    def forward(self, images):
        rows = self.linear(self.conv1d(self.conv2d(images).flatten(2) / 10 + 2).mT / 5 + 1) / 5 + 1
        return l1_distance(rows, self.keys) + l1_distance(rows, rows.cos()).mean(2, keepdim=True)


def results(model, images):
    images = images.clone().requires_grad_()
    output = model(images)
    return output, *torch.autograd.grad(output.sin().sum(), [images, *model.parameters()])


def assert_same_results(actual, expected, images):
    assert_close(results(actual, images), results(expected, images), rtol=1e-3, atol=1e-3)


@on_fast_backends
@pytest.mark.parametrize("name", ["adder_conv2d", "window_distance", "input_grad", "weight_grad"])
def test_opcheck(device, name):
    case = Case(2, 4, 6, (5, 4), stride=(2, 1), groups=2)
    input, weight, bias, grad = (t.to(device).requires_grad_() for t in case.tensors())
    input = input.detach().to(memory_format=torch.channels_last).requires_grad_()
    geometry = [2, 1], [1, 1, 1, 1], [1, 1], 2
    if name.endswith("grad"):
        name, arguments = f"adder_conv2d_{name}", (grad, input, weight, *geometry, False, None)
    else:
        arguments = input, weight, bias if name == "adder_conv2d" else None, *geometry, False, False, None
    assert set(torch.library.opcheck(getattr(torch.ops.adderops, name), arguments).values()) == {"SUCCESS"}


@on_fast_backends
def test_inductor(device):
    model = network(device).to(memory_format=torch.channels_last)[1:3]
    model = nn.Sequential(model[0], nn.Flatten(2), AdderConv1d(8, 4, 3, device=device))
    assert_same_results(torch.compile(model, fullgraph=True), model, torch.randn(2, 6, 6, 6, device=device))


@on_fast_backends
def test_compile_with_dynamic_shapes(device):
    model = Family(device)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same_results(compiled, model, torch.randn(2, 3, 7, 9, device=device))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_results(compiled, model, torch.randn(4, 3, 8, 5, device=device))


def test_compiled_code_follows_use_backend(monkeypatch):
    calls, kernel = [], reference.weight_grad
    monkeypatch.setattr(reference, "weight_grad", lambda *arguments: calls.append(kernel(*arguments)))
    compiled = torch.compile(AdderConv2d(3, 4, 3), backend="aot_eager", fullgraph=True)
    for name, count in (("cpu", 0), ("reference", 1), ("cpu", 1)):
        with adderops.use_backend(name):
            output = compiled(batch()[0])
        output.sum().backward()
        assert len(calls) == count


def test_compiled_transforms():
    input, weight, _, _ = Case(2, 2, 3, (4, 4)).tensors()

    def derivatives(input, weight):
        each = func.vmap(func.grad(lambda w, x: adder_conv2d(x, w).sin().sum()), (None, 0))(weight, input)
        return each, func.jvp(adder_conv2d, (input, weight), (input.cos(), weight.cos()))

    compiled = torch.compile(derivatives, backend="aot_eager", fullgraph=True)
    assert_close(compiled(input, weight), derivatives(input, weight))


@on_fast_backends
@pytest.mark.parametrize("strict", [False, True])
def test_export(device, tmp_path, strict):
    model, size = Family(device), torch.export.Dim.DYNAMIC
    example = (torch.randn(2, 3, 7, 9, device=device),)
    program = torch.export.export(
        model, example, dynamic_shapes=({0: size, 2: size, 3: size},), strict=strict
    )
    assert "adderops.adder_conv2d" in str(program.graph)
    torch.export.save(program, tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2").module()
    images = torch.randn(3, 3, 5, 6, device=device)
    for module in (model, loaded):
        module(images).sin().sum().backward()
    assert_close(loaded(images), model(images))
    assert_close(*[{name: p.grad for name, p in module.named_parameters()} for module in (loaded, model)])


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize("trace", [lambda model, _: torch.fx.symbolic_trace(model), torch.jit.trace])
def test_tracers(trace):
    model = nn.Sequential(Family().conv2d, nn.Flatten(2), AdderConv1d(4, 2, 3), AdderLinear(34, 2))
    assert_same_results(trace(model, torch.zeros(8, 3, 6, 6)), model, batch()[0])


def through_torch_save(model, path):
    torch.save(model, path)
    return torch.load(path, weights_only=False)  # written on the line above


def through_safetensors(model, path):
    save_model(model, path)
    fresh = network(next(model.parameters()).device).eval()
    load_model(fresh, path)
    return fresh


@on_every_backend
@pytest.mark.parametrize(
    "duplicate",
    [
        lambda model, _: copy.deepcopy(model),
        lambda model, _: pickle.loads(pickle.dumps(model)),
        through_torch_save,
        through_safetensors,
    ],
    ids=["deepcopy", "pickle", "torch.save", "safetensors"],
)
def test_copies_give_the_same_results(device, tmp_path, duplicate):
    model, images = network(device, frozen_norms=True), batch(device=device)[0]
    expected = results(model, images)
    assert_close(results(duplicate(model, tmp_path / "file"), images), expected)


@on_every_backend
def test_inference_mode_then_training(device):
    model, images = network(device, frozen_norms=True), batch(device=device)[0]
    with torch.inference_mode():
        output = model(images.clone())
    assert_close(results(model, images)[0], output, rtol=1e-4, atol=1e-4)


@on_every_backend
def test_deterministic_mode(device, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    model, images = network(device), batch(device=device)[0]
    torch.use_deterministic_algorithms(True)  # which also fills new tensors with NaN
    try:
        assert_close(results(model, images), results(model, images), rtol=0, atol=0)
    finally:
        torch.use_deterministic_algorithms(False)


@on_fast_backends
def test_python_threads(device):
    model, backend = network(device, frozen_norms=True), adderops.backends.chosen()
    inputs = [batch(size, device)[0] for size in (2, 3, 40, 17)] * 6

    def work(images):
        with adderops.use_backend(backend):
            return results(model, images)

    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(work, inputs)), list(map(work, inputs)))


@on_every_backend
def test_flops_are_those_of_the_conv_twin(device):
    def count(conv2d, conv1d, linear):
        model = nn.Sequential(conv2d(3, 4, 3, 2), nn.Flatten(2), conv1d(4, 6, 2), linear(3, 5)).to(device)
        with FlopCounterMode(display=False) as counter:
            model(batch(device=device)[0].requires_grad_() * 1).sum().backward()
        return counter.get_total_flops()

    assert count(AdderConv2d, AdderConv1d, AdderLinear) == count(nn.Conv2d, nn.Conv1d, nn.Linear) > 0


def test_the_profiler_and_tensor_subclasses_see_the_operators():
    class Tagged(torch.Tensor):
        pass

    layer = AdderConv2d(3, 4, 3)
    assert type(layer(batch()[0].as_subclass(Tagged))) is Tagged
    with torch.autograd.profiler.profile() as profile:
        layer(batch()[0]).sum().backward()
    names = {event.name for event in profile.function_events}
    assert {"AdderConv2d", "AdderConv2dBackward"} <= names
