"""The batch norm's kernels for a backend whose Ghost kernels compute it, as their primary form."""

import functools

from torch import Tensor

from adderops.backends.batch_norm_interface import Norm, NormGradients, Running
from adderops.backends.ghost_interface import GhostGeometry, GhostGradients, GhostKernels

_NO_NORM, _UNTRACKED = Norm(), Running()


@functools.cache
def _primary_form(activation: str, channels_last: bool) -> GhostGeometry:
    return GhostGeometry(stride=1, keep=True, activation=activation, channels_last=channels_last)


def forward(
    ghost: GhostKernels,
    input: Tensor,
    residual: Tensor | None,
    norm: Norm,
    activation: str,
    channels_last: bool,
    out: Tensor,
    running: Running,
) -> None:
    geometry = _primary_form(activation, channels_last)
    ghost.forward(input, None, residual, norm, _NO_NORM, geometry, out, (running, _UNTRACKED))


def backward(
    ghost: GhostKernels,
    grad: Tensor,
    input: Tensor,
    norm: Norm,
    activation: str,
    channels_last: bool,
    out: NormGradients,
) -> None:
    gradients = GhostGradients(out.input, None, out.weight, out.bias, None, None)
    ghost.backward(grad, input, None, norm, _NO_NORM, _primary_form(activation, channels_last), gradients)
