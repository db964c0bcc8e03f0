"""The C++ kernels of csrc/cpu, on torch's threads and the instruction set that torch itself uses."""

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from adderops.backends import native

_LARGE_BYTES = 1 << 22  # a smaller tensor may not hold one whole huge page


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


def call(entry: str, params: native.Params, tensors: Sequence[Tensor | None]) -> None:
    library().call(entry, params, tensors, _runtime(torch.get_num_threads()))


def copy(out: Tensor, source: Tensor) -> Tensor:
    """Into a new tensor, whose first touch in small pages can take longer than the kernel that follows."""
    if out.nbytes >= _LARGE_BYTES:
        call("adderops_prefer_huge_pages", ctypes.c_int64(out.nbytes), (out,))
    return out.copy_(source)


def widened(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else copy(torch.empty_like(tensor, dtype=dtype), tensor)


@functools.cache
def _runtime(threads: int) -> native.Runtime:
    libtorch = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
    return native.Runtime(ctypes.cast(libtorch.torch_parallel_for, ctypes.c_void_p), threads)
