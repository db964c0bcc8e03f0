"""Adder layers. They do not subclass nn.Conv2d, since tools that fold BatchNorm into one would break them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adderops import functional
from adderops.adaptive import AdaptiveRateModule, check_eta
from adderops.backends.interface import ConvGeometry
from adderops.ops import layout
from adderops.ops.adder_conv import check_geometry
from adderops.ops.arguments import Size, padding_per_side, per_axis, sign_gradients

_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")
_AUTHORS_NAMES = {"adder": "weight", "b": "bias"}


class AdderConv2d(AdaptiveRateModule):
    """`bias - sum(abs(x - w))` over each window, with the arguments of `torch.nn.Conv2d`.

    Its outputs are large and negative, so follow it with a normalisation layer.

    Args:
        eta: before each optimizer step, the weight's gradient is rescaled to L2 norm
            `eta * sqrt(weight.numel())`. None leaves it raw.
        input_grad: `"hardtanh"` for `sum(g * clamp(w - x, -1, 1))`, or `"sign"` for the true gradient.
        weight_grad: `"full"` for `sum(g * (x - w))`, or `"sign"` for the true gradient.
    """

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
        eta: float | None = 0.2,
        input_grad: str = "hardtanh",
        weight_grad: str = "full",
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = per_axis("kernel_size", kernel_size)
        self.stride = per_axis("stride", stride)
        self.padding = padding if isinstance(padding, str) else per_axis("padding", padding)
        self.dilation = per_axis("dilation", dilation)
        self.padding_mode = padding_mode
        self.eta, self.input_grad, self.weight_grad = eta, input_grad, weight_grad
        self._check_arguments()
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias: nn.Parameter | None
        self.register_parameter("bias", nn.Parameter(self.weight.new_empty(out_channels)) if bias else None)
        self.reset_parameters()
        self.mark_weight()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            input, padding = self._padded(input), (0, 0)
        return functional.adder_conv2d(
            input,
            self.weight,
            self.bias,
            self.stride,
            padding,
            self.dilation,
            self.groups,
            input_grad=self.input_grad,
            weight_grad=self.weight_grad,
        )

    def extra_repr(self) -> str:
        defaults = {
            "padding": (0, 0),
            "dilation": (1, 1),
            "groups": 1,
            "padding_mode": "zeros",
            "eta": 0.2,
            "input_grad": "hardtanh",
            "weight_grad": "full",
        }
        parts = [
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, stride={self.stride}"
        ]
        parts += [
            f"{k}={getattr(self, k)!r}" for k, default in defaults.items() if getattr(self, k) != default
        ]
        return ", ".join(parts if self.bias is not None else [*parts, "bias=False"])

    def _padding_per_side(self) -> tuple[int, ...]:
        return padding_per_side(self.padding, self.kernel_size, self.stride, self.dilation)

    def _padded(self, input: Tensor) -> Tensor:
        top, left, bottom, right = self._padding_per_side()
        padded = F.pad(input, (left, right, top, bottom), mode=self.padding_mode)
        # Circular padding forgets a channels-last layout.
        return padded.contiguous(memory_format=layout.memory_format(input)) if input.dim() == 4 else padded

    def _check_arguments(self) -> None:
        check_geometry(ConvGeometry(self.stride, self._padding_per_side(), self.dilation, self.groups))
        sign_gradients(self.input_grad, self.weight_grad)
        check_eta(self.eta)
        if min(self.kernel_size) < 1:
            raise ValueError(f"kernel_size must be positive, got {self.kernel_size}")
        for name, channels in (("in_channels", self.in_channels), ("out_channels", self.out_channels)):
            if channels < 1 or channels % self.groups:
                raise ValueError(
                    f"{name} must be a positive multiple of groups={self.groups}, got {channels}"
                )
        if self.padding_mode not in _PADDING_MODES:
            raise ValueError(f"padding_mode must be one of {_PADDING_MODES}, got {self.padding_mode!r}")

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for theirs, ours in _AUTHORS_NAMES.items():
            if prefix + theirs in state_dict and prefix + ours not in state_dict:
                state_dict[prefix + ours] = state_dict.pop(prefix + theirs)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
