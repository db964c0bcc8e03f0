"""Each public function as one 2-D convolution: its checks, and the reshaping on the way in and out."""

import math
from typing import Any

import torch
from torch import Tensor

from adderops import backends
from adderops.ops.adder import adder_conv
from adderops.ops.arguments import Size, integer, padding_per_side, per_axis
from adderops.ops.registration import Operator

_POINTWISE = (1, 1), (0, 0, 0, 0), (1, 1)  # stride, padding and dilation

# Rows shorter than half an AVX-512 vector are worth transposing, if enough of them fill two.
_SHORT_ROW, _MANY_ROWS = 8, 32


# The operator that a function runs on, and whether the input's and the weight's gradient take the sign form.
Variant = tuple[Operator, tuple[bool, bool]]

_DISTANCE: Variant = adder_conv.distance, (True, True)


def conv2d(
    variant: Variant,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Size,
    padding: str | Size,
    dilation: Size,
    groups: int,
) -> Tensor:
    unbatched = _is_unbatched(input, weight, 2)
    stride, dilation = per_axis("stride", stride), per_axis("dilation", dilation)
    padding = padding_per_side(padding, weight.shape[2:] if type(padding) is str else (), stride, dilation)
    geometry = stride, padding, dilation, integer("groups", groups)
    output = _run(variant, input.unsqueeze(0) if unbatched else input, weight, bias, geometry)
    return output.squeeze(0) if unbatched else output


def conv1d(
    variant: Variant,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Size,
    padding: str | Size,
    dilation: Size,
    groups: int,
) -> Tensor:
    unbatched = _is_unbatched(input, weight, 1)
    stride, dilation = per_axis("stride", stride, 1), per_axis("dilation", dilation, 1)
    left, right = padding_per_side(
        padding, weight.shape[2:] if type(padding) is str else (), stride, dilation
    )
    geometry = (1, *stride), (0, left, 0, right), (1, *dilation), integer("groups", groups)
    row = (input.unsqueeze(0) if unbatched else input).unsqueeze(2)
    output = _run(variant, row, weight.unsqueeze(2), bias, geometry).squeeze(2).contiguous()
    return output.squeeze(0) if unbatched else output


def linear(variant: Variant, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    _check_tensors(input=input, weight=weight)
    if weight.dim() != 2:
        raise RuntimeError(f"expected a 2-D weight, got shape {tuple(weight.shape)}")
    if input.dim() == 0 or input.shape[-1] != weight.shape[1]:
        raise RuntimeError(
            f"a weight of shape {tuple(weight.shape)} expects {weight.shape[1]} features in the last "
            f"dimension, but the input has shape {tuple(input.shape)}"
        )
    return _against_rows(variant, input, weight, bias)


def distance(a: Tensor, b: Tensor) -> Tensor:
    _check_tensors(a=a, b=b)
    if a.dim() < 2 or b.dim() < 2 or a.shape[-1] != b.shape[-1]:
        raise RuntimeError(
            f"expected shapes (..., M, K) and (..., N, K), got {tuple(a.shape)} and {tuple(b.shape)}"
        )
    a, b = (each.float() if each.dtype in adder_conv.HALF else each for each in (a, b))
    if a.dtype != b.dtype or a.dtype not in (torch.float32, torch.float64) or a.device != b.device:
        raise RuntimeError(
            "expected floating-point tensors of one dtype on one device, "
            f"got {a.dtype} on {a.device} and {b.dtype} on {b.device}"
        )
    if a.numel() == 0 or b.numel() == 0:
        return (a.unsqueeze(-2) - b.unsqueeze(-3)).sum(-1)
    if b.dim() == 2:
        return _against_rows(_DISTANCE, a, b, None)
    return _batched_distance(a, b)


def _batched_distance(a: Tensor, b: Tensor) -> Tensor:
    """Each pair of matrices is a group, with the rows of `b` as windows and those of `a` as filters.

    A dimension along which one side is broadcast joins the other side's rows, so that nothing is expanded.
    """
    (m, k), n, axes = a.shape[-2:], b.shape[-2], max(a.dim(), b.dim()) - 2
    of_a, of_b = ((1,) * (axes + 2 - each.dim()) + tuple(each.shape[:-2]) for each in (a, b))
    shared, only_a, only_b = [], [], []
    for axis in range(axes):
        if of_a[axis] == of_b[axis]:
            shared.append(axis)
        elif of_b[axis] == 1:
            only_a.append(axis)
        elif of_a[axis] == 1:
            only_b.append(axis)
        else:
            raise RuntimeError(f"the leading dimensions {of_a} and {of_b} do not broadcast")
    order, groups = [*shared, *only_a, *only_b], math.prod([of_a[axis] for axis in shared])
    filters = a.reshape(*of_a, m, k).permute(*order, -2, -1)
    rows = b.reshape(*of_b, n, k).permute(*order, -2, -1).reshape(1, groups, -1, k)
    # GPU tiles need channels to sum over, and a CPU's vectors need many values along one side.
    if not a.is_cpu or _is_surely((k < _SHORT_ROW) & (rows.shape[2] >= _MANY_ROWS)):
        image, weight = rows.mT.reshape(1, groups * k, 1, -1), filters.reshape(-1, k, 1, 1)
    else:
        image, weight = rows, filters.reshape(-1, 1, 1, k)
    output = _run(_DISTANCE, image, weight, None, (*_POINTWISE, groups))
    stored = [*shared, *only_a, axes, *only_b, axes + 1]
    sizes = [*(of_b[axis] if axis in only_b else of_a[axis] for axis in range(axes)), m, n]
    output = output.reshape([sizes[axis] for axis in stored])
    return output.permute([stored.index(axis) for axis in range(axes + 2)]).contiguous()


def _is_surely(condition: bool) -> bool:
    """False for a condition on dynamic sizes, which would otherwise narrow a traced program."""
    if not torch.compiler.is_compiling():
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # which imports SymPy

    return statically_known_true(condition)


def _against_rows(variant: Variant, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The input's rows are the pixels of one channels-last image, or of none if there are no rows."""
    rows, (outputs, features) = math.prod(input.shape[:-1]), weight.shape
    image = input.reshape((0, 1, 1, features) if rows == 0 else (1, 1, rows, features)).permute(0, 3, 1, 2)
    output = _run(variant, image, weight.reshape(outputs, features, 1, 1), bias, (*_POINTWISE, 1))
    return output.permute(0, 2, 3, 1).reshape(*input.shape[:-1], outputs).contiguous()


def _run(
    variant: Variant, input: Tensor, weight: Tensor, bias: Tensor | None, geometry: tuple[Any, ...]
) -> Tensor:
    """Under autocast, 16-bit parameters are widened, so that the output is float32."""
    if bias is not None:
        if not isinstance(bias, Tensor):
            raise TypeError(f"bias must be a tensor or None, got {type(bias).__name__}")
        if bias.dtype in adder_conv.HALF and is_autocast(bias):
            bias = bias.float()
    if weight.dtype in adder_conv.HALF and is_autocast(weight):
        weight = weight.float()
    operator, signs = variant
    return operator((input, weight, bias), (*geometry, *signs, backends.chosen()))


def is_autocast(tensor: Tensor) -> bool:
    device = tensor.device.type
    available = device in ("cpu", "cuda") or torch.amp.is_autocast_available(device)  # untraceable in 2.11
    return available and torch.is_autocast_enabled(device)


def _is_unbatched(input: Tensor, weight: Tensor, axes: int) -> bool:
    """Checks the numbers of dimensions of a convolution's operands."""
    if not (isinstance(input, Tensor) and isinstance(weight, Tensor)):
        _check_tensors(input=input, weight=weight)
    if weight.dim() != axes + 2:
        raise RuntimeError(f"expected a {axes + 2}-D weight, got shape {tuple(weight.shape)}")
    missing = axes + 2 - input.dim()
    if missing not in (0, 1):
        raise RuntimeError(
            f"expected a {axes + 1}-D (unbatched) or {axes + 2}-D input, got shape {tuple(input.shape)}"
        )
    return missing == 1


def _check_tensors(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
