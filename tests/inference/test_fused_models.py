"""Fused adder models in use: precision, layouts, saving, compiling and accuracy."""

import copy
import io
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import adderops
from adder_models import MAPS, Residual, adder, assert_same, calls, how_it_runs, runs_as_one_plan, trained
from adderops import AdderConv1d, AdderLinear
from adderops.backends.reference import adder_conv as reference
from adderops.models.resnet import BasicBlock
from placements import on_fast_backends

HALF = (torch.float16, torch.bfloat16)


def network(block=lambda: BasicBlock(4, 4, 1, "adder")):
    return trained(nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), block(), nn.Conv2d(4, 3, 1)))


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


@pytest.fixture
def model():
    return network()


@pytest.fixture
def fused(model):
    return adderops.fuse(model)


@pytest.fixture
def x():
    return torch.randn(MAPS)


@pytest.mark.parametrize("dtype", HALF)
@pytest.mark.parametrize("make", [network, lambda: network(Residual)], ids=["ours", "users"])
@pytest.mark.parametrize("planned", [False, True])
def test_only_activations_narrow(make, x, dtype, planned):
    model = make()
    fused = adderops.fuse(model).to(dtype)
    with torch.set_grad_enabled(not planned):
        found = fused(x.to(dtype))
    torch.testing.assert_close(fused[2].state_dict(), model[2].state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(found, model(x).to(dtype), atol=8 * torch.finfo(dtype).eps, rtol=0.02)
    assert runs_as_one_plan(fused, x.to(dtype))
    assert fused.float()(x).dtype == torch.float32


def test_float64(model, x):
    torch.testing.assert_close(adderops.fuse(model.double())(x.double()), model(x.double()))
    assert_same(adderops.fuse(model.float()).double()(x.double()).float(), model(x))


@pytest.mark.parametrize("last", [nn.Identity, lambda: nn.Conv2d(4, 4, 1), lambda: adder(centred=True)])
def test_autocast_keeps_the_dtypes(x, last):
    model = trained(nn.Sequential(nn.Conv2d(4, 4, 1), BasicBlock(4, 4, 1, "adder"), last()))
    fused = adderops.fuse(model)
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = fused(x), model(x)
        assert runs_as_one_plan(fused, x)
    assert found.dtype == expected.dtype
    assert (found - expected).norm() < 0.02 * expected.norm()


def test_raw_outputs_stay_float32_among_16_bit_maps(x):
    model, narrow = nn.Sequential(adder()).eval(), x.bfloat16()
    assert_same(adderops.fuse(model).bfloat16()(narrow), model(narrow.float()))
    with pytest.raises(RuntimeError, match=r"fuse\(model\)\.to\(dtype\)"):
        adderops.fuse(model.bfloat16())(narrow)


def test_a_group_norm_stays_accurate_after_a_plan():
    model = nn.Sequential(adderops.AdderConv2d(64, 8, 3), nn.GroupNorm(8, 8)).eval()
    x = torch.rand(2, 64, 40, 40).mul(0.1).contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(
        adderops.fuse(model)(x).double(), model.double()(x.double()), atol=2e-3, rtol=0
    )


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
        (x[0], (ValueError, RuntimeError), "D input|running_mean"),
        (x[:, :3], RuntimeError, "expects [45] (input channels|features)"),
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


@torch.enable_grad()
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


def test_a_state_of_another_architecture_is_refused():
    state = adderops.fuse(adderops.GhostModule(72, 16, 1).eval()).state_dict()
    with pytest.raises(RuntimeError, match="size mismatch for primary_conv"):
        adderops.fuse(adderops.GhostModule(8, 16, 3).eval()).load_state_dict(state)


@pytest.mark.parametrize("layer", ["adder", "conv"])
def test_load_checkpoint_takes_only_the_right_kind_of_file(layer, tmp_path):
    source, x = trained(adderops.models.lenet5(layer=layer), (64, 1, 32, 32)), torch.randn(2, 1, 32, 32)
    torch.save(source.state_dict(), tmp_path / "state.pt")
    fused = adderops.fuse(adderops.models.lenet5().eval())
    if layer == "conv":
        with pytest.raises(RuntimeError, match="saved from an ordinary layer"):
            adderops.load_checkpoint(fused, tmp_path / "state.pt")
    else:
        adderops.load_checkpoint(fused, tmp_path / "state.pt")
        torch.testing.assert_close(fused(x), source(x), atol=2e-3, rtol=0)


def test_the_saved_bytes_do_not_depend_on_the_backend(model, x):
    states = []
    for backend in ("cpu", "reference"):
        with adderops.use_backend(backend):
            fused = adderops.fuse(model)
            fused(x)
        states.append(fused.state_dict())
    torch.testing.assert_close(*states, atol=0, rtol=0)


def test_compiles_to_one_graph(fused, x):
    assert_same(torch.compile(fused, backend="aot_eager", fullgraph=True)(x), fused(x))


def test_exports_with_a_dynamic_batch(fused, x):
    program = torch.export.export(fused, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    file, larger = io.BytesIO(), torch.cat([x, -x, 2 * x])
    torch.export.save(program, file)
    assert_same(torch.export.load(io.BytesIO(file.getvalue())).module()(larger), fused(larger))


def test_symbolic_trace(fused, x):
    assert_same(torch.fx.symbolic_trace(fused)(x), fused(x))


def test_each_backend_gets_its_own_calls(fused, x, monkeypatch):
    fused(x)
    monkeypatch.setattr(reference, "forward", lambda *args: args[-1].fill_(torch.nan))
    with adderops.use_backend("reference"):
        assert fused(x).isnan().all()
    assert fused(x).isfinite().all()


def test_threads_share_a_model(fused):
    inputs = [torch.randn(1 + index % 3, 4, 5 + index % 4, 6) for index in range(24)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(torch.no_grad()(fused.forward), inputs))
    torch.testing.assert_close(found, [fused(each) for each in inputs], atol=0, rtol=0)


def test_inputs_of_all_sizes_share_the_packed_weights():
    fused = adderops.fuse(adderops.GhostModuleV2(4, 8).eval())
    plans = {id(how_it_runs(fused, torch.randn(shape))[1][0]) for shape in [(1, 4, 6, 6), (3, 4, 9, 12)]}
    assert len(plans) == 1


@pytest.mark.parametrize("layer", ["adder", "conv", "ghost"])
@pytest.mark.parametrize("name", ["lenet5", "resnet20", "resnet18", "regnet"])
def test_each_of_our_models_runs_as_one_plan(name, layer):
    x = torch.randn(2, 1 if name == "lenet5" else 3, 32, 32, dtype=torch.float64)
    sizes = {"depth": 3, "w0": 16, "wa": 16, "wm": 2, "group_width": 8} if name == "regnet" else {}
    model = trained(getattr(adderops.models, name)(**sizes, layer=layer).double(), (4, *x.shape[1:]))
    fused = adderops.fuse(model)
    assert runs_as_one_plan(fused, x)
    torch.testing.assert_close(fused(x), model(x), rtol=1e-6, atol=1e-6)


def test_the_report_says_what_is_left_and_why(x):
    model, texts = nn.Sequential(*network(), nn.GELU(), nn.ReLU()).eval(), []
    model[-1].register_forward_hook(lambda *_: None)
    adderops.fuse(model, report=texts.append)
    adderops.fuse(model, x, report=texts.append)
    assert re.search(
        r"plans cover 10 of 12 layers.*\n.*merged.*\n.*left.*GELU +4\n.*left: a hook.* 5$", texts[0]
    )
    assert re.search(
        r"1 plan with these steps: 2 Conv, 2 Adder\n +2 +left: no step covers it +4, 5$", texts[1]
    )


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


@pytest.mark.filterwarnings("ignore")
def test_onnx(fused, x, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    torch.onnx.export(fused, (x,), tmp_path / "fused.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "fused.onnx", providers=["CPUExecutionProvider"])
    (output,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert_same(torch.from_numpy(output), fused(x))
