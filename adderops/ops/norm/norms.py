"""torch's norms for an adder layer's output, which lies far from zero and keeps moving.

On the CPU, torch's batch and group norms sum channels-last and (N, C) input in plain float32, so their error
grows with the offset and the size. Its instance and layer norms work on a contiguous copy, and are accurate.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from adderops.backends.batch_norm_interface import Norm
from adderops.backends.interface import PRECISION
from adderops.ops import layout
from adderops.ops.dispatch import is_tracing_for_export
from adderops.ops.norm import batch_norm
from adderops.ops.norm.offsets import Offsets
from adderops.ops.norm.running_statistics import Batch, Tracked, update

NAMES = ("batch_norm", "group_norm", "instance_norm", "batch_norm_gather_stats_with_counts")


class Arguments(NamedTuple):
    """Those of `torch.batch_norm` and `torch.instance_norm` after the input. F's functions reorder them."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5
    cudnn_enabled: bool = True


_FUNCTIONAL_ORDER = "running_mean", "running_var", "weight", "bias", *Arguments._fields[4:]


def call(
    name: str, func: Callable[..., Any], offsets: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """`func(*args, **kwargs)`, for a function, or its aten operator, with a name in `NAMES`."""
    input, *rest = args
    if name == "group_norm":
        return _group_norm(input, lambda input: func(input, *rest, **kwargs))
    if name == "batch_norm_gather_stats_with_counts":
        return _gather_statistics(func, offsets, *args)
    if func is F.batch_norm and kwargs.get("training") is False:  # every call in eval mode
        return func(*args, **kwargs)
    keywords = kwargs
    if "use_input_stats" in kwargs:
        keywords = {"training" if key == "use_input_stats" else key: value for key, value in kwargs.items()}
    if func is F.batch_norm or func is F.instance_norm:
        given = dict(zip(_FUNCTIONAL_ORDER, rest, strict=False))
        norm = Arguments(**{"training": func is F.instance_norm, **given, **keywords})
    else:
        norm = Arguments(*rest, **keywords)
    fits = norm.running_mean is None or norm.running_mean.shape == input.shape[1:2]
    if not (norm.training and input.numel() and fits and norm.eps > 0):  # nothing to measure, or an error
        return func(*args, **kwargs)
    tracked = None
    if norm.running_mean is not None and norm.running_var is not None:
        tracked = Tracked(norm.running_mean, norm.running_var, None, norm.momentum, offsets)
    if name == "batch_norm":
        return _batch_norm(input, tracked, norm)
    return func(*args, **kwargs) if tracked is None else _instance_norm(input, tracked, norm)


def as_maps(input: Tensor) -> Tensor:
    if input.dim() == 2:  # channels-last, to vectorise over features
        return input.unsqueeze(1).unsqueeze(1).permute(0, 3, 1, 2)
    return input if input.dim() == 4 else input.contiguous().flatten(2).unsqueeze(2)


def _batch_norm(input: Tensor, tracked: Tracked | None, norm: Arguments) -> Tensor:
    maps, wide = as_maps(input), PRECISION[input.dtype]
    weight, bias = [
        each if each is None or each.dtype.itemsize > 2 else each.to(wide)
        for each in (norm.weight, norm.bias)
    ]
    if not is_tracing_for_export():
        output = batch_norm.call(maps, Norm(weight, bias, eps=norm.eps, batch=True), tracked)
    else:  # a shift changes neither the result nor its gradient
        var, mean = torch.var_mean(maps.detach().to(wide), (0, 2, 3), correction=0)
        shifted = maps - mean[:, None, None]
        output = F.batch_norm(shifted, None, None, weight, bias, True, 0, norm.eps).to(input.dtype)
        if tracked is not None:
            update(tracked, Batch(input, mean, var, input.numel() // input.shape[1]))
    return output if input.dim() == 4 else output.reshape(input.shape)


def _instance_norm(input: Tensor, tracked: Tracked, norm: Arguments) -> Tensor:
    output = F.instance_norm(input, None, None, norm.weight, norm.bias, eps=norm.eps)
    maps = input.detach().flatten(2).to(PRECISION[input.dtype])
    var, mean = torch.var_mean(maps, 2, correction=0)
    update(tracked, Batch(input, mean.mean(0), var.mean(0), maps.shape[2]))
    return output


def _group_norm(input: Tensor, torchs: Callable[[Tensor], Tensor]) -> Tensor:
    return torchs(input) if input.is_contiguous() else on_a_copy(input, torchs)


def on_a_copy(input: Tensor, torchs: Callable[[Tensor], Tensor]) -> Tensor:
    """A contiguous one, where torch's group norm needs that."""
    if not input.is_cpu:
        return torchs(input)
    output = torchs(input.clone(memory_format=torch.contiguous_format))
    return output.contiguous(memory_format=layout.memory_format(input)) if input.dim() == 4 else output


def _gather_statistics(func: Callable[..., Any], offsets: Offsets, input: Tensor, *args: Any) -> Any:
    """SyncBatchNorm's step from each process's statistics to those of the whole batch."""
    means, invstds, running_mean, running_var, momentum, eps, counts = args
    mean, invstd = func(input, means, invstds, running_mean, running_var, 0.0, eps, counts)
    if running_mean is not None:
        batch = Batch(input, mean, (invstd**-2 - eps).clamp(min=0), counts.sum(dtype=mean.dtype))
        update(Tracked(running_mean, running_var, None, momentum, offsets), batch)
    return mean, invstd
