"""Calls into the native libraries.

Each `ctypes.Structure` of the package mirrors the struct of csrc/adderops.h that has its name, as `Conv` does
`adderops_conv`. tests/backends/test_native_structs.py compiles the header and compares them.
"""

import ctypes
import functools
from array import array
from collections.abc import Callable, Sequence
from ctypes import byref, c_int64, c_void_p
from pathlib import Path

import torch
from torch import Tensor

from adderops.backends.ghost_interface import ACTIVATIONS
from adderops.backends.interface import ConvGeometry, Strided

DIRECTORY = Path(__file__).parents[1] / "lib"
DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)

Params = ctypes.Structure | c_int64  # what an entry point's first argument points to


class Runtime(ctypes.Structure):
    _fields_ = (("parallel_for", c_void_p), ("threads", c_int64), ("device", c_int64), ("stream", c_void_p))


class Layout(ctypes.Structure):
    _fields_ = (("sizes", c_int64 * 4), ("strides", c_int64 * 4))


class Conv(ctypes.Structure):
    _fields_ = (
        ("input", Layout),
        ("weight", Layout),
        ("output", Layout),
        ("stride", c_int64 * 2),
        ("padding", c_int64 * 2),
        ("dilation", c_int64 * 2),
        ("groups", c_int64),
        ("dtype", c_int64),
        ("sign", c_int64),
        ("activation", c_int64),
    )


def conv_params(
    input: Tensor,
    weight: Tensor,
    output: Tensor,
    geometry: ConvGeometry,
    *,
    sign: bool = False,
    activation: str = "identity",
) -> Conv:
    layouts = (input.shape, input.stride()), (weight.shape, weight.stride()), (output.shape, output.stride())
    return layout_params(layouts, geometry, input.dtype, sign, activation)


@functools.lru_cache(maxsize=4096)
def layout_params(
    layouts: tuple[Strided, ...],
    geometry: ConvGeometry,
    dtype: torch.dtype,
    sign: bool,
    activation: str = "identity",
) -> Conv:
    """`conv_params`, from the layouts of the input, the weight and the output."""
    stride, padding, dilation, groups = geometry
    return Conv(
        *layouts,
        stride,
        padding[:2],
        dilation,
        groups,
        DTYPES.index(dtype),
        sign,
        ACTIVATIONS.index(activation),
    )


def _addresses(tensors: Sequence[Tensor | None]) -> bytes:
    # As bytes, which take a fraction of the time to build that a ctypes array does.
    return array("L", [0 if each is None else each.data_ptr() for each in tensors]).tobytes()


class Constants:
    """Tensors that many calls share, whose addresses are read once."""

    def __init__(self, tensors: Sequence[Tensor | None]) -> None:
        self.tensors = tuple(tensors)
        self.addresses = _addresses(tensors)


class Library:
    """One shared library. Opening it raises OSError if it is missing or cannot be loaded."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise OSError(f"{path.name} was not built")
        self._handle = ctypes.CDLL(str(path))
        self._entries: dict[str, Callable[..., bytes | None]] = {}

    def call(
        self,
        entry: str,
        params: Params,
        tensors: Sequence[Tensor | None],
        runtime: Runtime,
        constants: Constants | None = None,
    ) -> None:
        """Run one entry point. Its struct of addresses holds any `constants`, and then the `tensors`."""
        if (function := self._entries.get(entry)) is None:
            symbol = getattr(self._handle, entry)
            symbol.restype = ctypes.c_char_p
            function = self._entries[entry] = symbol
        addresses = _addresses(tensors) if constants is None else constants.addresses + _addresses(tensors)
        if error := function(byref(params), addresses, byref(runtime)):
            raise RuntimeError(f"{entry}: {error.decode()}")
