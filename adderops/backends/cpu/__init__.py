"""The C++ kernels of csrc/cpu, on torch's threads and the instruction set that torch itself uses."""

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from adderops.backends import native


def instruction_set() -> str:
    return {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability(), "baseline")


@functools.cache
def library() -> native.Library:
    return native.Library(native.DIRECTORY / f"libadderops_cpu_{instruction_set()}.so")


def describe() -> str:
    reason = refusal(torch.device("cpu"), torch.float32)
    return f"missing: {reason}" if reason else f"{instruction_set()}, {torch.get_num_threads()} threads"


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cpu":
        return "it takes CPU tensors only"
    try:
        library()
    except OSError as error:
        return f"{error}; install adderops again with a C++ compiler and without ADDEROPS_NATIVE=0"
    return None


def call(entry: str, params: ctypes.Structure, tensors: Sequence[Tensor | None]) -> None:
    library().call(entry, params, tensors, _runtime(torch.get_num_threads()))


@functools.cache
def _runtime(threads: int) -> native.Runtime:
    libtorch = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
    return native.Runtime(ctypes.cast(libtorch.torch_parallel_for, ctypes.c_void_p), threads)
