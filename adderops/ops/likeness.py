"""Quick ways to recognise and to allocate tensors like known ones. Both are what compiled code uses."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards, _empty_strided_cpu  # type: ignore[attr-defined]


def matcher(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Tests as many tensors: type, dispatch keys with the thread's, dtype, device, shape and strides."""
    sizes: Any = [list(each.shape) for each in tensors]
    strides: Any = [list(each.stride()) for each in tensors]
    return TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def allocator(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    if device.type == "cpu":  # in half the time
        return functools.partial(_empty_strided_cpu, tuple(shape), strides, dtype)
    return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
