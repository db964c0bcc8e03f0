"""The Ghost operator and its gradient operator. backends/ghost_interface.py defines what they compute.

In a schema, each norm is six arguments, the fields of `Norm`. A norm with batch statistics is given no mean
or variance: they are results, and the gradient operator takes them back.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from adderops.backends.ghost_interface import GhostGeometry
from adderops.backends.reference.ghost import formula
from adderops.ops import ghost_call
from adderops.ops.batch_norm import batch_statistics
from adderops.ops.ghost_call import Options
from adderops.ops.prepared import Tensors
from adderops.ops.registration import Gradients, Operator, differentiable_gradients


def _portable(tensors: Tensors, options: Options) -> Tensors:
    input, weight, residual, *vectors = tensors
    geometry = GhostGeometry(options.stride, options.keep, options.activation, channels_last=False)
    norms = ghost_call.norms_of(vectors, options)
    output, first, second = formula(input, weight, residual, *norms, geometry, options.channels)
    return output, *batch_statistics(first), *batch_statistics(second)


def _save(tensors: Tensors, results: Tensors, options: Options) -> Tensors:
    (input, weight, _, *vectors), (_, *measured) = tensors, results
    return input, weight, *ghost_call.with_statistics(vectors, measured, options)


def _backward(grad: Tensor, saved: Tensors, options: Options, needs: Sequence[bool]) -> Gradients:
    input, weight, *vectors = saved
    needs_input, needs_weight, _, needs_weight1, needs_bias1, _, _, needs_weight2, needs_bias2, _, _ = needs
    wanted = needs_input, needs_weight, needs_weight1, needs_bias1, needs_weight2, needs_bias2
    found: Gradients = (None,) * len(wanted)
    if torch.is_grad_enabled():
        weight1, bias1, mean1, var1, weight2, bias2, mean2, var2 = vectors

        def output(*leaves: Tensor) -> Tensor:
            input, weight, weight1, bias1, weight2, bias2 = leaves
            vectors = weight1, bias1, mean1, var1, weight2, bias2, mean2, var2
            return _portable((input, weight, None, *vectors), options)[0]

        found = differentiable_gradients(
            output, grad, (input, weight, weight1, bias1, weight2, bias2), wanted
        )
    elif any(wanted):
        found = gradient((input, weight, grad, *vectors), options)
    of_input, of_weight, of_weight1, of_bias1, of_weight2, of_bias2 = found
    every = of_input, of_weight, grad, of_weight1, of_bias1, None, None, of_weight2, of_bias2, None, None
    return [each if needed else None for each, needed in zip(every, needs, strict=True)]


_NORM = "Tensor? weight{0}, Tensor? bias{0}, Tensor? mean{0}, Tensor? var{0}, float eps{0}, bool batch{0}"
_SHARED = (
    f"{_NORM.format(1)}, {_NORM.format(2)}, int channels, int stride, bool keep, str activation, str? backend"
)

forward = Operator(
    f"ghost(Tensor input, Tensor? weight, Tensor? residual, {_SHARED}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    ghost_call.FORWARD,
    save=_save,
    backward=_backward,
    portable=_portable,
)
gradient = Operator(
    f"ghost_grad(Tensor input, Tensor? weight, Tensor grad, {_SHARED}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    ghost_call.GRADIENT,
)

# As torch.ops has them, with flat arguments.
ghost, ghost_grad = forward.overload, gradient.overload
