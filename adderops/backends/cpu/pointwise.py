"""The products of ops/pointwise.py through csrc/cpu/ghost. A call's maps share layout and dtype."""

import ctypes
import functools
from ctypes import c_int64

import torch
from torch import Tensor

from adderops.backends import cpu
from adderops.backends.native import DTYPES


class _Params(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("batch", "pixels", "in", "out", "channels_last", "dtype")),
        ("weight_strides", c_int64 * 2),
    )


class _Gating(ctypes.Structure):
    _fields_ = tuple(
        (name, c_int64)
        for name in (
            "batch",
            "channels",
            "height",
            "width",
            "gates_height",
            "gates_width",
            "channels_last",
            "dtype",
        )
    )


def pointwise(input: Tensor, weight: Tensor, transposed: bool, channels_last: bool, out: Tensor) -> None:
    params = _params(input.shape, out.shape[1], transposed, channels_last, input.dtype)
    cpu.call("adderops_pointwise_forward", params, (input, weight, out))


def pointwise_weight_grad(input: Tensor, grad: Tensor, channels_last: bool, out: Tensor) -> None:
    params = _params(input.shape, grad.shape[1], False, channels_last, input.dtype)
    cpu.call("adderops_pointwise_weight_grad", params, (input, grad, out))


def channel_scale(input: Tensor, gates: Tensor, channels_last: bool, out: Tensor) -> None:
    params = _Gating(*input.shape, *gates.shape[2:], channels_last, DTYPES.index(input.dtype))
    cpu.call("adderops_channel_scale", params, (input, gates, out))


def channel_dot(
    input: Tensor, other: Tensor, height: int, width: int, channels_last: bool, out: Tensor
) -> None:
    params = _Gating(*input.shape, height, width, channels_last, DTYPES.index(input.dtype))
    cpu.call("adderops_channel_dot", params, (input, other, out))


@functools.lru_cache(maxsize=4096)
def _params(
    shape: torch.Size, out: int, transposed: bool, channels_last: bool, dtype: torch.dtype
) -> _Params:
    batch, channels, height, width = shape
    strides = (1, out) if transposed else (channels, 1)
    pixels = height * width
    return _Params(batch, pixels, channels, out, channels_last or pixels == 1, DTYPES.index(dtype), strides)
