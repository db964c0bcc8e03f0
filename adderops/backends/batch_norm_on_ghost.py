"""The batch norm's kernels for a backend without its own: the primary form of its Ghost kernels."""

import functools

from torch import Tensor

from adderops.backends.batch_norm_interface import Norm, NormGradients, Running
from adderops.backends.ghost_interface import GhostGeometry, GhostGradients, GhostKernels

_NO_NORM, _UNTRACKED = Norm(), Running()


@functools.cache
def _primary_form(activation: str, channels_last: bool) -> GhostGeometry:
    return GhostGeometry(stride=1, keep=True, activation=activation, channels_last=channels_last)


class BatchNormOnGhost:
    def __init__(self, ghost: GhostKernels) -> None:
        self._ghost, self.TRACKED = ghost, ghost.TRACKED

    def forward(
        self,
        input: Tensor,
        residual: Tensor | None,
        norm: Norm,
        activation: str,
        channels_last: bool,
        out: Tensor,
        running: Running,
    ) -> None:
        geometry = _primary_form(activation, channels_last)
        self._ghost.forward(input, None, residual, norm, _NO_NORM, geometry, out, (running, _UNTRACKED))

    def backward(
        self,
        grad: Tensor,
        input: Tensor,
        norm: Norm,
        activation: str,
        channels_last: bool,
        out: NormGradients,
    ) -> None:
        geometry = _primary_form(activation, channels_last)
        gradients = GhostGradients(out.input, None, out.weight, out.bias, None, None)
        self._ghost.backward(grad, input, None, norm, _NO_NORM, geometry, gradients)
