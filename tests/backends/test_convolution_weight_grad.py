"""The GPU backends' default weight gradient, through the CUDA kernels. The backend suites hold the rest."""

# ruff: noqa: F811 (imported fixtures)

import pytest
import torch
import torch.nn.functional as F

import adderops
import formula
from adderops.backends import convolution_weight_grad
from adderops.backends.cuda import centring
from adderops.backends.interface import ConvGeometry
from backend_suite import CASES, LAYOUTS, SMALL, in_layout, over
from formula import Case
from native.emulated_cuda import device, emulated_cuda  # noqa: F401


def both(case, device, input, weight, bias, grad):
    out = torch.empty_like(weight, device=device)
    geometry = ConvGeometry(case.stride, case.padding * 2, case.dilation, case.groups)
    convolution_weight_grad.weight_grad(
        centring, *(t.to(device) for t in (grad, input, weight)), geometry, out
    )
    return out.cpu(), formula.adder_conv2d(case, input, weight, bias, grad)[2]


@over("layout", LAYOUTS)
@over("case", SMALL)
def test_matches_formula_under_autocast(device, case, layout):
    input, *rest = in_layout(layout, case.tensors())
    with torch.autocast(device):
        actual, expected = both(case, device, input.bfloat16(), *rest)
    assert formula.relative_error(actual, expected) <= formula.GRADIENT_TOLERANCE


@over("layout", LAYOUTS)
@pytest.mark.parametrize("case", [Case(3, 36, 40, (19, 21)), Case(2, 130, 3, (4, 3))], ids=["parts", "long"])
def test_several_blocks(device, case, layout):
    results = both(case, device, *in_layout(layout, case.tensors()))
    assert formula.relative_error(*results) <= formula.GRADIENT_TOLERANCE


@pytest.mark.parametrize("elements", [1, 900])
def test_batch_in_several_passes(monkeypatch, device, elements):
    monkeypatch.setattr(convolution_weight_grad, "CHUNK_ELEMENTS", elements)
    case = CASES["odd-channels"]
    assert formula.relative_error(*both(case, device, *case.tensors())) <= formula.GRADIENT_TOLERANCE


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@over("case", SMALL)
def test_non_finite_weight_spoils_only_its_own_gradient(device, case, value):
    input, weight, bias, grad = case.tensors()
    weight[1, 0, 0, 0] = value
    actual, expected = both(case, device, input, weight, bias, grad)
    finite = weight.isfinite()
    assert torch.equal(actual.isfinite(), finite)
    assert formula.relative_error(actual[finite], expected[finite]) <= formula.GRADIENT_TOLERANCE


def test_an_outlier_that_no_gradient_reaches_costs_no_precision(device):
    """Each channel has it in another sample, so some centre meets it."""
    case = Case(64, 64, 4, (1, 1), (1, 1), padding=(0, 0), groups=4)
    input, weight, bias, grad = case.tensors()
    for channel in range(16):
        input[channel, channel], grad[channel] = 1e6, 0
    assert (
        formula.relative_error(*both(case, device, input, weight, bias, grad)) <= formula.GRADIENT_TOLERANCE
    )


def test_authors_checkpoint_under_tf32(data, cifar10, device, monkeypatch):
    """Its weights lie far from its inputs. Truncation is the coarsest way for cuDNN to reach TF32."""
    exact = convolution_weight_grad._convolution_backward

    def truncated(grad, input, *rest):
        return exact(
            *((each.view(torch.int32) & ~0x1FFF).view(torch.float32) for each in (grad, input)), *rest
        )

    monkeypatch.setattr(convolution_weight_grad, "_convolution_backward", truncated)
    model, calls = adderops.models.resnet20(), []
    adderops.load_checkpoint(model, data / "ResNet20-AdderNet.pth")
    for layer in model.modules():
        if isinstance(layer, adderops.AdderConv2d):
            layer.register_forward_hook(lambda layer, inputs, y: calls.append((layer, inputs[0].detach(), y)))
    images, labels = cifar10(8)
    with adderops.use_backend("cpu"):
        grads = torch.autograd.grad(F.cross_entropy(model(images), labels), [y for *_, y in calls])
    for (layer, input, _), grad in zip(calls, grads, strict=True):
        weight, geometry = layer.weight.detach(), (layer.stride, layer.padding)
        products = torch.nn.grad.conv2d_weight(input.double(), weight.shape, grad.double(), *geometry)
        expected = products - weight * grad.double().sum((0, 2, 3)).view(-1, 1, 1, 1)
        operands, out = [t.to(device) for t in (grad, input, weight)], torch.empty_like(weight, device=device)
        convolution_weight_grad.weight_grad(
            centring, *operands, ConvGeometry(layer.stride, layer.padding * 2, (1, 1), 1), out
        )
        assert formula.relative_error(out, expected) <= 2e-3
