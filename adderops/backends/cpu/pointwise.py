"""The products of ops/ghost/pointwise.py through csrc/cpu/ghost. A call's maps share layout and dtype.

Each function takes a call's two operands and its result, and returns the launch for tensors like those.
"""

import ctypes
from collections.abc import Callable
from ctypes import c_int64

from torch import Tensor

from adderops.backends import cpu
from adderops.backends.native import DTYPES

Launch = Callable[..., None]


class Pointwise(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("batch", "pixels", "in", "out", "channels_last", "dtype")),
        ("weight_strides", c_int64 * 2),
    )


class Gating(ctypes.Structure):
    _fields_ = (
        ("batch", c_int64),
        ("channels", c_int64),
        ("maps", c_int64 * 2),
        ("gates", c_int64 * 2),
        ("channels_last", c_int64),
        ("dtype", c_int64),
    )


def pointwise(input: Tensor, _weight: Tensor, out: Tensor, channels_last: bool, transposed: bool) -> Launch:
    return _product("adderops_pointwise_forward", input, out.shape[1], channels_last, transposed)


def pointwise_weight_grad(input: Tensor, grad: Tensor, _out: Tensor, channels_last: bool) -> Launch:
    return _product("adderops_pointwise_weight_grad", input, grad.shape[1], channels_last, False)


def channel_scale(input: Tensor, gates: Tensor, _out: Tensor, channels_last: bool) -> Launch:
    return _gating("adderops_channel_scale", input, gates, channels_last)


def channel_dot(input: Tensor, _other: Tensor, out: Tensor, channels_last: bool) -> Launch:
    return _gating("adderops_channel_dot", input, out, channels_last)


def _product(entry: str, input: Tensor, outputs: int, channels_last: bool, transposed: bool) -> Launch:
    batch, channels, height, width = input.shape
    pixels, dtype = height * width, DTYPES.index(input.dtype)
    strides = (1, outputs) if transposed else (channels, 1)
    params = Pointwise(batch, pixels, channels, outputs, channels_last or pixels == 1, dtype, strides)
    return lambda *tensors: cpu.call(entry, params, tensors)


def _gating(entry: str, maps: Tensor, gates: Tensor, channels_last: bool) -> Launch:
    params = Gating(*maps.shape[:2], maps.shape[2:], gates.shape[2:], channels_last, DTYPES.index(maps.dtype))
    return lambda *tensors: cpu.call(entry, params, tensors)
