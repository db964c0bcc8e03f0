"""Running statistics that keep up with an adder layer, and need no stored state beyond torch's.

A step moves an adder layer's outputs by far more than a convolution's, so torch's average of some ten
batches describes weights that are long gone. Two things close the gap:

- The raw form's offset, `-sum(abs(w))`, is known exactly. Each step adds its change, in following.py.
- For the rest, the momentum rises as far as the batch's sampling noise allows.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adderops import backends
from adderops.backends.batch_norm_interface import Running, Tracking
from adderops.ops.dispatch import is_plain, operators_allowed
from adderops.ops.norm import following
from adderops.ops.norm.offsets import Offsets, flattened, unflattened
from adderops.ops.prepared import Spec, Tensors, prepare, spec_of
from adderops.ops.registration import Operator, define

# How many samples of a batch estimate its noise. All would cost another pass over the maps.
_SAMPLED = 8
# A kernel takes about this many pixels of each, which adds 1/256 of the variance to the samples' scatter.
_SAMPLED_PIXELS = 256
# The drift to expect in a step, in deviations, and a margin for the error of the noise's estimate. Both are
# fitted to SGD at the paper's rate, with batches of 8 to 128.
_DRIFT, _MARGIN = 0.15, 2

_UNTRACKED = Running()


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


def run_and_update(
    operator: Operator, tensors: Tensors, options: Any, norms: Sequence[Tracked | None]
) -> Tensor:
    """The output of the batch norm or the Ghost operator, whose further results are each norm's statistics.

    The operator's kernel updates the buffers of the `norms` where it can, which saves a GPU many launches.
    """
    input, pending = tensors[0], list(norms)
    buffers = [each for norm in norms if norm is not None for each in (norm.mean, norm.var, norm.count)]
    if buffers and is_plain((*tensors, *buffers)):
        kernels = backends.kernels(backends.select(options.backend, input.device, input.dtype), operator.name)
        call, running = prepare(operator.implementation, tensors, options), [_UNTRACKED] * len(norms)
        if input.dtype in kernels.TRACKED and input.shape[0]:
            for index, (norm, spec) in enumerate(zip(norms, call.results[1::2], strict=True)):
                if norm is not None and _suits_kernel(norm, spec) and (found := _for_kernel(norm, input)):
                    running[index], pending[index] = found, None
        output, *statistics = operator.run_prepared(call, tensors, running=tuple(running))
        following.settle()
    else:
        output, *statistics = operator(tensors, options)
    for index, norm in enumerate(pending):
        if norm is not None:
            mean, var = statistics[2 * index], statistics[2 * index + 1]
            update(norm, Batch(input, mean, var, output.numel() // output.shape[1]))
    return output


def _suits_kernel(tracked: Tracked, statistic: Spec | None) -> bool:
    """Whether the buffers are like the batch's statistics, and the count is an int64 scalar beside them."""
    count = tracked.count
    return spec_of(tracked.mean) == spec_of(tracked.var) == statistic and (
        count is None or spec_of(count) == ((), (), torch.int64, tracked.mean.device)
    )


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
    buffers = tracked.mean, tracked.var
    values = batch.mean, batch.var * (batch.size / (batch.size - 1))
    if not _learns(tracked, batch.input, momentum):
        _move(buffers, values, momentum)
    elif not (tracked.offsets and operators_allowed()):
        _move(buffers, values, _gain(_scatter(batch), batch.mean - tracked.mean, momentum))
    elif torch.compiler.is_compiling():
        scatter = _scatter(batch)
        least = (momentum, 0.0) if isinstance(momentum, Tensor) else (None, momentum)
        ends = _follow_in_graph(buffers, values, scatter, *least, *flattened(tracked.offsets))
        moved = ends[:2].lerp(ends[2:], _gain(scatter, ends[2] - ends[0], momentum))
        for index, buffer in enumerate(buffers):
            buffer.copy_(moved[index])
    else:
        own, adapts = _follow(*buffers, tracked.offsets, momentum)
        _move(own, values, _gain(_scatter(batch), batch.mean - own[0], momentum) if adapts else momentum)
        following.settle()


def _move(buffers: Sequence[Tensor], values: Sequence[Tensor], gain: Any) -> None:
    is_eager = not torch.compiler.is_compiling() and operators_allowed()
    for running, value in zip(buffers, values, strict=True):
        # Torch's kernel counts no change either, so a graph from a pass in eval mode stays usable.
        running = running.data if is_eager else running
        if is_eager and running.dtype == value.dtype:
            running.lerp_(value, gain)
        else:  # vmap has no rule for `lerp_`
            running.copy_(running.to(value.dtype).lerp(value, gain))


def _for_kernel(tracked: Tracked, input: Tensor) -> Running | None:
    """What makes the norm's own kernel do the `update`, unless no kernel can. `following.settle` ends it."""
    if not isinstance(momentum := tracked.momentum, (float, int)):
        return None
    if not _learns(tracked, input, momentum):
        return Running(tracked.mean, tracked.var, tracked.count, Tracking(momentum))
    shape = input.shape
    if shape[0] == 1:
        return None
    (mean, var), adapts = _follow(tracked.mean, tracked.var, tracked.offsets or (), momentum)
    return Running(mean, var, tracked.count, _catching_up(shape, momentum) if adapts else Tracking(momentum))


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


def _gain(scatter: Sequence[Tensor], distance: Tensor, momentum: Any) -> Tensor:
    """A Kalman gain, `drift / (drift + noise)`, and the momentum at least.

    The drift is the usual one, plus as much of the squared distance to the batch as noise cannot explain.
    """
    variance, noise = scatter
    drift = (distance.square().sum() - noise).clamp(min=0) + _DRIFT**2 * variance
    return (drift / (drift + noise)).nan_to_num().clamp(min=momentum)


def _scatter(batch: Batch) -> tuple[Tensor, Tensor]:
    """The variance of the batch and that of its mean, both summed over the channels."""
    input, variance = batch.input, batch.var.sum()
    noise = variance
    if input.shape[0] > 1:
        samples = input.detach()[:_SAMPLED]
        if input.dim() > 2:  # samples are independent, and their pixels are not
            samples = samples.mean(tuple(range(2, input.dim())), dtype=variance.dtype)
        noise = (samples - batch.mean).square().sum() * _noise_per_scatter(samples.shape[0], input.shape[0])
    return variance, noise


def _noise_per_scatter(samples: int, batch_size: int) -> float:
    """From the squared distances of some samples to the batch's mean, to the variance of that mean."""
    return _MARGIN / samples / (batch_size - 1)


def _follow(mean: Tensor, var: Tensor, offsets: Offsets, momentum: Any) -> tuple[Sequence[Tensor], bool]:
    """The statistics that this call moves, and whether by more than the momentum.

    A cumulative average starts with a momentum of 1, which is all that `F.batch_norm` sees of it.
    """
    call = following.follow(mean, var, offsets, bool(momentum == 1)) if offsets else None
    if call is None:
        return (mean, var), True
    turns, turn = call
    if turns.rows is None:
        return (mean, var), not turns.averaging
    following.defer(functools.partial(turns.merge, mean, var))
    return turns.rows[:, turn].unbind(), True


def _follow_at_run_time(
    buffers: Sequence[Tensor],
    values: Sequence[Tensor],
    scatter: Sequence[Tensor],
    share_of_all: Tensor | None,
    momentum: Any,
    tensors: Sequence[Tensor],
    numbers: Sequence[float],
) -> Tensor:
    """The mean and variance that the graph is to move from, and those that it is to move towards.

    They are the same where the update is not the usual one, and so is done here.
    """
    following.settle()
    momentum = momentum if share_of_all is None else share_of_all
    own, adapts = _follow(buffers[0], buffers[1], unflattened(tensors, numbers), momentum)
    if own[0] is not buffers[0] or not adapts:
        _move(own, values, _gain(scatter, values[0] - own[0], momentum) if adapts else momentum)
        following.settle()
        return torch.stack([*buffers, *buffers]).to(values[0].dtype)
    return torch.stack([*buffers, *values]).to(values[0].dtype)


# A graph sees real tensors only inside an operator. Using the result keeps the call in the graph.
_follow_in_graph = define(
    "follow(Tensor[] buffers, Tensor[] values, Tensor[] scatter, Tensor? share_of_all, Scalar momentum, "
    "Tensor[] tensors, float[] numbers) -> Tensor",
    _follow_at_run_time,
    fake=lambda _, values, *rest: values[0].new_empty(4, values[0].shape[0]),
    tags=(torch.Tag.cudagraph_unsafe,),  # a replay would skip it
)
