"""The Ghost operator through csrc/cuda/ghost."""

import ctypes
import functools

import torch
from torch import Tensor

from adderops.backends import cuda, native
from adderops.backends.ghost_interface import GhostGeometry, GhostGradients, Norm
from adderops.backends.native_ghost import Ghost, ghost_params, ghost_tensors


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
    workspace = _workspace(params, input, backward=False) if first.batch or second.batch else None
    tensors = ghost_tensors(input, weight, residual, out, first, second, None, workspace)
    cuda.call("adderops_ghost_forward", params, tensors)


def backward(
    grad: Tensor,
    input: Tensor,
    weight: Tensor | None,
    first: Norm,
    second: Norm,
    geometry: GhostGeometry,
    out: GhostGradients,
) -> None:
    params = ghost_params(input, weight, grad, first, second, geometry)
    workspace = _workspace(params, input, backward=True)
    tensors = ghost_tensors(input, weight, None, grad, first, second, out, workspace)
    cuda.call("adderops_ghost_backward", params, tensors)


def _workspace(params: ctypes.Structure, input: Tensor, backward: bool) -> Tensor:
    return input.new_empty(_workspace_bytes(bytes(params))[backward], dtype=torch.uint8)


@functools.lru_cache(maxsize=4096)
def _workspace_bytes(params: bytes) -> list[int]:
    sizes = torch.empty(2, dtype=torch.int64, device="cpu")
    cuda.library().call(
        "adderops_ghost_workspace", Ghost.from_buffer_copy(params), (sizes,), native.Runtime()
    )
    return sizes.tolist()
