"""What `quantize` makes of adder layers."""

import operator
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from adderops import backends
from adderops.backends.reference.quantized import levels
from adderops.layers.fused_adder import Call, FusedAdder
from adderops.ops import quantized

_STATE = operator.itemgetter("weight_levels", "grid", "bias", "scale", "shift")


class QuantizedAdder(FusedAdder):
    """A fused adder layer whose distances are integers:

        activation((bias - sums(input) * step) * scale + shift + residual)

    `weight_levels` is uint8 and 4-D, with sizes of 1 for the axes that a 1-D or linear layer lacks. `grid`
    holds `1 / step`, the zero point and the top level. No tensor depends on the device or instruction set.
    """

    weight_levels: Tensor
    grid: Tensor
    _operator = quantized

    @classmethod
    def adopt(cls, layer: FusedAdder, weight_levels: Tensor, grid: Tensor, remainder: Tensor) -> None:
        """Makes the layer a quantized one. `remainder` is what each channel's distance loses by that."""
        layer.__class__ = cls
        layer.register_buffer("weight_levels", weight_levels)
        layer.register_buffer("grid", grid)
        layer.bias = layer.bias - remainder
        _settle(layer)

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
        unbatched = self.axes > 0 and input.dim() == self.axes + 1
        input = input.unsqueeze(0) if unbatched else input
        sums = self._restored(self._operate(self._as_maps(input), None, None, None, None, "identity"), input)
        return sums.squeeze(0) if unbatched else sums

    def extra_repr(self) -> str:
        shape = tuple(self.weight_levels.shape)
        return f"weight_levels={shape}, stride={self.stride}, activation={self.activation!r}"

    def _call(self, maps: Tensor, bias: Any, scale: Any, shift: Any, residual: Any, activation: str) -> Call:
        weight, grid = self._buffers["weight_levels"], self._buffers["grid"]
        options = self.stride, self.padding, self.dilation, self.groups, activation, backends.chosen()
        return (maps, weight, grid, bias, scale, shift, residual), options

    def _state(self) -> tuple[Any, ...]:
        return _STATE(self._buffers)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        _settle(self)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _settle(self)


def _settle(layer: nn.Module) -> None:
    """The definition is in float32, whatever the activations' dtype."""
    buffers: dict[str, Any] = layer._buffers
    buffers |= {name: each.float() for name, each in buffers.items() if each.dtype == torch.float64}
    # Loaded, copied or moved in inference mode, the weight counts no changes. Each call would then have to
    # compare it with its packed form, so a view of its storage that does count them takes its place.
    if (weight := buffers["weight_levels"]).is_inference():
        with torch.inference_mode(False):
            counted = torch.empty(0, dtype=weight.dtype, device=weight.device)
            place = weight.storage_offset(), weight.shape, weight.stride()
            buffers["weight_levels"] = counted.set_(weight.untyped_storage(), *place)
