"""The Ghost operator through csrc/cpu/ghost."""

import ctypes

import torch
from torch import Tensor

from adderops.backends import cpu
from adderops.backends.batch_norm_interface import Norm, Running
from adderops.backends.ghost_interface import UNTRACKED, GhostGeometry, GhostGradients
from adderops.backends.native import DTYPES
from adderops.backends.native_ghost import Ghost, ghost_params, ghost_tensors

TRACKED = (torch.float32,)


class _GhostModule(ctypes.Structure):
    _fields_ = (("ghost", Ghost), ("channels", ctypes.c_int64), ("input_dtype", ctypes.c_int64))


def forward(
    input: Tensor,
    weight: Tensor | None,
    residual: Tensor | None,
    first: Norm,
    second: Norm,
    geometry: GhostGeometry,
    out: Tensor,
    running: tuple[Running, Running] = UNTRACKED,
) -> None:
    params = ghost_params(input, weight, out, first, second, geometry, running)
    tensors = ghost_tensors(input, weight, residual, out, first, second, running=running)
    cpu.call("adderops_ghost_forward", params, tensors)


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
    ghost = ghost_params(input, weight, out, first, second, geometry, channels=conv.shape[0])
    params = _GhostModule(ghost, input.shape[1], DTYPES.index(input.dtype))
    tensors = ghost_tensors(input, weight, residual, out, first, second)
    cpu.call("adderops_ghost_module_forward", params, (*tensors, conv))
