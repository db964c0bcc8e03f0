"""The stand-in for the CUDA runtime catches the mistakes that the kernels' tests rely on it for."""

import ctypes

import pytest
import torch

from adderops.backends.native import Runtime
from native.emulated_cuda import Emulator
from native.remote import RunnerDied

FAULTS = ("none", "no-barrier", "partial-barrier", "partial-shuffle", "misaligned", "shared-overrun")


def reverses(fault="none", threads=64, shared_bytes=256):
    values = torch.arange(64.0)
    params = (ctypes.c_int64 * 3)(FAULTS.index(fault), threads, shared_bytes)
    Emulator().library.call("emulator_reverse", params, (values,), Runtime())
    return torch.equal(values, torch.arange(64.0).flip(0))


def test_missing_barrier_changes_the_result_in_either_order():
    assert [reverses(), reverses()] == [True, True]
    assert [reverses("no-barrier"), reverses("no-barrier")] == [False, False]


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("partial-barrier", "same barrier|does not take part"),
        ("partial-shuffle", "does not take part"),
        ("misaligned", "misaligned address"),
        ("shared-overrun", "heap-buffer-overflow"),
    ],
)
def test_fault_is_reported(fault, report):
    with pytest.raises(RunnerDied, match=report):
        reverses(fault)


@pytest.mark.parametrize(
    ("launch", "error"),
    [
        ({"threads": 1025}, "invalid configuration"),
        ({"shared_bytes": 65537}, "invalid argument"),
    ],
)
def test_launch_limits(launch, error):
    with pytest.raises(RuntimeError, match=error):
        reverses(**launch)
