"""A plain torch.onnx.export gives standard operators, which ONNX Runtime runs at any batch size."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import adderops
from adderops import AdderConv1d, AdderConv2d, AdderLinear
from adderops.functional import l1_distance
from adderops.ops.adder import adder_portable

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
BATCH = ({0: torch.export.Dim.DYNAMIC},)


def assert_runs_alike(path, model, shape, tolerance):
    assert {node.domain for node in onnx.load(path).graph.node} <= {"", "ai.onnx"}
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for size in (1, 3):
        input = torch.randn(size, *shape)
        (output,) = session.run(None, {session.get_inputs()[0].name: input.numpy()})
        with torch.no_grad():
            assert_close(torch.from_numpy(output), model(input), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("name", "size"), [("resnet20", 32), ("ghostnet", 64)])
def test_networks(tmp_path, name, size):
    model = getattr(adderops.models, name)(num_classes=10)
    torch.optim.swa_utils.update_bn([torch.randn(16, 3, size, size)], model)
    example = (torch.randn(2, 3, size, size),)
    torch.onnx.export(model.eval(), example, tmp_path / "model.onnx", dynamic_shapes=BATCH)
    assert_runs_alike(tmp_path / "model.onnx", model, (3, size, size), 1e-2)


class Family(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv2d = AdderConv2d(4, 6, (2, 4), padding="same", dilation=(3, 1), groups=2)
        self.conv1d, self.linear = AdderConv1d(6, 4, 3, 2, 1, padding_mode="reflect"), AdderLinear(15, 3)
        self.centred = AdderLinear(3, 3, centred=True)
        nn.init.normal_(self.conv2d.bias)

    def forward(self, images):
        rows = self.linear(self.conv1d(self.conv2d(images).flatten(2) / 10 + 2) / 10 + 2)
        return l1_distance(self.centred(rows), self.linear.weight[:, :3])


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("route", ["module", "exported program", "torchscript"])
def test_every_layer_by_every_route(tmp_path, monkeypatch, route):
    monkeypatch.setattr(adder_portable, "CHUNK_TERMS", 2000)
    model, example, path = Family().eval(), (torch.randn(2, 4, 5, 6),), str(tmp_path / "model.onnx")
    if route == "module":
        torch.onnx.export(model, example, path, dynamic_shapes=BATCH)
    elif route == "exported program":
        torch.onnx.export(torch.export.export(model, example, dynamic_shapes=BATCH), f=path)
    else:
        torch.onnx.export(model, example, path, dynamo=False, input_names=["x"], dynamic_axes={"x": [0]})
    assert_runs_alike(path, model, (4, 5, 6), 1e-4)
