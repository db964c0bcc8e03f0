"""Torch's private names that a documented feature needs. Each is looked up only when it is used."""

from collections.abc import Callable

import torch
from torch import Tensor


def lazy_clone(tensor: Tensor) -> Tensor:
    """A copy-on-write clone, with which a fused model notices writes to its weights."""
    return torch._lazy_clone(tensor)


def storage_address() -> Callable[[Tensor], int]:
    """Unlike `data_ptr`, this does not count as a write to a copy-on-write tensor."""
    return torch._C._data_address  # type: ignore[attr-defined]
