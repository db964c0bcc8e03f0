"""The arguments of the native Ghost entry points. The structs mirror csrc/adderops.h."""

import ctypes
import functools
from ctypes import c_double, c_int64

import torch
from torch import Tensor

from adderops.backends.batch_norm_interface import Norm, Running, Tracking
from adderops.backends.ghost_interface import ACTIVATIONS, UNTRACKED, GhostGeometry, GhostGradients
from adderops.backends.native import DTYPES


class _Tracking(ctypes.Structure):
    _fields_ = tuple(zip(Tracking._fields, (c_double, c_int64, c_int64, c_double, c_double), strict=True))


class Ghost(ctypes.Structure):
    _fields_ = (
        ("input", c_int64 * 4),
        ("output", c_int64 * 4),
        ("multiplier", c_int64),
        ("kernel", c_int64 * 2),
        ("stride", c_int64),
        ("keep", c_int64),
        ("activation", c_int64),
        ("channels_last", c_int64),
        ("dtype", c_int64),
        ("batch_statistics", c_int64 * 2),
        ("eps", c_double * 2),
        ("tracking", _Tracking * 2),
    )


def ghost_params(
    input: Tensor,
    weight: Tensor | None,
    output: Tensor,
    first: Norm,
    second: Norm,
    geometry: GhostGeometry,
    running: tuple[Running, Running] = UNTRACKED,
    channels: int = 0,
) -> Ghost:
    """`channels` stands in for the input's."""
    size = (input.shape[0], channels, *input.shape[2:]) if channels else input.shape
    shapes = size, output.shape, (0, 1, 1, 1) if weight is None else weight.shape
    norms = (first.batch, second.batch), (first.eps, second.eps), (running[0].tracking, running[1].tracking)
    return _ghost_params(shapes, geometry, output.dtype, *norms)


@functools.lru_cache(maxsize=4096)
def _ghost_params(
    shapes: tuple[tuple[int, ...], ...],
    geometry: GhostGeometry,
    dtype: torch.dtype,
    batch: tuple[bool, bool],
    eps: tuple[float, float],
    tracking: tuple[Tracking, Tracking],
) -> Ghost:
    input, output, weight = map(tuple, shapes)
    stride, keep, activation, channels_last = geometry
    form = weight[0] // input[1], weight[2:], stride, keep, ACTIVATIONS.index(activation)
    return Ghost(input, output, *form, channels_last, DTYPES.index(dtype), batch, eps, tracking)


def ghost_tensors(
    input: Tensor,
    weight: Tensor | None,
    residual: Tensor | None,
    output: Tensor,
    first: Norm,
    second: Norm,
    gradients: GhostGradients | None = None,
    workspace: Tensor | None = None,
    running: tuple[Running, Running] = UNTRACKED,
) -> tuple[Tensor | None, ...]:
    """In the order of adderops_ghost_tensors. In the backward pass `output` is the output's gradient."""
    results = *(gradients or (None,) * 6), workspace, *running[0][:3], *running[1][:3]
    return input, weight, residual, output, *first[:4], *second[:4], *results
