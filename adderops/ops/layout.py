"""Memory layouts: kernels see only contiguous and channels-last tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor


def is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether channels are innermost, in a dense tensor or a slice of one."""
    _, channels, height, width = shape
    return 0 < strides[1] * channels <= strides[3] <= strides[2] and channels * height * width > 1


def memory_format(tensor: Tensor) -> torch.memory_format:
    return torch.channels_last if is_channels_last(tensor.shape, tensor.stride()) else torch.contiguous_format


def dense(tensor: Tensor) -> Tensor:
    """The tensor itself, or a copy in the nearer of the two layouts."""
    if tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last):
        return tensor
    return tensor.contiguous(memory_format=memory_format(tensor))
