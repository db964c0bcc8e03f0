"""What only a GPU can show, for both of its backends."""

import contextlib
import copy
import dataclasses
import fcntl
import functools

import pytest
import torch

import adderops
import formula
import ghost_suite
from adderops import backends
from adderops.functional import adder_conv2d
from adderops.ops.ghost.ghost import ghost
from backend_suite import LAYOUTS, SMALL, check, in_layout, over
from formula import Case, relative_error
from fused_ghost_suite import block
from placements import on_gpu_backends

pytestmark = on_gpu_backends

TOLERANCES = formula.OUTPUT_TOLERANCE, formula.GRADIENT_TOLERANCE, formula.GRADIENT_TOLERANCE
POINTWISE = {"kernel": (1, 1), "padding": (0, 0)}
# Three samples each, which the test repeats up to a training batch.
LAYERS = {
    "resnet20-16": Case(3, 16, 16, (32, 32)),
    "resnet20-down": Case(3, 32, 64, (16, 16), stride=(2, 2)),
    "resnet50-stem": Case(3, 3, 64, (112, 112), (7, 7), (2, 2), (3, 3)),
    "resnet50-3x3": Case(3, 64, 64, (56, 56)),
    "resnet50-7x7-map": Case(3, 512, 512, (7, 7)),
    "resnet50-1x1": Case(3, 1024, 256, (14, 14), **POINTWISE),
    "resnet50-shortcut": Case(3, 256, 512, (28, 28), stride=(2, 2), **POINTWISE),
    "depthwise": Case(3, 96, 96, (56, 56), groups=96),
    "linear": Case(3, 4096, 1000, (1, 1), **POINTWISE),
}

with_both_gradients = pytest.mark.parametrize("sign", [False, True], ids=["default", "sign"])


def passes(case, input, weight, bias, grad, sign=False):
    """The output and both gradients, left on the device."""
    input, weight = input.detach().requires_grad_(), weight.detach().requires_grad_()
    modes = {"input_grad": "sign", "weight_grad": "sign"} if sign else {}
    output = adder_conv2d(input, weight, bias, *case.arguments, **modes)
    return output.detach(), *torch.autograd.grad(output, (input, weight), grad)


def assert_within(actual, expected, tolerances=TOLERANCES):
    for result, wanted, tolerance in zip(actual, expected, tolerances, strict=True):
        assert relative_error(result, wanted) <= tolerance


def network(device):
    return torch.nn.Sequential(
        adderops.AdderConv2d(3, 16, 3, padding=1, bias=False),
        torch.nn.BatchNorm2d(16),
        adderops.AdderConv2d(16, 16, 3, stride=2, groups=16, bias=False, weight_grad="sign"),
        torch.nn.BatchNorm2d(16),
    ).to(device)


def training_step(model, input, target):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step():
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(input), target).backward()
        optimizer.step()

    return step


@contextlib.contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def captured(function):
    """A graph of the function and its result, after one run that compiles and loads the kernels."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    with torch.cuda.graph(graph, stream=stream):
        result = function()
    return graph, result


@with_both_gradients
@over("case", SMALL)
def test_runs_on_the_current_stream(device, case, sign):
    tensors = case.tensors()
    values = [t.to(device) for t in tensors]
    operands = [torch.zeros_like(t) for t in values]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        passes(case, *operands, sign)
        # A kernel on any other stream would run during this wait, and see zeros.
        torch.cuda._sleep(200_000_000)
        for operand, value in zip(operands, values, strict=True):
            operand.copy_(value)
        results = passes(case, *operands, sign)
    torch.cuda.synchronize()
    assert_within(results, formula.adder_conv2d(case, *tensors, sign))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@with_both_gradients
@over("case", SMALL)
def test_runs_on_the_tensors_device(device, case, sign):
    with torch.cuda.device(0):
        check(case, "cuda:1", *case.tensors(), sign=sign)
        assert torch.cuda.current_device() == 0


def test_training_step_never_waits_for_the_gpu(device):
    model = network(device)
    step = training_step(
        model, torch.randn(8, 3, 9, 9, device=device), torch.randn(8, 16, 4, 4, device=device)
    )
    step()
    before = model[0].weight.detach().clone()
    with never_waiting():
        step()
    adaptive_step = 0.01 * 0.2 * before.numel() ** 0.5
    assert (model[0].weight - before).norm().item() == pytest.approx(adaptive_step, rel=1e-3)


@with_both_gradients
@over("case", SMALL)
def test_graph_replays_on_new_values(device, case, sign):
    operands = [t.to(device) for t in case.tensors()]
    graph, results = captured(lambda: passes(case, *operands, sign))
    tensors = case.tensors(seed=1)
    for operand, value in zip(operands, tensors, strict=True):
        operand.copy_(value)
    graph.replay()
    assert_within(results, formula.adder_conv2d(case, *tensors, sign))


def test_graph_of_a_training_step(device):
    model = network(device)
    twin = copy.deepcopy(model)
    batch = torch.randn(8, 3, 9, 9, device=device), torch.randn(8, 16, 4, 4, device=device)
    graph, _ = captured(training_step(model, *batch))
    graph.replay()
    step = training_step(twin, *batch)
    step()
    step()
    torch.testing.assert_close(list(model.parameters()), list(twin.parameters()), rtol=0, atol=2e-4)


@pytest.mark.parametrize("form", ["fused", "quantized"])
@torch.no_grad()
def test_inference_forms_never_wait_and_replay(device, form):
    model, values = network(device).eval(), torch.randn(8, 3, 9, 9, device=device)
    model = adderops.fuse(model) if form == "fused" else adderops.quantize(model, [values])
    input = torch.zeros_like(values)
    graph, result = captured(lambda: model(input))
    input.copy_(values)
    with never_waiting():
        graph.replay()
        eager = model(input)
    assert torch.equal(result, eager)
    assert not torch.equal(result, model(torch.zeros_like(values)))


@functools.cache
def after_a_relu(case, sign):
    """Operands and the formula's results, which take seconds."""
    input, *rest = case.tensors()
    return (input.relu(), *rest), formula.adder_conv2d(case, input.relu(), *rest, sign)


@over("layout", LAYOUTS)
@with_both_gradients
@over("case", LAYERS)
def test_realistic_layers(device, case, layout, sign):
    (input, weight, bias, grad), (output, input_grad, weight_grad) = after_a_relu(case, sign)
    repeats = 22
    operands = input.repeat(repeats, 1, 1, 1), weight, bias, grad.repeat(repeats, 1, 1, 1)
    assert_within(
        passes(case, *in_layout(layout, [t.to(device) for t in operands]), sign),
        (output.repeat(repeats, 1, 1, 1), input_grad.repeat(repeats, 1, 1, 1), weight_grad * repeats),
    )


@with_both_gradients
@over("case", LAYERS)
def test_realistic_layers_at_batch_1(device, case, sign):
    """Where most reductions are split."""
    case = dataclasses.replace(case, batch=1)
    check(case, device, *case.tensors(), sign=sign)


def test_weight_gradient_in_tf32(device):
    case = LAYERS["resnet20-down"]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        check(case, device, *case.tensors(), weight_tolerance=2e-3)


@pytest.mark.parametrize("channels", [1, 8])
def test_more_than_65535_groups(device, channels):
    """Groups are independent, so a repeated pair of them has repeated results."""
    pair, repeats = Case(2, 2 * channels, 2 * channels, (3, 3), groups=2), 33_000
    input, weight, bias, grad = pair.tensors()
    output, input_grad, weight_grad = formula.adder_conv2d(pair, input, weight, bias, grad, True)
    across, down = (1, repeats, 1, 1), (repeats, 1, 1, 1)
    operands = input.repeat(across), weight.repeat(down), bias.repeat(repeats), grad.repeat(across)
    assert_within(
        passes(dataclasses.replace(pair, groups=2 * repeats), *(t.to(device) for t in operands), True),
        (output.repeat(across), input_grad.repeat(across), weight_grad.repeat(down)),
    )


@pytest.fixture
def most_of_the_memory(tmp_path_factory):
    """For one test at a time, among all of xdist's workers."""
    with open(tmp_path_factory.getbasetemp().parent / "gpu-memory.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < 56e9:
            pytest.skip("needs 56 GB of GPU memory")
        yield
        torch.cuda.empty_cache()


@pytest.mark.usefixtures("most_of_the_memory")
@pytest.mark.parametrize("groups", [1, 16], ids=["dense", "depthwise"])
@pytest.mark.parametrize(
    ("batch", "height", "layout"),
    [(66_000, 1, "nchw"), (1, 66_000, "nchw"), (1, 66_000, "nhwc")],
    ids=["many-images", "one-image", "one-image-nhwc"],
)
def test_more_than_2_to_the_31_elements_and_65535_blocks(device, batch, height, layout, groups):
    """Only the last row of the last image has a gradient, so the formula needs only that row."""
    case = Case(1, 16, 16, (1, 2048), groups=groups, **POINTWISE)
    row, weight, bias, row_grad = case.tensors()
    input, grad = (
        torch.empty(batch, 16, height, 2048, device=device, memory_format=LAYOUTS[layout]).zero_()
        for _ in range(2)
    )
    last = (slice(-1, None), slice(None), slice(-1, None))
    input[last], grad[last] = row.to(device), row_grad.to(device)
    # cuDNN, which has the full weight gradient, is given whole images.
    sign = batch == 1
    output, input_grad, weight_grad = passes(case, input, weight.to(device), bias.to(device), grad, sign)
    assert_within(
        (output[last], input_grad[last], weight_grad),
        formula.adder_conv2d(case, row, weight, bias, row_grad, sign),
    )
    input_grad[last] = 0
    assert input_grad.amin() == input_grad.amax() == 0
    output[last] = output[:1, :, :1].clone()
    of_zeros = bias.double() - weight.double().abs().sum((1, 2, 3))
    for extreme in output.amin((0, 2, 3)), output.amax((0, 2, 3)):
        assert relative_error(extreme, of_zeros) <= formula.OUTPUT_TOLERANCE


GHOSTS = {name: ghost_suite.CASES[name] for name in ("training", "folded", "primary", "strided_5")}
# Enough strips for several turns of a whole GPU. SiLU has no kink for rounding to cross.
GHOST_LAYERS = {
    "wide-maps": ghost_suite.Case((48, 8, 112, 112), activation="silu", residual=True),
    "many-channels": ghost_suite.Case((64, 480, 7, 7), activation="silu"),
    "strided": dataclasses.replace(ghost_suite.DEPTHWISE, shape=(16, 72, 56, 56), stride=2, kernel=(5, 5)),
}


def ghost_passes(case, tensors):
    """The output and the input's gradient, left on the device."""
    input = tensors[0].detach().requires_grad_()
    form = case.output_shape[1], case.stride, case.keep, case.activation, backends.chosen()
    output = ghost(input, *tensors[1:-1], *form)[0]
    return output.detach(), *torch.autograd.grad(output, input, tensors[-1])


def ghost_operands(case, device):
    """Operands on the device whose input is still zero, its values, and the formula's results for those."""
    tensors = case.tensors()
    wanted = ghost_suite.expected(case, tensors)
    input, *rest = (each.to(device) if isinstance(each, torch.Tensor) else each for each in tensors)
    return (torch.zeros_like(input), *rest), input, (wanted["output"], wanted["input grad"])


@over("case", GHOSTS)
def test_ghost_runs_on_the_current_stream(device, case):
    operands, input, wanted = ghost_operands(case, device)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        ghost_passes(case, operands)
        torch.cuda._sleep(200_000_000)
        operands[0].copy_(input)
        results = ghost_passes(case, operands)
    torch.cuda.synchronize()
    assert_within(results, wanted, TOLERANCES[:2])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_ghost_runs_on_the_tensors_device(device):
    with torch.cuda.device(0):
        ghost_suite.check(GHOSTS["training"], "cuda:1")


@over("case", GHOSTS)
def test_ghost_graph_replays_on_new_values(device, case):
    operands, input, wanted = ghost_operands(case, device)
    graph, results = captured(lambda: ghost_passes(case, operands))
    operands[0].copy_(input)
    graph.replay()
    assert_within(results, wanted, TOLERANCES[:2])


def test_ghost_training_step_never_waits_for_the_gpu(device):
    model = block().to(device).train()
    batch = torch.randn(8, 6, 9, 9, device=device), torch.randn(8, 10, 5, 5, device=device)
    step, norm = training_step(model, *batch), model.ghost1.cheap_operation[1]
    step()
    before = norm.running_mean.clone()
    with never_waiting():
        step()
    assert not torch.equal(norm.running_mean, before)


def test_fused_ghost_never_waits_and_replays(device):
    model, values = block(mode="attn"), torch.randn(3, 6, 9, 7)
    fused, input = adderops.fuse(model).to(device), torch.zeros_like(values, device=device)
    graph, result = captured(lambda: fused(input))
    input.copy_(values)
    with never_waiting():
        graph.replay()
        eager = fused(input)
    with adderops.use_backend("reference"), torch.no_grad():
        wanted = model.double()(values.double())
    assert_within((result, eager), (wanted, wanted), TOLERANCES[:1] * 2)


@ghost_suite.layouts
@over("case", GHOST_LAYERS)
def test_realistic_ghost_layers(device, case, layout):
    ghost_suite.check(dataclasses.replace(case, layout=layout), device)


@pytest.mark.usefixtures("most_of_the_memory")
@ghost_suite.layouts
def test_ghost_on_more_than_2_to_the_31_elements(device, layout):
    """Repeating a batch changes neither its statistics nor any sample's results."""
    case, repeats = ghost_suite.Case((2, 8, 32, 32), activation="silu", layout=layout), 70_000
    (_, *parameters, grad), input, wanted = ghost_operands(case, device)
    input, grad = (
        each.repeat(repeats, 1, 1, 1).contiguous(memory_format=LAYOUTS[layout]) for each in (input, grad)
    )
    results = ghost_passes(case, (input, *parameters, grad))
    for samples in slice(2), slice(-2, None):
        assert_within([each[samples] for each in results], wanted, (1e-4, 1e-4))
