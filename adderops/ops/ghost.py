"""The Ghost operator and its gradient operator. backends/ghost_interface.py defines what they compute.

Each norm travels as six arguments, the fields of `Norm`. A norm with batch statistics is given no mean or
variance: they are results, and the gradient operator takes them back.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from adderops import backends
from adderops.backends.ghost_interface import (
    ACTIVATIONS,
    KERNEL_SIZES,
    STRIDES,
    GhostGeometry,
    GhostGradients,
    GhostKernels,
    Norm,
)
from adderops.backends.reference.ghost import formula
from adderops.ops import layout
from adderops.ops.dispatch import is_plain

# The dtype of the parameters and of the arithmetic, for each dtype of the maps.
PRECISION = {
    torch.float64: torch.float64,
    torch.float32: torch.float32,
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
}

_NORM = "Tensor? weight{0}, Tensor? bias{0}, Tensor? mean{0}, Tensor? var{0}, float eps{0}, bool batch{0}"
_SHARED = f"{_NORM.format(1)}, {_NORM.format(2)}, int channels, int stride, bool keep, str activation"

_library = torch.library.Library("adderops", "FRAGMENT")
_library.define(
    f"ghost(Tensor input, Tensor? weight, Tensor? residual, {_SHARED}, str? backend) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_library.define(
    f"ghost_grad(Tensor input, Tensor? weight, Tensor grad, {_SHARED}, str? backend) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)

ghost = torch.ops.adderops.ghost.default
ghost_grad = torch.ops.adderops.ghost_grad.default


def _output_shape(
    input: Sequence[int], weight: Sequence[int] | None, channels: int, geometry: GhostGeometry
) -> tuple[int, ...]:
    stride, keep, activation, _ = geometry
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}, got {activation!r}")
    if stride not in ((1,) if keep else STRIDES):
        raise ValueError(f"stride must be 1, or 2 without the primary half, got {stride}")
    if any(size == 0 for size in input[1:]):
        raise RuntimeError(f"only the batch dimension may be empty, got an input of shape {tuple(input)}")
    cheap = 0 if weight is None else weight[0]
    if weight is not None and not (
        len(weight) == 4
        and weight[1] == 1
        and cheap > 0
        and cheap % input[1] == 0
        and all(any(size == known for known in KERNEL_SIZES) for size in weight[2:])
    ):
        raise RuntimeError(
            f"expected a depthwise weight for {input[1]} channels with sizes among {KERNEL_SIZES}, "
            f"got shape {tuple(weight)}"
        )
    if not keep and cheap != input[1]:
        raise RuntimeError("without the primary half, the weight needs one filter for each input channel")
    most = input[1] + cheap if keep else cheap
    if not input[1] <= channels <= most:
        raise RuntimeError(f"channels must lie between {input[1]} and {most}, got {channels}")
    return input[0], channels, (input[2] - 1) // stride + 1, (input[3] - 1) // stride + 1


# Symbolic sizes cannot be hashed, so tracing goes around the cache.
_cached_output_shape = functools.lru_cache(maxsize=4096)(_output_shape)


def _mismatch(
    name: str, tensor: Tensor, shape: Any, dtype: torch.dtype, device: torch.device
) -> RuntimeError:
    return RuntimeError(
        f"expected the {name} to be {dtype} of shape {tuple(shape)} on {device}, "
        f"got {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
    )


class Call:
    """The checked arguments that the operator and its gradient share, as kernels take them.

    With `primary`, the operator's input will be that many channels convolved from `input`.
    """

    def __init__(
        self, tracing: bool, input: Tensor, weight: Tensor | None, arguments: Sequence[Any], primary: int = 0
    ) -> None:
        size: Any = input.shape
        if len(size) != 4 or input.dtype not in PRECISION:
            raise RuntimeError(
                f"expected a 4-D floating-point input, got {input.dtype} of shape {tuple(size)}"
            )
        channels, stride, keep, activation, self.backend = arguments[12:]
        self.dtype, self.device = PRECISION[input.dtype], input.device
        channels_last = layout.is_channels_last(size, input.stride())
        self.format = torch.channels_last if channels_last else torch.contiguous_format
        self.geometry = GhostGeometry(stride, keep, activation, channels_last)
        if primary:
            size = size[0], primary, size[2], size[3]
        filters = None if weight is None else weight.shape
        plan: Any = _output_shape if tracing else _cached_output_shape
        self.shape = plan(size, filters, channels, self.geometry)
        self.input = input.contiguous(memory_format=self.format)
        self.weight = None if weight is None else self._parameter("weight", weight, filters)
        self.sizes = size[1] if keep else 0, 0 if filters is None else filters[0]
        self.norms = self._norm(arguments[:6], self.sizes[0]), self._norm(arguments[6:12], self.sizes[1])

    def _parameter(self, name: str, tensor: Tensor, shape: Any) -> Tensor:
        if tensor.shape != shape or tensor.dtype is not self.dtype or tensor.device != self.device:
            raise _mismatch(name, tensor, shape, self.dtype, self.device)
        return tensor.contiguous()

    def _norm(self, fields: Sequence[Any], size: int) -> Norm:
        weight, bias, mean, var, eps, batch = fields
        if (mean is None) != (var is None):
            raise RuntimeError("a norm needs both its mean and its variance, or neither")
        if batch and (size == 0 or self.shape[0] * self.shape[2] * self.shape[3] == 1):
            raise ValueError(
                f"Expected more than 1 value per channel when training, got input size {self.shape}"
            )
        shape, check = (size,), self._parameter
        if weight is not None:
            weight = check("norm's weight", weight, shape)
        if bias is not None:
            bias = check("norm's bias", bias, shape)
        if mean is not None:
            mean, var = check("norm's mean", mean, shape), check("norm's variance", var, shape)
        return Norm(weight, bias, mean, var, eps, batch)

    def like_output(self, name: str, maps: Any) -> Any:
        if maps is None:
            return None
        if maps.shape != self.shape or maps.dtype is not self.input.dtype or maps.device != self.device:
            raise _mismatch(name, maps, self.shape, self.input.dtype, self.device)
        return maps.contiguous(memory_format=self.format)

    def new_maps(self, shape: Sequence[int]) -> Tensor:
        return torch.empty(shape, dtype=self.input.dtype, device=self.device, memory_format=self.format)

    def new(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def kernels(self) -> GhostKernels:
        return backends.kernels(backends.select(self.backend, self.device, self.input.dtype), "ghost")


def _forward(
    tracing: bool, input: Tensor, weight: Tensor | None, residual: Tensor | None, *arguments: Any
) -> Sequence[Any]:
    call = Call(tracing, input, weight, arguments)
    residual = call.like_output("residual", residual)
    results: list[Any] = [call.new_maps(call.shape)]
    norms = []
    for norm, size in zip(call.norms, call.sizes, strict=True):
        statistics = (call.new(size), call.new(size)) if norm.batch else (None, None)
        norms.append(Norm(*norm[:2], statistics[0], statistics[1], norm.eps, True) if norm.batch else norm)
        results += statistics
    if tracing:
        return results
    if not call.shape[0]:
        return _zeroed(results)
    call.kernels().forward(call.input, call.weight, residual, norms[0], norms[1], call.geometry, results[0])
    return results


def _gradient(
    tracing: bool, input: Tensor, weight: Tensor | None, grad: Tensor, *arguments: Any
) -> Sequence[Any]:
    call = Call(tracing, input, weight, arguments)
    grad = call.like_output("gradient", grad)
    results: list[Any] = [call.new_maps(input.shape), None if weight is None else call.new(*weight.shape)]
    for norm, size in zip(call.norms, call.sizes, strict=True):
        if norm.batch and norm.mean is None:
            raise RuntimeError("the gradient needs the batch statistics that the forward pass returned")
        learns = norm.batch or norm.weight is not None or norm.bias is not None
        results += (call.new(size), call.new(size)) if learns else (None, None)
    if tracing:
        return results
    if not call.shape[0]:
        return _zeroed(results)
    call.kernels().backward(
        grad, call.input, call.weight, *call.norms, call.geometry, GhostGradients(*results)
    )
    return results


def _zeroed(results: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if each is None else each.zero_() for each in results]


def _dispatched(
    implementation: Callable[..., Sequence[Any]], tracing: bool, *arguments: Any
) -> tuple[Tensor, ...]:
    """An operator cannot return None, so an empty tensor stands for an absent result."""
    results = implementation(tracing, *arguments)
    dtype = PRECISION[results[0].dtype]
    return tuple(results[0].new_empty(0, dtype=dtype) if each is None else each for each in results)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    first, second = inputs[3:9], inputs[9:15]
    ctx.settings = first[4:], second[4:], inputs[15:]
    ctx.mark_non_differentiable(*[each for each in output[1:] if each is not None])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(
        *inputs[:2],
        *first[:2],
        *(output[1:3] if first[5] else first[2:4]),
        *second[:2],
        *(output[3:] if second[5] else second[2:4]),
    )


# Where the results of `ghost_grad` belong among the arguments of `ghost`.
_DIFFERENTIABLE = (0, 1, 3, 4, 9, 10)


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad
    results: list[Tensor | None] = [None] * len(needs)
    if grad is None:
        return tuple(results)
    input, weight, *saved = ctx.saved_tensors
    first, second, rest = ctx.settings
    arguments = input, weight, grad, *saved[:4], *first, *saved[4:], *second, *rest
    places = [place for place in _DIFFERENTIABLE if needs[place]]
    if places:
        if torch.is_grad_enabled():
            found = _differentiable_gradient(arguments, places)
        else:
            gradients = (
                _gradient(False, *arguments) if is_plain(tensors_among(arguments)) else ghost_grad(*arguments)
            )
            found = dict(zip(_DIFFERENTIABLE, gradients, strict=True))
        for place in places:
            results[place] = found[place]
    results[2] = grad if needs[2] else None
    return tuple(results)


def _differentiable_gradient(arguments: Sequence[Any], places: Sequence[int]) -> dict[int, Tensor]:
    """For create_graph=True. Aliases keep apart the gradients of a tensor that is passed twice."""
    args = [each.view_as(each) if place in places else each for place, each in enumerate(arguments)]
    channels, stride, keep, activation = args[15:19]
    geometry = GhostGeometry(stride, keep, activation, False)
    output, *_ = formula(args[0], args[1], None, Norm(*args[3:9]), Norm(*args[9:15]), geometry, channels)
    found = torch.autograd.grad(output, [args[place] for place in places], args[2], create_graph=True)
    return dict(zip(places, found, strict=True))


class _Ghost(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        results = tuple(_forward(False, *arguments))
        _save(ctx, arguments, results)
        return results

    backward = staticmethod(_backward)


def tensors_among(arguments: Sequence[Any]) -> tuple[Tensor | None, ...]:
    return *arguments[:7], *arguments[9:13]


def call_ghost(*arguments: Any) -> Sequence[Any]:
    """`ghost`, around the dispatcher where that would add nothing but its cost."""
    tensors = tensors_among(arguments)
    if not is_plain(tensors):
        return ghost(*arguments)
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors):
        return _Ghost.apply(*arguments)
    return _forward(False, *arguments)


for _operator, _implementation in ((ghost, _forward), (ghost_grad, _gradient)):
    _library.impl(
        _operator, functools.partial(_dispatched, _implementation, False), "CompositeExplicitAutograd"
    )
    torch.library.register_fake(
        _operator, functools.partial(_dispatched, _implementation, True), lib=_library
    )
torch.library.register_autograd(ghost, _backward, setup_context=_save, lib=_library)
