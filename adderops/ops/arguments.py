"""The arguments that layers and functions share, from the forms users write to the one operators take."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from adderops.backends.ghost_interface import ACTIVATIONS

Size = int | Sequence[int]


def per_axis(name: str, value: Any, axes: int = 2) -> tuple[int, ...]:
    """One integer for each of one or two spatial axes, from a single one or a sequence."""
    if type(value) is int:
        return (value,) * axes
    if type(value) is tuple and len(value) == axes and type(value[0]) is int and type(value[-1]) is int:
        return value
    try:
        values = (
            tuple(map(operator.index, value)) if isinstance(value, Iterable) else (operator.index(value),)
        )
    except TypeError:
        raise TypeError(f"{name} must be an integer or a sequence of integers, got {value!r}") from None
    if len(values) not in (1, axes):
        raise ValueError(f"{name} must be one integer, or one for each of {axes} axes, got {value!r}")
    return values if len(values) == axes else values * axes


def integer(name: str, value: Any) -> int:
    try:
        return value if type(value) is int else operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None


def padding_per_side(
    padding: str | Size, kernel_size: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> tuple[int, ...]:
    """The padding before each axis, then the padding after each."""
    if not isinstance(padding, str):
        return per_axis("padding", padding, len(stride)) * 2
    if padding == "valid":
        return (0, 0) * len(stride)
    if padding != "same":
        raise ValueError(f"padding must be integers, 'same' or 'valid', got {padding!r}")
    if any(step != 1 for step in stride):
        raise ValueError(f"padding='same' needs a stride of 1, got {tuple(stride)}")
    totals = [(size - 1) * step for size, step in zip(kernel_size, dilation, strict=True)]
    return (*[total // 2 for total in totals], *[total - total // 2 for total in totals])


def window_of(
    kernel_size: Sequence[int], stride: Size, padding: str | Size, dilation: Size
) -> tuple[tuple[int, ...], ...]:
    """The kernel, stride, padding on each side and dilation of a layer along up to two axes, as 2-D ones."""
    axes = len(kernel_size)
    ones, zeros = (1,) * (2 - axes), (0,) * (2 - axes)
    if not axes:
        return ones, ones, zeros * 2, ones
    stride, dilation = per_axis("stride", stride, axes), per_axis("dilation", dilation, axes)
    sides = padding_per_side(padding, kernel_size, stride, dilation)
    return (
        (*ones, *kernel_size),
        (*ones, *stride),
        (*zeros, *sides[:axes], *zeros, *sides[axes:]),
        (*ones, *dilation),
    )


def sign_gradients(input_grad: str, weight_grad: str) -> tuple[bool, bool]:
    """Whether the input's and the weight's gradient take the sign form."""
    if input_grad not in ("hardtanh", "sign"):
        raise ValueError(f"input_grad must be 'hardtanh' or 'sign', got {input_grad!r}")
    if weight_grad not in ("full", "sign"):
        raise ValueError(f"weight_grad must be 'full' or 'sign', got {weight_grad!r}")
    return input_grad == "sign", weight_grad == "sign"


def check_activation(name: str) -> None:
    if name not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}, got {name!r}")


def check_tensor(
    name: str, tensor: Tensor | None, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> None:
    """An absent tensor passes."""
    if tensor is not None and (tensor.shape != shape or tensor.dtype != dtype or tensor.device != device):
        raise RuntimeError(
            f"expected a {name} of shape {tuple(shape)} and {dtype} on {device}, "
            f"got {tuple(tensor.shape)} and {tensor.dtype} on {tensor.device}"
        )
