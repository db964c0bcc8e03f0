"""RegNetX (Radosavovic et al., 2020), with torchvision's key names. Its stem and head are ordinary layers."""

import itertools
import math

from torch import Tensor, nn

from adderops.models.units import conv_unit

_STEM_WIDTH = 32
_WIDTH_STEP = 8
# The design space ends at 64 blocks and a few thousand channels. Far beyond, even building takes hours.
_MAX_DEPTH, _MAX_WIDTH = 1000, 2**16


def stages(depth: int, w0: int, wa: float, wm: float, group_width: int) -> list[tuple[int, int, int]]:
    """Each stage's number of blocks, width and groups.

    Block j would be `w0 + wa * j` wide. That is rounded to `w0` times a power of `wm`, and equal widths form
    a stage, which is then rounded to whole groups.
    """
    if min(depth, w0, group_width) < 1 or not (wa >= 0 and wm > 1) or w0 % _WIDTH_STEP:
        raise ValueError(
            f"a RegNet needs a positive depth and group_width, w0 a positive multiple of {_WIDTH_STEP}, "
            f"wa >= 0 and wm > 1, got {depth=}, {w0=}, {wa=}, {wm=}, {group_width=}"
        )
    if not (depth <= _MAX_DEPTH and max(w0, wm) <= _MAX_WIDTH and w0 + wa * (depth - 1) <= _MAX_WIDTH):
        raise ValueError(
            f"a RegNet's depth must be at most {_MAX_DEPTH:,}, and wm and its last width, "
            f"w0 + wa * (depth - 1), at most {_MAX_WIDTH:,}, got {depth=}, {w0=}, {wa=}, {wm=}"
        )
    powers = (round(math.log(1 + wa * block / w0, wm)) for block in range(depth))
    widths = (round(w0 * wm**power / _WIDTH_STEP) * _WIDTH_STEP for power in powers)
    result = []
    for width, blocks in itertools.groupby(widths):
        step = min(group_width, width)
        groups = int(width / step + 0.5)
        groups += groups * step < 0.9 * width
        result.append((len(list(blocks)), groups * step, groups))
    return result


class XBlock(nn.Module):
    def __init__(self, in_channels: int, channels: int, stride: int, groups: int, layer: str) -> None:
        super().__init__()
        self.proj: nn.Module = nn.Identity()
        if stride != 1:
            self.proj = nn.Sequential(*conv_unit(layer, in_channels, channels, 1, stride, relu=False))
        self.f = nn.Sequential()
        self.f.a = nn.Sequential(*conv_unit(layer, in_channels, channels, 1))
        self.f.b = nn.Sequential(*conv_unit(layer, channels, channels, 3, stride, groups=groups))
        self.f.c = nn.Sequential(*conv_unit(layer, channels, channels, 1, relu=False))
        self.activation = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.f(x) + self.proj(x))


class RegNet(nn.Module):
    def __init__(self, stages: list[tuple[int, int, int]], num_classes: int, layer: str) -> None:
        super().__init__()
        self.stem = nn.Sequential(*conv_unit("conv", 3, _STEM_WIDTH, 3, 2))
        self.trunk_output = nn.Sequential()
        channels = _STEM_WIDTH
        for number, (blocks, width, groups) in enumerate(stages, 1):
            stage = nn.Sequential()
            for index in range(blocks):
                block = XBlock(channels, width, 1 if index else 2, groups, layer)
                stage.add_module(f"block{number}-{index}", block)
                channels = width
            self.trunk_output.add_module(f"block{number}", stage)
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(channels, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.avgpool(self.trunk_output(self.stem(x))).flatten(1))


def regnet(
    num_classes: int = 1000,
    layer: str = "adder",
    depth: int = 22,
    w0: int = 24,
    wa: float = 24.48,
    wm: float = 2.54,
    group_width: int = 16,
) -> RegNet:
    """The RegNetX of these design-space parameters. The defaults give RegNetX-400MF."""
    if layer == "ghost" and group_width % 2:
        raise ValueError(f"a Ghost module halves each group, so group_width must be even, got {group_width}")
    return RegNet(stages(depth, w0, wa, wm, group_width), num_classes, layer)
