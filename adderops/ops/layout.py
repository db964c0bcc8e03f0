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


def is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)


def dense(tensor: Tensor) -> Tensor:
    """The tensor itself, or a copy in the nearer of the two layouts."""
    if is_dense(tensor):
        return tensor
    return tensor.contiguous(
        memory_format=memory_format(tensor) if tensor.dim() == 4 else torch.contiguous_format
    )


def contiguous(tensor: Tensor | None, format: torch.memory_format = torch.contiguous_format) -> Tensor | None:
    return None if tensor is None else tensor.contiguous(memory_format=format)


def empty_like_dense(maps: Tensor) -> Tensor:
    """`torch.empty_like(dense(maps))`, without the copy."""
    own = torch.preserve_format if is_dense(maps) else memory_format(maps)
    return torch.empty_like(maps, memory_format=own)


def new_maps(
    like: Tensor, shape: Sequence[int], format: torch.memory_format, dtype: torch.dtype | None = None
) -> Tensor:
    """Empty maps on the device of `like` and, by default, of its dtype."""
    _, channels, height, width = shape
    inner = (1, width * channels, channels) if format == torch.channels_last else (height * width, width, 1)
    return like.new_empty_strided(shape, (channels * height * width, *inner), dtype=dtype)


def with_strides_of(tensor: Tensor | None, target: Tensor) -> Tensor | None:
    """The tensor itself, or a copy that is laid out as `target`."""
    if tensor is None or tensor.stride() == target.stride():
        return tensor
    return torch.empty_like(target, dtype=tensor.dtype).copy_(tensor)
