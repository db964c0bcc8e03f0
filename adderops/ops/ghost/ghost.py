"""The Ghost operator and its gradient operator. backends/ghost_interface.py defines what they compute.

In a schema, each norm is six arguments, the fields of `Norm`. A norm with batch statistics is given no mean
or variance: they are results, and the gradient operator takes them back.
"""

from torch import Tensor

from adderops.backends.ghost_interface import GhostGeometry
from adderops.backends.reference.ghost import formula
from adderops.ops.ghost import ghost_call
from adderops.ops.ghost.ghost_call import Options
from adderops.ops.norm.batch_norm import backward_rule, batch_statistics
from adderops.ops.prepared import Tensors
from adderops.ops.registration import Gradients, Operator


def _portable(tensors: Tensors, options: Options) -> Tensors:
    input, weight, residual, *vectors = tensors
    geometry = GhostGeometry(options.stride, options.keep, options.activation, channels_last=False)
    norms = ghost_call.norms_of(vectors, options)
    output, first, second = formula(input, weight, residual, *norms, geometry, options.channels)
    return output, *batch_statistics(first), *batch_statistics(second)


def _save(tensors: Tensors, results: Tensors, options: Options) -> Tensors:
    (input, weight, _, *vectors), (_, *measured) = tensors, results
    return input, weight, None, *ghost_call.with_statistics(vectors, measured, options)


def _by_kernel(grad: Tensor, saved: Tensors, options: Options) -> Gradients:
    input, weight, _, *vectors = saved
    of_input, of_weight, weight1, bias1, weight2, bias2 = gradient((input, weight, grad, *vectors), options)
    return of_input, of_weight, None, weight1, bias1, None, None, weight2, bias2, None, None


_NORM = "Tensor? weight{0}, Tensor? bias{0}, Tensor? mean{0}, Tensor? var{0}, float eps{0}, bool batch{0}"
_SHARED = (
    f"{_NORM.format(1)}, {_NORM.format(2)}, int channels, int stride, bool keep, str activation, str? backend"
)

forward = Operator(
    f"ghost(Tensor input, Tensor? weight, Tensor? residual, {_SHARED}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    ghost_call.FORWARD,
    save=_save,
    backward=backward_rule(_by_kernel, _portable),
    portable=_portable,
)
gradient = Operator(
    f"ghost_grad(Tensor input, Tensor? weight, Tensor grad, {_SHARED}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    ghost_call.GRADIENT,
)

# As torch.ops has them, with flat arguments.
ghost, ghost_grad = forward.overload, gradient.overload
