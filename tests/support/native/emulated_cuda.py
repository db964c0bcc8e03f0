"""`emulated_cuda`: a fixture under which the `cuda` backend takes CPU tensors.

It runs csrc/cuda's own source on the host, under the sanitizers; cuda/cuda_runtime.h says how.
"""

import ctypes

import pytest
import torch

import placements
from adderops import backends
from adderops.backends import cuda
from adderops.backends.native import Runtime
from native.builds import SANITIZED, remote_library


class Emulator:
    def __init__(self):
        self.library = remote_library(SANITIZED, "adderops_cuda_emulated")
        self.launched = []  # for each call, the signature of its first kernel
        self.launches = []  # and their number
        self.configure()

    def configure(self, multiprocessors=132, max_blocks=2**31 - 1):
        cuda._workspace_bytes.cache_clear()
        self.library.call(
            "emulator_configure", (ctypes.c_int64 * 2)(multiprocessors, max_blocks), (), Runtime()
        )

    def call(self, entry, params, tensors):
        self.library.call(entry, params, tensors, Runtime())
        text = torch.zeros(512, dtype=torch.uint8)
        self.library.call("emulator_report", ctypes.c_int64(len(text)), (text,), Runtime())
        launches, name = text.numpy().tobytes().rstrip(b"\0").decode().split(" ", 1)
        self.launches.append(int(launches))
        self.launched.append(name)


@pytest.fixture
def emulated_cuda(monkeypatch):
    """The `Emulator`. The test still selects the backend, with `use_backend("cuda")`."""
    emulator = Emulator()
    monkeypatch.setattr(cuda, "call", lambda *arguments: emulator.call(*arguments))
    monkeypatch.setattr(cuda, "library", lambda: emulator.library)
    monkeypatch.setattr(cuda, "refusal", lambda device, dtype: None)
    yield emulator
    backends._resolve.cache_clear()
    cuda._workspace_bytes.cache_clear()


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=placements._GPU)])
def device(request):
    if request.param == "emulated":
        request.getfixturevalue("emulated_cuda")
    with placements.placed("cuda") as device:
        yield "cpu" if request.param == "emulated" else device


@pytest.fixture
def emulator(emulated_cuda):
    with backends.use_backend("cuda"):
        yield emulated_cuda
