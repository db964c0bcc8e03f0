"""`cpu_variant`: a fixture that routes the `cpu` backend to each build of its kernels in turn.

A test module imports it by name. `parametrize("cpu_variant", [...], indirect=True)` narrows it.
"""

import functools

import pytest

from adderops.backends import cpu, native
from native.builds import AARCH64, SANITIZED, remote_library, unavailable

_SETS = ("baseline", "avx2", "avx512")
IN_PROCESS = _SETS[: _SETS.index(cpu.instruction_set()) + 1]
OUT_OF_PROCESS = ("aarch64", "sanitized")


@functools.cache
def cpu_library(variant):
    if variant == "aarch64":
        return remote_library(AARCH64, "adderops_cpu_baseline")
    if variant == "sanitized":
        return remote_library(SANITIZED, f"adderops_cpu_{IN_PROCESS[-1]}")
    path = native.DIRECTORY / f"libadderops_cpu_{variant}.so"
    if not path.exists():
        unavailable(f"{path.name} was not built")
    return native.Library(path)


@pytest.fixture(params=IN_PROCESS + OUT_OF_PROCESS)
def cpu_variant(request, monkeypatch):
    """The variant's name. The test still selects the backend, with `use_backend("cpu")`."""
    library = cpu_library(request.param)
    monkeypatch.setattr(cpu, "library", lambda: library)
    return request.param
