"""The Triton kernels as a GPU would get them. The helpers run in the `compiler` fixture's process."""

import itertools
from unittest import mock

import pytest
import torch

import triton_support
from adderops import backends
from backend_suite import LAYOUTS, check, in_layout, over
from formula import Case

pytest.importorskip("triton")
from adderops.kernels.adder import plan

import ptx
from adderops.backends.interface import ConvGeometry
from adderops.backends.triton import adder_conv
from adderops.kernels import launch
from bench import disassembly, triton_offline

compiler = triton_support.compiler

PASSES = ("forward", "input_grad", "weight_grad")
PATHS = {"tiled": {}, "direct": {"groups": 64}}
# Tile shapes are run-time arguments, so these are what makes one binary differ from another.
VARIANTS = {
    "float32": {},
    "small-nhwc-sign": {"sign": True, "bias": True, "batch": 2, "size": 8, "layout": torch.channels_last},
    "bfloat16": {"dtype": torch.bfloat16},
    "float16-sign": {"dtype": torch.float16, "sign": True},
    "float64": {"dtype": torch.float64, "stride": 2},
    "float64-sign": {"dtype": torch.float64, "sign": True},
    "64-bit-indices": {"batch": 1, "size": 6000},
}


def launches(capability, **layer):
    with triton_offline.compiling(capability) as launched:
        for name in PASSES:
            # The full weight gradient is torch's.
            triton_offline.launch_adder(
                name, **{**layer, **({"sign": True} if name == "weight_grad" else {})}
            )
    return launched


def facts(capability, layer):
    """Each kernel's architecture, whether it has atomics, and the shared memory that converts layouts."""
    return [
        (each.name, each.metadata.target.arch, "atom." in each.asm["ptx"], each.metadata.shared)
        for each in launches(capability, **layer)
    ]


def new_binaries(layer, others, small_terms=0):
    """Where maps are packed unless the layer is small. A split reduction adds a kernel, which is left out."""
    with mock.patch.multiple(plan, SMALL_TERMS=small_terms, MAX_USES_IN_PLACE={}):
        launch.bind.cache_clear()
        known = {each.hash for each in launches(90, **layer)}
        found = [(other, each) for other in others for each in launches(90, **{**layer, **other})]
    launch.bind.cache_clear()
    return [(other, each.name) for other, each in found if each.hash not in known and each.name != "_gather"]


def refusal_of_cpu_tensors():
    return backends.load("triton").refusal(torch.device("cpu"), torch.float32)


def refusal_without_a_working_compiler():
    """On a machine with a GPU and its driver."""
    from triton.backends.nvidia import driver

    with (
        mock.patch.object(torch.version, "cuda", "13.0"),
        mock.patch.multiple(torch.cuda, is_available=lambda: True, get_device_capability=lambda _: (9, 0)),
        mock.patch.object(driver, "CudaUtils", side_effect=OSError("Python.h is missing")),
    ):
        return backends.load("triton").refusal(torch.device("cuda"), torch.float32)


def check_ptx(case):
    with triton_support.simulating(), backends.use_backend("triton"):
        check(case, "cpu", *in_layout(torch.channels_last, case.tensors()), sign=True)


def forward_from_too_few_images():
    input, weight, bias, out = Case(2, 4, 4, (4, 4), groups=4).tensors()
    with triton_support.simulating():
        adder_conv.forward(input[:1], weight, bias, ConvGeometry((1, 1), (1,) * 4, (1, 1), 4), out)


@pytest.mark.parametrize("capability", [80, 90])
@over("variant", VARIANTS)
@over("path", PATHS)
def test_compiles(compiler, path, variant, capability):
    kernels = compiler(facts, capability, {**path, **variant})
    assert {"_forward", "_input_grad", "_sign_weight_grad"} <= {name for name, *_ in kernels}
    for name, architecture, atomics, shared in kernels:
        assert (architecture, atomics) == (capability, False)
        assert shared == 0 or name == "_pack"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@over("path", PATHS)
def test_no_batch_image_size_or_layout_compiles_again(compiler, path, dtype):
    shapes = itertools.product((1, 3, 16, 256), (1, 7, 32, 225), LAYOUTS.values())
    others = [{"batch": batch, "size": size, "layout": layout} for batch, size, layout in shapes]
    assert compiler(new_binaries, {**path, "dtype": dtype}, others) == []


def test_small_layers_read_in_place_share_their_binaries(compiler):
    others = [{"batch": batch, "size": size} for batch, size in itertools.product((1, 3, 16), (2, 7, 32))]
    assert compiler(new_binaries, VARIANTS["small-nhwc-sign"], others, plan.SMALL_TERMS) == []


def test_every_tile_shape_is_one_binary(compiler):
    others = [{"batch": 1, "size": 2, "channels": 2**n} for n in range(3, 11)]
    others += [{"channels": 2**n} for n in range(3, 7)]
    assert compiler(new_binaries, {}, others) == []


def test_main_loops_are_tight_and_nothing_spills(compiler):
    report = compiler(triton_offline.adder_rows)
    assert all(row.passes and row.instructions_per_term > 2 for row in report), disassembly.table(report)


def test_refuses_cpu_tensors_outside_the_interpreter(compiler):
    assert "TRITON_INTERPRET=1" in compiler(refusal_of_cpu_tensors)


def test_refuses_where_its_launcher_cannot_be_built(compiler):
    assert "Python.h is missing" in compiler(refusal_without_a_working_compiler)


@over("case", {"tiled": Case(2, 13, 15, (3, 4)), "direct": Case(2, 5, 5, (9, 4), groups=5)})
def test_compiled_code_matches_the_formula(compiler, case):
    compiler(check_ptx, case)


def test_compiled_code_may_not_leave_its_tensors(compiler):
    with pytest.raises(ptx.Fault, match="outside every tensor"):
        compiler(forward_from_too_few_images)
