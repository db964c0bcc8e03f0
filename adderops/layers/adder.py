"""Adder layers. They do not subclass nn.Conv2d, since tools that fold BatchNorm into one would break them."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adderops import functional
from adderops.adaptive import check_eta
from adderops.adaptive.derived import FollowedModule
from adderops.backends.interface import ConvGeometry
from adderops.layers.form import AdderModule
from adderops.ops import capture, layout
from adderops.ops.adder.conv_shapes import check_geometry
from adderops.ops.arguments import Size, integer, padding_per_side, per_axis, sign_gradients
from adderops.ops.norm import adder_output

_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")
_AUTHORS_NAMES = {"adder": "weight", "b": "bias"}


class AdderLayer(FollowedModule, AdderModule):
    """The parameters and gradient options that every adder layer has."""

    bias: nn.Parameter | None
    fused0: nn.Module  # only after `fuse`

    def __init__(
        self,
        shape: Sequence[int],
        bias: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
        centred: bool,
        eta: float | None,
        input_grad: str,
        weight_grad: str,
    ) -> None:
        super().__init__()
        check_eta(eta)
        sign_gradients(input_grad, weight_grad)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.register_parameter("bias", nn.Parameter(self.weight.new_empty(shape[0])) if bias else None)
        self.centred, self.eta, self.input_grad, self.weight_grad = centred, eta, input_grad, weight_grad
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def _listing(self, always: str, **defaults: Any) -> str:
        """`always`, then the options that differ from their defaults."""
        defaults |= {"centred": False, "eta": 0.2, "input_grad": "hardtanh", "weight_grad": "full"}
        parts = [
            f"{k}={getattr(self, k)!r}" for k, default in defaults.items() if getattr(self, k) != default
        ]
        return ", ".join([always, *parts, *(["bias=False"] if self.bias is None else [])])

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for theirs, ours in _AUTHORS_NAMES.items():
            if prefix + theirs in state_dict and prefix + ours not in state_dict:
                state_dict[prefix + ours] = state_dict.pop(prefix + theirs)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class _AdderConv(AdderLayer):
    _axes: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: str | Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        centred: bool = False,
        eta: float | None = 0.2,
        input_grad: str = "hardtanh",
        weight_grad: str = "full",
    ) -> None:
        axes = self._axes
        self.kernel_size = per_axis("kernel_size", kernel_size, axes)
        self.stride = per_axis("stride", stride, axes)
        self.padding = padding if isinstance(padding, str) else per_axis("padding", padding, axes)
        self.dilation = per_axis("dilation", dilation, axes)
        self.groups = integer("groups", groups)
        if min(self.kernel_size) < 1:
            raise ValueError(f"kernel_size must be positive, got {self.kernel_size}")
        check_geometry(ConvGeometry(self.stride, self._padding_per_side(), self.dilation, self.groups), axes)
        self.in_channels = _count("in_channels", in_channels, self.groups)
        self.out_channels = _count("out_channels", out_channels, self.groups)
        if padding_mode not in _PADDING_MODES:
            raise ValueError(f"padding_mode must be one of {_PADDING_MODES}, got {padding_mode!r}")
        self.padding_mode = padding_mode
        shape = (self.out_channels, self.in_channels // self.groups, *self.kernel_size)
        super().__init__(shape, bias, device, dtype, centred, eta, input_grad, weight_grad)

    def forward(self, input: Tensor) -> Tensor:
        if capture.is_active() and "fused0" in self._modules:
            return self.fused0(input)
        self.check_optimizer()
        padding = self.padding
        if self.padding_mode != "zeros":
            input, padding = pad_sides(input, self._padding_per_side(), self.padding_mode), (0,) * self._axes
        convolve = functional.adder_conv2d if self._axes == 2 else functional.adder_conv1d
        output = convolve(
            input,
            self.marked_weight(),
            self.bias,
            self.stride,
            padding,
            self.dilation,
            self.groups,
            centred=self.centred,
            input_grad=self.input_grad,
            weight_grad=self.weight_grad,
        )
        return output if self._weight_key is None else adder_output.keyed(output, self._weight_key)

    def extra_repr(self) -> str:
        return self._listing(
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, stride={self.stride}",
            padding=(0,) * self._axes,
            dilation=(1,) * self._axes,
            groups=1,
            padding_mode="zeros",
        )

    def _padding_per_side(self) -> tuple[int, ...]:
        return padding_per_side(self.padding, self.kernel_size, self.stride, self.dilation)


class AdderConv2d(_AdderConv):
    """`bias - sum(abs(x - w))` over each window, with the arguments of `torch.nn.Conv2d`.

    Raw outputs are large and negative, and centred ones wide, so follow it with a normalisation layer.

    Args:
        centred: add each filter's `sum(abs(w))`, which brings the output near zero. It may then be 16-bit.
            Loading a state sets this to the form of the layer that saved it.
        eta: before each optimizer step, the weight's gradient is rescaled to L2 norm
            `eta * sqrt(weight.numel())`. None leaves it raw.
        input_grad: `"hardtanh"` for `sum(g * clamp(w - x, -1, 1))`, or `"sign"` for the true gradient.
        weight_grad: `"full"` for `sum(g * (x - w))`, which centring makes `sum(g * x)`, or
            `"sign"` for the true gradient.
    """

    _axes = 2


class AdderConv1d(_AdderConv):
    """`AdderConv2d` along one axis, with the arguments of `torch.nn.Conv1d`."""

    _axes = 1


class AdderLinear(AdderLayer):
    """`bias - sum(abs(x - w))` over the last dimension, with the arguments of `torch.nn.Linear`.

    The keywords are those of `AdderConv2d`, and it too needs a normalisation layer after it.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        centred: bool = False,
        eta: float | None = 0.2,
        input_grad: str = "hardtanh",
        weight_grad: str = "full",
    ) -> None:
        self.in_features = _count("in_features", in_features)
        self.out_features = _count("out_features", out_features)
        shape = self.out_features, self.in_features
        super().__init__(shape, bias, device, dtype, centred, eta, input_grad, weight_grad)

    def forward(self, input: Tensor) -> Tensor:
        if capture.is_active() and "fused0" in self._modules:
            return self.fused0(input)
        self.check_optimizer()
        output = functional.adder_linear(
            input,
            self.marked_weight(),
            self.bias,
            centred=self.centred,
            input_grad=self.input_grad,
            weight_grad=self.weight_grad,
        )
        return output if self._weight_key is None else adder_output.keyed(output, self._weight_key)

    def extra_repr(self) -> str:
        return self._listing(f"in_features={self.in_features}, out_features={self.out_features}")


def _count(name: str, value: int, groups: int = 1) -> int:
    value = integer(name, value)
    if value < 1:
        raise ValueError(f"{name} must be positive, got {value}")
    if value % groups:
        raise ValueError(f"{name} must be a multiple of groups={groups}, got {value}")
    return value


@torch.fx.wrap
def pad_sides(input: Tensor, sides: Sequence[int], mode: str) -> Tensor:
    input = adder_output.plain(input)
    if len(sides) == 2:
        return F.pad(input, sides, mode)
    top, left, bottom, right = sides
    sides = left, right, top, bottom
    if mode == "circular" and input.dim() == 4 and layout.memory_format(input) == torch.channels_last:
        # This mode always gives a contiguous result, so it is shown the order that the input has in memory.
        return F.pad(input.permute(0, 2, 3, 1), (0, 0, *sides), mode).permute(0, 3, 1, 2)
    return F.pad(input, sides, mode)
