"""Fused adder models in use: precision, layouts, saving, compiling and accuracy."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import adderops
from adder_models import MAPS, Residual, adder, assert_same, calls, trained
from adderops import AdderConv1d, AdderLinear
from adderops.backends.reference import adder_conv as reference
from adderops.layers.fused_adder import FusedAdder
from placements import on_fast_backends

HALF = (torch.float16, torch.bfloat16)


def network():
    return trained(nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), Residual(), nn.Conv2d(4, 3, 1)))


@pytest.fixture
def model():
    return network()


@pytest.fixture
def fused(model):
    return adderops.fuse(model)


@pytest.fixture
def x():
    return torch.randn(MAPS)


def fused_state(model):
    return [each.state_dict() for each in model.modules() if isinstance(each, FusedAdder)]


@pytest.mark.parametrize("dtype", HALF)
def test_only_activations_narrow(model, fused, x, dtype):
    before = copy.deepcopy(fused_state(fused))
    found = fused.to(dtype)(x.to(dtype))
    torch.testing.assert_close(fused_state(fused), before, atol=0, rtol=0)
    torch.testing.assert_close(found, model(x).to(dtype), atol=8 * torch.finfo(dtype).eps, rtol=0.02)
    assert fused.float()(x).dtype == torch.float32


def test_float64(model, x):
    torch.testing.assert_close(adderops.fuse(model.double())(x.double()), model(x.double()))
    assert_same(adderops.fuse(model.float()).double()(x.double()).float(), model(x))


def test_autocast_keeps_the_dtypes(x):
    model = trained(nn.Sequential(nn.Conv2d(4, 4, 1), Residual()))
    fused = adderops.fuse(model)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(fused(x), model(x))


def test_layers_that_were_not_merged_refuse_16_bits(x):
    x, model = x.bfloat16(), trained(Residual())
    with pytest.raises(RuntimeError, match="apart from the BatchNorm"):
        adderops.fuse(model).bfloat16()(x, gain=2)
    with pytest.raises(RuntimeError, match=r"fuse\(model\)\.to\(dtype\)"):
        adderops.fuse(model.bfloat16())(x)
    with pytest.raises(RuntimeError, match="adder weights cannot be"):
        adderops.fuse(nn.Sequential(adder(), nn.GroupNorm(2, 4)).eval()).bfloat16()(x)


def test_nan_passes(model, fused, x):
    x[1, 2, 0, 0] = torch.nan
    assert torch.equal(fused(x).isnan(), model(x).isnan())
    assert 0 < fused(x).isnan().sum() < x[0].numel()


@pytest.mark.parametrize("weights", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("maps", [torch.contiguous_format, torch.channels_last])
def test_outputs_keep_their_layout(model, x, weights, maps):
    model, x = model.to(memory_format=weights), x.contiguous(memory_format=maps)
    found, expected = adderops.fuse(model)(x), model(x)
    assert_same(found, expected)
    assert found.stride() == expected.stride()


@pytest.mark.parametrize(
    ("layer", "norm", "shape"),
    [
        (adder, nn.BatchNorm2d, MAPS),
        (lambda: AdderConv1d(4, 4, 3), nn.BatchNorm1d, (2, 4, 9)),
        (lambda: AdderLinear(5, 4), nn.BatchNorm1d, (2, 5)),
    ],
)
def test_empty_and_bad_input(layer, norm, shape):
    model = nn.Sequential(layer(), norm(4)).eval()
    fused, x = adderops.fuse(model), torch.ones(shape)
    assert fused(x[:0]).shape == model(x[:0]).shape
    for bad, error, message in (
        (x[0], ValueError, "-D input"),
        (x[:, :3], RuntimeError, "expects [45] input channels"),
        (x.double(), RuntimeError, "the input is torch.float64"),
        (x.long(), RuntimeError, "the input is torch.int64"),
        ([1.0], TypeError, "must be a tensor"),
    ):
        with pytest.raises(error, match=message):
            fused(bad)


def test_training_mode_is_refused(fused, x):
    with pytest.raises(RuntimeError, match="fused for inference"):
        fused.train()(x)
    assert calls(fused.eval(), x)[1] == ["relu", "relu+"]


def test_gradients_reach_the_input(model, fused, x):
    assert_same(*(torch.autograd.grad(each(x.requires_grad_()).sum(), x) for each in (fused, model)))


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded]
)
def test_copies_are_fused_and_independent(fused, x, duplicate):
    expected, other = fused(x), duplicate(fused)
    for parameter in fused.parameters():
        parameter.data.zero_()
    found, seen = calls(other, x)
    assert torch.equal(found, expected)
    assert seen == ["relu", "relu+"]


@pytest.mark.parametrize("assign", [False, True])
def test_state_dict(fused, x, assign):
    other = adderops.fuse(network())
    assert not torch.equal(other(x), fused(x))
    other.load_state_dict(saved_and_loaded(fused.state_dict()), assign=assign)
    assert torch.equal(other(x), fused(x))


@pytest.mark.parametrize("assign", [False, True])
def test_the_state_of_an_unfused_model_loads_too(model, x, assign):
    other = saved_and_loaded(adderops.fuse(network()))
    other.load_state_dict(model.state_dict(), assign=assign)
    assert_same(other(x), model(x))


def test_a_state_that_was_quantized_apart_from_its_norms_loads(x):
    model = trained(Residual())
    apart = copy.deepcopy(model)
    for norm in (apart.m, apart.n):
        norm.register_forward_hook(lambda *_: None)
    saved, restored = adderops.quantize(apart, x), adderops.quantize(trained(Residual()), x)
    restored.load_state_dict(saved.state_dict())
    torch.testing.assert_close(restored(x), saved(x), atol=0.02, rtol=0)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = adderops.AdderConv2d(3, 3, 3, padding=1)
        self.m, self.n = nn.BatchNorm2d(3, momentum=1), nn.BatchNorm2d(3, momentum=1)

    def forward(self, x):
        return self.n(self.layer(self.m(self.layer(x))))


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("hooked", ["m", "n", "mn"])
def test_a_layer_that_was_merged_in_fewer_places_loads(hooked, quantized):
    x = torch.randn(8, 3, 6, 6)

    def prepared(hooked):
        model = Twice()
        model(x)
        for name in hooked:
            model.get_submodule(name).register_forward_hook(lambda *_: None)
        return adderops.quantize(model.eval(), x) if quantized else adderops.fuse(model.eval())

    saved, restored = prepared(hooked), prepared("")
    assert "layer.fused1.mean" in restored.state_dict().keys() - saved.state_dict().keys()
    restored.load_state_dict(saved.state_dict())
    torch.testing.assert_close(restored(x), saved(x), atol=1e-4, rtol=0)


def test_the_saved_bytes_do_not_depend_on_the_backend(model, x):
    states = []
    for backend in ("cpu", "reference"):
        with adderops.use_backend(backend):
            fused = adderops.fuse(model)
            fused(x)
        states.append(fused.state_dict())
    torch.testing.assert_close(*states, atol=0, rtol=0)


def operators(graph):
    return [str(node.target) for node in graph.nodes if "adderops" in str(node.target)]


def test_compiles_to_one_graph(fused, x):
    graphs = []

    def backend(module, inputs):
        graphs.append(module.graph)
        return module

    with torch.no_grad():
        assert torch.equal(torch.compile(fused, backend=backend, fullgraph=True)(x), fused(x))
    assert [operators(each) for each in graphs] == [["adderops.fused_adder_conv2d.default"] * 2]


def test_exports_with_a_dynamic_batch(fused, x):
    program = torch.export.export(fused, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    assert operators(program.graph) == ["adderops.fused_adder_conv2d.default"] * 2
    file, larger = io.BytesIO(), torch.cat([x, -x, 2 * x])
    torch.export.save(program, file)
    assert_same(torch.export.load(io.BytesIO(file.getvalue())).module()(larger), fused(larger))


def test_symbolic_trace(fused, x):
    found, seen = calls(torch.fx.symbolic_trace(fused), x)
    assert torch.equal(found, fused(x))
    assert seen == ["relu", "relu+"]


@on_fast_backends
def test_the_authors_checkpoint_keeps_its_accuracy(data, cifar10, device):
    model = adderops.models.resnet20()
    adderops.load_checkpoint(model, data / "ResNet20-AdderNet.pth")
    images, labels = (each.to(device) for each in cifar10(1000))

    def correct(model, dtype=torch.float32):
        with torch.inference_mode():
            logits = torch.cat([model(batch.to(dtype)) for batch in images.split(50)])
        return (logits.argmax(1) == labels).sum().item()

    expected = correct(model.to(device).eval())
    assert expected > 900
    assert len(calls(adderops.fuse(model), images[:1])[1]) == 20
    assert correct(adderops.fuse(model)) == expected
    for dtype in HALF:
        assert abs(correct(adderops.fuse(model).to(dtype), dtype) - expected) <= 5


def halve_the_channels(layer):
    for tensor in (layer.weight, layer.bias, layer.scale, layer.shift):
        tensor.data = tensor.data[:2]


CHANGES = {
    "write": lambda layer: layer.weight.data.mul_(1.1),
    "new-storage": lambda layer: setattr(layer.scale, "data", 2 * layer.scale),
    "new-buffer": lambda layer: layer._buffers.update(shift=layer.shift + 1),
    "new-strides": lambda layer: setattr(layer.weight, "data", layer.weight.data.mT),
    "new-shape": halve_the_channels,
    "option": lambda layer: setattr(layer, "activation", "silu"),
    "dtype": lambda layer: layer.half(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES.keys())
@torch.no_grad()
def test_a_repeated_call_sees_every_change(fused, x, change):
    layer, x = fused[2].a.fused0, x.half()[:, :, :4]
    x = x if change is CHANGES["dtype"] else x.float()
    first = layer(x)
    assert torch.equal(layer(x), first)
    change(layer)
    found, expected = layer(x), copy.deepcopy(layer)(x)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert found.dtype != first.dtype or not torch.equal(found, first)


@torch.no_grad()
def test_calls_that_differ_are_not_taken_for_repeats(fused, x, monkeypatch):
    layer, last = fused[2].b.fused0, x.contiguous(memory_format=torch.channels_last)
    for args in [(x,), (x, x), (x, last), (last, last), (last, x[:1]), (x[:1], x[:1]), (x.mT,), (x, 2.0)]:
        expected = copy.deepcopy(layer)(*args)
        for found in (layer(*args), layer(*args)):
            torch.testing.assert_close(found, expected, atol=0, rtol=0, check_stride=True)
    layer(x)
    with adderops.use_backend("reference"), monkeypatch.context() as patch:
        patch.setattr(reference, "forward", lambda *args: args[-1].fill_(torch.nan))
        assert layer(x).isnan().all()
    with torch.enable_grad():
        assert layer(x).requires_grad
    assert torch.equal(saved_and_loaded(layer)(x), layer(x))


@pytest.mark.filterwarnings("ignore")
def test_onnx(fused, x, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    torch.onnx.export(fused, (x,), tmp_path / "fused.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "fused.onnx", providers=["CPUExecutionProvider"])
    (output,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert_same(torch.from_numpy(output), fused(x))
