"""Running statistics that keep up with an adder layer, and need no stored state beyond torch's.

A step moves an adder layer's outputs by far more than a convolution's, so torch's average of some ten
batches describes weights that are long gone. Two things close the gap:

- The raw form's offset, `-sum(abs(w))`, is known exactly. An optimizer step adds its change to the means.
- For the rest, the momentum rises as far as the batch's sampling noise allows.
"""

import functools
import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from adderops.backends.ghost_interface import Running, Tracking
from adderops.ops.dispatch import operators_allowed

# How many samples of a batch estimate its noise. All would cost another pass over the maps.
_SAMPLED = 8
# A kernel takes about this many pixels of each, which adds 1/256 of the variance to the samples' scatter.
_SAMPLED_PIXELS = 256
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


class Tracked(NamedTuple):
    """A norm's buffers in a training call."""

    mean: Tensor
    var: Tensor
    count: Tensor | None  # type: ignore[assignment]
    momentum: Any  # None for the average of all batches
    offsets: Offsets | None  # None unless the norm's input comes from an adder layer


class Batch(NamedTuple):
    input: Tensor
    mean: Tensor
    var: Tensor  # biased
    size: Any  # how many values each of those describes


def update(tracked: Tracked, batch: Batch) -> None:
    """As torch does, unless an adder layer is learning. Never waits for a GPU.

    So `update_bn`, which takes no gradients, gets its exact average, and a momentum of 0 freezes a norm.
    """
    count, momentum = tracked.count, tracked.momentum
    if count is not None:
        count.add_(1)
    if not batch.input.numel():
        return
    if momentum is None:
        momentum = 0.0 if count is None else count.to(batch.mean.dtype).reciprocal()
    if _learns(tracked, batch.input, momentum):
        momentum = _gain(batch, _register(tracked.mean, tracked.offsets)).clamp(min=momentum)
    unbiased = batch.var * (batch.size / (batch.size - 1))
    for running, value in ((tracked.mean, batch.mean), (tracked.var, unbiased)):
        # Torch's kernel counts no change either, so a graph from a pass in eval mode stays usable.
        running = running if torch.compiler.is_compiling() or torch.jit.is_tracing() else running.data
        if running.dtype == value.dtype:
            running.lerp_(value, momentum)
        else:
            running.copy_(running.to(value.dtype).lerp(value, momentum))


def for_kernel(tracked: Tracked | None, input: Tensor) -> Running | None:
    """What makes the norm's own kernel do the `update`, unless no kernel can."""
    if tracked is None or not isinstance(momentum := tracked.momentum, float | int):
        return None
    if not _learns(tracked, input, momentum):
        return Running(*tracked[:3], Tracking(momentum))
    if input.shape[0] == 1:
        return None
    _follow(tracked.mean, *tracked.offsets or ())
    return Running(*tracked[:3], _catching_up(input.shape, momentum))


@functools.lru_cache(maxsize=4096)
def _catching_up(shape: tuple[int, ...], momentum: float) -> Tracking:
    samples = min(shape[0], _SAMPLED)
    step = math.prod(shape[2:]) // _SAMPLED_PIXELS
    step += 1 - step % 2  # odd, so that it does not stay in one column
    return Tracking(momentum, samples, step, _noise_per_scatter(samples, shape[0]), _DRIFT**2)


def _learns(tracked: Tracked, input: Tensor, momentum: Any) -> bool:
    return (
        tracked.offsets is not None
        and input.requires_grad
        and (isinstance(momentum, Tensor) or momentum != 0)
    )


def _gain(batch: Batch, running_mean: Tensor) -> Tensor:
    """A Kalman gain, `drift / (drift + noise)`, of variances that are summed over the channels.

    The drift is the usual one, plus as much of the squared distance to the batch as noise cannot explain.
    """
    input, variance = batch.input, batch.var.sum()
    noise = variance
    if input.shape[0] > 1:
        samples = input.detach()[:_SAMPLED]
        if input.dim() > 2:  # samples are independent, and their pixels are not
            samples = samples.mean(tuple(range(2, input.dim())), dtype=variance.dtype)
        noise = (samples - batch.mean).square().sum() * _noise_per_scatter(samples.shape[0], input.shape[0])
    drift = ((batch.mean - running_mean).square().sum() - noise).clamp(min=0) + _DRIFT**2 * variance
    return (drift / (drift + noise)).nan_to_num()


def _noise_per_scatter(samples: int, batch_size: int) -> float:
    """From the squared distances of some samples to the batch's mean, to the variance of that mean."""
    return _MARGIN / samples / (batch_size - 1)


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


class Moves(NamedTuple):
    """What `after_step` needs."""

    weights: list[Tensor]
    magnitudes: Sequence[Tensor]  # `abs(w)` before the step
    means: list[Iterable[Tensor]]


@torch.no_grad()
def before_step(pairs: Iterable[tuple[Tensor, Tensor]]) -> Moves | None:
    """Each pair is a layer's weight, and the parameter that is stepped for it."""
    weights, means = [], []
    for weight, stepped in pairs if _followers else ():
        places = _followers.get(weight.untyped_storage()) if weight.dim() > 1 and _is_real(weight) else None
        if places and (own := places.pop(weight.storage_offset(), None)):
            weights.append(stepped)
            means.append(own.values())
    return Moves(weights, torch._foreach_abs(weights), list(means)) if weights else None


@torch.no_grad()
def after_step(moves: Moves) -> None:
    torch._foreach_sub_(list(moves.magnitudes), torch._foreach_abs(moves.weights))
    means, shifts = [], []
    for changes, own in zip(moves.magnitudes, moves.means, strict=True):
        shift = changes.sum(tuple(range(1, changes.dim())))
        for mean in own:
            means.append(mean.data)
            shifts.append(shift if shift.device == mean.device else shift.to(mean.device))
    torch._foreach_add_(means, shifts)
