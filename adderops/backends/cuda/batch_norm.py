"""The batch norm, which shares this backend's Ghost kernels."""

import functools

from adderops.backends import batch_norm_on_ghost, kernels

_ghost = kernels("cuda", "ghost")

TRACKED = _ghost.TRACKED
forward = functools.partial(batch_norm_on_ghost.forward, _ghost)
backward = functools.partial(batch_norm_on_ghost.backward, _ghost)
