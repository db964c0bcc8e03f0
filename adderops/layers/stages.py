"""Runs of modules, as one Ghost operator where it can stand in for them and one by one where it cannot."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from adderops import backends
from adderops.layers import fusible
from adderops.ops import adder_output, following
from adderops.ops.bilinear import DTYPES
from adderops.ops.ghost import call_ghost
from adderops.ops.ghost_call import NO_NORM, PRECISION, convolved_dtype
from adderops.ops.ghost_module import call_module
from adderops.ops.offsets import Offsets
from adderops.ops.pointwise import channel_scale, covers, gated, pointwise
from adderops.ops.running_statistics import Tracked

_AFFINE = ("weight", "bias")
_STATE = (*_AFFINE, "running_mean", "running_var")
# Our products are float32. With more input channels, a processor's 16-bit instructions save more than fusing.
_AUTOCAST_DEPTH = 256


def add(maps: Tensor, residual: Tensor | None) -> Tensor:
    """The sum in the dtype of `maps`, as `+=` gives it."""
    if residual is None:
        return maps
    total = maps + residual
    return total.to(maps.dtype) if isinstance(total, Tensor) else total


def pool(maps: Tensor) -> Tensor:
    """The mean of each map. A sum's gradient is a view; a mean's is a new tensor in the wrong layout."""
    if not isinstance(maps, Tensor) or not maps.requires_grad or maps.dtype == torch.float16:
        return maps.mean((2, 3), keepdim=True)
    return maps.sum((2, 3), keepdim=True) / (maps.shape[2] * maps.shape[3])


def _is_on_cpu_backend(input: Any) -> bool:
    """Whether the CPU backend's products may run. Compilers and exporters do better with torch's."""
    return (
        not torch.compiler.is_compiling()
        and fusible.takes(input)
        and input.is_cpu
        and backends.select(None, input.device, input.dtype) == "cpu"
    )


def _has_products(input: Any) -> bool:
    return _is_on_cpu_backend(input) and input.dtype in DTYPES and not torch.is_autocast_enabled("cpu")


def joins_operator(input: Tensor, conv: Any) -> bool:
    """Whether `fused` may take this convolution as its `primary`."""
    if not (_is_on_cpu_backend(input) and fusible.is_narrow_pointwise(conv)):
        return False
    return conv.in_channels <= _AUTOCAST_DEPTH if torch.is_autocast_enabled("cpu") else input.dtype in DTYPES


def convolve(input: Tensor, conv: Any) -> Tensor:
    if _has_products(input) and fusible.is_narrow_pointwise(conv):
        return pointwise((input, conv.weight), (False, backends.chosen()))
    return conv(input)


def scale(maps: Tensor, gates: Tensor, resize: bool = False) -> Tensor:
    """The product. The gates are broadcast or, with `resize`, resized by nearest neighbours."""
    if (
        _has_products(maps)
        and (gates.dtype, gates.dim()) == (maps.dtype, 4)
        and (resize or gates.shape[2:] == (1, 1))
        and covers(maps.shape, gates.shape)
    ):
        return channel_scale((maps, gates), (backends.chosen(),))
    return gated(maps, gates) if resize else maps * gates


def norm_act(
    input: Tensor, norm: nn.Module, act: nn.Module | None = None, residual: Tensor | None = None
) -> Tensor:
    activation = fusible.activation_name(act)
    if activation and fusible.is_norm(norm) and fusible.takes(own := adder_output.for_our_norm(input)):
        return fused(own, norm, None, None, activation, own.shape[1], residual)
    return add(norm(input) if act is None else act(norm(input)), residual)


def conv_norm(input: Tensor, conv: nn.Module, norm: nn.Module, act: nn.Module | None = None) -> Tensor:
    activation = fusible.activation_name(act)
    if activation and fusible.is_depthwise(conv, False) and fusible.is_norm(norm) and fusible.takes(input):
        return fused(input, None, conv, norm, activation, input.shape[1], None)
    return norm_act(convolve(input, conv), norm, act)


def conv_norms(input: Tensor, sequence: nn.Module, pairs: int) -> Tensor:
    """`sequence(input)`, where that is normally `pairs` convolutions that are each followed by a norm."""
    modules = fusible.members(sequence, 2 * pairs)
    if modules is None:
        return sequence(input)
    for index in range(0, 2 * pairs, 2):
        input = conv_norm(input, modules[index], modules[index + 1])
    return input


def fused(
    input: Tensor,
    first: nn.Module | None,
    conv: Any,
    second: nn.Module | None,
    activation: str,
    channels: int,
    residual: Tensor | None,
    *,
    primary: Tensor | None = None,
) -> Tensor:
    """The operator on modules that `fusible` accepts. Without `first` it takes the depthwise form.

    `primary` is the weight of a convolution that comes before, if it `joins_operator`.
    """
    offsets = adder_output.offsets_of(input) if primary is None else None
    input, residual = adder_output.plain(input), adder_output.plain(residual)
    dtype = PRECISION[input.dtype]
    weight, stride = (None, 1) if conv is None else (_attribute(conv, "weight", dtype), conv.stride[0])
    inside = residual is not None and (residual.dtype, residual.shape) == (
        input.dtype if primary is None else convolved_dtype(input),
        (input.shape[0], channels, *input.shape[2:]),
    )
    arguments = (
        input,
        weight,
        residual if inside else None,
        *_norm_arguments(first, dtype),
        *_norm_arguments(second, dtype),
        channels,
        stride,
        first is not None,
        activation,
        backends.chosen(),
    )
    tracked = _tracked(first, offsets), _tracked(second, None)
    if primary is None:
        output = call_ghost(*arguments, tracked=tracked)[0]
        if offsets:
            following.settle()
    else:
        output = call_module(primary, *arguments, tracked=tracked)[0]
    return output if inside else add(output, residual)


def _attribute(module: nn.Module, name: str, dtype: torch.dtype | None = None) -> Any:
    """A parameter or buffer, as `dtype` if it is 16-bit. Its dictionary is much quicker than getattr."""
    if name in module._parameters:
        tensor: Tensor | None = module._parameters[name]
    else:
        tensor = module._buffers[name] if name in module._buffers else getattr(module, name)
    return tensor.to(dtype) if dtype and tensor is not None and tensor.dtype.itemsize == 2 else tensor


def _norm_arguments(norm: Any, dtype: torch.dtype) -> tuple[Any, ...]:
    if not isinstance(norm, _BatchNorm):
        return NO_NORM
    tensors = [_attribute(norm, name, dtype) for name in (_AFFINE if norm.training else _STATE)]
    if norm.training:
        return *tensors, None, None, norm.eps, True
    return *tensors, norm.eps, tensors[2] is None


def _tracked(norm: Any, offsets: Offsets | None) -> Tracked | None:
    if not (isinstance(norm, _BatchNorm) and norm.training and norm.track_running_stats):
        return None
    mean = _attribute(norm, "running_mean")
    if mean is None:
        return None
    return Tracked(
        mean, _attribute(norm, "running_var"), _attribute(norm, "num_batches_tracked"), norm.momentum, offsets
    )
