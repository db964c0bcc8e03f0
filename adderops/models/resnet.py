"""The ResNets of the AdderNet paper, with the key names of the authors' checkpoints.

As in the paper, the first and last layers are ordinary convolutions and the logits are normalised.
"""

from collections.abc import Callable

from torch import Tensor, nn

from adderops.layers.adder import AdderConv2d

_Factory = Callable[..., nn.Module]
_LAYERS: dict[str, _Factory] = {"adder": AdderConv2d, "conv": nn.Conv2d}


def _shortcut(in_channels: int, channels: int, stride: int, layer: _Factory) -> nn.Module:
    if stride == 1 and in_channels == channels:
        return nn.Identity()
    return nn.Sequential(layer(in_channels, channels, 1, stride=stride, bias=False), nn.BatchNorm2d(channels))


def _stage(
    block: _Factory, count: int, in_channels: int, channels: int, stride: int, layer: str
) -> nn.Sequential:
    if layer not in _LAYERS:
        raise ValueError(f"layer must be one of {tuple(_LAYERS)}, got {layer!r}")
    first = block(in_channels, channels, stride, _LAYERS[layer])
    return nn.Sequential(first, *[block(channels, channels, 1, _LAYERS[layer]) for _ in range(count - 1)])


class BasicBlock(nn.Module):
    def __init__(self, in_channels: int, channels: int, stride: int, layer: _Factory) -> None:
        super().__init__()
        self.conv1 = layer(in_channels, channels, 3, stride=stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(channels)
        self.conv2 = layer(channels, channels, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(channels)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = _shortcut(in_channels, channels, stride, layer)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += self.downsample(x)
        return self.relu(y)


class Bottleneck(nn.Module):
    def __init__(self, in_channels: int, channels: int, stride: int, layer: _Factory) -> None:
        super().__init__()
        width = channels // 4
        self.conv1 = layer(in_channels, width, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = layer(width, width, 3, stride=stride, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3 = layer(width, channels, 1, bias=False)
        self.bn3 = nn.BatchNorm2d(channels)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = _shortcut(in_channels, channels, stride, layer)

    def forward(self, x: Tensor) -> Tensor:
        y = self.relu(self.bn1(self.conv1(x)))
        y = self.bn3(self.conv3(self.relu(self.bn2(self.conv2(y)))))
        y += self.downsample(x)
        return self.relu(y)


class CifarResNet(nn.Module):
    def __init__(self, blocks: int, num_classes: int, layer: str) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 16, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.relu = nn.ReLU(inplace=True)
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
    def __init__(self, blocks: tuple[int, int, int, int], num_classes: int, layer: str) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.relu = nn.ReLU(inplace=True)
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)
        self.layer1 = _stage(Bottleneck, blocks[0], 64, 256, 1, layer)
        self.layer2 = _stage(Bottleneck, blocks[1], 256, 512, 2, layer)
        self.layer3 = _stage(Bottleneck, blocks[2], 512, 1024, 2, layer)
        self.layer4 = _stage(Bottleneck, blocks[3], 1024, 2048, 2, layer)
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Conv2d(2048, num_classes, 1)
        self.bn2 = nn.BatchNorm2d(num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.maxpool(self.relu(self.bn1(self.conv1(x))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.bn2(self.fc(self.avgpool(x))).flatten(1)


def resnet20(num_classes: int = 10, layer: str = "adder") -> CifarResNet:
    """ResNet-20 for 32x32 images, built from `"adder"` or `"conv"` layers."""
    return CifarResNet(3, num_classes, layer)


def resnet50(num_classes: int = 1000, layer: str = "adder") -> ImageNetResNet:
    """ResNet-50 in torchvision's layout, built from `"adder"` or `"conv"` layers."""
    return ImageNetResNet((3, 4, 6, 3), num_classes, layer)
