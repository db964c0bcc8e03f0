"""Products of maps with a second tensor that only the CPU backend has kernels for. Others get the formula."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from adderops import backends
from adderops.ops import layout
from adderops.ops.dispatch import Operator

DTYPES = (torch.float32, torch.float64)

Options = tuple[Any, ...]


def bilinear(
    schema: str,
    *,
    formula: Callable[[Sequence[Tensor], Options], Tensor],
    shape: Callable[[Any, Any, Options], Sequence[int] | None],
    backward: Callable[..., tuple[Tensor | None, ...]],
    flops: Callable[..., int],
    reduces: bool,
) -> Operator:
    """An operator whose last option is the backend, and whose kernel in cpu/pointwise.py has its name.

    Args:
        shape: the result's, from those of the operands, or None if they do not fit.
        reduces: whether it takes two maps to a small tensor, or else maps and a small tensor to maps.
    """
    name = schema.partition("(")[0]

    def compute(tracing: bool, tensors: Sequence[Tensor], options: Options) -> Tensor:
        maps, other = tensors
        dtype, device = maps.dtype, maps.device
        size = shape(maps.shape, other.shape, options) if maps.dim() == other.dim() == 4 else None
        if size is None or dtype != other.dtype or dtype not in DTYPES or device != other.device:
            raise RuntimeError(
                f"{name} cannot combine an input of {dtype} and shape {tuple(maps.shape)} on {device} "
                f"with {other.dtype} of shape {tuple(other.shape)} on {other.device}"
            )
        own, plain = layout.memory_format(maps), torch.contiguous_format
        is_weight = reduces and size[2] == size[3] == 1  # either layout is the same memory
        result = torch.empty(size, dtype=dtype, device=device, memory_format=plain if is_weight else own)
        if tracing:
            return result
        if not (maps.numel() and other.numel()) or backends.select(options[-1], device, dtype) != "cpu":
            return result.copy_(formula(tensors, options))
        maps, other = maps.contiguous(memory_format=own), other.contiguous(memory_format=own)
        getattr(backends.kernels("cpu", "pointwise"), name)(maps, other, *options[:-1], own != plain, result)
        return result

    def tangent(tensors: Sequence[Tensor], tangents: Sequence[Any], options: Options) -> Any:
        pairs = (tangents[0], tensors[1]), (tensors[0], tangents[1])
        return sum(formula(pair, options) for pair in pairs if pair[0] is not None and pair[1] is not None)

    def vmap(size: int, dims: Sequence[int | None], tensors: Sequence[Tensor], options: Options) -> Tensor:
        return torch.vmap(lambda *pair: formula(pair, options), tuple(dims))(*tensors)

    return Operator(
        schema,
        compute=compute,
        backward=backward,
        saved=2,
        tangent=tangent,
        vmap=vmap,
        flops=flops,
        portable=formula,
    )
