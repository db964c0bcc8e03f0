"""Our results against the AdderNet authors' own code and checkpoint."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import adderops
from formula import GRADIENT_TOLERANCE, OUTPUT_TOLERANCE, relative_error
from placements import on_every_backend, on_fast_backends


@pytest.fixture(params=[torch.float32, torch.float64], ids=["float32", "float64"])
def dtype(request, device):
    if request.param == torch.float64 and adderops.backends.chosen() == "cuda":
        pytest.skip("the CUDA kernels leave float64 to Triton")
    return request.param


@pytest.fixture
def model(data, device):
    model = adderops.models.resnet20()
    adderops.load_checkpoint(model, data / "ResNet20-AdderNet.pth")
    return model.to(device).eval()


@on_every_backend
@pytest.mark.parametrize("index", range(4))
def test_single_layers(data, device, dtype, index):
    with np.load(data / "layer_expected.npz") as file:
        expected = {key[2:]: torch.tensor(file[key]) for key in file if key.startswith(f"{index}/")}
    out_channels, in_channels, *kernel = expected["weight"].shape
    geometry = int(expected["stride"]), int(expected["padding"])
    layer = adderops.AdderConv2d(
        in_channels, out_channels, kernel, *geometry, bias=False, device=device, dtype=dtype
    )
    layer.load_state_dict({"adder": expected["weight"]})
    input = expected["input"].to(device, dtype).requires_grad_()
    output = layer(input)
    output.backward(expected["grad_output"].to(device, dtype))
    adderops.rescale_gradients(layer)
    assert relative_error(output, expected["output"]) <= OUTPUT_TOLERANCE
    assert relative_error(input.grad, expected["grad_input"]) <= GRADIENT_TOLERANCE
    assert relative_error(layer.weight.grad, expected["grad_weight"]) <= GRADIENT_TOLERANCE


@on_fast_backends
class TestNetwork:
    """In float32, ReLUs near zero flip, so only float64 can be compared closely."""

    def test_logits(self, data, cifar10, model, device, dtype):
        with torch.no_grad():
            logits = model.to(dtype)(cifar10(64, dtype)[0].to(device))
        expected = torch.tensor(np.load(data / "resnet20_expected.npz")["logits"])
        assert (logits.cpu() - expected).abs().max() <= (1e-5 if dtype == torch.float64 else 1e-2)

    def test_loss_and_gradients(self, data, cifar10, model, device, dtype):
        images, labels = (tensor.to(device) for tensor in cifar10(16, dtype))
        loss = F.cross_entropy(model.to(dtype).train()(images), labels)
        loss.backward()
        adderops.rescale_gradients(model)
        with np.load(data / "resnet20_expected.npz") as file:
            assert loss.item() == pytest.approx(file["loss"], abs=1e-5 if dtype == torch.float64 else 1e-2)
            names = {key: key[5:].replace(".adder", ".weight") for key in file if key.startswith("grad/")}
            expected = {name: torch.tensor(file[key]).double() for key, name in names.items()}
        assert expected.keys() == dict(model.named_parameters()).keys()
        for name, parameter in model.named_parameters():
            assert relative_error(parameter.grad, expected[name]) <= (
                1e-5 if dtype == torch.float64 else 0.15
            ), name

    def test_accuracy(self, cifar10, model, device):
        images, labels = cifar10(10_000)
        with torch.inference_mode():
            predicted = torch.cat([model(batch.to(device)).argmax(1).cpu() for batch in images.split(50)])
        assert 100 * (predicted == labels).double().mean().item() == pytest.approx(91.82, abs=0.05)
