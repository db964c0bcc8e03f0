"""GhostNet and GhostNetV2, with the key names that timm's and the authors' checkpoints share."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adderops.layers import stages
from adderops.layers.ghost import GhostBottleneck, round_channels
from adderops.ops import capture

# Each bottleneck's depthwise size, middle and output channels, squeeze-and-excite ratio and stride.
STAGES: tuple[tuple[tuple[int, int, int, float, int], ...], ...] = (
    ((3, 16, 16, 0, 1),),
    ((3, 48, 24, 0, 2),),
    ((3, 72, 24, 0, 1),),
    ((5, 72, 40, 0.25, 2),),
    ((5, 120, 40, 0.25, 1),),
    ((3, 240, 80, 0, 2),),
    (
        (3, 200, 80, 0, 1),
        (3, 184, 80, 0, 1),
        (3, 184, 80, 0, 1),
        (3, 480, 112, 0.25, 1),
        (3, 672, 112, 0.25, 1),
    ),
    ((5, 672, 160, 0.25, 2),),
    ((5, 960, 160, 0, 1), (5, 960, 160, 0.25, 1), (5, 960, 160, 0, 1), (5, 960, 160, 0.25, 1)),
)
_HEAD_CHANNELS = 1280


class ConvNormAct(nn.Module):
    def __init__(self, in_chs: int, out_chs: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_chs, out_chs, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(out_chs)
        self.act1 = nn.ReLU(inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        return stages.conv_norm(x, self.conv, self.bn1, self.act1)


class GhostNet(nn.Module):
    """Takes images in either layout and computes channels-last, which suits its 1x1 convolutions."""

    def __init__(self, num_classes: int, width: float, drop_rate: float, attention: bool) -> None:
        super().__init__()
        if not width > 0 or num_classes < 1:
            raise ValueError(f"width and num_classes must be positive, got {width} and {num_classes}")
        self.drop_rate = drop_rate
        channels = round_channels(16 * width)
        self.conv_stem = nn.Conv2d(3, channels, 3, stride=2, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(channels)
        self.act1 = nn.ReLU(inplace=True)
        self.blocks = nn.Sequential()
        for index, stage in enumerate(STAGES):
            mode = "attn" if attention and index >= 2 else "original"
            blocks = nn.Sequential()
            for size, middle, out, se_ratio, stride in stage:
                middle, out = round_channels(middle * width), round_channels(out * width)
                blocks.append(
                    GhostBottleneck(channels, middle, out, size, stride, se_ratio=se_ratio, mode=mode)
                )
                channels = out
            self.blocks.append(blocks)
        self.blocks.append(nn.Sequential(ConvNormAct(channels, middle)))
        self.conv_head = nn.Conv2d(middle, _HEAD_CHANNELS, 1)
        self.act2 = nn.ReLU(inplace=True)
        self.classifier = nn.Linear(_HEAD_CHANNELS, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Tensor) and not capture.is_active():  # a plan chooses its own layout
            # Unlike contiguous(memory_format=...), this works under vmap.
            x = torch.permute(x, (0, 2, 3, 1)).contiguous().permute(0, 3, 1, 2)
        x = self.blocks(stages.conv_norm(x, self.conv_stem, self.bn1, self.act1))
        x = self.act2(self.conv_head(stages.pool(x))).flatten(1)
        return self.classifier(F.dropout(x, self.drop_rate, self.training))


def ghostnet(num_classes: int = 1000, width: float = 1.0, drop_rate: float = 0.2) -> GhostNet:
    """GhostNet (Han et al., 2020). At width 1.0 it is timm's `ghostnet_100`."""
    return GhostNet(num_classes, width, drop_rate, attention=False)


def ghostnet_v2(num_classes: int = 1000, width: float = 1.0, drop_rate: float = 0.2) -> GhostNet:
    """GhostNetV2 (Tang et al., 2022). At width 1.0 it is timm's `ghostnetv2_100`."""
    return GhostNet(num_classes, width, drop_rate, attention=True)
