"""Ghost layers under torch's transforms, compilers and exporters, against timm's in eager mode."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from timm.models import ghostnet as timm_ghostnet
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop
from torch.utils.flop_counter import FlopCounterMode

import adderops
from adderops.ops.ghost import pointwise as products
from adderops.ops.ghost.ghost import ghost, ghost_grad
from fused_ghost_suite import assert_near, block
from ghost_models import assert_same_step, randomised, step
from ghost_suite import CASES

modes = pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])


@pytest.fixture
def theirs():
    return randomised(timm_ghostnet.GhostBottleneck(4, 9, 6, 3, 2, nn.SiLU, 0.25)).double()


@pytest.fixture
def ours(theirs):
    return adderops.accelerate(theirs)


@pytest.fixture
def x():
    return torch.randn(3, 4, 6, 5, dtype=torch.float64)


@pytest.mark.parametrize(
    ("name", "layout"), [("first_frozen", "nhwc"), ("strided_1", "nchw"), ("primary", "nchw")]
)
def test_opcheck_of_the_ghost_operator(name, layout):
    case = replace(CASES[name], layout=layout)
    *arguments, grad = case.tensors()
    form = case.output_shape[1], case.stride, case.keep, case.activation, None
    statistics = ghost(*arguments, *form)[1:]
    backward = [*arguments[:2], grad, *arguments[3:]]
    for start, found in ((5, statistics[:2]), (11, statistics[2:])):
        if arguments[start + 3]:
            backward[start : start + 2] = found
    torch.library.opcheck(ghost_grad, (*backward, *form))
    for place in (0, 1, 2, 3, 4, 9, 10):
        if arguments[place] is not None:
            arguments[place].requires_grad_()
    torch.library.opcheck(ghost, (*arguments, *form))


@pytest.mark.parametrize(
    ("operator", "shape", "options"),
    [
        (products.pointwise, (5, 3, 1, 1), (False, None)),
        (products.pointwise, (3, 5, 1, 1), (True, None)),
        (products.pointwise_weight_grad, (2, 5, 2, 3), (None,)),
        (products.channel_scale, (2, 3, 1, 1), (None,)),
        (products.channel_scale, (2, 3, 1, 2), (None,)),
        (products.channel_dot, (2, 3, 2, 3), (1, 2, None)),
    ],
)
def test_products_pass_opcheck_and_gradcheck(operator, shape, options):
    tensors = [torch.randn(size, dtype=torch.float64, requires_grad=True) for size in ((2, 3, 2, 3), shape)]
    torch.library.opcheck(operator.overload, (*tensors, *options))
    checks = {"check_forward_ad": True, "check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(lambda *pair: operator(pair, options), tensors, **checks)
    with pytest.raises(RuntimeError, match="cannot combine"):
        operator((tensors[0], torch.ones(4, 4, 4, 4, dtype=torch.float64)), options)


@modes
def test_compiles_to_one_graph_for_any_size(ours, theirs, training):
    torch.compiler.reset()
    ours.bn_dw.momentum = theirs.bn_dw.momentum = None
    compiled = torch.compile(ours.train(training), fullgraph=True, dynamic=True, backend="aot_eager")
    for index, shape in enumerate([(3, 4, 7, 9), (5, 4, 11, 8)]):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_same_step(ours, theirs.train(training), torch.randn(shape).double(), call=compiled)


def test_fused_layers_compile_and_export(x):
    torch.compiler.reset()
    fused = adderops.fuse(block(mode="attn"))
    compiled = torch.compile(fused, fullgraph=True, dynamic=True, backend="aot_eager")
    exported = torch.export.export(
        fused, (torch.randn(2, 6, 9, 8),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
    )
    x = torch.randn(5, 6, 9, 8)
    assert torch.equal(compiled(x), fused(x))
    torch.testing.assert_close(exported.module()(x), fused(x))


@modes
def test_export_keeps_the_gradients(ours, theirs, x, training):
    exported = torch.export.export(ours.train(training), (x,))
    assert "adderops.ghost" in exported.graph_module.code
    assert_same_step(exported.module(), theirs.train(training), x)


def _gradient_penalty(model, x):
    x = x.clone().requires_grad_()
    (grad,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(grad.square().sum(), [x, *model.parameters()], materialize_grads=True)[0]


def _forward_mode(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent


DERIVATIVES = {
    "grad": lambda model, x: torch.func.grad(lambda x: model(x).square().sum())(x),
    "vmap": lambda model, x: torch.vmap(model)(x[:, None]),
    "jacrev": lambda model, x: torch.func.jacrev(model)(x[:1]),
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (x.cos(),)),
    "forward_mode": _forward_mode,
    "create_graph": _gradient_penalty,
    "vectorised_jacobian": lambda model, x: torch.autograd.functional.jacobian(model, x[:1], vectorize=True),
}


@pytest.mark.parametrize("prepare", [adderops.accelerate, adderops.fuse])
@pytest.mark.parametrize("name", DERIVATIVES)
def test_derivatives(theirs, x, name, prepare):
    theirs.se.gate = nn.Sigmoid()  # torch has no second derivative of the hard one
    theirs.eval()
    torch.testing.assert_close(DERIVATIVES[name](prepare(theirs), x), DERIVATIVES[name](theirs, x))


def test_gradient_penalty_reaches_the_parameters_in_training(x):
    theirs = randomised(timm_ghostnet.GhostBottleneck(4, 9, 6, 3, 2)).double()
    found = []
    for model in (adderops.accelerate(theirs), theirs):
        (grad,) = torch.autograd.grad(model(x.requires_grad_()).sin().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(grad.square().sum(), list(model.parameters())))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("name", ["grad", "ensemble"])
def test_transforms_of_a_training_call_update_the_given_buffers(ours, theirs, x, name):
    found = []
    for model in (ours, theirs):
        state = copy.deepcopy(model.state_dict())

        def loss(state, x, model=model):
            return torch.func.functional_call(model, state, x).sin().sum()

        if name == "grad":
            found.append((torch.func.grad(loss, 1)(state, x), state))
        else:
            state = {key: torch.stack([each, 2 * each]) for key, each in state.items()}
            found.append((torch.vmap(loss, (0, None))(state, x), state))
    torch.testing.assert_close(*found)


def test_forward_mode_in_training(ours, theirs, x):
    torch.testing.assert_close(*[(_forward_mode(each, x), each.state_dict()) for each in (ours, theirs)])


@pytest.mark.parametrize("reentrant", [True, False])
@set_checkpoint_early_stop(False)  # or the last norm's second update would depend on where it stops
def test_checkpointing(ours, theirs, x, reentrant):
    found = [
        step(model, x, lambda x, model=model: checkpoint(model, x, use_reentrant=reentrant))
        for model in (ours, theirs)
    ]
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("prepare", [adderops.accelerate, adderops.fuse])
def test_flops_equal_timms(theirs, x, prepare):
    counts = []
    for model in (prepare(theirs.eval()), theirs):
        with FlopCounterMode(display=False) as counter:
            model(x)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("how", ["autocast", "cast"])
def test_bfloat16_training(ours, theirs, x, how):
    wanted = step(theirs, x)
    dtype = torch.float32 if how == "autocast" else torch.bfloat16
    found = step(ours.to(dtype), x.to(dtype), torch.autocast("cpu", enabled=how == "autocast")(ours.__call__))
    assert found["output"].dtype == torch.bfloat16
    for name in ("output", "ghost1.cheap_operation.1.running_var", "ghost2.cheap_operation.1.weight"):
        assert_near(found[name], wanted[name], 0.05)


def test_fused_layers_follow_autocast():
    model, x = block(), torch.randn(2, 6, 8, 8)
    with torch.autocast("cpu"):
        found = adderops.fuse(model)(x)
    assert found.dtype == torch.bfloat16
    assert_near(found, model(x), 0.02)


@pytest.mark.parametrize("prepare", [copy.deepcopy, adderops.fuse])
def test_python_threads(prepare):
    model = prepare(block())
    inputs = [torch.randn(2, 6, 20 + i, 30).contiguous(memory_format=torch.channels_last) for i in range(24)]
    run = torch.inference_mode()(model.__call__)
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(run, inputs)), list(map(run, inputs)))


@pytest.mark.parametrize("prepare", [adderops.accelerate, adderops.fuse])
def test_fx_traces(theirs, x, prepare):
    torch.testing.assert_close(torch.fx.symbolic_trace(nn.Sequential(prepare(theirs.eval())))(x), theirs(x))


def _exported_ghostnet(x):
    model, file = randomised(adderops.models.ghostnet(10, 0.25)).eval(), io.BytesIO()
    torch.onnx.export(model, (x,), file, input_names=["x"], dynamic_axes={"x": {0: "batch"}}, dynamo=False)
    return model, file.getvalue()


def _exported_layers(x):
    """The default exporter takes a quarter of a second for each layer."""
    model = nn.Sequential(adderops.GhostModule(3, 7), adderops.fuse(adderops.GhostModuleV2(7, 5).eval()))
    model, batch = randomised(model).eval(), {0: torch.export.Dim.DYNAMIC}
    exported = torch.onnx.export(model, (x,), dynamic_shapes=(batch,), optimize=False, verbose=False)
    return model, exported.model_proto.SerializeToString()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("export", [_exported_ghostnet, _exported_layers])
def test_onnx_has_standard_operators_and_a_dynamic_batch(export):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    model, exported = export(torch.randn(2, 3, 40, 40))
    assert {node.domain for node in onnx.load_from_string(exported).graph.node} == {""}
    session, x = onnxruntime.InferenceSession(exported), torch.randn(5, 3, 40, 40)
    (found,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert_near(torch.from_numpy(found), model(x), 1e-5)
