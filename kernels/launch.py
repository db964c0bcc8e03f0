"""What every kernel's launch shares: no specialisation on sizes, the index width and the device's size."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# Leaves room below 2^31 for the indices of a last, partly masked tile.
MAX_NARROW_INDEX = 2**31 - 2**22

# An H100's, assumed for tensors that are on no GPU.
NOMINAL_MULTIPROCESSORS = 132


def kernel(*specialized: str) -> Callable[[Callable[..., None]], Any]:
    """`triton.jit`, specialised only on constants and the named arguments.

    By default Triton compiles again whenever an integer becomes 1 or a multiple of 16, as batch and image
    sizes do, or a pointer changes its alignment.
    """

    def decorate(function: Callable[..., None]) -> Any:
        parameters = inspect.signature(function).parameters
        general = [name for name in parameters if not name.isupper() and name not in specialized]
        return triton.jit(function, do_not_specialize=general, do_not_specialize_on_alignment=general)

    return decorate


def index_type(*extents: int) -> tl.dtype:
    """The narrowest type that counts to every extent. A kernel derives its offsets from values of it."""
    return tl.int32 if max(extents) <= MAX_NARROW_INDEX else tl.int64


def span(tensor: Tensor) -> int:
    """One more than the offset of a tensor's last element."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def ceil_div(a: int, b: int) -> int:
    """`triton.cdiv` without its microseconds of wrapping."""
    return -(-a // b)


def round_up(value: int, unit: int) -> int:
    return ceil_div(value, unit) * unit


@functools.cache
def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return NOMINAL_MULTIPROCESSORS
    return torch.cuda.get_device_properties(device).multi_processor_count
