"""What `python -m bench.gpu_check` runs. The limits allow for cold caches on 16 cores, and are estimates."""

import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

# Named here, so that the command itself imports nothing of the package that it checks.
WORKLOADS = ("adder", "ghost", "inference")

_PYTHON = [sys.executable, "-m"]
_OURS = "(ours|triton|fused|unfused|quantized)( .*)?"
_EAGER = "(?!.*compile).*"  # compiling a whole network takes minutes
# Each suite's limit in seconds, and its contenders. `models` and `ghostnet` also profile their kernels.
_SUITES = {
    "rates": (60, ".*"),
    "models": (80, "(?!unfold).*"),
    "ghostnet": (80, _EAGER),
    "fused": (25, _EAGER),
    "quantized": (35, _EAGER),
    "ghost_modules": (30, _EAGER),
}
_REALISTIC = "realistic or authors"

# Each takes under ten minutes, and needs nothing that an earlier command has left.
GROUPS = {
    "check": ("build", "realistic", "tests", "large", "sanitizer"),
    "time": ("build", "compile", *_SUITES),
}


class Stage(NamedTuple):
    seconds: float  # its share of the time limit
    log: str
    commands: list[list[str]]  # run side by side


def stages(device: str, results: Path) -> dict[str, Stage]:
    def suite(name: str, only: str, *options: str, out: Path = results) -> list[str]:
        return [
            *_PYTHON,
            "bench",
            name,
            "--device",
            device,
            "--quick",
            "--out",
            str(out),
            "--only",
            only,
            *options,
        ]

    def warm(name: str, only: str) -> list[str]:
        command = suite(name, only, "--rehearse", out=Path(tempfile.mkdtemp(dir=results)))
        return ["env", "OMP_NUM_THREADS=1", "TORCHINDUCTOR_COMPILE_THREADS=1", *command]

    # Compiling side by side beforehand leaves the timed stages their time for timing.
    warming = [warm(name, _OURS) for name in _SUITES]
    workers = "-n", str(min(os.cpu_count() or 1, 14)), "--dist", "worksteal"  # each holds a CUDA context
    # The most valuable results come first.
    return {
        "build": Stage(100, "build", [_build(device)]),
        "realistic": Stage(80, "tests", [_pytest("-k", _REALISTIC, *workers)]),
        "compile": Stage(100, "bench", warming),
        **{name: Stage(seconds, "bench", [suite(name, only)]) for name, (seconds, only) in _SUITES.items()},
        "tests": Stage(220, "tests", [_pytest("-k", f"not (2_to_the_31 or {_REALISTIC})", *workers)]),
        # Alone, since the other tests' workers would leave these too little memory.
        "large": Stage(60, "tests", [_pytest("-k", "2_to_the_31", "-n", "1", "tests/backends/test_gpu.py")]),
        "sanitizer": Stage(110, "sanitizer", _sanitized(device)),
    }


def _build(device: str) -> list[str]:
    """Without setup.py, which needs a newer setuptools than many of torch's environments have."""
    required = "ON" if device == "cuda" else "''"
    steps = (
        f"cmake -S csrc -B build/gpu -G Ninja -DADDEROPS_CUDA={required}",
        # First, so that a build that runs out of time still leaves this library.
        "cmake --build build/gpu --target adderops_cuda",
        "cmake --install build/gpu --prefix adderops/lib --component cuda",
        "cmake --build build/gpu",
        "cmake --install build/gpu --prefix adderops/lib",
    )
    return ["sh", "-c", " && ".join(steps)]


def _pytest(*options: str) -> list[str]:
    reports = "--tb=short", "--durations=10", "--continue-on-collection-errors"
    return ["env", "OMP_NUM_THREADS=1", *_PYTHON, "pytest", "-m", "gpu", *reports, *options]


def _sanitized(device: str) -> list[list[str]]:
    if device != "cuda":
        return [[*_PYTHON, "bench.gpu_workload", "cpu"]]
    # Libraries probe the driver with calls that may fail. Our own launches raise if they do.
    options = ["--error-exitcode", "1", "--target-processes", "application-only", "--report-api-errors", "no"]
    for library in ("2at6native", "gemm", "gemv", "nvjet"):  # parts of torch's and cuBLAS's kernel names
        options += ["--kernel-name-exclude", f"kns={library}"]
    # With the caching allocator, an overrun would land in memory that the process owns.
    sanitizer = [
        "env",
        "OMP_NUM_THREADS=1",
        "PYTORCH_NO_CUDA_MEMORY_CACHING=1",
        "compute-sanitizer",
        *options,
    ]
    return [
        [*sanitizer, "--print-limit", "10", "--tool", tool, *_PYTHON, "bench.gpu_workload", backend, part]
        for tool in ("memcheck", "racecheck")
        for backend in ("triton", "cuda")
        for part in WORKLOADS
    ]
