"""An adder layer as a plan sees it: one operator on maps, whatever the layer's kind."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from adderops import functional
from adderops.layers.adder import pad_sides
from adderops.ops.arguments import padding_per_side
from adderops.ops.norm import adder_output
from adderops.ops.registration import define

# Of a layer along 0, 1 or 2 axes, with a number for each axis. `same` stands for `padding="same"`.
GEOMETRY = "int[] stride, int[] padding, bool same, int[] dilation, int groups"


class FusedAdder(nn.Module):
    """The child `fused0` of an adder layer in a fused model. It reads all its state from that layer."""

    layer: Any

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        vars(self)["layer"] = layer  # not as a child, since it is the parent
        self.eval()

    def forward(self, input: Tensor) -> Tensor:
        return adder_layer(self.padded(input), *self.arguments())

    def arguments(self) -> tuple[Any, ...]:
        """The operator's, after its input."""
        layer = self.layer
        return layer.weight, layer.bias, *self.geometry(), layer.centred, layer.input_grad, layer.weight_grad

    def geometry(self) -> tuple[Any, ...]:
        """As `GEOMETRY`, for an input that is `padded`."""
        layer = self.layer
        if not hasattr(layer, "stride"):
            return (), (), False, (), 1
        padding = layer.padding if layer.padding_mode == "zeros" else "valid"
        sides = (0,) * len(layer.stride) if isinstance(padding, str) else padding
        return layer.stride, sides, padding == "same", layer.dilation, layer.groups

    def padded(self, input: Tensor) -> Tensor:
        """The kernels pad with zeros only."""
        layer = self.layer
        if getattr(layer, "padding_mode", "zeros") == "zeros":
            return input
        sides = padding_per_side(layer.padding, layer.kernel_size, layer.stride, layer.dilation)
        return pad_sides(input, sides, layer.padding_mode)


def as_maps(input: Tensor, axes: int) -> Tensor:
    """A signal is one row, and a linear layer's rows are the pixels of one channels-last image."""
    input = adder_output.plain(input)
    if not axes:
        rows = math.prod(input.shape[:-1])
        return input.reshape(*((1, 1, rows) if rows else (0, 1, 1)), input.shape[-1]).permute(0, 3, 1, 2)
    if input.dim() not in (axes + 1, axes + 2):
        raise RuntimeError(f"expected a {axes + 1}-D or {axes + 2}-D input, got shape {tuple(input.shape)}")
    batched = input if input.dim() == axes + 2 else input.unsqueeze(0)
    return batched if axes == 2 else batched.unsqueeze(2)


def from_maps(maps: Tensor, input: Tensor, axes: int) -> Tensor:
    """The layer's output for that input."""
    if not axes:
        return maps.permute(0, 2, 3, 1).reshape(*input.shape[:-1], maps.shape[1]).contiguous()
    batched = maps if axes == 2 else maps.squeeze(2).contiguous()
    return batched if input.dim() == axes + 2 else batched.squeeze(0)


def _adder_layer(
    input: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int],
    same: bool, dilation: Sequence[int], groups: int, centred: bool, input_grad: str, weight_grad: str,
) -> Tensor:  # fmt: skip
    options: Any = {"centred": centred, "input_grad": input_grad, "weight_grad": weight_grad}
    if not stride:
        return functional.adder_linear(input, weight, bias, **options)
    convolve = functional.adder_conv2d if len(stride) == 2 else functional.adder_conv1d
    geometry = tuple(stride), "same" if same else tuple(padding), tuple(dilation), groups
    return convolve(input, weight, bias, *geometry, **options)


# Dynamo and torch.export keep a composite operator as one node.
adder_layer = define(
    f"adder_layer(Tensor input, Tensor weight, Tensor? bias, {GEOMETRY}, bool centred, str input_grad, "
    "str weight_grad) -> Tensor",
    _adder_layer,
)
