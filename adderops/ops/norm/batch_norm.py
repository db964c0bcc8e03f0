"""The batch norm operator and its gradient operator: `activation(norm(input)) + residual`.

backends/batch_norm_interface.py defines them. With `batch`, the operator is given no mean or variance: it
returns them, and the gradient operator takes them back.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adderops import backends
from adderops.backends.batch_norm_interface import BatchNormKernels, Norm, NormGradients, Running
from adderops.backends.interface import PRECISION
from adderops.backends.reference.batch_norm import formula
from adderops.ops import layout
from adderops.ops.arguments import check_activation, check_tensor
from adderops.ops.norm import running_statistics
from adderops.ops.norm.running_statistics import Tracked
from adderops.ops.prepared import Implementation, Launch, Tensors
from adderops.ops.registration import Gradients, Operator


class Options(NamedTuple):
    eps: float
    batch: bool
    activation: str
    backend: str | None


def call(
    input: Tensor,
    norm: Norm,
    tracked: Tracked | None,
    activation: str = "identity",
    residual: Tensor | None = None,
) -> Tensor:
    """The operator's output. It also updates the `tracked` buffers."""
    tensors = input, residual, norm.weight, norm.bias, norm.mean, norm.var
    options = Options(norm.eps, norm.batch, activation, backends.chosen())
    return running_statistics.run_and_update(forward, tensors, options, (tracked,))


def check_maps(input: Tensor) -> None:
    if input.dim() != 4 or input.dtype not in PRECISION:
        raise RuntimeError(
            f"expected a 4-D floating-point input, got {input.dtype} of shape {tuple(input.shape)}"
        )
    if any(size == 0 for size in input.shape[1:]):
        raise RuntimeError(
            f"only the batch dimension may be empty, got an input of shape {tuple(input.shape)}"
        )


def check_norm(norm: Norm, channels: int, shape: Sequence[int], input: Tensor) -> None:
    """`shape` is the output's, which has as many values in a channel as the norm sees."""
    if (norm.mean is None) != (norm.var is None):
        raise RuntimeError("a norm needs both its mean and its variance, or neither")
    if norm.batch and (channels == 0 or shape[0] * shape[2] * shape[3] == 1):
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {shape}")
    for name, tensor in (
        ("weight", norm.weight),
        ("bias", norm.bias),
        ("mean", norm.mean),
        ("var", norm.var),
    ):
        check_tensor(f"norm's {name}", tensor, (channels,), PRECISION[input.dtype], input.device)


def new_statistics(norm: Norm, channels: int, input: Tensor) -> Tensors:
    """For the batch's mean and variance."""
    return _new_pair(channels, input) if norm.batch else (None, None)


def new_gradients(norm: Norm, channels: int, input: Tensor) -> Tensors:
    """For those of the norm's weight and bias."""
    if norm.batch and norm.mean is None:
        raise RuntimeError("the gradient needs the batch statistics that the forward pass returned")
    is_needed = norm.batch or norm.weight is not None or norm.bias is not None
    return _new_pair(channels, input) if is_needed else (None, None)


def _new_pair(channels: int, input: Tensor) -> Tensors:
    return [input.new_empty(channels, dtype=PRECISION[input.dtype]) for _ in range(2)]


def _arrange(tensors: Tensors, _results: Tensors) -> Tensors:
    input, other, *vectors = tensors
    format = layout.memory_format(input)
    maps = [layout.contiguous(each, format) for each in (input, other)]
    return *maps, *map(layout.contiguous, vectors)


def _norm(tensors: Tensors, options: Options) -> Norm:
    _, _, weight, bias, mean, var = tensors
    return Norm(weight, bias, mean, var, options.eps, options.batch)


def _checked_maps(tensors: Tensors, options: Options) -> Tensor:
    """Checks a call of either operator, and returns its first result."""
    input, other, *_ = tensors
    check_maps(input)
    check_activation(options.activation)
    check_tensor("residual or gradient", other, input.shape, input.dtype, input.device)
    check_norm(_norm(tensors, options), input.shape[1], tuple(input.shape), input)
    return layout.new_maps(input, input.shape, layout.memory_format(input))


def _allocate(tensors: Tensors, options: Options) -> Tensors:
    output = _checked_maps(tensors, options)
    return output, *new_statistics(_norm(tensors, options), output.shape[1], output)


def _allocate_gradients(tensors: Tensors, options: Options) -> Tensors:
    of_input = _checked_maps(tensors, options)
    return of_input, *new_gradients(_norm(tensors, options), of_input.shape[1], of_input)


def _kernels(input: Tensor, options: Options) -> tuple[BatchNormKernels, bool]:
    """And whether the maps are channels-last."""
    kernels = backends.kernels(backends.select(options.backend, input.device, input.dtype), "batch_norm")
    return kernels, layout.memory_format(input) == torch.channels_last


def _bind(_tensors: Tensors, results: Tensors, options: Options) -> Launch:
    kernels, channels_last = _kernels(results[0], options)
    eps, batch, activation, _ = options

    def launch(*tensors: Any, running: tuple[Running] = (Running(),)) -> None:
        input, residual, weight, bias, mean, var, out, batch_mean, batch_var = tensors
        statistics = (batch_mean, batch_var) if batch else (mean, var)
        norm = Norm(weight, bias, *statistics, eps, batch)
        kernels.forward(input, residual, norm, activation, channels_last, out, *running)

    return launch


def _bind_gradients(_tensors: Tensors, results: Tensors, options: Options) -> Launch:
    kernels, channels_last = _kernels(results[0], options)
    eps, batch, activation, _ = options

    def launch(*tensors: Any) -> None:
        input, grad, weight, bias, mean, var, *out = tensors
        norm = Norm(weight, bias, mean, var, eps, batch)
        kernels.backward(grad, input, norm, activation, channels_last, NormGradients(*out))

    return launch


def _portable(tensors: Tensors, options: Options) -> Tensors:
    input, residual, *_ = tensors
    output, norm = formula(input, residual, _norm(tensors, options), options.activation)
    return output, *batch_statistics(norm)


def batch_statistics(norm: Any) -> Tensors:
    """As the operator returns them, from a norm that a formula has measured."""
    return (norm.mean.detach(), norm.var.detach()) if norm.batch else (None, None)


def _save(tensors: Tensors, results: Tensors, options: Options) -> Tensors:
    (input, _, weight, bias, *given), (_, *measured) = tensors, results
    return input, None, weight, bias, *(measured if options.batch else given)


def _by_kernel(grad: Tensor, saved: Tensors, options: Options) -> Gradients:
    input, _, *vectors = saved
    of_input, of_weight, of_bias = gradient((input, grad, *vectors), options)
    return of_input, None, of_weight, of_bias, None, None


def backward_rule(
    by_kernel: Callable[..., Gradients], portable: Callable[..., Tensors]
) -> Callable[..., Any]:
    """For an operator that saves its operands, with None for the residual, whose gradient is the output's.

    The gradient kernel has no derivative, so `create_graph=True` differentiates the portable formula.
    """

    def backward(grad: Tensor, saved: Tensors, options: Any, needs: Sequence[bool]) -> Gradients:
        places = [place for place, needed in enumerate(needs) if needed and saved[place] is not None]
        found: Any = {}
        if places and torch.is_grad_enabled():
            # Aliases keep apart the gradients of a tensor that is passed twice.
            aliases = [None if each is None else each.view_as(each) for each in saved]
            leaves: Tensors = [aliases[place] for place in places]
            output, *_ = portable(aliases, options)
            gradients = torch.autograd.grad(output, leaves, grad, create_graph=True, allow_unused=True)
            found = dict(zip(places, gradients, strict=True))
        elif places:
            found = by_kernel(grad, saved, options)
        return [
            (found[place] if place in places else grad) if needed else None
            for place, needed in enumerate(needs)
        ]

    return backward


_SIGNATURE = (
    "Tensor? weight, Tensor? bias, Tensor? mean, Tensor? var, float eps, bool batch, str activation, "
    "str? backend) -> (Tensor, Tensor, Tensor)"
)

forward = Operator(
    f"batch_norm(Tensor input, Tensor? residual, {_SIGNATURE}",
    Implementation(Options, _allocate, _bind, _arrange),
    save=_save,
    backward=backward_rule(_by_kernel, _portable),
    portable=_portable,
)
gradient = Operator(
    f"batch_norm_grad(Tensor input, Tensor grad, {_SIGNATURE}",
    Implementation(Options, _allocate_gradients, _bind_gradients, _arrange),
)
