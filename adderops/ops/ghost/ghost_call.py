"""The implementations of the Ghost operator and of its gradient: checks, results and the way to a kernel.

Both take the same tensors: the input, the weight, the residual or the output's gradient, and then the weight,
bias, mean and variance of the first norm and of the second.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adderops import backends
from adderops.backends.batch_norm_interface import Norm, Running
from adderops.backends.ghost_interface import KERNEL_SIZES, STRIDES, UNTRACKED, GhostGeometry, GhostGradients
from adderops.backends.interface import PRECISION
from adderops.ops import layout
from adderops.ops.arguments import check_activation, check_tensor
from adderops.ops.norm.batch_norm import check_maps, check_norm, new_gradients, new_statistics
from adderops.ops.prepared import Implementation, Launch, Tensors


class Options(NamedTuple):
    eps1: float
    batch1: bool
    eps2: float
    batch2: bool
    channels: int  # of the output
    stride: int
    keep: bool  # whether the output starts with the primary half
    activation: str
    backend: str | None


def norms_of(vectors: Tensors, options: Options) -> tuple[Norm, Norm]:
    weight1, bias1, mean1, var1, weight2, bias2, mean2, var2 = vectors
    return (
        Norm(weight1, bias1, mean1, var1, options.eps1, options.batch1),
        Norm(weight2, bias2, mean2, var2, options.eps2, options.batch2),
    )


def with_statistics(vectors: Tensors, measured: Tensors, options: Options) -> Tensors:
    """The norms' tensors, with the `measured` mean and variance for each norm that takes the batch's."""
    weight1, bias1, mean1, var1, weight2, bias2, mean2, var2 = vectors
    if options.batch1:
        mean1, var1, _, _ = measured
    if options.batch2:
        _, _, mean2, var2 = measured
    return weight1, bias1, mean1, var1, weight2, bias2, mean2, var2


def geometry_of(input: Tensor, options: Options) -> GhostGeometry:
    channels_last = layout.memory_format(input) == torch.channels_last
    return GhostGeometry(options.stride, options.keep, options.activation, channels_last)


def kernels_for(maps: Tensor, options: Options) -> Any:
    return backends.kernels(backends.select(options.backend, maps.device, maps.dtype), "ghost")


def check(tensors: Tensors, options: Options) -> tuple[int, ...]:
    """Returns the output's shape."""
    input, weight, other, *vectors = tensors
    check_maps(input)
    check_activation(options.activation)
    shape = _output_shape(input.shape, None if weight is None else weight.shape, options)
    if weight is not None:
        check_tensor("weight", weight, weight.shape, PRECISION[input.dtype], input.device)
    check_tensor("residual or gradient", other, shape, input.dtype, input.device)
    for norm, channels in zip(norms_of(vectors, options), _channels(tensors, options), strict=True):
        check_norm(norm, channels, shape, input)
    return shape


def _channels(tensors: Tensors, options: Options) -> tuple[int, int]:
    """Of the two norms."""
    input, weight, *_ = tensors
    return input.shape[1] if options.keep else 0, 0 if weight is None else weight.shape[0]


def _output_shape(input: Sequence[int], weight: Sequence[int] | None, options: Options) -> tuple[int, ...]:
    channels, stride, keep = options.channels, options.stride, options.keep
    if stride not in ((1,) if keep else STRIDES):
        raise ValueError(f"stride must be 1, or 2 without the primary half, got {stride}")
    cheap = 0 if weight is None else weight[0]
    if weight is not None and not (
        len(weight) == 4
        and weight[1] == 1
        and cheap > 0
        and cheap % input[1] == 0
        and all(any(size == known for known in KERNEL_SIZES) for size in weight[2:])
    ):
        raise RuntimeError(
            f"expected a depthwise weight for {input[1]} channels with sizes among {KERNEL_SIZES}, "
            f"got shape {tuple(weight)}"
        )
    if not keep and cheap != input[1]:
        raise RuntimeError("without the primary half, the weight needs one filter for each input channel")
    most = input[1] + cheap if keep else cheap
    if not input[1] <= channels <= most:
        raise RuntimeError(f"channels must lie between {input[1]} and {most}, got {channels}")
    return input[0], channels, (input[2] - 1) // stride + 1, (input[3] - 1) // stride + 1


def _allocate(tensors: Tensors, options: Options) -> Tensors:
    """The output, and the mean and variance of each norm that measures the batch."""
    input, _, _, *vectors = tensors
    results = [layout.new_maps(input, check(tensors, options), layout.memory_format(input))]
    for norm, channels in zip(norms_of(vectors, options), _channels(tensors, options), strict=True):
        results += new_statistics(norm, channels, input)
    return results


def _allocate_gradients(tensors: Tensors, options: Options) -> Tensors:
    """The fields of `GhostGradients`."""
    check(tensors, options)
    input, weight, _, *vectors = tensors
    of_weight = None if weight is None else weight.new_empty(weight.shape)
    results = [layout.new_maps(input, input.shape, layout.memory_format(input)), of_weight]
    for norm, channels in zip(norms_of(vectors, options), _channels(tensors, options), strict=True):
        results += new_gradients(norm, channels, input)
    return results


def arrange(tensors: Tensors, _results: Tensors) -> Tensors:
    """The maps in the input's layout, and all else contiguous."""
    input, weight, other, *rest = tensors
    format = layout.memory_format(input)
    input, other = (layout.contiguous(each, format) for each in (input, other))
    return input, layout.contiguous(weight), other, *map(layout.contiguous, rest)


def _bind(tensors: Tensors, _results: Tensors, options: Options) -> Launch:
    kernels, geometry = kernels_for(tensors[0], options), geometry_of(tensors[0], options)

    def launch(*tensors: Any, running: tuple[Running, Running] = UNTRACKED) -> None:
        input, weight, residual, *vectors, out, mean1, var1, mean2, var2 = tensors
        norms = norms_of(with_statistics(vectors, (mean1, var1, mean2, var2), options), options)
        kernels.forward(input, weight, residual, *norms, geometry, out, running)

    return launch


def _bind_gradients(tensors: Tensors, _results: Tensors, options: Options) -> Launch:
    kernels, geometry = kernels_for(tensors[0], options), geometry_of(tensors[0], options)
    results = len(GhostGradients._fields)

    def launch(input: Tensor, weight: Tensor | None, grad: Tensor, *rest: Any) -> None:
        norms, out = norms_of(rest[:-results], options), GhostGradients(*rest[-results:])
        kernels.backward(grad, input, weight, *norms, geometry, out)

    return launch


FORWARD = Implementation(Options, _allocate, _bind, arrange)
GRADIENT = Implementation(Options, _allocate_gradients, _bind_gradients, arrange)
