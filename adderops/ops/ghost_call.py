"""One call of the Ghost operator or of its gradient: its checks, its results and the way to its kernel.

Both take the same arguments: the input, the weight, the residual or the output's gradient, the six fields of
each `Norm`, the output's channels, the stride, `keep`, the activation and the backend.
"""

import functools
from collections.abc import Callable, Sequence
from operator import is_not
from typing import Any

import torch
from torch import Tensor

from adderops import backends
from adderops.backends.ghost_interface import (
    ACTIVATIONS,
    KERNEL_SIZES,
    STRIDES,
    UNTRACKED,
    GhostGeometry,
    GhostGradients,
    Norm,
    Running,
)
from adderops.ops import layout
from adderops.ops.dispatch import is_plain, is_watched
from adderops.ops.likeness import allocator, matcher
from adderops.ops.running_statistics import Tracked

# The dtype of the parameters and of the arithmetic, for each dtype of the maps.
PRECISION = {
    torch.float64: torch.float64,
    torch.float32: torch.float32,
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
}

NO_NORM = (None, None, None, None, 0.0, False)

# Sized to several large networks at several batch sizes.
_MAX_SHAPES = 4096
# Calls of one shape may differ in layout, dtype, device, autocast and what requires a gradient.
_MAX_VARIANTS = 8

Arguments = Sequence[Any]


class Call:
    """What follows from the checked arguments. It keeps no tensor, so it serves all calls with their like.

    With `conv`, the operator's input is the 1x1 convolution of the given one, as autocast would have it.
    A `repeated` call has plain tensors, and is worth preparing well.
    """

    def __init__(
        self,
        arguments: Arguments,
        conv: Tensor | None = None,
        tracked: Sequence[Tracked | None] = (),
        *,
        repeated: bool = False,
    ) -> None:
        input, weight, other = arguments[:3]
        size: Any = input.shape
        if len(size) != 4 or input.dtype not in PRECISION:
            raise RuntimeError(
                f"expected a 4-D floating-point input, got {input.dtype} of shape {tuple(size)}"
            )
        channels, stride, keep, activation, self.backend = arguments[15:]
        self.dtype, self.precision, self.device = input.dtype, PRECISION[input.dtype], input.device
        channels_last = layout.is_channels_last(size, input.stride())
        self.format = torch.channels_last if channels_last else torch.contiguous_format
        self.geometry = GhostGeometry(stride, keep, activation, channels_last)
        if conv is not None:
            self._check("convolution's weight", conv, (len(conv), size[1], 1, 1), self.precision)
            size, self.dtype = (size[0], len(conv), *size[2:]), convolved_dtype(input)
        filters = None if weight is None else weight.shape
        self.shape = _output_shape(size, filters, channels, self.geometry)
        self._check("weight", weight, filters, self.precision)
        self._check("residual or gradient", other, self.shape, self.dtype)
        sizes = size[1] if keep else 0, 0 if filters is None else filters[0]
        self._check_norm(Norm(*arguments[3:9]), sizes[0])
        self._check_norm(Norm(*arguments[9:15]), sizes[1])
        self._copies = not repeated or any(map(is_not, self._dense(arguments), arguments))
        new = functools.partial(_allocator, repeated, self.device)
        self._new_output = new(self.shape, self.dtype, self.format)
        self._new_input = new(size, self.dtype, self.format)
        self._new_weight = new(filters or (), self.precision)
        self._new_channels = [new((count,), self.precision) for count in sizes]
        suitable = [
            self._suits_kernel(each, count) for each, count in zip(tracked, sizes, strict=False) if each
        ]
        self._may_track = bool(suitable and all(suitable) and self.shape[0])

    def tracks(self) -> bool:
        """Whether the kernel can update the buffers of the `tracked` norms."""
        return self._may_track and self.dtype in self._kernels().TRACKED

    def _suits_kernel(self, tracked: Tracked, channels: int) -> bool:
        forms = (torch.float32, (channels,)), (torch.float32, (channels,)), (torch.int64, ())
        return all(
            each is None
            or (each.is_contiguous() and (each.dtype, each.shape, each.device) == (*form, self.device))
            for each, form in zip(tracked[:3], forms, strict=True)
        )

    def _check(self, name: str, tensor: Tensor | None, shape: Any, dtype: torch.dtype) -> None:
        if tensor is not None and (
            tensor.shape != shape or tensor.dtype != dtype or tensor.device != self.device
        ):
            raise RuntimeError(
                f"expected the {name} to be {dtype} of shape {tuple(shape)} on {self.device}, "
                f"got {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
            )

    def _check_norm(self, norm: Norm, size: int) -> None:
        if (norm.mean is None) != (norm.var is None):
            raise RuntimeError("a norm needs both its mean and its variance, or neither")
        if norm.batch and (size == 0 or self.shape[0] * self.shape[2] * self.shape[3] == 1):
            raise ValueError(
                f"Expected more than 1 value per channel when training, got input size {self.shape}"
            )
        for name, tensor in zip(("weight", "bias", "mean", "variance"), norm[:4], strict=True):
            self._check(f"norm's {name}", tensor, (size,), self.precision)

    def _dense(self, arguments: Arguments) -> Arguments:
        """With the maps in one layout and the other tensors contiguous."""
        formats = self.format, torch.contiguous_format, self.format, *[torch.contiguous_format] * 17
        return [
            each.contiguous(memory_format=format) if isinstance(each, Tensor) else each
            for each, format in zip(arguments, formats, strict=True)
        ]

    def forward(
        self,
        arguments: Arguments,
        tracing: bool = False,
        conv: Tensor | None = None,
        running: tuple[Running, Running] = UNTRACKED,
    ) -> Sequence[Any]:
        """The output, and the mean and variance of each norm that measures the batch."""
        if self._copies and not tracing:
            arguments = self._dense(arguments)
        output = self._new_output()
        results: list[Any] = [output]
        norms = []
        for start, new in zip((3, 9), self._new_channels, strict=True):
            weight, bias, mean, var, eps, batch = arguments[start : start + 6]
            if batch:
                mean, var = new(), new()
            results += (mean, var) if batch else (None, None)
            norms.append(Norm(weight, bias, mean, var, eps, batch))
        if tracing:
            return results
        if not self.shape[0]:
            return _zeroed(results)
        if conv is None:
            self._kernels().forward(*arguments[:3], *norms, self.geometry, output, running)
        else:
            self._kernels().module_forward(
                arguments[0], conv.contiguous(), *arguments[1:3], *norms, self.geometry, output
            )
        return results

    def gradient(self, arguments: Arguments, tracing: bool = False) -> Sequence[Any]:
        """The fields of `GhostGradients`."""
        if self._copies and not tracing:
            arguments = self._dense(arguments)
        input, weight, grad = arguments[:3]
        norms = Norm(*arguments[3:9]), Norm(*arguments[9:15])
        results: list[Any] = [self._new_input(), None if weight is None else self._new_weight()]
        for norm, new in zip(norms, self._new_channels, strict=True):
            if norm.batch and norm.mean is None:
                raise RuntimeError("the gradient needs the batch statistics that the forward pass returned")
            learns = norm.batch or norm.weight is not None or norm.bias is not None
            results += (new(), new()) if learns else (None, None)
        if tracing:
            return results
        if not self.shape[0]:
            return _zeroed(results)
        self._kernels().backward(grad, input, weight, *norms, self.geometry, GhostGradients(*results))
        return results

    def _kernels(self) -> Any:
        return backends.kernels(backends.select(self.backend, self.device, self.dtype), "ghost")


def convolved_dtype(input: Tensor) -> torch.dtype:
    """That of a convolution of CPU maps."""
    casts = input.dtype != torch.float64 and torch.is_autocast_enabled("cpu")
    return torch.get_autocast_dtype("cpu") if casts else input.dtype


def tensors_among(arguments: Arguments) -> tuple[Tensor | None, ...]:
    return *arguments[:7], *arguments[9:13]


_known: dict[tuple[Any, ...], tuple[tuple[Callable[..., bool], Call], ...]] = {}


def direct(
    arguments: Arguments, conv: Tensor | None = None, tracked: Sequence[Tracked | None] = ()
) -> Call | None:
    """The call, unless it must go through the dispatcher.

    The checks take longer than a small module's kernel, so one like an earlier call skips them.
    """
    if is_watched():
        return None
    tensors = conv, *tensors_among(arguments)
    for buffers in tracked:
        tensors += (None, None, None) if buffers is None else buffers[:3]
    given = [each for each in tensors if each is not None]
    try:
        settings = *arguments[7:9], *arguments[13:], conv is not None and convolved_dtype(arguments[0])
        key = arguments[0].shape, settings, *[each is None for each in tensors]
        variants = _known.get(key, ())
    except TypeError:  # symbolic sizes
        return None
    for matches, call in variants:
        if matches(*given):
            return call
    if not is_plain(given):
        return None
    call = Call(arguments, conv, tracked, repeated=True)
    if len(_known) >= _MAX_SHAPES:
        _known.clear()
    _known[key] = (matcher(given), call), *variants[: _MAX_VARIANTS - 1]
    return call


def _allocator(
    repeated: bool,
    device: torch.device,
    shape: Sequence[int],
    dtype: torch.dtype,
    format: torch.memory_format = torch.contiguous_format,
) -> Callable[[], Tensor]:
    empty = functools.partial(torch.empty, shape, dtype=dtype, device=device, memory_format=format)
    return allocator(shape, empty(device="meta").stride(), dtype, device) if repeated else empty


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


def _zeroed(results: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if each is None else each.zero_() for each in results]
