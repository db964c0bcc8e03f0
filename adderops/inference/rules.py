"""The step for each of torch's operations. A rule takes the `Lowering` and then the operation's arguments.

One that returns its operand's own value is a view. A rule raises `Uncovered` for any case that it is unsure
of, which then runs in torch, and raises there if it is an error.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from adderops.inference.lowering import HALF, Lowering, Value, Weight, refuse, require
from adderops.ops import layout
from adderops.ops.arguments import per_axis, window_of
from adderops.plan import steps
from adderops.plan.steps import Window

Rule = Callable[..., Any]


def _window(kernel: Any, stride: Any, padding: Any, dilation: Any) -> Window:
    fields: Any = window_of(kernel, stride, padding, dilation)
    window = Window(*fields)
    steps = *window.stride, *window.dilation
    require(min(*window.kernel, *steps) > 0 and min(window.padding) >= 0, "its window is invalid")
    require(max(*steps, *window.padding) < 1 << 16, "its window is too large")
    return window


def _layer(
    plan: Lowering, input: Any, weight: Any, axes: int, stride: Any, padding: Any, dilation: Any, groups: int
) -> tuple[Value, Tensor, dict[str, Any], dict[str, Any]]:
    """For a layer along 0, 1 or 2 axes: its input and weight, its step's fields, its result's attributes."""
    x = plan.maps(input, [axes + 2]) if axes else plan.value(input, as_rows=True)
    weight = plan.weight(weight)
    require(weight.dim() >= axes + 2 and weight.numel() and groups > 0, "its weight has the wrong shape")
    require(len(weight) % groups == 0, "its groups do not divide its channels")
    result: dict[str, Any] = {"is_raw": False}
    if axes:
        window = _window(weight.shape[-axes:], stride, padding, dilation)
        result["channels_last"] = axes == 2 and (
            x.channels_last or layout.is_channels_last(weight.shape, weight.stride())
        )
    else:
        require(plan.samples[x.number] == (x.shape[-1], 1, 1), "its features are not its input's channels")
        window, result["shape"], result["channels_last"] = Window(), (*x.shape[:-1], len(weight)), False
    return x, weight, {"weight": weight, "window": window, "groups": groups}, result


def _filters(weight: Tensor, window: Window) -> Tensor:
    return weight.reshape(len(weight), -1, *window.kernel)


def _wide(vector: Tensor | None, like: Tensor, default: float = 0) -> Tensor:
    return like.new_full(like.shape[:1], default, dtype=torch.float64) if vector is None else vector.double()


def convolution(axes: int) -> Rule:
    def rule(
        plan: Lowering, input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0,
        dilation: Any = 1, groups: int = 1,
    ) -> Value:  # fmt: skip
        x, weight, fields, result = _layer(plan, input, weight, axes, stride, padding, dilation, groups)
        require(
            weight.dim() == axes + 2 and weight.is_floating_point(), "its weight has the wrong shape or type"
        )
        bias, result["dtype"] = plan.vector(bias, len(weight)), plan.result_dtype(x, weight)

        def fill() -> dict[str, Any]:
            return {"weight": _filters(weight, fields["window"]), "bias": _wide(bias, weight)}

        return plan.add(steps.Conv, x, fill, result, bias=None, **fields)

    return rule


def adder_layer(
    plan: Lowering, input: Any, weight: Any, bias: Any, stride: Any, padding: Any, same: bool, dilation: Any,
    groups: int, centred: bool, *_gradient_modes: str,
) -> Value:  # fmt: skip
    x, weight, fields, result = _layer(
        plan, input, weight, len(stride), stride, "same" if same else padding, dilation, groups
    )
    require(
        weight.dim() == len(stride) + 2 and (centred or weight.dtype not in HALF), "its weight is invalid"
    )
    bias, result["is_raw"], result["dtype"] = plan.vector(bias, len(weight)), True, plan.precision
    if centred and (x.dtype == weight.dtype or torch.is_autocast_enabled(plan.device.type)):
        result["dtype"] = plan.result_dtype(x, weight)
    plan.options.append(centred)

    def fill() -> dict[str, Any]:
        offset = weight.abs().flatten(1).sum(1, dtype=torch.float64) if centred else 0
        return _adder_weights(weight, fields, _wide(bias, weight) + offset, None, None)

    return plan.add(steps.Adder, x, fill, result, bias=None, scale=None, shift=None, **fields)


def quantized_layer(
    plan: Lowering, input: Any, levels: Any, grid: Any, bias: Any, offset: Any, scale: Any, shift: Any,
    stride: Any, padding: Any, same: bool, dilation: Any, groups: int,
) -> Value:  # fmt: skip
    x, levels, fields, result = _layer(
        plan, input, levels, len(stride), stride, "same" if same else padding, dilation, groups
    )
    require(levels.dtype == torch.uint8 and levels.dim() == 4, "its levels have the wrong shape or type")
    grid = plan.vector(grid, 3)
    bias, offset, scale, shift = (plan.vector(each, len(levels)) for each in (bias, offset, scale, shift))
    result |= {"is_raw": True, "dtype": plan.precision}

    def fill() -> dict[str, Any]:
        return _adder_weights(levels, fields, bias.double() + offset, scale, shift) | {"grid": grid}

    return plan.add(steps.Adder, x, fill, result, bias=None, scale=None, shift=None, grid=grid, **fields)


def _adder_weights(
    weight: Tensor, fields: dict[str, Any], bias: Tensor, scale: Any, shift: Any
) -> dict[str, Any]:
    filters = _filters(weight, fields["window"])
    return {"weight": filters, "bias": bias, "scale": _wide(scale, bias, 1), "shift": _wide(shift, bias)}


def batch_norm(
    plan: Lowering, input: Any, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None,
    training: bool = False, momentum: Any = 0.1, eps: Any = 1e-5,
) -> Value:  # fmt: skip
    require(not training and running_mean is not None and running_var is not None, "it measures each batch")
    require(isinstance(eps, float | int), "its eps is computed in the forward pass")
    x = plan.maps(input)
    vectors: Any = [plan.vector(each, x.shape[1]) for each in (running_mean, running_var, weight, bias)]
    mean, var, weight, bias = vectors
    require(mean.dtype not in HALF or x.dtype == mean.dtype, "its input and its statistics differ in type")
    plan.options.append((eps, weight is None))

    def fill() -> dict[str, Any]:
        scale = (var.double() + eps).rsqrt() * _wide(weight, mean, 1)
        return {"bias": -mean.double(), "scale": scale, "shift": _wide(bias, mean)}

    return plan.add(steps.Elementwise, x, fill, {"is_raw": False}, scale=var)


def native_batch_norm(
    plan: Lowering, input: Any, weight: Any, bias: Any, running_mean: Any, running_var: Any, training: bool,
    momentum: Any, eps: Any, cudnn_enabled: bool,
) -> Value:  # fmt: skip
    return batch_norm(plan, input, running_mean, running_var, weight, bias, training, momentum, eps)


def activation(name: str) -> Rule:
    def rule(plan: Lowering, input: Any, inplace: bool = False) -> Value:
        result = plan.add(steps.Elementwise, x := plan.value(input), activation=name)
        return plan.in_place(result, x) if inplace else result

    return rule


def hardtanh(plan: Lowering, input: Any, min_val: Any = -1, max_val: Any = 1, inplace: bool = False) -> Value:
    require((min_val, max_val) == (0, 6), "no step has this activation")
    return activation("relu6")(plan, input, inplace)


def add(plan: Lowering, input: Any, other: Any) -> Value:
    x, y = plan.value(input), plan.value(other)
    require((x.shape, plan.samples[x.number]) == (y.shape, plan.samples[y.number]), "it broadcasts")
    result = {"dtype": torch.promote_types(x.dtype, y.dtype), "is_raw": x.is_raw or y.is_raw}
    return plan.add(steps.Elementwise, x, None, result, residual=y.number)


def mul(plan: Lowering, input: Any, other: Any) -> Value:
    first, second = plan.maps(input), plan.maps(other)
    require(len(first.shape) == len(second.shape), "it broadcasts")
    require(not first.is_permuted, "its input is a permuted view")
    gated = {step.target for step in plan.steps[-4:] if _makes_gates(step)}
    # Of two operands of one size, the gates are the one whose last steps the product can take over.
    x, gates = sorted((first, second), key=lambda each: (-math.prod(each.shape), each.number in gated))
    result = {"dtype": torch.promote_types(x.dtype, gates.dtype), "is_raw": x.is_raw or gates.is_raw}
    if first.shape == second.shape:
        result["channels_last"] = first.channels_last
    return plan.add(steps.Gate, x, None, result, gates=gates.number)


def _makes_gates(step: steps.Step) -> bool:
    return isinstance(step, steps.Resize) or getattr(step, "activation", None) in steps.GATES


def _pool(plan: Lowering, input: Any, kernel: Any, stride: Any, padding: Any, **fields: Any) -> Value:
    kernel, padding = per_axis("", kernel), per_axis("", padding)
    require(
        all(2 * each <= size for each, size in zip(padding, kernel, strict=True)), "its padding is too large"
    )
    window = _window(kernel, stride or kernel, padding, 1)
    return plan.add(steps.Pool, plan.maps(input, [4]), window=window, **fields)


def max_pool2d(
    plan: Lowering, input: Any, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1,
    ceil_mode: bool = False, return_indices: bool = False,
) -> Value:  # fmt: skip
    require(per_axis("", dilation) == (1, 1) and not return_indices, "it is dilated, or returns indices")
    return _pool(plan, input, kernel_size, stride, padding, reduction="max", ceil_mode=ceil_mode)


def avg_pool2d(
    plan: Lowering, input: Any, kernel_size: Any, stride: Any = None, padding: Any = 0,
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: Any = None,
) -> Value:  # fmt: skip
    require(divisor_override is None, "it has a divisor of its own")
    options = {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    return _pool(plan, input, kernel_size, stride, padding, reduction="mean", **options)


def adaptive_avg_pool2d(plan: Lowering, input: Any, output_size: Any) -> Value:
    require(per_axis("", output_size) == (1, 1), "it leaves more than one pixel")
    return plan.add(steps.Pool, plan.maps(input, [4]), reduction="mean")


def mean(plan: Lowering, input: Any, dim: Any, keepdim: bool = False) -> Value:
    x = plan.maps(input, [3, 4])
    rank, dims = len(x.shape), (dim,) if isinstance(dim, int) else dim or ()
    require(sorted(each % rank for each in dims) == [*range(2, rank)], "it is not the mean of each map")
    result = {"channels_last": False} | ({} if keepdim else {"shape": x.shape[:2]})
    return plan.add(steps.Pool, x, None, result, reduction="mean")


def cat(plan: Lowering, tensors: Any, dim: int = 0) -> Value:
    first, *others = parts = [plan.maps(each) for each in tensors]
    rank = len(first.shape)
    require(
        dim in (1, 1 - rank) and all(len(each.shape) == rank for each in others), "it does not join channels"
    )
    require(all(each.dtype == first.dtype for each in others), "its parts differ in type")
    result = {
        "channels_last": all(each.channels_last for each in parts),
        "is_raw": any(each.is_raw for each in parts),
    }
    return plan.add(steps.Concat, first, None, result, others=tuple(each.number for each in others))


def _channels(plan: Lowering, x: Value, index: slice) -> Value:
    start, stop, step = index.indices(x.shape[1])
    require(step == 1, "it does not take a run of channels")
    if (start, stop) == (0, x.shape[1]):
        return x
    return plan.add(steps.Slice, x, None, {"storage": x.storage}, start=start, stop=stop)


def getitem(plan: Lowering, input: Any, index: Any) -> Any:
    if isinstance(input, tuple):  # a shape, or the result of a split
        return input[index]
    x, whole = plan.maps(input), slice(None)
    require(
        isinstance(index, tuple) and 2 <= len(index) <= len(x.shape), "it does not take a run of channels"
    )
    is_run = isinstance(index[1], slice) and all(each is ... or each == whole for each in index[2:])
    require(
        is_run and isinstance(index[0], slice) and index[0] == whole, "it does not take a run of channels"
    )
    return _channels(plan, x, index[1])


def slice_along(
    plan: Lowering, input: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Value:
    x, index = plan.maps(input), slice(start, end, step)
    if index.indices(x.shape[dim]) == (0, x.shape[dim], 1):
        return x
    require(dim % len(x.shape) == 1, "it does not take a run of channels")
    return _channels(plan, x, index)


def split(plan: Lowering, input: Any, split_size_or_sections: Any, dim: int = 0) -> tuple[Value, ...]:
    x, sizes = plan.maps(input), split_size_or_sections
    require(dim % len(x.shape) == 1, "it does not split channels")
    if isinstance(sizes, int):
        sizes = [min(sizes, x.shape[1] - start) for start in range(0, x.shape[1], sizes)]
    require(sum(sizes) == x.shape[1] and min(sizes) > 0, "its sizes do not add up")
    return tuple(_channels(plan, x, slice(sum(sizes[:i]), sum(sizes[: i + 1]))) for i in range(len(sizes)))


def chunk(plan: Lowering, input: Any, chunks: int, dim: int = 0) -> tuple[Value, ...]:
    require(chunks > 0, "it makes no chunks")
    return split(plan, input, -(-plan.maps(input).shape[1] // chunks), dim)


def interpolate(
    plan: Lowering, input: Any, size: Any = None, scale_factor: Any = None, mode: str = "nearest",
    align_corners: Any = None, recompute_scale_factor: Any = None, antialias: bool = False,
) -> Value:  # fmt: skip
    require(
        mode == "nearest" and align_corners is None and not antialias, "it does not take nearest neighbours"
    )
    require((size is None) != (scale_factor is None), "it needs one of a size and a factor")
    x = plan.maps(input, [4])
    if size is None:
        factors = scale_factor if isinstance(scale_factor, tuple | list) else (scale_factor,) * 2
        require(
            len(factors) == 2 and all(each in (1, 2, 4, 8) for each in factors), "its factor is no power of 2"
        )
        return plan.add(steps.Resize, x, factor=tuple(map(int, factors)))
    # Taking the size from a value lets images of all sizes share the plan.
    sides = per_axis("", size)
    require(sides != (1, 1), "it leaves one pixel")  # which a `Gate` would broadcast
    like = next((number for number, sample in reversed(plan.samples.items()) if sample[1:] == sides), None)
    return plan.add(steps.Resize, x, size=sides if like is None else None, like=like)


def reshape(plan: Lowering, input: Any, *shape: Any) -> Value:
    x = plan.value(input)
    sizes, count = (
        tuple(shape[0] if len(shape) == 1 and not isinstance(shape[0], int) else shape),
        math.prod(x.shape),
    )
    known = math.prod(each for each in sizes if each != -1)
    require(known > 0 and sizes.count(-1) <= 1 and min(sizes, default=1) >= -1, "its shape is invalid")
    sizes = tuple(count // known if each == -1 else each for each in sizes)
    require(math.prod(sizes) == count, "its shape is invalid")
    if sizes == x.shape:
        return x
    if plan.samples[x.number][1:] == (1, 1):  # vectors are in order, whatever their shape
        return replace(x, shape=sizes, channels_last=False)
    require(sizes == (plan.batch, count // plan.batch), "it neither keeps nor flattens each sample")
    # Torch copies what is not contiguous.
    shared = {} if x.channels_last else {"storage": x.storage}
    return plan.add(steps.Flatten, x, None, {"shape": sizes, "channels_last": False, **shared})


def view(plan: Lowering, input: Any, *shape: Any) -> Value:
    x = plan.value(input)
    require(not x.channels_last or x.shape[2:] == (1, 1), "its input is channels-last")
    return reshape(plan, x, *shape)


def view_as(plan: Lowering, input: Any, other: Any) -> Value:
    return view(plan, input, size(plan, other))


def flatten(plan: Lowering, input: Any, start_dim: int = 0, end_dim: int = -1) -> Value:
    shape = plan.value(input).shape
    start, end = range(len(shape))[start_dim], range(len(shape))[end_dim]
    require(start <= end, "its dimensions are invalid")
    return reshape(plan, input, (*shape[:start], -1, *shape[end + 1 :]))


def size(plan: Lowering, input: Any, dim: int | None = None) -> Any:
    require(not isinstance(input, Weight), "it reads a weight's shape")
    shape = torch.Size(input.shape if isinstance(input, Value) else input.tensor.shape)
    return shape if dim is None else shape[dim]


def attribute(plan: Lowering, input: Any, name: str) -> Any:
    return size(plan, input) if name == "shape" else refuse(f"it reads {name}")


def identity(plan: Lowering, input: Any) -> Value:
    return plan.value(input)


def dropout(plan: Lowering, input: Any, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Value:
    require(not training and 0 <= p <= 1, "it is random")
    return plan.value(input)


def to(plan: Lowering, input: Any, dtype: Any) -> Value:
    """A plan rounds only its outputs."""
    x = plan.value(input)
    if dtype == x.dtype:
        return x
    require(
        dtype in (torch.float32, *HALF) and plan.precision == torch.float32,
        "it is not a cast among 16 and 32 bits",
    )
    return plan.add(steps.Elementwise, x, None, {"dtype": dtype})
