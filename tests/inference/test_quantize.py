"""`quantize` on whole models: what it computes, what it takes as batches, and what its result survives."""

import copy
import io
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, TensorDataset

import adderops
from adder_models import MAPS, Residual, calls, runs_as_one_plan, trained
from adderops import AdderConv1d, AdderConv2d, AdderLinear, quantize
from adderops.models.resnet import BasicBlock
from adderops.ops.adder import quantized as operator
from adderops.quantization import QuantizedAdder, integer_sums
from backend_suite import LAYOUTS, over
from formula import Case
from placements import on_every_backend, on_fast_backends
from quantized_suite import integer_sums as expected_sums
from quantized_suite import levels, operands
from test_cpu_backend import threads  # noqa: F401

# A layer, and the shape of its input.
LAYERS = {
    "padded": (lambda: AdderConv2d(5, 7, 3, padding=1), (8, 5, 9, 9)),
    "grouped": (lambda: AdderConv2d(6, 9, (2, 3), (2, 1), (0, 2), 2, 3, bias=False), (8, 6, 9, 9)),
    "depthwise": (lambda: AdderConv2d(6, 6, 4, padding="same", groups=6), (8, 6, 9, 9)),
    "reflecting": (lambda: AdderConv2d(3, 4, 3, padding=1, padding_mode="reflect"), (8, 3, 9, 9)),
    "unbatched": (lambda: AdderConv2d(3, 4, 3, padding=1), (3, 20, 20)),
    "1d": (lambda: AdderConv1d(4, 6, 5, 2, 2), (8, 4, 50)),
    "linear": (lambda: AdderLinear(30, 5), (200, 30)),
    "linear-3d": (lambda: AdderLinear(30, 5), (20, 11, 30)),
}


def settled(model, *inputs):
    """In eval mode, with the inputs' statistics in its norms."""
    for module in model.modules():
        if hasattr(module, "momentum"):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(*inputs)
    return model.eval()


def blocks():
    return [BasicBlock(*sizes, "adder") for sizes in ((5, 5, 1), (5, 18, 2), (18, 18, 1))]


def stage(layout=torch.contiguous_format):
    x = torch.randn(7, 5, 9, 8).contiguous(memory_format=layout)
    return settled(nn.Sequential(*blocks()), x), x


def quantized_layers(model):
    return [each for each in model.modules() if isinstance(each, QuantizedAdder)]


@torch.no_grad()
def error(quantized, model, *inputs):
    """Beside the spread of the outputs, since their mean is far from zero."""
    actual, expected = quantized(*inputs), model(*inputs)
    assert actual.shape == expected.shape
    return ((actual - expected).square().mean().sqrt() / expected.std()).item()


@on_every_backend
@over("kind", LAYERS)
def test_every_kind_of_layer(device, kind):
    layer, x = kind[0]().to(device).eval(), torch.randn(kind[1], device=device)
    result = quantize(layer, [x])
    assert error(result, layer, x) < 0.02
    (inner,) = quantized_layers(result)
    assert inner.sums(x).shape == layer(x).shape
    assert layer.weight.dtype == torch.float32
    assert "weight" not in inner.state_dict()


@pytest.mark.parametrize("bits", range(4, 9))
def test_a_layer_follows_its_documented_definition(bits):
    case = Case(4, 5, 7, (9, 8))
    x = torch.randn(4, 5, 9, 8)
    model = settled(nn.Sequential(AdderConv2d(5, 7, 3, padding=1), nn.BatchNorm2d(7), nn.ReLU()), x)
    result = quantize(model, [x], bits)
    (layer,) = quantized_layers(result)
    grid = layer.grid.tolist()
    assert (layer.bits, layer.zero_point, layer.step) == (bits, grid[1], 1 / grid[0])
    assert 0 < layer.zero_point < grid[2] == 2**bits - 1
    assert (layer.levels(x).numpy() == levels(x, grid)).all()
    assert (layer.weight_levels.numpy() == levels(model[0].weight.detach(), grid)).all()
    sums = expected_sums(case, x, layer.weight_levels, grid)
    assert torch.equal(layer.sums(x), sums)
    assert torch.equal(
        integer_sums(layer.levels(x), layer.weight_levels, padding=1, zero_point=layer.zero_point), sums
    )
    bias, scale, shift = (each[:, None, None] for each in (layer.bias, layer.scale, layer.shift))
    torch.testing.assert_close(result(x), F.relu((bias - sums * layer.step) * scale + shift))
    assert error(result, model, x) < 4 / 2**bits


@pytest.mark.parametrize(
    ("scale", "offset", "weight_scale"), [(1e-4, 0, 1e-4), (1e4, 0, 1e4), (1, 1000, 1), (1, 0, 30)]
)
def test_scales_offsets_and_weights_beyond_the_range(scale, offset, weight_scale):
    layer, x = AdderConv2d(8, 6, 3), torch.randn(8, 8, 9, 9) * scale + offset
    layer.weight.data.mul_(weight_scale).add_(offset)
    model = settled(nn.Sequential(layer, nn.BatchNorm2d(6, eps=1e-20)), x)
    assert error(quantize(model, [x]), model, x) < 0.03


@over("layout", LAYOUTS)
@pytest.mark.parametrize("channels", [1, 3])
def test_outputs_keep_their_layout(layout, channels):
    layer, x = AdderConv2d(channels, 4, 3).to(memory_format=layout).eval(), torch.randn(2, channels, 6, 6)
    assert quantize(layer, x)(x).stride() == layer(x).stride()


def test_padding_keeps_zero_in_range():
    layer, x = AdderConv2d(3, 4, 3, padding=1).eval(), torch.rand(8, 3, 6, 6) + 2
    result = quantize(layer, [x], bits=6)
    assert result.fused0.zero_point == 0
    assert error(result, layer, x) < 0.03


def test_every_batch_counts():
    layer, x = AdderLinear(200, 4).eval(), torch.randn(9000, 200)
    x[6000:] *= 3
    assert error(quantize(layer, x.split(1000)), layer, x[6000:]) < 0.04


@pytest.mark.parametrize(("channels", "brightness"), [(1, 30), (16, 12), (16, -30)])
def test_a_small_bright_object_is_kept(channels, brightness):
    layer, x = AdderConv2d(channels, 4, 3, padding=1).eval(), torch.randn(2, channels, 200, 300)
    x[0, :, 100:102, 100:102] += brightness
    assert error(quantize(layer, x.split(1)), layer, x[:1, :, 99:103, 99:103]) < 0.03


def test_one_glitch_spoils_nothing_else():
    layer, x = AdderConv2d(8, 4, 3).eval(), torch.randn(2, 8, 200, 300)
    x[0, 0, 5, 5] = 1e4
    assert error(quantize(layer, x), layer, x[1:]) < 0.02


def test_a_layer_judged_by_some_filters_suits_all():
    layer, x = AdderLinear(2048, 256).eval(), torch.randn(300, 2048)
    model = settled(nn.Sequential(layer, nn.BatchNorm1d(256)), x)
    assert error(quantize(model, x), model, x) < 0.03


@pytest.mark.parametrize("remake", [copy.deepcopy, lambda model: model.to(memory_format=torch.channels_last)])
def test_models_remade_in_inference_mode_follow_changes(remake):
    model, x = stage()
    model = quantize(model, x)
    with torch.inference_mode():
        model = remake(model)
        before = [model(x) for _ in range(2)]
        model[1].conv1.fused0.weight_levels.bitwise_xor_(64)
        assert (before[0] == before[1]).all()
        assert (model(x) != before[0]).any()


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight_levels.bitwise_xor_(64),
        lambda layer: layer.weight_levels.data.bitwise_xor_(64),
        lambda layer: layer.grid[0].mul_(2),
        lambda layer: setattr(layer.weight_levels, "data", layer.weight_levels.mT),
        lambda layer: layer._buffers.update(shift=layer.shift + 1),
    ],
)
def test_a_repeated_call_sees_every_change(change):
    x = torch.randn(2, 3, 6, 6)
    model = quantize(AdderConv2d(3, 4, 3).eval(), x)
    before = model(x)
    change(model.fused0)
    assert torch.equal(model(x), copy.deepcopy(model)(x))
    assert not torch.equal(model(x), before)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused, self.constant = (AdderLinear(6, 3) for _ in range(3))

    def forward(self, x, y, both=False):
        output = self.used(x) + self.constant(y) + self.used.weight.sum()
        return output + self.unused(x) if both else output


def test_layers_without_a_range():
    model, (x, y) = Branches().eval(), torch.rand(2, 100, 6)
    with pytest.warns(UserWarning, match=r"never reached.*: unused;.*constant input.*: constant$"):
        result = quantize(model, [(x, 0 * y, torch.zeros(100))])
    assert quantized_layers(result) == [result.used.fused0, result.constant.fused0]
    assert error(result, model, x, y, True) < 0.02


def test_forms_of_batches():
    model, x = stage()
    labels = torch.arange(len(x))
    expected = quantize(model, [x]).state_dict()
    loader = DataLoader(TensorDataset(x, labels), batch_size=len(x))
    for batches in (x, iter([x[:0], x]), loader, [{"input": x, "label": labels}]):
        torch.testing.assert_close(quantize(model, batches).state_dict(), expected, rtol=0, atol=0)
    with torch.inference_mode():
        result = quantize(adderops.fuse(model), x)
    torch.testing.assert_close(result.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("batches", "bits", "kind", "message"),
    [
        ([], 8, ValueError, "batches is empty"),
        (None, 8, TypeError, "iterable of batches"),
        ([torch.ones(0, 3)], 8, ValueError, "never reached"),
        ([torch.zeros(2, 3)], 8, ValueError, "calibrated no adder layer.*constant"),
        ([torch.eye(3), torch.eye(3) / 0], 8, ValueError, "NaN or infinity(.|\n)*calibration batch 1"),
        ([torch.eye(3).log()], 8, ValueError, "NaN or infinity"),
        ([torch.eye(4)], 8, RuntimeError, "calibration batch 0"),
        ([torch.eye(3)], 3, ValueError, "between 4 and 8"),
        ([torch.eye(3)], 9, ValueError, "between 4 and 8"),
        ([torch.eye(3)], 4.5, TypeError, "bits must be an integer"),
    ],
)
def test_bad_arguments(batches, bits, kind, message):
    with pytest.raises(kind, match=message):
        quantize(AdderLinear(3, 2).eval(), batches, bits)


def test_bad_models():
    x, layer = torch.eye(3), AdderLinear(3, 2)
    with pytest.raises(ValueError, match="eval"):
        quantize(layer, x)
    for model in (nn.Linear(3, 2).eval(), quantize(layer.eval(), x)):
        with pytest.raises(ValueError, match="no adder layer"):
            quantize(model, x)
    layer.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"weight.*NaN"):
        quantize(layer, x)


def test_bad_calls():
    x, w = torch.ones(2, 1, 2, 3, 3, dtype=torch.uint8)
    with pytest.raises(TypeError, match="uint8"):
        integer_sums(x.float(), w)
    with pytest.raises(RuntimeError, match="4-D"):
        integer_sums(x[0], w)
    with pytest.raises(ValueError, match="zero_point"):
        integer_sums(x, w, padding=1, zero_point=256)
    with pytest.raises(RuntimeError, match="overflow"):
        integer_sums(*[torch.empty(1, 2**24, 1, 1, dtype=torch.uint8, device="meta")] * 2)
    model = quantize(AdderLinear(3, 2).eval(), torch.eye(3))
    with pytest.raises(RuntimeError, match="floating-point input"):
        model(torch.eye(3).byte())
    with pytest.raises(RuntimeError, match="no derivatives"):
        model(torch.eye(3, requires_grad=True)).sum().backward()


def test_hooks_and_pruning_are_kept():
    layer, x = AdderLinear(20, 4).eval(), torch.randn(100, 20)
    prune.l1_unstructured(layer, "weight", 0.5)
    layer.register_forward_pre_hook(lambda _, args: args[0] * 2)
    layer.register_forward_hook(lambda _, args, output: -output)
    result = quantize(layer, x)
    assert len(quantized_layers(result)) == 1
    assert error(result, layer, x) < 0.02


class TestPlans:
    @over("layout", LAYOUTS)
    def test_same_bits_on_any_number_of_threads(self, threads, layout):  # noqa: F811
        model, x = stage(layout)
        quantized = quantize(model, x, bits=6)
        expected = quantized(x)
        assert runs_as_one_plan(quantized, x)
        assert expected.stride() == model(x).stride()
        for count in (1, 3, 8):
            threads(count)
            assert torch.equal(quantized(x), expected)

    @pytest.mark.parametrize(
        "change",
        [
            lambda model: model[1].conv1.fused0.weight_levels.bitwise_xor_(64),
            lambda model: model[1].conv1.fused0.scale.mul_(2),
            lambda model: model[1].conv1.fused0.bias.add_(5),
            lambda model: setattr(model[1].conv1.fused0, "shift", torch.ones(18)),
            lambda model: model[1].bn1.running_var.mul_(2),
            lambda model: model[1].register_forward_hook(lambda _, args, output: -output),
            lambda model: model[1].conv1.fused0.register_forward_pre_hook(lambda _, args: -args[0]),
            lambda model: setattr(model[1], "relu1", nn.Tanh().eval()),
            lambda model: model.append(nn.Tanh().eval()),
            lambda model: model.pop(2),
        ],
    )
    def test_changes_are_followed(self, change):
        model, x = stage()
        model = quantize(model, x)
        before = model(x)
        change(model)
        with nn.modules.module.register_module_forward_hook(lambda *_: None):  # which calls every module
            expected = model(x)
        assert (expected - before).abs().mean() > 0.02
        assert (model(x) - expected).abs().median() < 1e-4

    def test_a_quantized_layer_takes_no_float_weight(self):
        with pytest.raises(AttributeError, match="quantized layer has no weight"):
            quantize(*stage())[0].conv1.weight = nn.Parameter(torch.ones(5, 5, 3, 3))

    def test_others_code(self):
        model, x = trained(Residual()), torch.randn(MAPS)
        quantized = quantize(model, x)
        assert calls(quantized, x)[1] == ["relu", "relu+"]
        assert error(quantized, model, x) < 0.03


def test_saved_state_loads_on_another_instruction_set(tmp_path):
    model, x = stage()
    saved = quantize(model, x, bits=5)
    with pytest.warns(UserWarning, match="constant input"):  # fresh norms leave nothing above 0
        other = quantize(nn.Sequential(*blocks()).eval(), x)
    expected = [saved(x), other(x), other(x)][0]
    file = io.BytesIO()
    torch.save(saved.state_dict(), file)
    file.seek(0)
    other.load_state_dict(torch.load(file, weights_only=True))
    for each in (other, copy.deepcopy(saved)):
        assert all(torch.equal(each(x), expected) for _ in range(2))

    torch.save((saved, x, saved[0].conv1.fused0.sums(x), expected), tmp_path / "whole.pt")
    check = (
        "import sys, torch; model, x, sums, y = torch.load(sys.argv[1], weights_only=False)\n"
        "assert torch.equal(model[0].conv1.fused0.sums(x), sums)\n"
        "assert all((model(x) - y).abs().median() < 1e-4 for _ in range(2))"
    )
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "default"}
    subprocess.run([sys.executable, "-c", check, tmp_path / "whole.pt"], env=environment, check=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_only_activations_change_dtype(dtype):
    model, x = stage()
    result = quantize(model, x)
    converted = copy.deepcopy(result).to(dtype)
    states = [[layer.state_dict() for layer in quantized_layers(each)] for each in (converted, result)]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    output = converted(x.to(dtype))
    assert output.dtype == dtype
    assert (output - model(x)).std() < 0.1 * model(x).std()


def test_compile_export_and_vmap():
    model, x = stage()
    model = quantize(model, x)
    expected = model(x)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for each in (compiled, torch.export.export(model, (x,)).module(), torch.fx.symbolic_trace(model)):
        assert (each(x) - expected).abs().median() < 1e-4
    assert (torch.vmap(model)(x[:, None]) - expected[:, None]).abs().median() < 1e-4


def test_operator_registration_and_portable_form():
    case = Case(2, 4, 6, (5, 5), groups=2)
    affine = *torch.randn(3, 6), torch.randn(case.output_shape)
    for rest, activation in ((affine, "relu"), ((None,) * 4, "identity")):
        tensors = *operands(case), torch.tensor([40.0, 100, 255]), *rest
        options = case.stride, case.padding * 2, case.dilation, case.groups, activation, None
        torch.library.opcheck(
            operator.forward.overload, (*tensors, *options), test_utils=("test_schema", "test_faketensor")
        )
        torch.testing.assert_close(
            operator._portable(tensors, operator.Options(*options)), operator.forward(tensors, options)
        )


@on_fast_backends
def test_the_authors_network_keeps_its_answers(data, cifar10, device):
    model = adderops.models.resnet20()
    adderops.load_checkpoint(model, data / "ResNet20-AdderNet.pth")
    images, labels = (each.to(device) for each in cifar10(2256))
    model.to(device).eval()

    def score(network):
        with torch.inference_mode():
            answers = torch.cat([network(batch).argmax(1) for batch in images[:2000].split(50)])
        return 100 * (answers == labels[:2000]).double().mean().item()

    exact = score(model)
    for bits, points in ((8, 0.3), (4, 1.5)):
        result = quantize(model, images[2000:].split(64), bits)
        assert len(quantized_layers(result)) == 20
        assert score(result) >= exact - points
