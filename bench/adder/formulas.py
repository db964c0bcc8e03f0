"""Adder convolution in plain PyTorch: the baselines, each in the fastest form found for it.

`unfold` is the usual formula, which broadcasts an unfolded input against
the weights. `taps` unfolds nothing: it adds up one shifted view of the input for each kernel position, which
gives the compiler several independent terms for each step of its reduction. Which form compiles best
depends on the shape, so the suites time all three.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

# Without these, inductor writes every term of the `taps` forms to memory and runs up to ten times slower.
_KEEP_FUSED = dict.fromkeys(
    ("realize_reads_threshold", "realize_acc_reads_threshold", "realize_opcount_threshold"), 10_000
)


# The `taps` forms write out every tap, and beyond this many they take minutes to compile.
MAX_COMPILED_TAPS = 49

Pair = tuple[int, int]


class Geometry(NamedTuple):
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int

    def output_size(self, size: Sequence[int], kernel: Sequence[int]) -> Pair:
        rows, columns = (
            (size[a] + 2 * self.padding[a] - (kernel[a] - 1) * self.dilation[a] - 1) // self.stride[a] + 1
            for a in (0, 1)
        )
        return rows, columns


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
    stride, padding, dilation, groups = geometry
    windows = _padded(input, padding)
    for axis, size in enumerate(weight.shape[2:]):
        span = (size - 1) * dilation[axis] + 1
        windows = windows.unfold(2 + axis, span, stride[axis])[..., :: dilation[axis]]
    return windows.permute(0, 1, 4, 5, 2, 3).reshape(len(input), groups, 1, weight[0].numel(), -1)


def _padded(x: Tensor, margins: Sequence[int]) -> Tensor:
    return F.pad(x, (margins[1], margins[1], margins[0], margins[0])) if any(margins) else x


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
    return output.flatten(1, 2).unflatten(2, geometry.output_size(x.shape[2:], weight.shape[2:]))


def _unfold_input_grad(
    reduce: Callable[..., Tensor], grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry
) -> Tensor:
    stride, padding, dilation, groups = geometry
    columns = reduce(_filters(weight, groups), _columns(x, weight, geometry), _pixels(grad, groups))
    return F.fold(columns.flatten(1, 2), x.shape[2:], weight.shape[2:], dilation, padding, stride)


def _unfold_weight_grad(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    differences = _columns(x, weight, geometry) - _filters(weight, geometry.groups)
    return differences.mul_(_pixels(grad, geometry.groups)).sum((0, 4)).view(weight.shape)


def _conv_weight_grad(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    product = conv2d_weight(x, weight.shape, grad, *geometry)
    return product - weight * grad.sum((0, 2, 3)).view(-1, 1, 1, 1)


# The taps formula. Its terms have the shape (batch, group, kept channel, summed channel, row, column).


def _sum_channels(terms: Tensor, channels_last: bool) -> Tensor:
    """Inductor vectorises the last axis of the result."""
    if channels_last:
        return terms.permute(0, 4, 5, 1, 3, 2).sum(4).flatten(3).permute(0, 3, 1, 2)
    return terms.sum(3).flatten(1, 2)


def _tap_weights(grouped: Tensor, channels_last: bool) -> Tensor:
    """Channels-last puts the kept channel innermost in memory."""
    return grouped.permute(3, 4, 0, 2, 1).contiguous().permute(2, 4, 3, 0, 1) if channels_last else grouped


def _taps(weight: Tensor) -> list[Pair]:
    return list(itertools.product(range(weight.shape[-2]), range(weight.shape[-1])))


def _tap_distances(
    weight: Tensor, padded: Tensor, stride: Pair, dilation: Pair, size: Pair, channels_last: bool
) -> Tensor:
    x, terms = padded.unflatten(1, (len(weight), 1, -1)), []
    for i, j in _taps(weight):
        view = x[..., i * dilation[0] :: stride[0], j * dilation[1] :: stride[1]][..., : size[0], : size[1]]
        terms.append((view - weight[..., i, j, None, None]).abs())
    return -_sum_channels(sum(terms[1:], terms[0]), channels_last)


def _tap_slopes(
    weight: Tensor,
    input: Tensor,
    padded_grad: Tensor,
    stride: Pair,
    dilation: Pair,
    shift: Pair,
    channels_last: bool,
) -> dict[Pair, Tensor]:
    """A gather for each phase. Pixel `p` meets tap `i` at `(p + shift - i * dilation) / stride`."""
    grad, phases = padded_grad.unflatten(1, (len(weight), 1, -1)), {}
    for row, column in itertools.product(range(stride[0]), range(stride[1])):
        x = input.unflatten(1, (len(weight), -1, 1))[..., row :: stride[0], column :: stride[1]]
        terms = []
        for i, j in _taps(weight):
            top, left = row + shift[0] - i * dilation[0], column + shift[1] - j * dilation[1]
            if top % stride[0] == 0 and left % stride[1] == 0:
                g = grad[..., top // stride[0] :, left // stride[1] :][..., : x.shape[-2], : x.shape[-1]]
                terms.append(g * (weight[..., i, j, None, None] - x).clamp(-1, 1))
        if terms:
            phases[row, column] = _sum_channels(sum(terms[1:], terms[0]), channels_last)
    return phases


def taps(layout: str, wrap: Callable[..., Callable[..., Any]] = _compiled) -> Formula:
    distances, slopes = wrap(_tap_distances, _KEEP_FUSED), wrap(_tap_slopes, _KEEP_FUSED)
    channels_last = layout == "nhwc"

    def forward(x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
        stride, padding, dilation, groups = geometry
        grouped = _tap_weights(weight.unflatten(0, (groups, -1)), channels_last)
        size = geometry.output_size(x.shape[2:], weight.shape[2:])
        return distances(grouped, _padded(x, padding), stride, dilation, size, channels_last)

    def input_grad(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
        stride, padding, dilation, groups = geometry
        grouped = _tap_weights(weight.unflatten(0, (groups, -1)).transpose(1, 2), channels_last)
        margins = [
            max(
                0,
                ((weight.shape[2 + a] - 1) * dilation[a] - padding[a]) // stride[a],
                (x.shape[2 + a] - 1 + padding[a]) // stride[a] + 1 - grad.shape[2 + a],
            )
            for a in (0, 1)
        ]
        shift = tuple(padding[a] + margins[a] * stride[a] for a in (0, 1))
        phases = slopes(grouped, x, _padded(grad, margins), stride, dilation, shift, channels_last)
        if stride == (1, 1):
            return phases[0, 0]
        result = torch.zeros_like(x)
        for (row, column), phase in phases.items():
            result[..., row :: stride[0], column :: stride[1]] = phase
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
        self.geometry = Geometry(layer.stride, layer.padding, layer.dilation, layer.groups)

    def forward(self, x: Tensor) -> Tensor:
        return _Function.apply(x, self.weight, self.formula, self.geometry)
