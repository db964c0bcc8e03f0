"""How the CUDA library is built, what its sm_90 code looks like, and what users learn when it cannot run."""

import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from adderops.backends import cuda, native
from bench import cuda_offline, sass
from native.builds import require, unavailable

CSRC = Path(__file__).parents[2] / "csrc"

FAKE_NVCC = """#!/bin/sh
[ "$1" = --list-gpu-code ] && exec echo sm_75 sm_80 sm_86 sm_89 sm_90 sm_100 sm_120
echo "$@" > "$0.arguments"
[ -n "$FAKE_ERROR" ] && echo "$FAKE_ERROR" >&2 && exit 1
for last; do :; done; touch "$last"
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Builds and installs csrc/cuda with a fake nvcc. Gives the files installed, and nvcc's arguments."""
    require("cmake", "ninja")
    nvcc = tmp_path / "nvcc"
    nvcc.write_text(FAKE_NVCC)
    nvcc.chmod(0o755)
    project = f"cmake_minimum_required(VERSION 3.24)\nproject(p NONE)\nadd_subdirectory({CSRC}/cuda cuda)\n"
    (tmp_path / "CMakeLists.txt").write_text(project)
    monkeypatch.setattr(native, "DIRECTORY", tmp_path / "lib")
    monkeypatch.setattr(cuda, "library", cuda.library.__wrapped__)

    def install(**variables):
        environment = {"PATH": os.environ["PATH"], "CUDACXX": str(nvcc), **variables}
        for arguments in ("-S . -B build -G Ninja", "--build build", "--install build --prefix lib"):
            subprocess.run(["cmake", *arguments.split()], cwd=tmp_path, env=environment, check=True)
        log = tmp_path / "nvcc.arguments"
        return [path.name for path in native.DIRECTORY.iterdir()], log.read_text() if log.exists() else ""

    return install


@pytest.mark.parametrize(
    ("arch_list", "expected"),
    [
        ("", "compute_75,code=[sm_75,sm_80,sm_90,sm_100,sm_120,compute_75]"),
        ("9.0", "compute_90,code=[sm_90]"),
        ("10.0 8.6+PTX", "compute_86,code=[sm_86,sm_100,compute_86]"),
        ("6.1;7.0;9.0a;9.0;12.0f", "compute_90,code=[sm_90,sm_120]"),
        ("Ampere;Hopper Blackwell+Tegra", "compute_80,code=[sm_80,sm_86,sm_90,compute_80]"),
    ],
)
def test_architectures(install, arch_list, expected):
    files, arguments = install(TORCH_CUDA_ARCH_LIST=arch_list)
    assert files == ["libadderops_cuda.so"]
    assert f"-gencode=arch={expected}" in arguments.split()


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"FAKE_ERROR": "error: unsupported GNU version", "TORCH_CUDA_ARCH_LIST": "9.0"}, "unsupported GNU"),
        ({"TORCH_CUDA_ARCH_LIST": "sm90"}, "'sm90', which is not an architecture"),
        ({"TORCH_CUDA_ARCH_LIST": "Pascal"}, "no architecture in 'Pascal'"),
        ({"ADDEROPS_CUDA": "0"}, "ADDEROPS_CUDA turned it off"),
    ],
)
def test_failed_build_replaces_the_library_with_its_reason(install, variables, reason):
    install()
    assert install(**variables)[0] == ["libadderops_cuda.txt"]
    assert reason in cuda.describe()


def test_required_build_fails_the_install(install):
    with pytest.raises(subprocess.CalledProcessError):
        install(ADDEROPS_CUDA="1", FAKE_ERROR="error")


@pytest.fixture
def built():
    if not cuda_offline.LIBRARY.exists():
        unavailable("the CUDA library was not built")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_refusal_gives_the_runtimes_error(built, monkeypatch):
    assert "torch sees no NVIDIA GPU" in cuda.describe()
    card = SimpleNamespace(name="Card", major=9, minor=0)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 99)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: SimpleNamespace(cuda_stream=0))
    reason = cuda.refusal(torch.device("cuda", 99), torch.float32)
    assert "cannot run on Card, sm_90 (adderops_cuda_probe: " in reason


def test_sm_90_code(built):
    pytest.importorskip("triton")
    if not (rows := cuda_offline.adder_rows() + cuda_offline.ghost_rows()):
        unavailable("the CUDA library was not built for sm_90")
    assert len(rows) == 12
    assert [row for row in rows if not row.passes] == []
    assert [kernel.name for kernel in cuda_offline.kernels() if kernel.spills > sass.MAX_SPILLS] == []
    # The compiler may split a vector without a word. Each half of the output is four stores.
    (output,) = (kernel for kernel in cuda_offline.kernels() if "GoalE0" in kernel.name)
    assert sum("STG.E.128" in text for text in output.instructions.values()) == 8
