"""Others' networks and some of other shapes, after `convert`: what users bring to `fuse` and `quantize`."""

import importlib
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

import adderops


class _Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


def _torchvision(name: str) -> nn.Module:
    return importlib.import_module("torchvision.models").get_model(name)


def _timm(name: str) -> nn.Module:
    return importlib.import_module("timm").create_model(name)


def _detector() -> nn.Module:
    """In the manner of Darknet."""

    def unit(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
        conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        return [conv, nn.BatchNorm2d(outputs), nn.LeakyReLU(0.1, inplace=True)]

    layers = unit(3, 16, 3)
    for narrow, wide in pairwise((16, 32, 64, 128, 256, 512)):
        layers += *unit(narrow, wide, 3, 2), _Residual(*unit(wide, narrow, 1), *unit(narrow, wide, 3))
    return nn.Sequential(*layers, nn.Conv2d(512, 255, 1))


def _upscaler() -> nn.Module:
    layers: list[nn.Module] = [nn.Conv2d(3, 16, 3, padding=1)]
    for widths in ((16, 16), (16, 8), (8, 8)):
        layers += nn.Conv2d(*widths, 3, padding=1), nn.ReLU()
    return nn.Sequential(*layers, nn.Conv2d(8, 12, 3, padding=1), nn.PixelShuffle(2))


def _audio() -> nn.Module:
    layers: list[nn.Module] = [nn.Conv1d(1, 32, 80, 4), nn.BatchNorm1d(32), nn.ReLU()]
    for dilation, widths in enumerate(pairwise((32, 32, 64, 64, 128)), start=1):
        conv = nn.Conv1d(*widths, 3, padding="same", dilation=dilation)
        layers += conv, nn.BatchNorm1d(widths[1]), nn.ReLU(), nn.MaxPool1d(2)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(128, 35))


def _mlp() -> nn.Module:
    layers: list[nn.Module] = []
    for widths in pairwise((784, 512, 300, 100, 50)):
        layers += nn.Linear(*widths), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(50, 10))


_IMAGE = (3, 224, 224)
# Each with the shape of a sample, and a large batch.
NETWORKS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...], int]] = {
    "resnet18": (partial(_torchvision, "resnet18"), (3, 97, 131), 8),
    "resnet50": (partial(_torchvision, "resnet50"), _IMAGE, 2),
    "resnext50": (partial(_torchvision, "resnext50_32x4d"), _IMAGE, 2),
    "vgg11": (partial(_torchvision, "vgg11_bn"), (3, 64, 64), 8),
    "mobilenet_v2": (partial(_torchvision, "mobilenet_v2"), _IMAGE, 4),
    "mobilenet_v3": (partial(_timm, "mobilenetv3_small_100"), _IMAGE, 8),
    "densenet121": (partial(_torchvision, "densenet121"), (3, 128, 128), 4),
    "shufflenet_v2": (partial(_torchvision, "shufflenet_v2_x1_0"), _IMAGE, 8),
    "regnety": (partial(_timm, "regnety_004"), _IMAGE, 4),
    "detector": (_detector, (3, 416, 416), 2),
    "upscaler": (_upscaler, (3, 720, 1280), 1),
    "audio": (_audio, (1, 16000), 16),
    "mlp": (_mlp, (784,), 256),
}


@torch.no_grad()
def converted(name: str, device: torch.device) -> tuple[nn.Module, Tensor]:
    """In eval mode and with a batch of noise, whose statistics its norms hold."""
    create, shape, batch = NETWORKS[name]
    torch.manual_seed(0)
    model: Any = adderops.convert(create(), zero_init_residual=False, report=None).to(device)
    x = torch.randn(batch, *shape, device=device)
    torch.optim.swa_utils.update_bn([x], model)
    return model.eval(), x
