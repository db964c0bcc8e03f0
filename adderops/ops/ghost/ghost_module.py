"""A 1x1 convolution followed by the Ghost operator, on the CPU backend. Inference takes one kernel."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from adderops.backends.interface import PRECISION
from adderops.ops import layout
from adderops.ops.arguments import check_tensor
from adderops.ops.dispatch import is_plain
from adderops.ops.ghost import ghost, ghost_call
from adderops.ops.ghost.pointwise import pointwise
from adderops.ops.norm.running_statistics import Tracked, run_and_update
from adderops.ops.prepared import Implementation, Launch, Tensors, prepare
from adderops.ops.registration import needs_grad


class _Options(NamedTuple):
    ghost: ghost_call.Options
    dtype: torch.dtype  # of the convolution's result, and so of the output


def convolved_dtype(input: Tensor) -> torch.dtype:
    """That of a convolution of CPU maps."""
    casts = input.dtype != torch.float64 and torch.is_autocast_enabled("cpu")
    return torch.get_autocast_dtype("cpu") if casts else input.dtype


def call(
    conv: Tensor, tensors: Tensors, options: ghost_call.Options, tracked: Sequence[Tracked | None]
) -> Tensor:
    """The Ghost operator, with its input first convolved by `conv` as autocast would have it."""
    (input, *rest), operands = tensors, (*tensors, conv)
    casts = torch.is_autocast_enabled("cpu")
    fits = conv.dtype is (PRECISION[input.dtype] if casts else input.dtype)
    if fits and not (options.batch1 or options.batch2 or needs_grad(operands)) and is_plain(operands):
        (output,) = prepare(_INFERENCE, operands, (options, convolved_dtype(input))).run(operands)
        return output
    convolved = F.conv2d(input, conv) if casts else pointwise((input, conv), (False, options.backend))
    return run_and_update(ghost.forward, (convolved, *rest), options, tracked)


def _allocate(tensors: Tensors, options: _Options) -> Tensors:
    input, *rest, conv = tensors
    batch, channels, height, width = input.shape
    check_tensor("convolution's weight", conv, (len(conv), channels, 1, 1), conv.dtype, input.device)
    convolved = input.new_empty((), dtype=options.dtype).expand(batch, len(conv), height, width)
    shape = ghost_call.check((convolved, *rest), options.ghost)
    return (layout.new_maps(convolved, shape, layout.memory_format(input)),)


def _bind(tensors: Tensors, results: Tensors, options: _Options) -> Launch:
    (input, weight, _, *vectors, conv), (out,) = tensors, results
    norms, geometry = (
        ghost_call.norms_of(vectors, options.ghost),
        ghost_call.geometry_of(input, options.ghost),
    )
    return ghost_call.kernels_for(out, options.ghost).bind_module(input, conv, weight, *norms, geometry, out)


_INFERENCE = Implementation(_Options, _allocate, _bind, ghost_call.arrange)
