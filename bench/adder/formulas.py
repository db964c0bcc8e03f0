"""Adder convolution in plain PyTorch: the baselines, each in the fastest form found for it.

They take square kernels and maps. `unfold` is the usual formula, which broadcasts an unfolded input against
the weights. `taps` unfolds nothing: it adds up one shifted view of the input for each kernel position, which
gives the compiler several independent terms for each step of its reduction. Which form compiles best
depends on the shape, so the suites time all three.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

# Without these, inductor writes every term of the `taps` forms to memory and runs up to ten times slower.
_KEEP_FUSED = dict.fromkeys(
    ("realize_reads_threshold", "realize_acc_reads_threshold", "realize_opcount_threshold"), 10_000
)


class Geometry(NamedTuple):
    stride: int
    padding: int
    groups: int


@dataclasses.dataclass(frozen=True)
class Formula:
    forward: Callable[[Tensor, Tensor, Geometry], Tensor]
    input_grad: Callable[[Tensor, Tensor, Tensor, Geometry], Tensor]
    weight_grad: Callable[[Tensor, Tensor, Tensor, Geometry], Tensor]
    layout: str = "nchw"


def _compiled(function: Callable[..., Any], options: Any = None) -> Callable[..., Any]:
    """Takes the weight, then batched tensors, then constants. Only the batch size is left dynamic."""
    compile = functools.cache(lambda: torch.compile(function, dynamic=False, fullgraph=True, options=options))

    def call(weight: Tensor, *arguments: Any) -> Any:
        # Each shape is another entry for the same function.
        torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10_000
        # Detached, a view shows dynamo no base whose sizes would tie it to one batch.
        detached = [each.detach() if isinstance(each, Tensor) else each for each in arguments]
        for argument in detached:
            if isinstance(argument, Tensor):
                torch._dynamo.maybe_mark_dynamic(argument, 0)
        return compile()(weight.detach(), *detached)

    return call


# The unfold formula. Its terms have the shape (batch, group, out channel, window, pixel).


def _columns(input: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """As F.unfold, which is slower because it takes one sample at a time."""
    size, (stride, padding, groups) = weight.shape[-1], geometry
    windows = F.pad(input, (padding,) * 4).unfold(2, size, stride).unfold(3, size, stride)
    return windows.permute(0, 1, 4, 5, 2, 3).reshape(len(input), groups, 1, weight[0].numel(), -1)


def _filters(weight: Tensor, groups: int) -> Tensor:
    return weight.reshape(groups, len(weight) // groups, -1, 1)


def _pixels(grad: Tensor, groups: int) -> Tensor:
    return grad.reshape(len(grad), groups, grad.shape[1] // groups, 1, -1)


def _distances(filters: Tensor, columns: Tensor) -> Tensor:
    return -(columns - filters).abs_().sum(3)


def _cdist(filters: Tensor, columns: Tensor) -> Tensor:
    return torch.cdist(filters.squeeze(3), columns.squeeze(2).mT.contiguous(), p=1).neg_()


def _slopes(filters: Tensor, columns: Tensor, grad: Tensor) -> Tensor:
    return (filters - columns).clamp_(-1, 1).mul_(grad).sum(2)


def _unfold_forward(reduce: Callable[..., Tensor], x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    output = reduce(_filters(weight, geometry.groups), _columns(x, weight, geometry))
    return output.flatten(1, 2).unflatten(2, (_output_size(x, weight, geometry), -1))


def _unfold_input_grad(
    reduce: Callable[..., Tensor], grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry
) -> Tensor:
    stride, padding, groups = geometry
    columns = reduce(_filters(weight, groups), _columns(x, weight, geometry), _pixels(grad, groups))
    return F.fold(columns.flatten(1, 2), x.shape[-1], weight.shape[-1], padding=padding, stride=stride)


def _unfold_weight_grad(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    differences = _columns(x, weight, geometry) - _filters(weight, geometry.groups)
    return differences.mul_(_pixels(grad, geometry.groups)).sum((0, 4)).view(weight.shape)


def _conv_weight_grad(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    stride, padding, groups = geometry
    product = conv2d_weight(x, weight.shape, grad, stride, padding, groups=groups)
    return product - weight * grad.sum((0, 2, 3)).view(-1, 1, 1, 1)


def _output_size(x: Tensor, weight: Tensor, geometry: Geometry) -> int:
    return (x.shape[-1] + 2 * geometry.padding - weight.shape[-1]) // geometry.stride + 1


# The taps formula. Its terms have the shape (batch, group, kept channel, summed channel, row, column).


def _sum_channels(terms: Tensor, channels_last: bool) -> Tensor:
    """Inductor vectorises the last axis of the result."""
    if channels_last:
        return terms.permute(0, 4, 5, 1, 3, 2).sum(4).flatten(3).permute(0, 3, 1, 2)
    return terms.sum(3).flatten(1, 2)


def _tap_weights(grouped: Tensor, channels_last: bool) -> Tensor:
    """Channels-last puts the kept channel innermost in memory."""
    return grouped.permute(3, 4, 0, 2, 1).contiguous().permute(2, 4, 3, 0, 1) if channels_last else grouped


def _tap_distances(weight: Tensor, padded: Tensor, stride: int, size: int, channels_last: bool) -> Tensor:
    x, span = padded.unflatten(1, (len(weight), 1, -1)), (size - 1) * stride + 1
    terms = [
        (x[..., i : i + span : stride, j : j + span : stride] - weight[..., i, j, None, None]).abs()
        for i, j in itertools.product(range(weight.shape[-1]), repeat=2)
    ]
    return -_sum_channels(sum(terms[1:], terms[0]), channels_last)


def _tap_slopes(
    weight: Tensor, input: Tensor, padded_grad: Tensor, stride: int, shift: int, channels_last: bool
) -> dict[tuple[int, int], Tensor]:
    """A gather for each phase of the stride. Pixel `p` meets tap `i` at `(p + shift - i) / stride`."""
    grad, phases = padded_grad.unflatten(1, (len(weight), 1, -1)), {}
    for row, column in itertools.product(range(stride), repeat=2):
        x = input.unflatten(1, (len(weight), -1, 1))[..., row::stride, column::stride]
        terms = []
        for i, j in itertools.product(range(weight.shape[-1]), repeat=2):
            top, left = row + shift - i, column + shift - j
            if top % stride == 0 and left % stride == 0:
                g = grad[..., top // stride :, left // stride :][..., : x.shape[-2], : x.shape[-1]]
                terms.append(g * (weight[..., i, j, None, None] - x).clamp(-1, 1))
        if terms:
            phases[row, column] = _sum_channels(sum(terms[1:], terms[0]), channels_last)
    return phases


def _padded(x: Tensor, margin: int) -> Tensor:
    return F.pad(x, (margin,) * 4) if margin else x


def taps(layout: str, wrap: Callable[..., Callable[..., Any]] = _compiled) -> Formula:
    distances, slopes = wrap(_tap_distances, _KEEP_FUSED), wrap(_tap_slopes, _KEEP_FUSED)
    channels_last = layout == "nhwc"

    def forward(x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
        stride, padding, groups = geometry
        grouped = _tap_weights(weight.unflatten(0, (groups, -1)), channels_last)
        size = _output_size(x, weight, geometry)
        return distances(grouped, _padded(x, padding), stride, size, channels_last)

    def input_grad(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
        stride, padding, groups = geometry
        grouped = _tap_weights(weight.unflatten(0, (groups, -1)).transpose(1, 2), channels_last)
        last = (x.shape[-1] - 1 + padding) // stride
        margin = max(0, (weight.shape[-1] - 1 - padding) // stride, last + 1 - grad.shape[-1])
        phases = slopes(grouped, x, _padded(grad, margin), stride, padding + margin * stride, channels_last)
        if stride == 1:
            return phases[0, 0]
        result = torch.zeros_like(x)
        for (row, column), phase in phases.items():
            result[..., row::stride, column::stride] = phase
        return result

    return Formula(forward, input_grad, _conv_weight_grad, layout)


UNFOLD = Formula(
    functools.partial(_unfold_forward, _distances),
    functools.partial(_unfold_input_grad, _slopes),
    _unfold_weight_grad,
)
COMPILED = {
    "compiled unfold": Formula(
        functools.partial(_unfold_forward, _compiled(_distances)),
        functools.partial(_unfold_input_grad, _compiled(_slopes)),
        _conv_weight_grad,
    ),
    "compiled taps nchw": taps("nchw"),
    "compiled taps nhwc": taps("nhwc"),
}
# cdist's own backward pass gives the sign gradients, so it borrows a compiled one.
CDIST = dataclasses.replace(COMPILED["compiled unfold"], forward=functools.partial(_unfold_forward, _cdist))


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, formula: Formula, geometry: Geometry) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.formula, ctx.geometry = formula, geometry
        return formula.forward(x, weight, geometry)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        operands = grad, *ctx.saved_tensors, ctx.geometry
        return ctx.formula.input_grad(*operands), ctx.formula.weight_grad(*operands), None, None


class FormulaLayer(nn.Module):
    """Stands in for an AdderConv2d without bias, and keeps its weight."""

    def __init__(self, layer: Any, formula: Formula) -> None:
        super().__init__()
        self.weight, self.formula = layer.weight, formula
        self.geometry = Geometry(layer.stride[0], layer.padding[0], layer.groups)

    def forward(self, x: Tensor) -> Tensor:
        return _Function.apply(x, self.weight, self.formula, self.geometry)
