"""Triton's real launcher, against a stand-in driver. The helpers run in a process of their own."""

import ctypes
import functools
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

import triton_support

pytest.importorskip("triton")
import triton

from adderops.backends.interface import ConvGeometry
from adderops.backends.triton import adder_conv
from adderops.kernels import launch
from bench import stand_in_driver, triton_host

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver would take the launches")
compiler = triton_support.compiler

TYPES = {"*": ctypes.c_uint64, "i32": ctypes.c_int32, "fp32": ctypes.c_float, "fp64": ctypes.c_double}


@functools.cache
def driver(folder):
    return stand_in_driver.Driver(folder)


@pytest.fixture(scope="module")
def folder():
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


def step_launches(folder, layout):
    return triton_host.launches(driver(folder), layout)


def launches_of_calls(folder, offsets):
    """For an input gradient at each offset of its tensors: what the driver gets, and the JIT's launches."""
    stand_in, compiled, run = driver(folder), [], triton.JITFunction.run
    signatures, calls, workspace = {}, [], torch.empty(1 << 22, dtype=torch.uint8)

    def through_jit(function, *arguments, **keywords):
        compiled.append(kernel := run(function, *arguments, **{**keywords, "warmup": True}))
        kinds = ["*" if each[0] == "*" else each for each in kernel.src.signature.values()]
        signatures[kernel.name] = [TYPES[each] for each in kinds if each != "constexpr"]
        return run(function, *arguments, **keywords)

    def observe(name, programs, stream, addresses):
        values = [kind.from_address(addresses[i]).value for i, kind in enumerate(signatures[name.decode()])]
        calls[-1].append((name.decode(), programs, stream, values))

    memory, counts = torch.empty(4, 2 * 32 * 64 * 9 + 4), []
    with (
        mock.patch.object(triton.JITFunction, "run", through_jit),
        mock.patch.object(launch._Plan, "_new_workspace", return_value=workspace),
        mock.patch("adderops.kernels.adder.plan.MAX_PACKED", 1),
        mock.patch("adderops.kernels.adder.plan.MAX_RUN", 16),
        mock.patch("adderops.kernels.adder.plan.MAX_USES_IN_PLACE", {(True, True, True): 1e9}),
        mock.patch("adderops.kernels.adder.plan.SMALL_TERMS", 0),
        stand_in.observed(observe),
    ):
        for offset in offsets:
            grad, input, weight, out = (
                row[offset:][: 2 * 32 * 9 * (16 if i == 2 else 1)].view(-1, 3, 3, 32).permute(0, 3, 1, 2)
                for i, row in enumerate(memory)
            )
            calls.append([])
            compiled.clear()
            adder_conv.input_grad(grad, input, weight, ConvGeometry((1, 1), (1,) * 4, (1, 1), 1), False, out)
            counts.append(len(compiled))
    return calls, counts


@pytest.mark.parametrize("layout", triton_host.LAYOUTS)
def test_a_resnet20_step_takes_at_most_200_launches(compiler, folder, layout):
    found = compiler(step_launches, folder, layout)
    assert found.total() <= 200, found
    for name in "_forward", "_input_grad", "_centre", "aten::convolution_backward", "_correct":
        assert found[name] == 20, found


def test_a_repeated_call_skips_the_jit_and_launches_what_it_would(compiler, folder):
    (first, second, moved, misaligned, again), counts = compiler(launches_of_calls, folder, (0, 0, 4, 1, 1))
    assert [name for name, *_ in first] == ["_pack", "_input_grad", "_gather"] * 2
    assert {stream for _, _, stream, _ in first} == {stand_in_driver.STREAM}
    assert counts == [6, 0, 0, 6, 0]
    assert (second, again) == (first, misaligned)
    assert misaligned[0][1] > first[0][1]  # it packs the maps too
    pairs = (pair for a, b in zip(moved, first, strict=True) for pair in zip(a[3], b[3], strict=True))
    assert {a - b for a, b in pairs} == {0, 16}
