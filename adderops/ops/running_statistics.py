"""Running statistics that keep up with an adder layer, and need no stored state beyond torch's.

A step moves an adder layer's outputs by far more than a convolution's, so torch's average of some ten
batches describes weights that are long gone. Two things close the gap:

- The raw form's offset, `-sum(abs(w))`, is known exactly. An optimizer step adds its change to the means.
- For the rest, the momentum rises as far as the batch's sampling noise allows.
"""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from adderops.ops.dispatch import operators_allowed

# How many samples of a batch estimate its noise. All would cost another pass over the maps.
_SAMPLED = 16
# The drift to expect in a step, in deviations, and a margin for the error of the noise's estimate. Both are
# fitted to SGD at the paper's rate, with batches of 8 to 128.
_DRIFT, _MARGIN = 0.15, 2
# For a loop that makes new buffers and takes no torch.optim step. A DenseNet's layer has up to 50.
_MAX_FOLLOWERS = 256

# The running means that await a weight's next step: by its storage, its place there, and their address.
# A weak reference to the weight itself would stop `torch.utils.swap_tensors`.
_followers: weakref.WeakKeyDictionary[Any, dict[Any, dict[int, Tensor]]] = weakref.WeakKeyDictionary()


class Offsets(NamedTuple):
    """The weights whose raw offsets a tensor holds, and the channel at which each one's filters start."""

    weights: tuple[Tensor, ...] = ()
    starts: tuple[int, ...] = ()

    @staticmethod
    def of(weights: Sequence[Tensor]) -> "Offsets":
        return Offsets(tuple(weights), (0,) * len(weights))


class Batch(NamedTuple):
    input: Tensor
    offsets: Offsets | None  # None unless the input comes from an adder layer
    mean: Tensor
    var: Tensor  # biased
    size: Any  # how many values each of those describes


def update(running_mean: Tensor, running_var: Tensor, batch: Batch, momentum: Any) -> None:
    """As torch does, unless an adder layer is learning. Never waits for a GPU.

    So `update_bn`, which takes no gradients, gets its exact average, and a momentum of 0 freezes a norm.
    """
    learns = batch.offsets is not None and batch.input.requires_grad
    if learns and (isinstance(momentum, Tensor) or momentum != 0):
        momentum = _gain(batch, _register(running_mean, batch.offsets)).clamp(min=momentum)
    unbiased = batch.var * (batch.size / (batch.size - 1))
    for running, value in ((running_mean, batch.mean), (running_var, unbiased)):
        # Torch's kernel counts no change either, so a graph from a pass in eval mode stays usable.
        running = running if torch.compiler.is_compiling() or torch.jit.is_tracing() else running.data
        if running.dtype == value.dtype:
            running.lerp_(value, momentum)
        else:
            running.copy_(running.to(value.dtype).lerp(value, momentum))


def _gain(batch: Batch, running_mean: Tensor) -> Tensor:
    """A Kalman gain, `drift / (drift + noise)`, of variances that are summed over the channels.

    The drift is the usual one, plus as much of the squared distance to the batch as noise cannot explain.
    """
    input, variance = batch.input, batch.var.sum()
    noise = variance
    if input.shape[0] > 1:  # samples are independent, and their pixels are not
        samples = input.detach()[:_SAMPLED].to(variance.dtype)
        samples = samples.mean(tuple(range(2, input.dim()))) if input.dim() > 2 else samples
        noise = samples.var(0).sum() * (_MARGIN / input.shape[0])
    distance = batch.mean - running_mean
    uncertainty = torch.maximum(distance.dot(distance), noise).add(variance, alpha=_DRIFT**2)
    return 1 - (noise / uncertainty).nan_to_num()


def _register(running_mean: Tensor, offsets: Any) -> Tensor:
    """Makes the running mean follow the next step of each weight, and returns it."""
    if offsets.weights and torch.compiler.is_compiling():
        return _follow_in_graph(running_mean, [each.detach() for each in offsets.weights], offsets.starts)
    _follow(running_mean, *offsets)
    return running_mean


def _follow(running_mean: Tensor, weights: Sequence[Tensor], starts: Sequence[int]) -> None:
    for weight, start in zip(weights, starts, strict=True):
        filters, channels = weight.shape[0], running_mean.shape[0]
        if (
            start + filters <= channels
            and _is_real(weight)
            and _is_real(running_mean)
            and operators_allowed()
        ):
            part = running_mean if filters == channels else running_mean[start : start + filters]
            places = _followers.setdefault(weight.untyped_storage(), {})
            means = places.setdefault(weight.storage_offset(), {})
            means[part.data_ptr()] = part
            if len(means) > _MAX_FOLLOWERS:
                del means[next(iter(means))]


@torch.library.custom_op("adderops::follow", mutates_args=())
def _follow_in_graph(running_mean: Tensor, weights: Sequence[Tensor], starts: Sequence[int]) -> Tensor:
    """A graph sees real tensors only inside an operator. Using the result keeps the call in the graph."""
    _follow(running_mean, weights, starts)
    return running_mean.clone()


_follow_in_graph.register_fake(lambda running_mean, *_: torch.empty_like(running_mean))


def _is_real(tensor: Tensor) -> bool:
    """Not so a sharded or fake tensor."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided


class Move(NamedTuple):
    stepped: Tensor
    magnitudes: Tensor  # each filter's `sum(abs(w))` before the step
    means: Iterable[Tensor]


def before_step(weights: Iterable[tuple[Tensor, Tensor]]) -> list[Move]:
    """What `after_step` needs. Each pair is a layer's weight, and the parameter that is stepped for it."""
    moves = []
    for weight, stepped in weights if _followers else ():
        places = _followers.get(weight.untyped_storage()) if weight.dim() > 1 and _is_real(weight) else None
        if places and (means := places.pop(weight.storage_offset(), None)):
            moves.append(Move(stepped, _magnitudes(stepped), means.values()))
    return moves


def after_step(moves: Iterable[Move]) -> None:
    for weight, before, means in moves:
        change = before - _magnitudes(weight)
        for mean in means:
            mean.data.add_(change.to(mean.device))


def _magnitudes(weight: Tensor) -> Tensor:
    wide = torch.promote_types(weight.dtype, torch.float32)
    return weight.detach().abs().sum(tuple(range(1, weight.dim())), dtype=wide)
