"""The CUDA Ghost kernels: their own source on the host under the sanitizers, and on a GPU if there is one."""

# ruff: noqa: F811 (imported fixtures)

from dataclasses import replace

import pytest
import torch

import adderops
import placements
from adderops.ops.ghost.ghost import ghost
from bench import gpu_workload
from fused_ghost_suite import FusedGhostSuite, block
from fused_ghost_suite import check as check_program
from ghost_suite import CASES, DEPTHWISE, LAYOUTS, Case, GhostSuite, check, expected, layouts, run
from native.emulated_cuda import device, emulated_cuda, emulator  # noqa: F401
from test_gpu import captured, most_of_the_memory  # noqa: F401

narrow = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)

# Sizes are multiples of 4, so that runs move as vectors in both layouts.
VECTORS = {
    "module": Case((2, 8, 5, 8), residual=True),
    "cut_quad": Case((2, 8, 3, 4), cut=4, activation="silu"),
    "ratio_3": Case((2, 4, 3, 8), multiplier=2, norms=("frozen", "frozen"), activation="hardswish"),
    "strided": replace(DEPTHWISE, shape=(2, 4, 6, 8), stride=2, residual=True),
}
# Several steps, bands, strips or sets of channels. Smooth activations keep rounding from crossing a kink.
SMOOTH = Case(activation="silu")
LARGE = {
    "bands": replace(SMOOTH, shape=(3, 6, 25, 57), cut=1, residual=True),
    "sets": replace(SMOOTH, shape=(5, 43, 7, 7), kernel=(5, 5)),
    "strips": replace(SMOOTH, shape=(1, 3, 5, 701), kernel=(7, 7)),
    "strips_without_overlap": replace(SMOOTH, shape=(1, 2, 3, 1100), kernel=(3, 1)),
    "filters": replace(SMOOTH, shape=(2, 5, 30, 40), multiplier=2, cut=1),
    "primary": replace(SMOOTH, shape=(3, 8, 21, 40), multiplier=0),
    "primary_sets": replace(SMOOTH, shape=(2, 54, 23, 29), multiplier=0, residual=True),
    "strided": replace(DEPTHWISE, shape=(3, 6, 27, 47), stride=2, kernel=(5, 5)),
    "strided_strips": replace(DEPTHWISE, shape=(2, 2, 4, 810), stride=2),
}


class TestOperator(GhostSuite):
    @layouts
    @narrow
    @pytest.mark.parametrize("name", ["odd", "first_frozen", "ratio_4", "strided"])
    def test_other_dtypes(self, device, name, dtype, layout):
        """Without float64."""
        check(replace(CASES[name], layout=layout, dtype=dtype), device)


class TestProgram(FusedGhostSuite):
    examples = 15

    @pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 3e-3), (torch.bfloat16, 3e-2)], ids=str)
    def test_dtypes(self, device, dtype, tolerance):
        """Without float64."""
        check_program(block(mode="attn").double(), torch.randn(2, 6, 6, 5), device, dtype, tolerance)


@layouts
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", VECTORS)
def test_vectors(device, name, dtype, layout):
    check(replace(VECTORS[name], layout=layout, dtype=dtype), device)


@layouts
def test_maps_off_vector_boundaries(device, layout):
    def shifted(maps):
        storage = torch.empty(maps.numel() + 1, device=device)
        return storage[1:].as_strided(maps.shape, maps.stride()).copy_(maps)

    case = replace(VECTORS["module"], layout=layout)
    tensors = case.tensors()
    wanted = run(case, device, tensors)
    for i in (0, 2, len(tensors) - 1):
        found = run(case, device, (*tensors[:i], shifted(tensors[i]), *tensors[i + 1 :]))
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@layouts
@pytest.mark.parametrize("name", LARGE)
def test_large_maps(device, name, layout):
    check(replace(LARGE[name], layout=layout), device)


@pytest.mark.parametrize("name", LARGE)
def test_long_sweeps(emulator, name):
    """A small card makes the ring wrap many times, and here each launch has room for one block."""
    emulator.configure(multiprocessors=1, max_blocks=1)
    check(replace(LARGE[name], layout="nhwc"), "cpu")


@layouts
def test_more_than_2_to_the_31_elements(device, layout, request):
    """Only the last rows hold values, so the formula needs only those. The host checks a short stand-in."""
    if device != "cpu":
        request.getfixturevalue("most_of_the_memory")
    case = replace(SMOOTH, shape=(1, 4, 4, 64), norms=("none", "none"), layout=layout, dtype=torch.bfloat16)
    input, *arguments, grad = tensors = case.tensors()
    wanted = expected(case, tensors)

    def tall(maps):
        shape = 1, maps.shape[1], 20 if device == "cpu" else 2**23 + 20, 64
        zeros = torch.empty(shape, dtype=maps.dtype, device=device, memory_format=LAYOUTS[layout]).zero_()
        zeros[:, :, -4:] = maps.to(device)
        return zeros

    input, weight = tall(input).requires_grad_(), arguments[0].to(device)
    output = ghost(input, weight, *arguments[1:], 8, 1, True, "silu", "cuda")[0]
    (input_grad,) = torch.autograd.grad(output, input, tall(grad))
    for name, found in (("output", output.detach()), ("input grad", input_grad)):
        torch.testing.assert_close(found[:, :, -4:].cpu().double(), wanted[name], rtol=8e-3, atol=1e-4)
        assert not found[:, :, :-5].any()


@pytest.mark.parametrize("device", [pytest.param("gpu", marks=placements._GPU)], indirect=True)
def test_graph_replays_on_new_values(device):
    input, weight, *arguments, grad = (t.to(device) if torch.is_tensor(t) else t for t in SMOOTH.tensors())

    def passes():
        leaves = input.detach().requires_grad_(), weight.detach().requires_grad_()
        results = ghost(*leaves, *arguments, 10, 1, True, "silu", "cuda")
        return *results, *torch.autograd.grad(results[0], leaves, grad)

    graph, results = captured(passes)
    input.normal_()
    graph.replay()
    torch.testing.assert_close(results, passes(), rtol=0, atol=0)


def test_workspace_suits_a_card_of_any_size(emulator):
    emulator.configure(multiprocessors=1000)
    check(LARGE["filters"], "cpu")


def test_statistics_survive_an_outlier_as_first_value(device):
    case = replace(SMOOTH, shape=(2, 3, 40, 12), offset=1000.0)
    tensors = case.tensors()
    tensors[0][0, :, 0, 0] = 0
    var, mean = torch.var_mean(tensors[0].double(), (0, 2, 3), correction=0)
    found = run(case, device, tensors)
    torch.testing.assert_close(found["first mean"].double(), mean, rtol=1e-6, atol=0)
    torch.testing.assert_close(found["first var"].double(), var, rtol=5e-6, atol=0)


@pytest.mark.parametrize(
    ("name", "forward", "backward"), [("training", 3, 3), ("folded", 1, 3), ("primary", 2, 2)]
)
def test_launches(emulator, name, forward, backward):
    run(CASES[name], "cpu", CASES[name].tensors())
    assert emulator.launches == [forward, backward]


def test_fused_bottleneck_takes_one_launch_for_each_cheap_operation(emulator):
    adderops.fuse(block(stride=1, dw_kernel_size=3, se_ratio=0))(torch.randn(1, 6, 5, 5))
    assert emulator.launches == [1] * 4  # two modules, and the shortcut's two convolutions
    assert sum("ghost_sweep" in kernel for kernel in emulator.launched) == 3


def test_workload_for_the_gpus_sanitizer_reaches_the_kernels(emulator, monkeypatch):
    call, entries = emulator.call, set()

    def recorded(entry, params, tensors):
        call(entry, params, tensors)
        entries.add(
            (entry.removeprefix("adderops_"), getattr(params, "channels_last", None), emulator.launches[-1])
        )

    monkeypatch.setattr(emulator, "call", recorded)
    gpu_workload.main("cuda", gpu="cpu")
    passes = {(f"ghost_{name}", last, 3) for name in ("forward", "backward") for last in (0, 1)}
    assert entries >= {*passes, ("cuda_conv_forward", None, 1), ("cuda_conv_forward", None, 2)}


def test_a_resnet20_step_takes_eight_launches_for_each_adder_layer_and_its_norm(emulator):
    """Beside cuDNN's, and those that add up a split sum, which only such tiny maps need."""
    model = adderops.models.resnet20()
    model(torch.randn(2, 3, 4, 4)).square().sum().backward()
    calls = zip(emulator.launched, emulator.launches, strict=True)
    assert sum(1 if "adder_tiled" in kernel else count for kernel, count in calls) == 8 * 20
    assert model.layer3[2].bn2.num_batches_tracked == 1
