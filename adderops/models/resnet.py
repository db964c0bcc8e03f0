"""The CIFAR ResNet of the AdderNet paper, with the key names of the authors' checkpoint."""

from collections.abc import Callable

from torch import Tensor, nn

from adderops.layers.adder import AdderConv2d

_LAYERS: dict[str, Callable[..., nn.Module]] = {"adder": AdderConv2d, "conv": nn.Conv2d}


class BasicBlock(nn.Module):
    def __init__(self, in_channels: int, channels: int, stride: int, layer: Callable[..., nn.Module]) -> None:
        super().__init__()
        self.conv1 = layer(in_channels, channels, 3, stride=stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(channels)
        self.conv2 = layer(channels, channels, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(channels)
        self.relu = nn.ReLU(inplace=True)
        self.downsample: nn.Module = nn.Identity()
        if stride != 1 or in_channels != channels:
            self.downsample = nn.Sequential(
                layer(in_channels, channels, 1, stride=stride, bias=False), nn.BatchNorm2d(channels)
            )

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += self.downsample(x)
        return self.relu(y)


class CifarResNet(nn.Module):
    """As in the paper, the first and last layers are ordinary convolutions and the logits are normalised."""

    def __init__(self, blocks: int, num_classes: int, layer: str) -> None:
        super().__init__()
        if layer not in _LAYERS:
            raise ValueError(f"layer must be one of {tuple(_LAYERS)}, got {layer!r}")

        def stage(in_channels: int, channels: int, stride: int) -> nn.Sequential:
            first = BasicBlock(in_channels, channels, stride, _LAYERS[layer])
            rest = [BasicBlock(channels, channels, 1, _LAYERS[layer]) for _ in range(blocks - 1)]
            return nn.Sequential(first, *rest)

        self.conv1 = nn.Conv2d(3, 16, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.relu = nn.ReLU(inplace=True)
        self.layer1, self.layer2, self.layer3 = stage(16, 16, 1), stage(16, 32, 2), stage(32, 64, 2)
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Conv2d(64, num_classes, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer3(self.layer2(self.layer1(self.relu(self.bn1(self.conv1(x))))))
        return self.bn2(self.fc(self.avgpool(x))).flatten(1)


def resnet20(num_classes: int = 10, layer: str = "adder") -> CifarResNet:
    """ResNet-20 for 32x32 images, built from `"adder"` or `"conv"` layers."""
    return CifarResNet(3, num_classes, layer)
