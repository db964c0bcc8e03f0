"""Memory layouts: kernels see only contiguous and channels-last tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from adderops.backends.interface import Strided


def is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether channels are innermost, in a dense tensor or a slice of one."""
    _, channels, height, width = shape
    return 0 < strides[1] * channels <= strides[3] <= strides[2] and channels * height * width > 1


def memory_format(tensor: Tensor) -> torch.memory_format:
    return torch.channels_last if is_channels_last(tensor.shape, tensor.stride()) else torch.contiguous_format


def is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)


def dense(tensor: Tensor) -> Tensor:
    """The tensor itself, or a copy in the nearer of the two layouts."""
    if is_dense(tensor):
        return tensor
    return tensor.contiguous(
        memory_format=memory_format(tensor) if tensor.dim() == 4 else torch.contiguous_format
    )


def reread(tensor: Tensor, source: Strided, target: Strided) -> Tensor:
    """What `as_strided(*target)` would give if the tensor were dense and laid out as `source`."""
    if source == target:
        return tensor
    order = _outermost_first(target)
    stored = tensor.permute(_outermost_first(source)).reshape([target[0][axis] for axis in order])
    return stored.permute([order.index(axis) for axis in range(len(order))])


def _outermost_first(layout: Strided) -> list[int]:
    return sorted(range(len(layout[1])), key=lambda axis: -layout[1][axis])
