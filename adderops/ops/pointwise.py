"""Two pairs of products that Ghost networks spend time in. Those of a pair are each other's derivatives.

`pointwise` is a 1x1 convolution by a weight or its transpose, and `pointwise_weight_grad` sums the outer
products of two maps' channels. `channel_scale` multiplies maps by gates, which it resizes by nearest
neighbours, and `channel_dot` sums the product of two maps over the pixels of each gate.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from adderops.ops.bilinear import Options, bilinear

Gradients = tuple[Tensor | None, Tensor | None]


def _pointwise_backward(
    grad: Tensor, saved: Sequence[Tensor], options: Options, needs: Sequence[bool]
) -> Gradients:
    (input, weight), (transposed, backend) = saved, options
    return (
        pointwise((grad, weight), (not transposed, backend)) if needs[0] else None,
        pointwise_weight_grad((grad, input) if transposed else (input, grad), (backend,))
        if needs[1]
        else None,
    )


def _weight_grad_backward(
    outer: Tensor, saved: Sequence[Tensor], options: Options, needs: Sequence[bool]
) -> Gradients:
    return (
        pointwise((saved[1], outer), (True, *options)) if needs[0] else None,
        pointwise((saved[0], outer), (False, *options)) if needs[1] else None,
    )


def _scale_backward(
    grad: Tensor, saved: Sequence[Tensor], options: Options, needs: Sequence[bool]
) -> Gradients:
    return (
        channel_scale((grad, saved[1]), options) if needs[0] else None,
        channel_dot((saved[0], grad), (*saved[1].shape[2:], *options)) if needs[1] else None,
    )


def _dot_backward(
    grad: Tensor, saved: Sequence[Tensor], options: Options, needs: Sequence[bool]
) -> Gradients:
    return (
        channel_scale((saved[1], grad), options[2:]) if needs[0] else None,
        channel_scale((saved[0], grad), options[2:]) if needs[1] else None,
    )


def gated(maps: Tensor, gates: Tensor) -> Tensor:
    return maps * F.interpolate(gates, maps.shape[2:], mode="nearest")


def _dot(tensors: Sequence[Tensor], options: Options) -> Tensor:
    sums = tensors[0] * tensors[1]
    for axis, size in ((2, options[0]), (3, options[1])):
        gates = torch.arange(size, dtype=torch.float32, device=sums.device)
        gate_of = F.interpolate(gates[None, None], sums.shape[axis], mode="nearest").flatten().long()
        shape = *sums.shape[:axis], size, *sums.shape[axis + 1 :]
        sums = sums.new_zeros(shape).index_add(axis, gate_of, sums)
    return sums


def covers(maps: Sequence[int], gates: Sequence[int]) -> bool:
    return maps[0] == gates[0] and maps[1] == gates[1] and all(0 < gates[i] <= maps[i] for i in (2, 3))


pointwise = bilinear(
    "pointwise(Tensor input, Tensor weight, bool transposed, str? backend) -> Tensor",
    formula=lambda tensors, options: torch.einsum(f"nihw,{'io' if options[0] else 'oi'}jk->nohw", *tensors),
    shape=lambda x, w, options: (
        (x[0], w[options[0]], x[2], x[3]) if (w[not options[0]], w[2], w[3]) == (x[1], 1, 1) else None
    ),
    backward=_pointwise_backward,
    flops=lambda shapes, result: 2 * math.prod(shapes[0]) * result[1],
    reduces=False,
)
pointwise_weight_grad = bilinear(
    "pointwise_weight_grad(Tensor input, Tensor grad, str? backend) -> Tensor",
    formula=lambda tensors, _: torch.einsum("nihw,nohw->oi", *tensors)[:, :, None, None],
    shape=lambda x, g, _: (g[1], x[1], 1, 1) if (x[0], x[2], x[3]) == (g[0], g[2], g[3]) else None,
    backward=_weight_grad_backward,
    flops=lambda shapes, result: 2 * math.prod(shapes[0]) * result[0],
    reduces=True,
)
# As for torch's own elementwise operators, FlopCounterMode counts nothing.
channel_scale = bilinear(
    "channel_scale(Tensor input, Tensor gates, str? backend) -> Tensor",
    formula=lambda tensors, _: gated(*tensors),
    shape=lambda x, gates, _: x if covers(x, gates) else None,
    backward=_scale_backward,
    flops=lambda *_: 0,
    reduces=False,
)
channel_dot = bilinear(
    "channel_dot(Tensor input, Tensor other, SymInt height, SymInt width, str? backend) -> Tensor",
    formula=_dot,
    shape=lambda x, other, size: (
        (*x[:2], *size[:2]) if x == other and covers(x, (*x[:2], *size[:2])) else None
    ),
    backward=_dot_backward,
    flops=lambda *_: 0,
    reduces=True,
)
