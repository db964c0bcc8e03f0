"""The ResNets of the AdderNet paper, with the key names of the authors' checkpoints.

As in the paper, the first and last layers are ordinary convolutions and the logits are normalised.
"""

from torch import Tensor, nn

from adderops.layers.norms import normalise
from adderops.models.units import conv_unit


def _shortcut(in_channels: int, channels: int, stride: int, layer: str) -> nn.Module:
    if stride == 1 and in_channels == channels:
        return nn.Identity()
    return nn.Sequential(*conv_unit(layer, in_channels, channels, 1, stride, relu=False)[:2])


class BasicBlock(nn.Module):
    expansion = 1

    def __init__(self, in_channels: int, channels: int, stride: int, layer: str) -> None:
        super().__init__()
        self.conv1, self.bn1, self.relu1 = conv_unit(layer, in_channels, channels, 3, stride)
        self.conv2, self.bn2, _ = conv_unit(layer, channels, channels, 3, relu=False)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = _shortcut(in_channels, channels, stride, layer)

    def forward(self, x: Tensor) -> Tensor:
        y = normalise(self.conv1(x), self.bn1, self.relu1)
        return self.relu(normalise(self.conv2(y), self.bn2, residual=self.downsample(x)))


class Bottleneck(nn.Module):
    expansion = 4

    def __init__(self, in_channels: int, channels: int, stride: int, layer: str) -> None:
        super().__init__()
        width = channels // self.expansion
        self.conv1, self.bn1, self.relu1 = conv_unit(layer, in_channels, width, 1)
        self.conv2, self.bn2, self.relu2 = conv_unit(layer, width, width, 3, stride)
        self.conv3, self.bn3, _ = conv_unit(layer, width, channels, 1, relu=False)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = _shortcut(in_channels, channels, stride, layer)

    def forward(self, x: Tensor) -> Tensor:
        y = normalise(self.conv1(x), self.bn1, self.relu1)
        y = normalise(self.conv2(y), self.bn2, self.relu2)
        return self.relu(normalise(self.conv3(y), self.bn3, residual=self.downsample(x)))


_Block = type[BasicBlock | Bottleneck]


def _stage(
    block: _Block, count: int, in_channels: int, channels: int, stride: int, layer: str
) -> nn.Sequential:
    first = block(in_channels, channels, stride, layer)
    return nn.Sequential(first, *[block(channels, channels, 1, layer) for _ in range(count - 1)])


class CifarResNet(nn.Module):
    def __init__(self, blocks: int, num_classes: int, layer: str) -> None:
        super().__init__()
        self.conv1, self.bn1, self.relu = conv_unit("conv", 3, 16, 3)
        self.layer1 = _stage(BasicBlock, blocks, 16, 16, 1, layer)
        self.layer2 = _stage(BasicBlock, blocks, 16, 32, 2, layer)
        self.layer3 = _stage(BasicBlock, blocks, 32, 64, 2, layer)
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Conv2d(64, num_classes, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer3(self.layer2(self.layer1(self.relu(self.bn1(self.conv1(x))))))
        return self.bn2(self.fc(self.avgpool(x))).flatten(1)


class ImageNetResNet(nn.Module):
    def __init__(
        self, block: _Block, blocks: tuple[int, int, int, int], num_classes: int, layer: str
    ) -> None:
        super().__init__()
        width = 64 * block.expansion
        self.conv1, self.bn1, self.relu = conv_unit("conv", 3, 64, 7, 2)
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)
        self.layer1 = _stage(block, blocks[0], 64, width, 1, layer)
        self.layer2 = _stage(block, blocks[1], width, 2 * width, 2, layer)
        self.layer3 = _stage(block, blocks[2], 2 * width, 4 * width, 2, layer)
        self.layer4 = _stage(block, blocks[3], 4 * width, 8 * width, 2, layer)
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Conv2d(8 * width, num_classes, 1)
        self.bn2 = nn.BatchNorm2d(num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.maxpool(self.relu(self.bn1(self.conv1(x))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.bn2(self.fc(self.avgpool(x))).flatten(1)


def resnet20(num_classes: int = 10, layer: str = "adder") -> CifarResNet:
    """ResNet-20 for 32x32 images, built from `"adder"`, `"conv"` or `"ghost"` layers."""
    return CifarResNet(3, num_classes, layer)


def resnet32(num_classes: int = 10, layer: str = "adder") -> CifarResNet:
    """ResNet-32 for 32x32 images."""
    return CifarResNet(5, num_classes, layer)


def resnet56(num_classes: int = 10, layer: str = "adder") -> CifarResNet:
    """ResNet-56 for 32x32 images."""
    return CifarResNet(9, num_classes, layer)


def resnet18(num_classes: int = 1000, layer: str = "adder") -> ImageNetResNet:
    """ResNet-18 in torchvision's layout."""
    return ImageNetResNet(BasicBlock, (2, 2, 2, 2), num_classes, layer)


def resnet50(num_classes: int = 1000, layer: str = "adder") -> ImageNetResNet:
    """ResNet-50 in torchvision's layout."""
    return ImageNetResNet(Bottleneck, (3, 4, 6, 3), num_classes, layer)
