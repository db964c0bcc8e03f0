"""What `fuse` makes of adder layers."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import _C, Tensor, fx, nn

from adderops import backends
from adderops.backends.interface import ConvGeometry
from adderops.backends.reference.ghost import ACTIVATE
from adderops.layers.adder import pad_sides
from adderops.layers.form import AdderModule
from adderops.ops import adder_output, centred, fused_adder_conv
from adderops.ops.adder_conv import HALF
from adderops.ops.arguments import sign_gradients
from adderops.ops.dispatch import is_plain
from adderops.ops.fused_calls import Repeat

# The ways to write a residual's addition. They differ in the sum's dtype and layout.
ADDITIONS: dict[str, Callable[[Tensor, Any], Tensor]] = {
    "y + r": operator.add,
    "r + y": lambda y, r: r + y,
    "y += r": operator.iadd,
}

Call = tuple[tuple[Any, ...], tuple[Any, ...]]  # an operator's tensors and options

# Sized to the batch sizes and image shapes that a server sees. Each takes under a kilobyte.
_MAX_REPEATS = 256


class Affine(NamedTuple):
    """A norm in eval mode: `(v - mean) * scale + shift` along `axis`."""

    mean: Tensor
    scale: Tensor
    shift: Tensor
    axis: int = 1


def raw_bias(weight: Tensor, bias: Tensor | None, is_centred: bool) -> Tensor:
    """In float64, the bias with which the raw form gives a layer's output."""
    wide = weight.new_zeros(len(weight), dtype=torch.float64) if bias is None else bias.detach().double()
    return centred.with_offset(wide, weight.detach().double()) if is_centred else wide


class FusedAdder(AdderModule):
    """An adder layer of any kind, its norm, a residual's addition and an activation, as one operator.

    The weight is the layer's own parameter. `bias` is the layer's, with a centred layer's offset, less the
    norm's `mean`. No tensor depends on the device or instruction set, and none becomes 16-bit: `.to()` only
    narrows `dtype`, that of the activations.
    """

    bias: Tensor
    mean: Tensor
    scale: Tensor
    shift: Tensor
    _repeats: tuple[Any, Any, Any] = None, None, None
    _operator: Any = fused_adder_conv

    def __init__(self, layer: Any, norm: Affine, activation: str, addition: str = "y + r") -> None:
        super().__init__()
        self.weight, self.dtype = layer.weight, layer.weight.dtype
        self.centred = layer.centred
        bias = raw_bias(layer.weight, layer.bias, layer.centred) - norm.mean
        for name, value in zip(("bias", "mean", "scale", "shift"), (bias, *norm[:3]), strict=True):
            self.register_buffer(name, value.to(self.weight, copy=True))
        self.activation, self.addition, self.norm_axis = activation, addition, norm.axis
        self.eta, self.signs = layer.eta, sign_gradients(layer.input_grad, layer.weight_grad)
        self.axes = self.weight.dim() - 2
        self.padding_mode = getattr(layer, "padding_mode", "zeros")
        self.sides = sides = layer._padding_per_side() if self.axes else ()
        # The operator has two axes, and pads with zeros only.
        ones, zeros = (1,) * (2 - self.axes), (0,) * (2 - self.axes)
        padding = (*zeros, *sides[: self.axes], *zeros, *sides[self.axes :])
        self.kernel_size = (*ones, *self.weight.shape[2:])
        self.out_channels = len(self.weight)
        self.stride = (*ones, *getattr(layer, "stride", ()))
        self.padding = padding if self.padding_mode == "zeros" else (0, 0, 0, 0)
        self.dilation = (*ones, *getattr(layer, "dilation", ()))
        self.groups = getattr(layer, "groups", 1)
        self.eval()

    @property
    def geometry(self) -> ConvGeometry:
        return ConvGeometry(self.stride, self.padding, self.dilation, self.groups)

    def forward(self, input: Tensor, residual: Any = None) -> Tensor:
        if not isinstance(input, Tensor):
            return _as_leaf(self, input, residual)
        input, residual = adder_output.plain(input), adder_output.plain(residual)
        if input.dtype != self.dtype and input.dtype in HALF:  # as under autocast
            input = input.to(self.dtype)
        if (repeats := self._repeats_for(input, residual)) is not None:
            dtype, device = input.dtype, input.device
            added = residual is None or (residual.shape, residual.stride(), residual.dtype, residual.device)
            key = input.shape, input.stride(), dtype, device, added, backends.select(None, device, dtype)
            if repeat := repeats.get(key):
                return self._through(repeat, input, residual)
        if input.dim() != self.axes + 2 and (self.norm_axis == 1 or not input.dim()):
            return self._finished(self._across_channels(input), residual)
        if residual is not None and not self._fits(residual, input):
            normed = self._restored(self._convolve(self._as_maps(input), None, "identity"), input)
            return self._finished(normed, residual)
        if repeats is None:
            return self._through(lambda x, r: self._convolve(x, r, self.activation), input, residual)
        if len(repeats) >= _MAX_REPEATS:
            repeats.clear()
        reshaped = None if residual is None else self._reshaped(residual)
        call = self._call(self._as_maps(input), self.bias, self.scale, self.shift, reshaped, self.activation)
        repeats[key] = repeat = self._operator.repeater(*call)
        return self._through(repeat, input, residual)

    def unmerged(self, input: Tensor) -> Tensor:
        """What the adder layer alone gave."""
        unbatched = self.axes > 0 and input.dim() == self.axes + 1
        input = input.unsqueeze(0) if unbatched else input
        maps = self._as_maps(input.to(self.scale.dtype) if input.dtype in HALF else input)
        one = torch.ones_like(self.scale)
        output = self._restored(
            self._operate(maps, self.bias + self.mean, one, 0 * one, None, "identity"), input
        )
        return output.squeeze(0) if unbatched else output

    def extra_repr(self) -> str:
        return f"weight={tuple(self.weight.shape)}, stride={self.stride}, activation={self.activation!r}"

    def _convolve(self, maps: Tensor, residual: Tensor | None, activation: str) -> Tensor:
        """The arithmetic, on 4-D maps that need only zero padding. The residual is like the result."""
        return self._operate(maps, self.bias, self.scale, self.shift, residual, activation)

    def _operate(self, maps: Tensor, *arguments: Any) -> Tensor:
        return self._operator.forward(*self._call(maps, *arguments))

    def _call(self, maps: Tensor, bias: Any, scale: Any, shift: Any, residual: Any, activation: str) -> Call:
        weight: Tensor = self.weight
        filters = weight if self.axes == 2 else weight.reshape(self.out_channels, -1, *self.kernel_size)
        if self.centred and weight.requires_grad and torch.is_grad_enabled():
            bias = bias + centred.offset_gradient(weight, self.signs[1])
        options = (
            self.stride,
            self.padding,
            self.dilation,
            self.groups,
            *self.signs,
            backends.chosen(),
            activation,
        )
        return (maps, filters, bias, scale, shift, residual), options

    def _state(self) -> tuple[Any, ...] | None:
        """The weight and the other tensors that a call reads, or None if calls must not be repeated."""
        # The dictionaries, since a module's own attribute lookup costs half a microsecond each time.
        weight, buffers = self._parameters.get("weight"), self._buffers
        if type(weight) is not nn.Parameter:
            return None
        return weight, buffers["bias"], buffers["scale"], buffers["shift"]

    def _repeats_for(self, input: Tensor, residual: Any) -> dict[Any, Repeat] | None:
        """The calls already checked against the present state, or None if this one needs the dispatcher.

        At batch 1, checking each call anew would take a small network as long as its arithmetic.
        """
        added = residual is None or isinstance(residual, Tensor)
        if not (added and is_plain((input, residual))) or (state := self._state()) is None:
            return None
        if torch.is_grad_enabled() and _C._any_requires_grad(input, residual, *state):
            return None
        places = state[0].shape, state[0].stride(), *map(Tensor.data_ptr, state)
        known, repeats, _ = self._repeats
        if places != known:
            if not is_plain(state):
                return None
            # The storage is kept alive, so that no other tensor can take these addresses.
            vars(self)["_repeats"] = _, repeats, _ = places, {}, [*map(Tensor.detach, state)]
        return repeats

    def _through(self, convolve: Repeat, input: Tensor, residual: Any) -> Tensor:
        if self.axes == 2 and self.padding_mode == "zeros":
            output = convolve(input, residual)
        else:
            added = None if residual is None else self._reshaped(residual)
            output = self._restored(convolve(self._as_maps(input), added), input)
        if residual is not None and self.addition == "r + y" and residual.is_contiguous():
            return output.contiguous()
        return output

    def _as_maps(self, input: Tensor) -> Tensor:
        if self.padding_mode != "zeros":
            input = pad_sides(input, self.sides, self.padding_mode)
        return self._reshaped(input)

    def _reshaped(self, tensor: Tensor) -> Tensor:
        """A signal is one row, and a linear layer's rows are the pixels of one channels-last image."""
        if self.axes:
            return tensor if self.axes == 2 else tensor.unsqueeze(-2)
        rows = math.prod(tensor.shape[:-1])
        return tensor.reshape(*((1, 1, rows) if rows else (0, 1, 1)), tensor.shape[-1]).permute(0, 3, 1, 2)

    def _restored(self, maps: Tensor, input: Tensor) -> Tensor:
        if self.axes:
            return maps if self.axes == 2 else maps.squeeze(2).contiguous()
        return maps.permute(0, 2, 3, 1).reshape(*input.shape[:-1], self.out_channels).contiguous()

    def _fits(self, residual: Any, input: Tensor) -> bool:
        """Whether the residual is like the result, so that adding it neither broadcasts nor promotes."""
        if not isinstance(residual, Tensor) or (residual.dtype, residual.device) != (
            input.dtype,
            input.device,
        ):
            return False
        if not self.axes:
            return residual.shape == (*input.shape[:-1], self.out_channels)
        sizes = []
        for axis in range(-self.axes, 0):
            padded = input.shape[axis] + self.sides[axis - self.axes] + self.sides[axis]
            sizes.append(
                (padded - (self.kernel_size[axis] - 1) * self.dilation[axis] - 1) // self.stride[axis] + 1
            )
        return residual.shape == (input.shape[0], self.out_channels, *sizes)

    def _finished(self, normed: Tensor, residual: Any) -> Tensor:
        total = normed if residual is None else ADDITIONS[self.addition](normed, residual)
        return ACTIVATE[self.activation](total)

    def _across_channels(self, input: Tensor) -> Tensor:
        """BatchNorm works on dimension 1, which here does not hold the layer's channels."""
        raw = self.unmerged(input) if self.axes < 2 and input.dim() > 1 else None
        if raw is None or raw.shape[1] != self.out_channels:
            raise ValueError(
                f"a layer fused with a BatchNorm of {self.out_channels} channels expects a "
                f"{self.axes + 2}-D input, got shape {tuple(input.shape)}"
            )
        normed = (raw.movedim(1, -1) - self.mean) * self.scale + self.shift
        return normed.movedim(-1, 1).contiguous().to(input.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keeping_precision(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return (
                torch.empty_like(moved, dtype=torch.float32).copy_(tensor) if moved.dtype in HALF else moved
            )

        self.dtype = fn(self.scale.new_empty(0, dtype=self.dtype)).dtype
        return super()._apply(keeping_precision, recurse)

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self).pop("_repeats", None)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_repeats"}


class MergedAdder(nn.Module):
    """Takes the place of a merged adder layer, and holds a fused layer for each place where it was merged.

    Code that `fuse` did not rewrite may still call it, and gets what the adder layer alone gave.
    """

    fused0: FusedAdder

    def __init__(self, layer: Any) -> None:
        super().__init__()
        public = {k: v for k, v in vars(layer).items() if not k.startswith("_") and not isinstance(v, Tensor)}
        public.pop("centred", None)
        vars(self).update(public)
        self.register_parameter("bias", layer.bias)

    @property
    def weight(self) -> Tensor:
        return self.fused0.weight

    @property
    def centred(self) -> bool:
        return self.fused0.centred

    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(input, Tensor):
            return _as_leaf(self, input, None)
        if self.fused0.dtype in HALF and not self.fused0.centred:
            raise RuntimeError(
                f"raw adder outputs cannot be {self.fused0.dtype}: they lie far from zero and vary little. "
                "This layer has no BatchNorm, or was called apart from the BatchNorm, by code that fuse "
                "could not trace or with other arguments. Keep the model in float32 and use torch.autocast"
            )
        return adder_output.wrap(self.fused0.unmerged(input).to(self.fused0.dtype))


class LoneAdder(MergedAdder):
    """Holds a layer that was merged with nothing, so that its raw output is that of `fused0`."""

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        zeros, axis = layer.weight.new_zeros(len(layer.weight)), 1 if layer.weight.dim() > 2 else -1
        self.fused0 = FusedAdder(layer, Affine(zeros, torch.ones_like(zeros), zeros, axis), "identity")

    def forward(self, input: Tensor) -> Tensor:
        layer: Any = self._modules["fused0"]
        batched = isinstance(input, Tensor) and (input.dim() == layer.axes + 2 or not layer.axes)
        return (
            adder_output.wrap(layer(input)) if batched and layer.dtype not in HALF else super().forward(input)
        )


def _as_leaf(module: nn.Module, input: Any, residual: Any) -> Any:
    """Under torch.fx the module is one call, since what it does depends on its input's shape."""
    if not isinstance(input, fx.Proxy):
        raise TypeError(f"input must be a tensor, got {type(input).__name__}")
    tracer: Any = input.tracer
    args = (input,) if residual is None else (input, residual)
    return tracer.create_proxy("call_module", tracer.path_of_module(module), args, {})
