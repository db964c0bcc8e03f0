"""The Ghost operator through csrc/cpu/ghost, which takes float32 and float64 maps."""

import ctypes

import torch
from torch import Tensor

from adderops.backends import cpu
from adderops.backends.ghost_interface import GhostGeometry, GhostGradients, Norm
from adderops.backends.native_ghost import Ghost, ghost_params, ghost_tensors


class _Module(ctypes.Structure):
    _fields_ = (("ghost", Ghost), ("channels", ctypes.c_int64))


def forward(
    input: Tensor,
    weight: Tensor | None,
    residual: Tensor | None,
    first: Norm,
    second: Norm,
    geometry: GhostGeometry,
    out: Tensor,
) -> None:
    if input.dtype.itemsize == 2:
        wide = torch.empty_like(out, dtype=torch.float32)
        forward(
            input.float(),
            weight,
            None if residual is None else residual.float(),
            first,
            second,
            geometry,
            wide,
        )
        out.copy_(wide)
        return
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
    if input.dtype.itemsize == 2:
        wide = torch.empty_like(input, dtype=torch.float32)
        backward(grad.float(), input.float(), weight, first, second, geometry, out._replace(input=wide))
        out.input.copy_(wide)
        return
    params = ghost_params(input, weight, grad, first, second, geometry)
    cpu.call("adderops_ghost_backward", params, ghost_tensors(input, weight, None, grad, first, second, out))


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
    """`forward` on the 1x1 convolution of channels-last input, without batch statistics."""
    params = _Module(ghost_params(input, weight, out, first, second, geometry, conv.shape[0]), input.shape[1])
    tensors = ghost_tensors(input, weight, residual, out, first, second)
    cpu.call("adderops_ghost_module_forward", params, (*tensors, conv))
