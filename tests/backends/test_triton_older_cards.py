"""A T4 (sm_75) and a V100 (sm_70) get the Triton kernels. The helpers run in `compiler`'s process."""

import contextlib
from unittest import mock

import pytest
import torch

import triton_support
from adderops import backends
from backend_suite import check, over
from formula import Case

pytest.importorskip("triton")
import triton
from triton.runtime.errors import PTXASError

from adderops.backends import triton as backend
from adderops.backends.triton import trial
from bench import quantized_offline, triton_offline
from bench.triton_ghost_offline import launch_ghost

compiler = triton_support.compiler

T4_SHARED_BYTES = 64 << 10  # a V100 has more
# Neither card has bfloat16 instructions, and float64 takes the most shared memory.
VARIANTS = {
    "T4-bfloat16": (75, torch.bfloat16),
    "T4-float64": (75, torch.float64),
    "V100-bfloat16": (70, torch.bfloat16),
}


def facts(capability, dtype):
    """Each kernel's architecture and shared memory."""
    with triton_offline.compiling(capability) as launched:
        for groups in (1, 64):
            for name in ("fused", "input_grad", "weight_grad"):
                triton_offline.launch_adder(name, groups=groups, dtype=dtype, sign=name == "weight_grad")
        launch_ghost(dtype=dtype)
    for groups in (1, 64):
        launched += quantized_offline.compiled(capability, groups, dtype=dtype)
    return [(each.metadata.target.arch, each.metadata.shared) for each in launched]


def refusal(capability, error=None):
    """On a machine with such a card and no CUDA library. `error` is what compiling raises."""
    trial.compiler_error.cache_clear()
    with (
        mock.patch.object(torch.version, "cuda", "12.6"),
        mock.patch.multiple(
            torch.cuda, is_available=lambda: True, get_device_capability=lambda _: capability
        ),
        mock.patch.object(backend, "_launcher_error", return_value=None),
        mock.patch.object(triton, "compile", side_effect=PTXASError(error))
        if error
        else contextlib.nullcontext(),
    ):
        return backend.refusal(torch.device("cuda"), torch.float32)


def check_ptx(capability, case):
    with triton_support.simulating(capability), backends.use_backend("triton"):
        check(case, "cpu", *case.tensors())


@over("variant", VARIANTS)
def test_compiles_and_fits(compiler, variant):
    architectures, shared = zip(*compiler(facts, *variant), strict=True)
    assert set(architectures) == {variant[0]}
    assert max(shared) <= T4_SHARED_BYTES


def test_a_t4s_code_matches_the_formula(compiler):
    compiler(check_ptx, 75, Case(2, 13, 15, (3, 4)))


@pytest.mark.parametrize("capability", [(7, 0), (7, 5)], ids=str)
def test_is_accepted(compiler, capability):
    assert compiler(refusal, capability) is None


def test_an_older_card_is_refused(compiler):
    assert "need compute capability 7.0, and this GPU has 6.1" in compiler(refusal, (6, 1))


def test_is_refused_where_the_assembler_has_dropped_the_card(compiler):
    error = "`ptxas` stderr:\nptxas fatal   : Value 'sm_70' is not defined for option 'gpu-name'\n"
    reason = compiler(refusal, (7, 0), error)
    assert "cannot compile for sm_70" in reason
    assert "'sm_70' is not defined" in reason
    assert compiler(refusal, (8, 0), error) is None
