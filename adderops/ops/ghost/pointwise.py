"""Two pairs of products that Ghost networks spend time in. Those of a pair are each other's derivatives.

`pointwise` is a 1x1 convolution by a weight or its transpose, and `pointwise_weight_grad` sums the outer
products of two maps' channels. `channel_scale` multiplies maps by gates, which it resizes by nearest
neighbours, and `channel_dot` sums the product of two maps over the pixels of each gate.

Only the CPU backend has kernels for them. The others run the formula.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from adderops import backends
from adderops.ops import layout
from adderops.ops.prepared import Implementation, Launch, Tensors
from adderops.ops.registration import Gradients, Operator

DTYPES = (torch.float32, torch.float64)


class Options(NamedTuple):
    backend: str | None


class PointwiseOptions(NamedTuple):
    transposed: bool
    backend: str | None


class DotOptions(NamedTuple):
    height: int  # of the gates
    width: int
    backend: str | None


def _product(
    schema: str,
    options_type: type,
    *,
    formula: Callable[[Tensors, Any], Tensor],
    shape: Callable[[Any, Any, Any], Sequence[int] | None],
    reduces: bool,
    **rules: Any,
) -> Operator:
    """An operator on maps and a second 4-D tensor, whose kernel in cpu/pointwise.py has its name.

    Args:
        shape: the result's, from those of the operands and the options, or None if they do not fit.
        reduces: whether it takes two maps to a small tensor, or else maps and a small tensor to maps.
    """
    name = schema.partition("(")[0]

    def allocate(tensors: Tensors, options: Any) -> Tensors:
        maps, other = tensors
        dtype, device = maps.dtype, maps.device
        size = shape(maps.shape, other.shape, options) if maps.dim() == other.dim() == 4 else None
        if size is None or dtype != other.dtype or dtype not in DTYPES or device != other.device:
            raise RuntimeError(
                f"{name} cannot combine an input of {dtype} and shape {tuple(maps.shape)} on {device} "
                f"with {other.dtype} of shape {tuple(other.shape)} on {other.device}"
            )
        is_weight = reduces and size[2] == size[3] == 1  # either layout is the same memory
        format = torch.contiguous_format if is_weight else layout.memory_format(maps)
        return (torch.empty(size, dtype=dtype, device=device, memory_format=format),)

    def bind(tensors: Tensors, results: Tensors, options: Any) -> Launch:
        maps, other = tensors
        if backends.select(options.backend, maps.device, maps.dtype) != "cpu":
            return lambda maps, other, out: out.copy_(formula((maps, other), options))
        channels_last = layout.memory_format(maps) == torch.channels_last
        transposed = {"transposed": options.transposed} if isinstance(options, PointwiseOptions) else {}
        bind_kernel = getattr(backends.kernels("cpu", "pointwise"), name)
        return bind_kernel(maps, other, *results, channels_last, **transposed)

    return Operator(schema, Implementation(options_type, allocate, bind, _arrange), portable=formula, **rules)


def _arrange(tensors: Tensors, _results: Tensors) -> Tensors:
    format = layout.memory_format(tensors[0])
    return [each.contiguous(memory_format=format) for each in tensors]


def _pointwise_backward(
    grad: Tensor, saved: Tensors, options: PointwiseOptions, needs: Sequence[bool]
) -> Gradients:
    (input, weight), (transposed, backend) = saved, options
    pair = (grad, input) if transposed else (input, grad)
    return (
        pointwise((grad, weight), (not transposed, backend)) if needs[0] else None,
        pointwise_weight_grad(pair, (backend,)) if needs[1] else None,
    )


def _weight_grad_backward(
    outer: Tensor, saved: Tensors, options: Options, needs: Sequence[bool]
) -> Gradients:
    input, grad = saved
    return (
        pointwise((grad, outer), (True, options.backend)) if needs[0] else None,
        pointwise((input, outer), (False, options.backend)) if needs[1] else None,
    )


def _scale_backward(grad: Tensor, saved: Tensors, options: Options, needs: Sequence[bool]) -> Gradients:
    input, gates = saved
    return (
        channel_scale((grad, gates), options) if needs[0] else None,
        channel_dot((input, grad), (*gates.shape[2:], options.backend)) if needs[1] else None,
    )


def _dot_backward(grad: Tensor, saved: Tensors, options: DotOptions, needs: Sequence[bool]) -> Gradients:
    input, other = saved
    return (
        channel_scale((other, grad), (options.backend,)) if needs[0] else None,
        channel_scale((input, grad), (options.backend,)) if needs[1] else None,
    )


def gated(maps: Tensor, gates: Tensor) -> Tensor:
    return maps * F.interpolate(gates, maps.shape[2:], mode="nearest")


def _dot(tensors: Tensors, options: DotOptions) -> Tensor:
    sums = tensors[0] * tensors[1]
    for axis, size in ((2, options.height), (3, options.width)):
        gates = torch.arange(size, dtype=torch.float32, device=sums.device)
        gate_of = F.interpolate(gates[None, None], sums.shape[axis], mode="nearest").flatten().long()
        shape = *sums.shape[:axis], size, *sums.shape[axis + 1 :]
        sums = sums.new_zeros(shape).index_add(axis, gate_of, sums)
    return sums


def covers(maps: Sequence[int], gates: Sequence[int]) -> bool:
    return maps[0] == gates[0] and maps[1] == gates[1] and all(0 < gates[i] <= maps[i] for i in (2, 3))


def _pointwise_shape(x: Sequence[int], w: Sequence[int], options: PointwiseOptions) -> Sequence[int] | None:
    inputs, outputs = (w[0], w[1]) if options.transposed else (w[1], w[0])
    return (x[0], outputs, x[2], x[3]) if (inputs, w[2], w[3]) == (x[1], 1, 1) else None


def _dot_shape(x: Sequence[int], other: Sequence[int], options: DotOptions) -> Sequence[int] | None:
    gates = x[0], x[1], options.height, options.width
    return gates if x == other and covers(x, gates) else None


pointwise = _product(
    "pointwise(Tensor input, Tensor weight, bool transposed, str? backend) -> Tensor",
    PointwiseOptions,
    formula=lambda pair, options: torch.einsum(f"nihw,{'io' if options.transposed else 'oi'}jk->nohw", *pair),
    shape=_pointwise_shape,
    reduces=False,
    backward=_pointwise_backward,
    flops=lambda shapes, result: 2 * math.prod(shapes[0]) * result[1],
)
pointwise_weight_grad = _product(
    "pointwise_weight_grad(Tensor input, Tensor grad, str? backend) -> Tensor",
    Options,
    formula=lambda pair, _: torch.einsum("nihw,nohw->oi", *pair)[:, :, None, None],
    shape=lambda x, g, _: (g[1], x[1], 1, 1) if (x[0], x[2], x[3]) == (g[0], g[2], g[3]) else None,
    reduces=True,
    backward=_weight_grad_backward,
    flops=lambda shapes, result: 2 * math.prod(shapes[0]) * result[0],
)
# As for torch's own elementwise operators, FlopCounterMode counts nothing.
channel_scale = _product(
    "channel_scale(Tensor input, Tensor gates, str? backend) -> Tensor",
    Options,
    formula=lambda pair, _: gated(*pair),
    shape=lambda x, gates, _: x if covers(x, gates) else None,
    reduces=False,
    backward=_scale_backward,
)
channel_dot = _product(
    "channel_dot(Tensor input, Tensor other, SymInt height, SymInt width, str? backend) -> Tensor",
    DotOptions,
    formula=_dot,
    shape=_dot_shape,
    reduces=True,
    backward=_dot_backward,
)
