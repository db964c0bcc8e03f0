"""What `quantize` makes of adder layers."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, fx, nn

from adderops import backends
from adderops.backends.reference.quantized import levels
from adderops.layers.fused_adder import GEOMETRY, FusedAdder, as_maps, from_maps
from adderops.ops import capture
from adderops.ops.adder import quantized
from adderops.ops.arguments import window_of
from adderops.ops.norm import adder_output
from adderops.ops.registration import define

_AFFINE = {"scale": "weight", "shift": "bias"}  # with their names in a norm


class QuantizedLayer(nn.Module):
    """Takes an adder layer's place, with its attributes and hooks. Its child `fused0` has the numbers."""

    fused0: "QuantizedAdder"
    _turn = 0  # a state of 0.2.0 may bring a child for each of a forward pass's calls, which then take turns

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        shared = {
            name: each for name, each in vars(layer).items() if not name.startswith("_") or "hook" in name
        }
        vars(self).update({name: each for name, each in shared.items() if not isinstance(each, Tensor)})
        self.has_bias = layer._parameters.get("bias") is not None

    def forward(self, input: Tensor) -> Tensor:
        child: Any = self.fused0
        if len(self._modules) > 1:
            child, self._turn = self._modules[f"fused{self._turn}"], (self._turn + 1) % len(self._modules)
        if isinstance(input, fx.Proxy):  # one node, since what it does depends on its input's shape
            tracer: Any = input.tracer
            return tracer.create_proxy("call_module", tracer.path_of_module(child), (input,), {})
        return child(input)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        count = next(index for index in itertools.count(1) if f"{prefix}fused{index}.grid" not in state)
        if f"{prefix}fused0.grid" in state and count != len(self._modules):
            first, self._turn = self.fused0, 0
            self._modules.clear()
            self.fused0 = first
            for index in range(1, count):
                copies = first.weight_levels.clone(), first.grid.clone(), first.bias
                self.add_module(f"fused{index}", QuantizedAdder(self, *copies, None))
        super()._load_from_state_dict(state, prefix, *args)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weight", "bias") and name not in self._parameters and name not in self._buffers:
            raise AttributeError(f"a quantized layer has no {name}: change the buffers of its child fused0")
        super().__setattr__(name, value)


class QuantizedAdder(FusedAdder):
    """An adder layer whose distances are integers. With its norm, if it has one, it gives

        (bias - sums(input) * step) * scale + shift

    `weight_levels` is uint8 and 4-D, with sizes of 1 for the axes that a 1-D or linear layer lacks. `grid`
    holds `1 / step`, the zero point and the top level. No tensor depends on the device or instruction set.

    The norm stays in the model, and `scale` and `shift` are its weight and bias. It subtracts its mean, so
    the layer alone adds `offset` to `bias`. Without a norm, `scale` and `shift` are buffers of the layer.
    """

    weight_levels: Tensor
    grid: Tensor
    bias: Tensor
    offset: Tensor
    norm: Any

    def __init__(
        self, layer: nn.Module, weight_levels: Tensor, grid: Tensor, bias: Tensor, norm: Any
    ) -> None:
        """`bias` is the layer's alone. The norm's variance must be folded into its weight."""
        super().__init__(layer)
        vars(self)["norm"] = norm
        offset = torch.zeros_like(bias) if norm is None else norm.running_mean.clone()
        self.register_buffer("weight_levels", weight_levels)
        for name, value in {"grid": grid, "bias": bias - offset, "offset": offset}.items():
            self.register_buffer(name, value.float())
        if norm is None:
            self._add_affine()

    @property
    def step(self) -> float:
        """The distance between neighbouring levels, of inputs and weights alike."""
        return 1 / self.grid[0].item()

    @property
    def zero_point(self) -> int:
        return int(self.grid[1])

    @property
    def bits(self) -> int:
        return int(self.grid[2]).bit_length()

    def levels(self, input: Tensor) -> Tensor:
        """The uint8 level that each input value is rounded to."""
        return levels(input, self.grid).to(torch.uint8)

    def sums(self, input: Tensor) -> Tensor:
        """`sum(abs(levels - weight_levels))` over each window, as int32. Every backend gives the same."""
        return _convolve(self.padded(input), self.weight_levels, self.grid, (None,) * 3, *self.geometry())

    def forward(self, input: Tensor) -> Tensor:
        run = quantized_layer if capture.is_active() else _quantized_layer
        return run(self.padded(input), *self.arguments())

    def arguments(self) -> tuple[Any, ...]:
        affine = [self._buffers.get(name) for name in _AFFINE]
        return self.weight_levels, self.grid, self.bias, self.offset, *affine, *self.geometry()

    def extra_repr(self) -> str:
        return f"weight_levels={tuple(self.weight_levels.shape)}"

    def __getattr__(self, name: str) -> Any:
        if name in _AFFINE and name not in self._buffers and self.norm is not None:
            return getattr(self.norm, _AFFINE[name])
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _AFFINE and name not in self._buffers:
            setattr(self.norm, _AFFINE[name], nn.Parameter(value, requires_grad=False))
        else:
            super().__setattr__(name, value)

    def _add_affine(self) -> None:
        self._buffers.update(scale=torch.ones_like(self.bias), shift=torch.zeros_like(self.bias))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The definition is in float32, whatever the maps' type."""

        def moved(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        return super()._apply(moved, recurse)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """Either model may have been calibrated without reaching the norm."""
        if f"{prefix}bias" in state and (f"{prefix}scale" in state) != ("scale" in self._buffers):
            self._add_affine()
            state = {prefix + name: self._buffers[name] for name in _AFFINE} | state
        super()._load_from_state_dict(state, prefix, *args)


def _convolve(
    input: Tensor, weight: Tensor, grid: Tensor, affine: Sequence[Tensor | None], stride: Sequence[int],
    padding: Sequence[int], same: bool, dilation: Sequence[int], groups: int,
) -> Tensor:  # fmt: skip
    if not isinstance(input, Tensor):
        raise TypeError(f"input must be a tensor, got {type(input).__name__}")
    axes, maps = len(stride), as_maps(input, len(stride))
    _, *window = window_of(weight.shape[4 - axes :], stride, "same" if same else padding, dilation)
    maps = maps.float() if maps.dtype in (torch.float16, torch.bfloat16) else maps  # too coarse for raw sums
    options = *window, groups, "identity", backends.chosen()
    return from_maps(quantized.forward((maps, weight, grid, *affine, None), options), input, axes)


def _quantized_layer(
    input: Tensor, weight: Tensor, grid: Tensor, bias: Tensor, offset: Tensor, scale: Tensor | None,
    shift: Tensor | None, *geometry: Any,
) -> Tensor:  # fmt: skip
    # The offset comes last, so that only the result is rounded to its size.
    if scale is None or shift is None:
        scale, shift = torch.ones_like(bias), offset
    else:
        shift = offset * scale + shift
    return adder_output.wrap(_convolve(input, weight, grid, (bias, scale, shift), *geometry))


quantized_layer = define(
    "quantized_layer(Tensor input, Tensor weight, Tensor grid, Tensor bias, Tensor offset, Tensor? scale, "
    f"Tensor? shift, {GEOMETRY}) -> Tensor",
    _quantized_layer,
)
