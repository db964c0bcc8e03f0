"""The Ghost operator through csrc/cuda/ghost."""

import torch
from torch import Tensor

from adderops.backends import cuda
from adderops.backends.batch_norm_interface import Norm, Running
from adderops.backends.ghost_interface import UNTRACKED, GhostGeometry, GhostGradients
from adderops.backends.native_ghost import ghost_params, ghost_tensors

TRACKED = torch.float32, torch.float16, torch.bfloat16

_WORKSPACE = "adderops_ghost_workspace"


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
    workspace = cuda.workspace(_WORKSPACE, params, 0, input) if first.batch or second.batch else None
    tensors = ghost_tensors(input, weight, residual, out, first, second, None, workspace, running)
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
    workspace = cuda.workspace(_WORKSPACE, params, 1, input)
    tensors = ghost_tensors(input, weight, None, grad, first, second, out, workspace)
    cuda.call("adderops_ghost_backward", params, tensors)
