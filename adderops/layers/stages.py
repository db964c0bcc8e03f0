"""Runs of modules, as one batch norm or Ghost operator where that can stand in, and one by one elsewhere."""

from typing import Any

import torch
from torch import Tensor, nn

from adderops import backends
from adderops.backends.batch_norm_interface import Norm
from adderops.backends.interface import PRECISION
from adderops.layers import fusible
from adderops.ops.ghost import ghost, ghost_call, ghost_module
from adderops.ops.ghost.pointwise import DTYPES, channel_scale, covers, gated, pointwise
from adderops.ops.norm import adder_output, batch_norm
from adderops.ops.norm.offsets import Offsets
from adderops.ops.norm.running_statistics import Tracked, run_and_update

_BATCH_NORMS = nn.BatchNorm2d, nn.BatchNorm1d
_NO_NORM = Norm()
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
        return fused_norm(own, norm, activation, residual)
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


def fused_norm(
    input: Tensor, norm: nn.Module, activation: str = "identity", residual: Tensor | None = None
) -> Tensor:
    """The batch norm operator, on a module that `fusible` accepts."""
    tracked = _tracked(norm, adder_output.offsets_of(input))
    input, residual = adder_output.plain(input), adder_output.plain(residual)
    inside = residual is not None and (residual.dtype, residual.shape) == (input.dtype, input.shape)
    state = _norm_state(norm, PRECISION[input.dtype])
    output = batch_norm.call(input, state, tracked, activation, residual if inside else None)
    return output if inside else add(output, residual)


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
    """The Ghost operator on modules that `fusible` accepts. Without `first` it takes the depthwise form.

    `primary` is the weight of a convolution that comes before, if it `joins_operator`.
    """
    offsets = adder_output.offsets_of(input) if primary is None else None
    input, residual = adder_output.plain(input), adder_output.plain(residual)
    dtype = PRECISION[input.dtype]
    one, two = _norm_state(first, dtype), _norm_state(second, dtype)
    inside = residual is not None and (residual.dtype, residual.shape) == (
        input.dtype if primary is None else ghost_module.convolved_dtype(input),
        (input.shape[0], channels, *input.shape[2:]),
    )
    vectors = one.weight, one.bias, one.mean, one.var, two.weight, two.bias, two.mean, two.var
    tensors = input, _attribute(conv, "weight", dtype), residual if inside else None, *vectors
    form = channels, conv.stride[0], first is not None, activation
    options = ghost_call.Options(one.eps, one.batch, two.eps, two.batch, *form, backends.chosen())
    tracked = _tracked(first, offsets), _tracked(second, None)
    if primary is None:
        output = run_and_update(ghost.forward, tensors, options, tracked)
    else:
        output = ghost_module.call(primary, tensors, options, tracked)
    return output if inside else add(output, residual)


def _attribute(module: nn.Module, name: str, dtype: torch.dtype | None = None) -> Any:
    """A parameter or buffer, as `dtype` if it is 16-bit. Its dictionary is much quicker than getattr."""
    if name in module._parameters:
        tensor: Tensor | None = module._parameters[name]
    else:
        tensor = module._buffers[name] if name in module._buffers else getattr(module, name)
    return tensor.to(dtype) if dtype and tensor is not None and tensor.dtype.itemsize == 2 else tensor


def _norm_state(norm: Any, dtype: torch.dtype) -> Norm:
    if not isinstance(norm, _BATCH_NORMS):
        return _NO_NORM
    weight, bias = _attribute(norm, "weight", dtype), _attribute(norm, "bias", dtype)
    if norm.training:
        return Norm(weight, bias, None, None, norm.eps, True)
    mean, var = _attribute(norm, "running_mean", dtype), _attribute(norm, "running_var", dtype)
    return Norm(weight, bias, mean, var, norm.eps, mean is None)


def _tracked(norm: Any, offsets: Offsets | None) -> Tracked | None:
    if not (isinstance(norm, _BATCH_NORMS) and norm.training and norm.track_running_stats):
        return None
    mean = _attribute(norm, "running_mean")
    if mean is None:
        return None
    return Tracked(
        mean, _attribute(norm, "running_var"), _attribute(norm, "num_batches_tracked"), norm.momentum, offsets
    )
