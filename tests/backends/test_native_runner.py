"""The out-of-process runner carries calls faithfully, and a sanitizer's report fails the caller."""

import ctypes

import pytest
import torch

from adderops.backends.native import Runtime
from native.builds import AARCH64, PLAIN, SANITIZED, remote_library
from native.remote import RunnerDied


def add(toolchain, count, addend, *tensors):
    params = (ctypes.c_int64 * 2)(count, addend)
    remote_library(toolchain, "probe").call("add", params, tensors, Runtime(threads=3))


@pytest.mark.parametrize("toolchain", [SANITIZED, AARCH64], ids=lambda toolchain: toolchain.name)
def test_null_and_aliased_tensors_and_errors(toolchain):
    values = torch.arange(100_001, dtype=torch.int32)
    add(toolchain, 100_000, 5, values[1:], None, values[1:])
    assert values.tolist() == [0, *range(6, 100_006)]
    add(toolchain, 2, 0, values[1:3], values[2:4], values[7:9])
    assert values[7:9].tolist() == [13, 15]
    with pytest.raises(RuntimeError, match="add: negative count"):
        add(toolchain, -1, 0, values, None, values)


@pytest.mark.parametrize(
    ("count", "addend", "report"), [(4, 0, "use-after-poison"), (3, 2**31 - 1, "signed integer overflow")]
)
def test_sanitizer_report_fails_only_its_call(count, addend, report):
    values = torch.ones(8, dtype=torch.int32)[:3]
    with pytest.raises(RunnerDied, match=report):
        add(SANITIZED, count, addend, values, None, values)
    add(SANITIZED, 3, 1, values, None, values)
    assert values.tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("count", "report"), [(4, "a guard zone was overwritten"), (2000, "status -11|a guard zone")]
)
def test_overruns_show_without_sanitizers(count, report):
    values = torch.ones(count, dtype=torch.int32)
    with pytest.raises(RunnerDied, match=report):
        add(PLAIN, count, 1, values, None, torch.ones(3, dtype=torch.int32))
