"""LeNet-5-BN and the VGGs for 32x32 images: networks without shortcuts."""

from collections.abc import Sequence

from torch import Tensor, nn

from adderops.models.units import conv_unit, linear_unit


class PlainNet(nn.Module):
    def __init__(self, features: Sequence[nn.Module], classifier: Sequence[nn.Module]) -> None:
        super().__init__()
        self.features = nn.Sequential(*features)
        self.classifier = nn.Sequential(*classifier)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.features(x).flatten(1))


def lenet5(num_classes: int = 10, layer: str = "adder", in_channels: int = 1) -> PlainNet:
    """LeNet-5-BN for 32x32 images. With `layer="adder"`, all five layers are adder layers."""
    features: list[nn.Module] = []
    for widths in ((in_channels, 6), (6, 16)):
        conv, norm, activation = conv_unit(layer, *widths, 5, padded=False)
        # ReLU and max-pooling commute, and in this order ReLU has a quarter of the work.
        features += conv, norm, nn.MaxPool2d(2), activation
    classifier = [
        *linear_unit(layer, 16 * 5 * 5, 120),
        *linear_unit(layer, 120, 84),
        *linear_unit(layer, 84, num_classes, relu=False),
    ]
    return PlainNet(features, classifier)


def _vgg(stages: Sequence[Sequence[int]], hidden: Sequence[int], num_classes: int, layer: str) -> PlainNet:
    """As in the paper's ResNets, the first and last layers are ordinary and the logits are normalised."""
    features: list[nn.Module] = []
    width = 3
    for stage in stages:
        for channels in stage:
            features += conv_unit(layer if features else "conv", width, channels, 3)
            width = channels
        features.append(nn.MaxPool2d(2))
    classifier: list[nn.Module] = []
    width *= (32 >> len(stages)) ** 2
    for count in hidden:
        classifier += linear_unit(layer, width, count)
        width = count
    return PlainNet(features, [*classifier, *linear_unit("conv", width, num_classes, relu=False)])


def vgg_small(num_classes: int = 10, layer: str = "adder") -> PlainNet:
    """VGG-small for 32x32 images: three pairs of 3x3 layers, 128, 256 and 512 wide."""
    return _vgg(((128, 128), (256, 256), (512, 512)), (), num_classes, layer)


def vgg16(num_classes: int = 10, layer: str = "adder") -> PlainNet:
    """VGG-16 for 32x32 images, with one hidden linear layer, as in the GhostNet paper."""
    return _vgg(((64,) * 2, (128,) * 2, (256,) * 3, (512,) * 3, (512,) * 3), (512,), num_classes, layer)
