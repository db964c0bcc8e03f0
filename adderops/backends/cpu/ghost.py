"""The Ghost operator through csrc/cpu/ghost."""

import ctypes

import torch
from torch import Tensor

from adderops.backends import cpu
from adderops.backends.ghost_interface import GhostGeometry, GhostGradients, Norm
from adderops.backends.native import DTYPES
from adderops.backends.native_ghost import Ghost, ghost_params, ghost_tensors


class _Module(ctypes.Structure):
    _fields_ = (("ghost", Ghost), ("channels", ctypes.c_int64), ("input_dtype", ctypes.c_int64))


def forward(
    input: Tensor,
    weight: Tensor | None,
    residual: Tensor | None,
    first: Norm,
    second: Norm,
    geometry: GhostGeometry,
    out: Tensor,
) -> None:
    params = ghost_params(input, weight, out, first, second, geometry)
    cpu.call("adderops_ghost_forward", params, ghost_tensors(input, weight, residual, out, first, second))


def backward(
    grad: Tensor,
    input: Tensor,
    weight: Tensor | None,
    first: Norm,
    second: Norm,
    geometry: GhostGeometry,
    out: GhostGradients,
) -> None:
    # The first norm's statistics take a share off the input's gradient, which must not be rounded first.
    widens = input.dtype.itemsize == 2 and first.batch and weight is not None
    workspace = torch.empty_like(input, dtype=torch.float32) if widens else None
    params = ghost_params(input, weight, grad, first, second, geometry)
    cpu.call(
        "adderops_ghost_backward",
        params,
        ghost_tensors(input, weight, None, grad, first, second, out, workspace),
    )


def module_forward(
    input: Tensor,
    conv: Tensor,
    weight: Tensor,
    residual: Tensor | None,
    first: Norm,
    second: Norm,
    geometry: GhostGeometry,
    out: Tensor,
) -> None:
    """`forward` on the 1x1 convolution of `input`, without batch statistics. Either may be 16-bit."""
    ghost = ghost_params(input, weight, out, first, second, geometry, conv.shape[0])
    params = _Module(ghost, input.shape[1], DTYPES.index(input.dtype))
    tensors = ghost_tensors(input, weight, residual, out, first, second)
    cpu.call("adderops_ghost_module_forward", params, (*tensors, conv))
