"""The centred form, through each interface. backend_suite.py checks its arithmetic on every backend."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from safetensors.torch import load_file, save_file
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn, update_bn
from torch.testing import assert_close

import adderops
import formula
import plain
from adderops import AdderConv1d, AdderConv2d, AdderLinear
from adderops.functional import adder_conv2d
from formula import relative_error
from placements import on_every_backend

# Each layer, the shape of an input, and the ordinary function of the same arguments.
KINDS = {
    "2-D": (functools.partial(AdderConv2d, 4, 6, 3), (3, 4, 5, 5), F.conv2d),
    "1-D": (functools.partial(AdderConv1d, 4, 6, 3), (3, 4, 9), F.conv1d),
    "linear": (functools.partial(AdderLinear, 4, 6), (3, 4), F.linear),
}
every_kind = pytest.mark.parametrize(("make", "shape", "ordinary"), KINDS.values(), ids=KINDS)


def network(centred, norm=nn.BatchNorm2d):
    model = nn.Sequential(
        AdderConv2d(3, 8, 3, padding=1, centred=centred),
        norm(8),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        AdderLinear(32, 4, bias=False, centred=centred),
        nn.BatchNorm1d(4),
    )
    nn.init.normal_(model[0].bias)
    update_bn([images(64)], model)
    return model.eval()


def images(count=16):
    return torch.randn(count, 3, 6, 6)


@every_kind
def test_the_output_gains_the_offset_and_the_weight_gets_a_convolutions_gradient(make, shape, ordinary):
    layer, raw = make(centred=True), make()
    raw.weight = layer.weight
    for _ in range(4):  # a repeated call takes another way, and must see the new weights
        nn.init.normal_(layer.weight)
        x = torch.randn(shape, requires_grad=True)
        output, grad = layer(x), torch.randn_like(raw(x))
        offset = layer.weight.abs().flatten(1).sum(1).view(-1, *[1] * (x.dim() - 2))
        assert_close(output, raw(x) + offset)
        of_input, *of_parameters = torch.autograd.grad(output, (x, *layer.parameters()), grad)
        assert_close(of_input, torch.autograd.grad(raw(x), x, grad)[0])
        expected = torch.autograd.grad(ordinary(x, layer.weight, layer.bias), list(layer.parameters()), grad)
        assert_close(of_parameters, list(expected))


@settings(max_examples=40)
@given(formula.cases())
def test_zero_inputs_and_padded_taps_add_nothing(case):
    input, weight, bias, _ = case.tensors(torch.float64)
    output = adder_conv2d(0 * input, weight, bias, *case.arguments, centred=True)
    assert_close(output, bias[:, None, None].expand(case.output_shape))


def test_derivatives_of_every_order_and_mode():
    case = formula.Case(2, 4, 4, (4, 3), (2, 3), groups=2)
    *operands, grad = (each.requires_grad_() for each in case.tensors(torch.float64))

    def centred(*tensors, **modes):
        return adder_conv2d(*tensors, *case.arguments, centred=True, **modes)

    def gradients(*tensors):
        return torch.autograd.grad(centred(*tensors[:3]), tensors[:3], tensors[3], create_graph=True)

    true = functools.partial(centred, input_grad="sign", weight_grad="sign")
    assert gradcheck(true, operands, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(true, operands, check_fwd_over_rev=True, fast_mode=True)
    assert gradcheck(gradients, (*operands, grad), fast_mode=True)
    assert_close(*(each(centred, (0, 1, 2))(*operands) for each in (torch.func.jacfwd, torch.func.jacrev)))
    weights = torch.randn(3, *operands[1].shape, dtype=torch.float64)
    mapped = torch.vmap(centred, (None, 0, None))(operands[0], weights, operands[2])
    assert_close(mapped, torch.stack([centred(operands[0], each, operands[2]) for each in weights]))


def test_the_operator_is_registered_soundly_and_checks_its_bias():
    input, weight, bias, _ = (each.requires_grad_() for each in formula.Case(2, 3, 4, (5, 5)).tensors())
    options = (1, 1), (1,) * 4, (1, 1), 1, False, False, None
    results = torch.library.opcheck(torch.ops.adderops.centred_adder_conv2d, (input, weight, bias, *options))
    assert set(results.values()) == {"SUCCESS"}
    with pytest.raises(RuntimeError, match=r"expected a bias of shape \(4,\)"):
        adder_conv2d(input, weight, bias[:1], centred=True)
    with pytest.raises(TypeError, match="centred must be True or False"):
        AdderLinear(2, 2, centred="no")


def test_before_a_batch_norm_both_forms_train_alike():
    raw = network(False).double().train()
    centred = copy.deepcopy(raw)
    centred[0].centred = centred[5].centred = True
    x, grad = images().double(), torch.randn(16, 4, dtype=torch.float64)
    assert_close(*(torch.autograd.grad(each(x), list(each.parameters()), grad) for each in (raw, centred)))


@on_every_backend
@every_kind
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_layers_round_only_their_result(device, make, shape, ordinary, dtype):
    narrow = make(centred=True, device=device).to(dtype)
    wide, x = copy.deepcopy(narrow).float(), torch.randn(shape, device=device).to(dtype)
    with torch.autocast(device, dtype):
        autocast = wide(x.float())
    for output in (narrow(x), autocast):
        assert_close(output, wide(x.float()).to(dtype))
    narrow(x).sum().backward()
    wide(x.float()).sum().backward()
    assert_close(narrow.weight.grad, wide.weight.grad.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_authors_network_survives_16_bits_once_centred(data, cifar10, dtype):
    model = adderops.models.resnet20()
    adderops.load_checkpoint(model, data / "ResNet20-AdderNet.pth")
    modules, (x, _) = list(model.eval().modules()), cifar10(128)
    with torch.no_grad():
        expected = model(x).argmax(1)
        for layer, norm in zip(modules, modules[1:], strict=False):  # noqa: RUF007
            if isinstance(layer, AdderConv2d):
                layer.centred = True
                norm.running_mean += layer.weight.abs().sum((1, 2, 3))
        assert (model.to(dtype)(x.to(dtype)).argmax(1) == expected).float().mean() > 0.97


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize("saved", [False, True])
def test_the_form_travels_in_the_state(tmp_path, saved, built, assign):
    source, model, x = network(saved), network(built), images()
    save_file(source.state_dict(), tmp_path / "state")
    model.load_state_dict(load_file(tmp_path / "state"), assign=assign)
    assert model[0].centred is saved
    assert_close(model.state_dict(), source.state_dict())
    assert torch.equal(model(x), source(x))


def test_a_raw_state_has_a_convolutions_keys_and_a_state_without_the_layer_leaves_its_form():
    assert AdderConv2d(2, 2, 1).state_dict().keys() == nn.Conv2d(2, 2, 1).state_dict().keys()
    model = network(True)
    model.load_state_dict({"0.bias": torch.zeros(8)}, strict=False)
    assert model[0].centred
    assert model[5].centred


STATES = {
    "parameters": lambda model: dict(model.named_parameters()),
    "floats": lambda model: {k: v for k, v in model.state_dict().items() if v.is_floating_point()},
    "traced": lambda model: torch.fx.symbolic_trace(model).state_dict(),
}


@pytest.mark.parametrize("part", STATES.values(), ids=STATES)
def test_a_centred_models_own_partial_state_leaves_it_centred(part):
    model, x = network(True), images()
    expected = model(x)
    model.load_state_dict(part(model), strict=False)
    assert torch.equal(model(x), expected)


def test_copied_parameters_without_the_running_means_leave_the_form():
    model = nn.Sequential(nn.BatchNorm2d(3), network(True))
    model.load_state_dict({k: v.detach().clone() for k, v in model.named_parameters()}, strict=False)
    assert model[1][0].centred


def test_a_state_that_does_not_fit_leaves_the_form():
    layer = AdderLinear(2, 2, centred=True)
    with pytest.raises(RuntimeError, match="size mismatch"):
        layer.load_state_dict(AdderLinear(3, 2).state_dict())
    assert layer.centred


def test_a_layer_built_on_the_meta_device_can_be_saved_once_it_has_weights():
    layer = AdderLinear(2, 2, bias=False, device="meta", centred=True)
    layer.weight = nn.Parameter(torch.ones(2, 2))
    assert not any(each.is_meta for each in layer.state_dict().values())


def test_averaged_weights_keep_their_statistics():
    """Raw outputs would move by the change in `sum(abs(w))`, which is many deviations."""
    model = nn.Sequential(AdderLinear(512, 8, centred=True), nn.BatchNorm1d(8))
    x = torch.randn(256, 512).relu()
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=True)
    for _ in range(2):
        model[0].weight.data += 0.3 * torch.randn(8, 512)
        update_bn([x], model)
        averaged.update_parameters(model)
    assert averaged.eval()(x).mean(0).abs().mean() < 0.3


NORMS = {"merged": nn.BatchNorm2d, "lone": functools.partial(nn.GroupNorm, 2)}


@on_every_backend
@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
@torch.no_grad()
def test_fused_and_quantized(device, norm):
    model, x = network(True, norm).to(device), images().to(device)
    fused, expected = adderops.fuse(model), model(x).detach().cpu().double()
    quantized = adderops.quantize(model, [images(64)])
    assert relative_error(fused(x), expected) < 1e-4
    assert relative_error(fused[0](x), model[0](x).detach().cpu().double()) < 1e-5
    assert relative_error(quantized(x), expected) < 0.1
    assert relative_error(fused.half()(x.half()), expected) < 0.02
    assert relative_error(quantized.half()(x.half()), expected) < 0.1


def test_a_fused_layer_has_the_plain_ones_gradient():
    model, x = network(True).double(), images().double()
    fused = adderops.fuse(model)
    assert_close(*(torch.autograd.grad(each(x).sum(), each[0].weight) for each in (fused, model)))


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize("saved", [False, True])
def test_fused_models_load_either_form(saved, built):
    source, x = network(saved), images()
    quantize = functools.partial(adderops.quantize, batches=[x])
    for make, stored in ((adderops.fuse, source), *[(f, f(source)) for f in (adderops.fuse, quantize)]):
        model = make(network(built))
        model.load_state_dict(stored.state_dict())
        assert make is quantize or model[0].centred is saved
        assert_close(model(x), stored(x), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize(
    "change",
    [
        lambda model, _: torch.compile(model, backend="aot_eager", fullgraph=True),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, _: torch.fx.symbolic_trace(model),
        torch.jit.trace,
    ],
    ids=["compile", "export", "fx", "TorchScript"],
)
def test_torchs_tools(change):
    layer, x = AdderConv2d(3, 4, 3, centred=True), images()
    expected = plain.adder_conv2d(x, layer.weight) + layer.weight.abs().sum((1, 2, 3))[:, None, None]
    changed = change(layer, x)
    assert_close(changed(x), expected)
    (found,) = torch.autograd.grad(changed(x).sum(), next(changed.parameters()))
    assert_close(
        found, torch.autograd.grad(F.conv2d(x, layer.weight).sum(), layer.weight)[0], atol=1e-4, rtol=0
    )
