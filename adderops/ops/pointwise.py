"""A 1x1 convolution without bias, for the CPU backend, whose kernels suit Ghost modules' few channels.

`pointwise` multiplies the channels by the weight or by its transpose, and `pointwise_weight_grad` sums the
outer products of two maps' channels. Each is bilinear and they are each other's derivatives. Other backends
get torch's own product.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from adderops import backends
from adderops.ops import layout
from adderops.ops.dispatch import Operator

DTYPES = (torch.float32, torch.float64)


def _product(tensors: Sequence[Tensor], options: tuple[Any, ...]) -> Tensor:
    return torch.einsum("nihw,iojk->nohw" if options[0] else "nihw,oijk->nohw", *tensors)


def _outer_products(tensors: Sequence[Tensor], options: tuple[Any, ...]) -> Tensor:
    return torch.einsum("nihw,nohw->oi", *tensors)[:, :, None, None]


def _check(input: Tensor, other: Tensor, fits: bool) -> None:
    if not (fits and input.dtype == other.dtype and input.dtype in DTYPES and input.device == other.device):
        raise RuntimeError(
            f"a 1x1 convolution cannot combine {input.dtype} of shape {tuple(input.shape)} on {input.device} "
            f"with {other.dtype} of shape {tuple(other.shape)} on {other.device}"
        )


def _is_native(backend: str | None, input: Tensor, other: Tensor) -> bool:
    return (
        bool(input.numel() and other.numel()) and backends.select(backend, input.device, input.dtype) == "cpu"
    )


def _forward(tracing: bool, tensors: Sequence[Tensor], options: tuple[Any, ...]) -> Tensor:
    (input, weight), (transposed, backend) = tensors, options
    shape, sizes = input.shape, weight.shape
    _check(input, weight, len(shape) == 4 and sizes[2:] == (1, 1) and sizes[not transposed] == shape[1])
    format = layout.memory_format(input)
    output = torch.empty(
        (shape[0], sizes[transposed], shape[2], shape[3]),
        dtype=input.dtype,
        device=input.device,
        memory_format=format,
    )
    if tracing:
        return output
    if not _is_native(backend, input, weight):
        return output.copy_(_product(tensors, options))
    input, weight = input.contiguous(memory_format=format), weight.contiguous()
    backends.kernels("cpu", "pointwise").forward(
        input, weight, transposed, format == torch.channels_last, output
    )
    return output


def _weight_grad(tracing: bool, tensors: Sequence[Tensor], options: tuple[Any, ...]) -> Tensor:
    input, grad = tensors
    _check(
        input,
        grad,
        input.dim() == 4 and input.shape[2:] == grad.shape[2:] and input.shape[0] == grad.shape[0],
    )
    result = input.new_empty((grad.shape[1], input.shape[1], 1, 1))
    if tracing:
        return result
    if not _is_native(options[0], input, grad):
        return result.copy_(_outer_products(tensors, options))
    format = layout.memory_format(input)
    input, grad = input.contiguous(memory_format=format), grad.contiguous(memory_format=format)
    backends.kernels("cpu", "pointwise").weight_grad(input, grad, format == torch.channels_last, result)
    return result


def _forward_backward(
    grad: Tensor, saved: Sequence[Tensor], options: tuple[Any, ...], needs: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    (input, weight), (transposed, backend) = saved, options
    return (
        pointwise((grad, weight), (not transposed, backend)) if needs[0] else None,
        pointwise_weight_grad((grad, input) if transposed else (input, grad), (backend,))
        if needs[1]
        else None,
    )


def _weight_grad_backward(
    outer: Tensor, saved: Sequence[Tensor], options: tuple[Any, ...], needs: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    input, grad = saved
    return (
        pointwise((grad, outer), (True, *options)) if needs[0] else None,
        pointwise((input, outer), (False, *options)) if needs[1] else None,
    )


def _bilinear(schema: str, formula: Callable[..., Tensor], **rules: Any) -> Operator:
    def tangent(
        tensors: Sequence[Tensor], tangents: Sequence[Tensor | None], options: tuple[Any, ...]
    ) -> Any:
        pairs = (tangents[0], tensors[1]), (tensors[0], tangents[1])
        return sum(formula(pair, options) for pair in pairs if pair[0] is not None and pair[1] is not None)

    def vmap(
        size: int, dims: Sequence[int | None], tensors: Sequence[Tensor], options: tuple[Any, ...]
    ) -> Tensor:
        return torch.vmap(lambda *pair: formula(pair, options), tuple(dims))(*tensors)

    return Operator(schema, saved=2, tangent=tangent, vmap=vmap, portable=formula, **rules)


pointwise = _bilinear(
    "pointwise(Tensor input, Tensor weight, bool transposed, str? backend) -> Tensor",
    _product,
    compute=_forward,
    backward=_forward_backward,
    flops=lambda shapes, result: 2 * math.prod(shapes[0]) * result[1],
)
pointwise_weight_grad = _bilinear(
    "pointwise_weight_grad(Tensor input, Tensor grad, str? backend) -> Tensor",
    _outer_products,
    compute=_weight_grad,
    backward=_weight_grad_backward,
    flops=lambda shapes, result: 2 * math.prod(shapes[0]) * result[0],
)
