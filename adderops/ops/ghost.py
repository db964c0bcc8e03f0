"""The Ghost operator and its gradient operator. backends/ghost_interface.py defines what they compute.

Each norm travels as six arguments, the fields of `Norm`. A norm with batch statistics is given no mean or
variance: they are results, and the gradient operator takes them back.
"""

import functools
import importlib.util
from collections.abc import Sequence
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


def _checked(name: str, tensor: Any, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
        raise RuntimeError(
            f"expected the {name} to be {dtype} of shape {tuple(shape)} on {device}, "
            f"got {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
        )
    return tensor


class _Call:
    """The checked arguments that the operator and its gradient share, as kernels take them."""

    def __init__(self, tracing: bool, input: Tensor, weight: Tensor | None, arguments: Sequence[Any]) -> None:
        if input.dim() != 4 or input.dtype not in PRECISION:
            raise RuntimeError(
                f"expected a 4-D floating-point input, got {input.dtype} of shape {tuple(input.shape)}"
            )
        channels, stride, keep, activation, self.backend = arguments[12:]
        self.dtype, self.device = PRECISION[input.dtype], input.device
        self.format = layout.memory_format(input)
        self.geometry = GhostGeometry(stride, keep, activation, self.format == torch.channels_last)
        plan: Any = _output_shape if tracing else _cached_output_shape
        self.shape = plan(input.shape, None if weight is None else weight.shape, channels, self.geometry)
        self.input = input.contiguous(memory_format=self.format)
        if weight is not None:
            weight = _checked("weight", weight, weight.shape, self.dtype, self.device).contiguous()
        self.weight = weight
        self.sizes = input.shape[1] if keep else 0, 0 if weight is None else weight.shape[0]
        self.norms = self._norm(arguments[:6], self.sizes[0]), self._norm(arguments[6:12], self.sizes[1])

    def _norm(self, fields: Sequence[Any], size: int) -> Norm:
        shape, dtype, device = (size,), self.dtype, self.device
        tensors = [
            None if each is None else _checked("norm's tensors", each, shape, dtype, device).contiguous()
            for each in fields[:4]
        ]
        if (fields[2] is None) != (fields[3] is None):
            raise RuntimeError("a norm needs both its mean and its variance, or neither")
        if fields[5] and (size == 0 or self.shape[0] * self.shape[2] * self.shape[3] == 1):
            raise ValueError(
                f"Expected more than 1 value per channel when training, got input size {self.shape}"
            )
        return Norm._make((*tensors, fields[4], fields[5]))

    def like_output(self, name: str, maps: Tensor) -> Tensor:
        _checked(name, maps, self.shape, self.input.dtype, self.device)
        return maps.contiguous(memory_format=self.format)

    def new_maps(self, shape: Sequence[int]) -> Tensor:
        return torch.empty(shape, dtype=self.input.dtype, device=self.device, memory_format=self.format)

    def new(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def kernels(self) -> GhostKernels:
        return _kernels(backends.select(self.backend, self.device, self.input.dtype), self.backend is None)


@functools.cache
def _kernels(name: str, by_default: bool) -> GhostKernels:
    if by_default and not importlib.util.find_spec(f"{backends.__name__}.{name}.ghost"):
        name = "reference"
    return backends.kernels(name, "ghost")


def _forward(
    tracing: bool, input: Tensor, weight: Tensor | None, residual: Tensor | None, *arguments: Any
) -> tuple[Tensor, ...]:
    call = _Call(tracing, input, weight, arguments)
    if residual is not None:
        residual = call.like_output("residual", residual)
    output = call.new_maps(call.shape)
    norms = []
    statistics: list[Tensor] = []
    for norm, size in zip(call.norms, call.sizes, strict=True):
        mean, var = call.new(size if norm.batch else 0), call.new(size if norm.batch else 0)
        norms.append(Norm(norm.weight, norm.bias, mean, var, norm.eps, True) if norm.batch else norm)
        statistics += mean, var
    if tracing:
        return output, *statistics
    if not call.shape[0]:
        return output, *[each.zero_() for each in statistics]
    call.kernels().forward(call.input, call.weight, residual, norms[0], norms[1], call.geometry, output)
    return output, *statistics


def _gradient(
    tracing: bool, input: Tensor, weight: Tensor | None, grad: Tensor, *arguments: Any
) -> tuple[Tensor, ...]:
    call = _Call(tracing, input, weight, arguments)
    grad = call.like_output("gradient", grad)
    wanted: list[Any] = [call.new_maps(input.shape), None if weight is None else call.new(*weight.shape)]
    for norm, size in zip(call.norms, call.sizes, strict=True):
        if norm.batch and norm.mean is None:
            raise RuntimeError("the gradient needs the batch statistics that the forward pass returned")
        learns = norm.batch or norm.weight is not None or norm.bias is not None
        wanted += (call.new(size), call.new(size)) if learns else (None, None)
    results = tuple(call.new(0) if each is None else each for each in wanted)
    if tracing:
        return results
    if not call.shape[0]:
        return tuple(each.zero_() for each in results)
    call.kernels().backward(
        grad, call.input, call.weight, *call.norms, call.geometry, GhostGradients(*wanted)
    )
    return results


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    first, second = inputs[3:9], inputs[9:15]
    ctx.settings = first[4:], second[4:], inputs[15:]
    ctx.mark_non_differentiable(*output[1:])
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
                _gradient(False, *arguments) if is_plain(_tensors(arguments)) else ghost_grad(*arguments)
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
        results = _forward(False, *arguments)
        _save(ctx, arguments, results)
        return results

    backward = staticmethod(_backward)


def _tensors(arguments: Sequence[Any]) -> tuple[Tensor | None, ...]:
    return *arguments[:7], *arguments[9:13]


def call_ghost(*arguments: Any) -> tuple[Tensor, ...]:
    """`ghost`, around the dispatcher where that would add nothing but its cost."""
    tensors = _tensors(arguments)
    if not is_plain(tensors):
        return ghost(*arguments)
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors):
        return _Ghost.apply(*arguments)
    return _forward(False, *arguments)


for _operator, _implementation in ((ghost, _forward), (ghost_grad, _gradient)):
    _library.impl(_operator, functools.partial(_implementation, False), "CompositeExplicitAutograd")
    torch.library.register_fake(_operator, functools.partial(_implementation, True), lib=_library)
torch.library.register_autograd(ghost, _backward, setup_context=_save, lib=_library)
