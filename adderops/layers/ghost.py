"""Ghost modules and their bottleneck, with the arguments, submodules and keys of timm's."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adderops.layers import fusible, stages

Layer = Callable[..., nn.Module]


def round_channels(channels: float) -> int:
    """The nearest multiple of 4 that loses at most a tenth, as GhostNet sizes its layers."""
    rounded = max(4, int(channels + 2) // 4 * 4)
    return rounded + 4 if rounded < 0.9 * channels else rounded


def _activation(act_layer: Layer | None) -> nn.Module:
    if act_layer is None:
        return nn.Identity()
    return act_layer(inplace=True) if "inplace" in inspect.signature(act_layer).parameters else act_layer()


def _conv(layer: Layer, channels: tuple[int, int], size: tuple[int, int], **keywords: Any) -> nn.Module:
    return layer(*channels, size, padding=(size[0] // 2, size[1] // 2), bias=False, **keywords)


def _norm(norm_layer: Layer | None, channels: int, **factory: Any) -> nn.Module:
    if norm_layer is None:
        return nn.Identity()
    return norm_layer(channels).to(**factory)


def _check_odd(name: str, size: int) -> None:
    if size < 1 or size % 2 == 0:
        raise ValueError(f"{name} must be odd and positive, so that the maps keep their size, got {size}")


class GhostModule(nn.Module):
    """A convolution that makes `ceil(out_chs / ratio)` maps, and a depthwise one that derives the rest.

    Args:
        act_layer: follows each norm. None leaves it out.
        norm_layer: follows each convolution. None leaves it out.
        primary_layer, cheap_layer: `nn.Conv2d`, `AdderConv2d`, or another layer with their arguments.
    """

    def __init__(
        self,
        in_chs: int,
        out_chs: int,
        kernel_size: int = 1,
        ratio: int = 2,
        dw_size: int = 3,
        stride: int = 1,
        act_layer: Layer | None = nn.ReLU,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        norm_layer: Layer | None = nn.BatchNorm2d,
        primary_layer: Layer = nn.Conv2d,
        cheap_layer: Layer = nn.Conv2d,
    ) -> None:
        super().__init__()
        for name, value in (("in_chs", in_chs), ("out_chs", out_chs), ("ratio", ratio)):
            if value < 1 or value != int(value):
                raise ValueError(f"{name} must be a positive integer, got {value}")
        _check_odd("dw_size", dw_size)
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.out_chs = out_chs
        primary = math.ceil(out_chs / ratio)
        cheap = primary * (int(ratio) - 1)
        self.primary_conv = nn.Sequential(
            _conv(primary_layer, (in_chs, primary), (kernel_size, kernel_size), stride=stride, **factory),
            _norm(norm_layer, primary, **factory),
            _activation(act_layer),
        )
        self.cheap_operation: nn.Module | None = None
        if cheap:
            self.cheap_operation = nn.Sequential(
                _conv(cheap_layer, (primary, cheap), (dw_size, dw_size), groups=primary, **factory),
                _norm(norm_layer, cheap, **factory),
                _activation(act_layer),
            )

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """`residual` is added to the result, in the same pass."""
        primary, cheap_operation = fusible.members(self.primary_conv, 3), self.cheap_operation
        cheap = fusible.members(cheap_operation, 3)
        if primary is None:
            y = self.primary_conv(x)
        else:
            conv, norm, act = primary
            rest: Any = None
            if cheap and (activation := shared_activation(primary, cheap)):
                rest = norm, cheap[0], cheap[1], activation, self.out_chs, residual
            if rest and stages.joins_operator(x, conv):
                return stages.fused(x, *rest, primary=conv.weight)
            raw = stages.convolve(x, conv)
            if cheap_operation is None:
                return stages.norm_act(raw, norm, act, residual)
            if rest and fusible.takes(raw):
                return stages.fused(raw, *rest)
            y = stages.norm_act(raw, norm, act)
        if cheap_operation is not None:
            z = cheap_operation(y) if cheap is None else stages.conv_norm(y, *cheap)
            y = torch.cat([y, z], 1)[:, : self.out_chs]
        return stages.add(y, residual)


def shared_activation(primary: tuple[Any, ...], cheap: tuple[Any, ...]) -> str | None:
    """The activation of a module's two branches, if one operator can run all that follows the primary."""
    activation = fusible.activation_name(primary[2])
    fits = fusible.is_norm(primary[1]) and fusible.is_norm(cheap[1]) and fusible.is_depthwise(cheap[0], True)
    return activation if fits and activation == fusible.activation_name(cheap[2]) else None


class GhostModuleV2(GhostModule):
    """A Ghost module gated by GhostNetV2's decoupled fully connected attention, at half resolution."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        primary: Any = self.primary_conv[0]
        factory = {"device": primary.weight.device, "dtype": primary.weight.dtype}
        wide, both = self.out_chs, (self.out_chs, self.out_chs)
        self.gate_fn = nn.Sigmoid()
        self.short_conv = nn.Sequential(
            _conv(
                nn.Conv2d, (primary.in_channels, wide), primary.kernel_size, stride=primary.stride, **factory
            ),
            nn.BatchNorm2d(wide, **factory),
            _conv(nn.Conv2d, both, (1, 5), groups=wide, **factory),
            nn.BatchNorm2d(wide, **factory),
            _conv(nn.Conv2d, both, (5, 1), groups=wide, **factory),
            nn.BatchNorm2d(wide, **factory),
        )

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        gate = self.gate_fn(stages.conv_norms(F.avg_pool2d(x, 2), self.short_conv, 3))
        return stages.add(stages.scale(super().forward(x), gate, resize=True), residual)


class SqueezeExcite(nn.Module):
    """Scales each channel by a gate computed from the means of all."""

    def __init__(self, channels: int, ratio: float, **factory: Any) -> None:
        super().__init__()
        reduced = round_channels(channels * ratio)
        self.conv_reduce = nn.Conv2d(channels, reduced, 1, **factory)
        self.act1 = nn.ReLU(inplace=True)
        self.conv_expand = nn.Conv2d(reduced, channels, 1, **factory)
        self.gate = nn.Hardsigmoid()

    def forward(self, x: Tensor) -> Tensor:
        return stages.scale(x, self.gate(self.conv_expand(self.act1(self.conv_reduce(stages.pool(x))))))


class GhostBottleneck(nn.Module):
    """Two Ghost modules, which widen and narrow, around an optional stride and squeeze-and-excite.

    Args:
        mode: `"original"`, or `"attn"` for GhostNetV2's attention on the first module.
        layers: `primary_layer` and `cheap_layer`, for both Ghost modules.
    """

    def __init__(
        self,
        in_chs: int,
        mid_chs: int,
        out_chs: int,
        dw_kernel_size: int = 3,
        stride: int = 1,
        act_layer: Layer | None = nn.ReLU,
        se_ratio: float | None = 0.0,
        mode: str = "original",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **layers: Any,
    ) -> None:
        super().__init__()
        if mode not in ("original", "attn"):
            raise ValueError(f"mode must be 'original' or 'attn', got {mode!r}")
        _check_odd("dw_kernel_size", dw_kernel_size)
        factory: dict[str, Any] = {"device": device, "dtype": dtype}

        def depthwise(channels: int) -> tuple[nn.Module, nn.Module]:
            size = dw_kernel_size, dw_kernel_size
            conv = _conv(nn.Conv2d, (channels, channels), size, stride=stride, groups=channels, **factory)
            return conv, nn.BatchNorm2d(channels, **factory)

        self.stride = stride
        first = GhostModule if mode == "original" else GhostModuleV2
        self.ghost1 = first(in_chs, mid_chs, act_layer=act_layer, **factory, **layers)
        self.conv_dw: nn.Module | None
        self.bn_dw: nn.Module | None
        self.conv_dw, self.bn_dw = depthwise(mid_chs) if stride > 1 else (None, None)
        self.se = SqueezeExcite(mid_chs, se_ratio, **factory) if se_ratio else None
        self.ghost2 = GhostModule(mid_chs, out_chs, act_layer=None, **factory, **layers)
        self.shortcut = nn.Sequential()
        if in_chs != out_chs or stride != 1:
            self.shortcut = nn.Sequential(
                *depthwise(in_chs),
                _conv(nn.Conv2d, (in_chs, out_chs), (1, 1), **factory),
                nn.BatchNorm2d(out_chs, **factory),
            )

    def forward(self, x: Tensor) -> Tensor:
        y = self.ghost1(x)
        if self.conv_dw is not None and self.bn_dw is not None:
            y = stages.conv_norm(y, self.conv_dw, self.bn_dw)
        if self.se is not None:
            y = self.se(y)
        shortcut = stages.conv_norms(x, self.shortcut, 2)
        if fusible.is_plain(self.ghost2, GhostModule):
            return self.ghost2(y, shortcut)
        return stages.add(self.ghost2(y), shortcut)
