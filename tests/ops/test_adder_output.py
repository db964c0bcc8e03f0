"""torch's and timm's own norms are accurate after an adder layer, whose output is otherwise any tensor."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from timm import layers as timm
from torch import nn
from torch.testing import assert_close

import adderops
from adderops import AdderConv2d, AdderLinear
from adderops.ops.norm.adder_output import AdderOutput
from formula import relative_error
from placements import on_every_backend

NORMS = {
    "batch": lambda: nn.BatchNorm2d(8),
    "batch, bare": lambda: nn.BatchNorm2d(8, affine=False, track_running_stats=False),
    "sync": lambda: nn.SyncBatchNorm(8),
    "lazy": nn.LazyBatchNorm2d,
    "group": lambda: nn.GroupNorm(4, 8),
    "group of one": lambda: nn.GroupNorm(8, 8),
    "instance": lambda: nn.InstanceNorm2d(8, affine=True, track_running_stats=True),
    "layer": lambda: nn.LayerNorm([8, 32, 32]),
    "timm batch": lambda: timm.BatchNormAct2d(8, act_layer=nn.Tanh),
    "timm group": lambda: timm.GroupNormAct(8, 8, act_layer=nn.Tanh),
    "timm layer": lambda: timm.LayerNorm2d(8),
    "pooled": lambda: nn.Sequential(nn.AvgPool2d(1), nn.Dropout(0), nn.BatchNorm2d(8)),
    "3-D": lambda: nn.Sequential(nn.Unflatten(2, (4, 8)), nn.BatchNorm3d(8)),
    "1-D": lambda: nn.Sequential(nn.Flatten(2), nn.BatchNorm1d(8)),
}


def far_layer(**options):
    """Its outputs lie a thousand deviations from zero, as a wide trained layer's do."""
    layer = AdderConv2d(2, 8, 1, **options)
    nn.init.constant_(layer.bias, -1247.3)
    return layer


def images(count=64, size=32):
    return torch.randn(count, size, size, 2).permute(0, 3, 1, 2)


def results(model, x):
    x = x.detach().requires_grad_()
    output = model(x)
    grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    return output.detach().cpu(), torch.autograd.grad(output, x, grad)[0].cpu()


def assert_accurate(model, x, change=lambda model, _: model):
    """As accurate as torch's own code on contiguous input, against that code in float64."""

    def torchs(dtype):
        layer, norm = copy.deepcopy(model).to(dtype)
        return results(lambda x: norm(layer(x).as_subclass(torch.Tensor).contiguous()), x.to(dtype))

    exact, contiguous = torchs(torch.float64), torchs(torch.float32)
    for found, wanted, usual in zip(results(change(model, x), x), exact, contiguous, strict=True):
        assert relative_error(found, wanted) <= max(2 * relative_error(usual, wanted), 1e-4)


@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_every_norm_is_accurate_on_channels_last_input(norm):
    model = nn.Sequential(far_layer(), norm())
    model(images(2))  # for the lazy one
    assert_accurate(model, images())


@on_every_backend
@pytest.mark.parametrize("centred", [False, True])
def test_every_backend_and_form(device, centred):
    model = nn.Sequential(far_layer(centred=centred), nn.BatchNorm2d(8)).to(device)
    assert_accurate(model, images().to(device))


def test_a_linear_layers_norm():
    layer = AdderLinear(2, 4)
    nn.init.constant_(layer.bias, -1247.3)
    assert_accurate(nn.Sequential(layer, nn.BatchNorm1d(4)), torch.randn(131072, 2))


def reloaded(model, x, strict=False):
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, (x,), strict=strict), file)
    return torch.export.load(io.BytesIO(file.getvalue())).module()


def with_a_backward_hook(model, _):
    model[1].register_full_backward_hook(lambda *_: None)
    return model


TOOLS = {
    "compiled": lambda model, _: torch.compile(model, backend="aot_eager", fullgraph=True),
    "traced only": lambda model, _: torch.compile(model, backend="eager", fullgraph=True),
    "dynamic": lambda model, _: torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True),
    "layer compiled": lambda model, _: nn.Sequential(torch.compile(model[0], backend="aot_eager"), model[1]),
    "norm compiled": lambda model, _: nn.Sequential(model[0], torch.compile(model[1], backend="aot_eager")),
    "exported": reloaded,
    "strictly exported": lambda model, x: reloaded(model, x, strict=True),
    "fx": lambda model, _: torch.fx.symbolic_trace(model),
    "TorchScript": lambda model, x: torch.jit.trace(model, x, check_trace=False),
    "checkpointed": lambda model, _: (
        lambda x: torch.utils.checkpoint.checkpoint(model[1], model[0](x), use_reentrant=False)
    ),
    "checkpointed and compiled": lambda model, _: torch.compile(
        lambda x: model[1](torch.utils.checkpoint.checkpoint(model[0], x, use_reentrant=False)),
        backend="aot_eager",
    ),
    "hooked": with_a_backward_hook,
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize("norm", ["batch", "group of one"])
@pytest.mark.parametrize("tool", TOOLS.values(), ids=TOOLS)
def test_under_torchs_tools(tool, norm):
    torch.compiler.reset()
    assert_accurate(nn.Sequential(far_layer(), NORMS[norm]()), images(), tool)


def test_a_group_norm_in_a_decomposed_program():
    def decomposed(model, x):
        return torch.export.export(model, (x.contiguous(),)).run_decompositions().module()

    assert_accurate(nn.Sequential(far_layer(), NORMS["group of one"]()), images(), decomposed)


@pytest.mark.parametrize("norm", ["batch", "group of one", "pooled"])
def test_after_an_input_of_another_subclass(norm):
    class Other(torch.Tensor):
        pass

    def run(model, x):
        output = model(x.as_subclass(Other))
        assert type(output) is Other
        return output.as_subclass(torch.Tensor)

    model = nn.Sequential(far_layer(), NORMS[norm]())
    assert_accurate(model, images(), lambda model, _: lambda x: run(model, x))


def test_a_hook_on_a_graphs_input():
    layer, x = AdderConv2d(2, 8, 1), images(2, 4)
    compiled = torch.compile(lambda y: hooked(y, x).sin(), backend="aot_eager")
    assert_close(results(lambda x: compiled(layer(x)), x), results(lambda x: hooked(layer(x), x).sin(), x))


def test_under_transforms():
    model, x = nn.Sequential(far_layer(), NORMS["batch, bare"]()), images()
    output, _ = torch.func.vjp(model, x)
    assert relative_error(output, model.double()(x.double()).detach()) < 1e-3


@pytest.mark.parametrize("change", [adderops.fuse, lambda model: adderops.quantize(model, [images(4)])])
def test_a_group_norm_stays_accurate_in_inference(change):
    model, x = change(nn.Sequential(far_layer(), NORMS["group of one"]()).eval()), images(1, 256)
    with torch.inference_mode():
        assert_close(model(x), model(x.contiguous()), atol=1e-3, rtol=0)
        assert model(x).is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_16_bit_norm(dtype):
    layer, norm, x = AdderConv2d(2, 8, 1, centred=True).to(dtype), nn.BatchNorm2d(8), images(4).to(dtype)
    for each in (norm, copy.deepcopy(norm).to(dtype)):
        expected = F.batch_norm(layer(x).as_subclass(torch.Tensor).float(), None, None, training=True)
        assert_close(each(layer(x)), expected.to(dtype))


def test_bad_input_gets_torchs_errors():
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        nn.BatchNorm2d(8)(far_layer()(images(1, 1)))
    with pytest.raises(RuntimeError, match="running_mean should contain 8 elements"):
        nn.BatchNorm2d(4)(far_layer()(images(2)))
    assert nn.BatchNorm2d(8)(far_layer()(images(0))).shape == (0, 8, 32, 32)


def in_place(y, x):
    y += 1
    x = x[:, :1].repeat(1, 8, 1, 1)
    x += y
    y[:, 0] = 0
    return x.mul_(0.5) + F.leaky_relu(y, inplace=True)


def hooked(y, x):
    y.register_hook(lambda grad: 3 * grad)
    return y


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input):
        return 2 * input

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


# What a user's forward may do with an output `y`, given the input `x`.
USES = {
    "arithmetic": lambda y, x: (2 * y - 1) / 3 + (1 - y).abs() + (-y) ** 2 + torch.add(y, y, alpha=2),
    "in place": in_place,
    "joined": lambda y, x: torch.cat([x, y, y], dim=1) + torch.stack([y, y]).sum(0).mean(),
    "split": lambda y, x: y.chunk(2, 1)[0] * y.split(4, dim=1)[1] + y[:, ::2] + y.max(1, keepdim=True).values,
    "shapes": lambda y, x: y.reshape(y.size(0), y.shape[1], -1).mT.contiguous().view(len(y), y.ndim, -1),
    "pooled": lambda y, x: F.interpolate(F.max_pool2d(y, 2), scale_factor=2.0),
    "padded": lambda y, x: F.pad(y, (1, 1)),
    "hooked": hooked,
    "types": lambda y, x: y.to(x.dtype).type_as(x).double() + (y > 0) + y.new_ones(1) + y.detach().long(),
    "python methods": lambda y, x: y.unflatten(1, (2, 4)).norm(dim=1),
    "custom function": lambda y, x: Doubled.apply(y),
    "others": lambda y, x: torch.einsum("nchw,ndhw->ncd", y.softmax(1), x) + F.conv2d(y, y).sum(),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("compiled", [False, True])
def test_other_operations_give_their_usual_results(use, compiled):
    layer, x = AdderConv2d(2, 8, 1), images(2, 4)

    def forward(x):
        return use(layer(x), x)

    torch.compiler.reset()
    whole = use is not USES["padded"] or torch.__version__ >= "2.14"
    found = results(torch.compile(forward, backend="aot_eager", fullgraph=whole) if compiled else forward, x)
    assert_close(found, results(lambda x: use(layer(x).as_subclass(torch.Tensor).clone(), x), x))


def test_the_subclass_ends_at_a_norm_an_ordinary_layer_or_a_loss():
    y = AdderConv2d(2, 8, 1)(images(2))
    assert type(y) is AdderOutput
    ends = nn.BatchNorm2d(8), nn.BatchNorm2d(8).eval(), nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 1), torch.mean
    assert {type(end(y)) for end in ends} == {torch.Tensor}


def test_it_is_stored_and_printed_as_a_plain_tensor():
    y = AdderConv2d(2, 8, 1)(images(2, 2))
    file = io.BytesIO()
    torch.save({"y": y}, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)["y"]
    for duplicate in (loaded, pickle.loads(pickle.dumps(y)), copy.deepcopy(y.detach())):
        assert type(duplicate) is torch.Tensor
        assert torch.equal(duplicate, y)
    assert repr(y.detach()) == repr(loaded.detach())
    assert f"{y[0, 0, 0, 0]:.2f}" == f"{y.tolist()[0][0][0][0]:.2f}"
    assert type(copy.deepcopy(nn.Parameter(y.detach()))) is nn.Parameter


def test_autograd_knows_it_as_itself():
    y = AdderConv2d(2, 8, 1)(images(2, 2))
    y.retain_grad()
    (3 * y).sum().backward(retain_graph=True)
    assert_close(y.grad, torch.full(y.shape, 3.0))
    assert_close(torch.autograd.grad(y.sum(), y)[0], torch.ones(y.shape))


def test_another_subclass_keeps_its_rules():
    class Other(torch.Tensor):
        pass

    y = AdderConv2d(2, 8, 1)(images(2, 2))
    other = torch.ones(y.shape).as_subclass(Other)
    assert {type(y + other), type(other + y), type(torch.cat([y, other]))} == {Other}
