"""A few hundred layers that users might bring. Each seed draws others, which nobody has tuned to."""

import dataclasses
import math
import random
from collections.abc import Iterator

import timm
import torch
import torchvision
from torch import Tensor, nn

from bench.adder.shapes import Layer, square

_TORCHVISION = {
    "alexnet": 224, "vgg16": 224, "resnet34": 224, "resnet50": 224, "resnext50_32x4d": 224,
    "squeezenet1_1": 224, "densenet121": 224, "mobilenet_v2": 224, "mobilenet_v3_large": 224,
    "shufflenet_v2_x1_0": 224, "efficientnet_b2": 288, "convnext_tiny": 224,
}  # fmt: skip
_TIMM = {
    "inception_v3": 299, "regnety_008": 224, "res2net50_26w_4s": 224, "hrnet_w18_small": 224,
    "mixnet_s": 224, "repvgg_a0": 224, "vit_tiny_patch16_224": 224, "darknet53": 416,
}  # fmt: skip
_PER_NETWORK = 10
_RANDOM_LAYERS = 60

_BATCHES = 1, 1, 1, 2, 3, 8, 16, 64
# A batch shrinks until it fits these, which keeps the whole survey to about a minute on two cores.
_MAX_TERMS, _MAX_BYTES = 1.5e9, 100e6


def layers(seed: int) -> list[Layer]:
    draw, found = random.Random(seed), []
    for create, sizes in ((torchvision.models.get_model, _TORCHVISION), (timm.create_model, _TIMM)):
        for name, size in sizes.items():
            with torch.device("meta"):
                every = _layers_of(name, create(name).eval(), torch.empty(1, 3, size, size))
            found += draw.sample(every, min(len(every), _PER_NETWORK))
    found += [*_detector(), *_super_resolution(), *_audio(draw), *(_odd(draw) for _ in range(_RANDOM_LAYERS))]
    return [_with_batch(layer, draw.choice(_BATCHES)) for layer in found]


def _with_batch(layer: Layer, batch: int) -> Layer:
    images = 4 * (math.prod(layer.input_shape) + math.prod(layer.output_shape))
    fits = min(_MAX_TERMS / layer.terms, _MAX_BYTES / images)
    return dataclasses.replace(layer, batch=max(1, min(batch, int(fits))))


def _layers_of(name: str, model: nn.Module, image: Tensor) -> list[Layer]:
    """Its distinct convolutions, and its linear layers as 1x1 ones over a line of pixels."""
    found = []

    def record(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if isinstance(module, nn.Linear):
            rows = math.prod(inputs[0].shape[:-1])
            found.append(Layer(name, module.in_features, module.out_features, (1, rows), (1, 1)))
        elif isinstance(module, nn.Conv2d) and not isinstance(module.padding, str):
            geometry = inputs[0].shape[2:], module.kernel_size, module.stride, module.padding, module.dilation
            size, kernel, stride, padding, dilation = ((rows, columns) for rows, columns in geometry)
            channels = module.in_channels, module.out_channels
            found.append(Layer(name, *channels, size, kernel, stride, padding, dilation, module.groups))

    with nn.modules.module.register_module_forward_pre_hook(record), torch.no_grad():
        model(image)
    return list(dict.fromkeys(found))


def _detector() -> Iterator[Layer]:
    """A tiny YOLO at 416 x 416, the heads of a large one, and the dilated layers of a segmentation head."""
    for level, channels in enumerate((16, 32, 64, 128, 256, 512)):
        yield square("detector", channels // 2 if level else 3, channels, 416 >> level, 3, 1, 1)
    for channels, size in ((1024, 13), (512, 26), (256, 52)):
        yield square("detector", channels, 255, size, 1)
    for rate in (2, 6, 18):
        yield Layer("detector", 256, 128, (52, 52), (3, 3), (1, 1), (rate, rate), (rate, rate))


def _super_resolution() -> Iterator[Layer]:
    """SRCNN and a small VDSR work at 720p. FSRCNN, ESPCN and EDSR work at a half or a third of it."""
    for shrink, stack in (
        (1, ((1, 64, 9), (64, 32, 1), (32, 1, 5), (3, 16, 3), (16, 16, 3), (16, 3, 3))),
        (2, ((1, 56, 5), (56, 12, 1), (12, 12, 3), (12, 56, 1), (64, 64, 3))),
        (3, ((3, 64, 5), (64, 32, 3), (32, 27, 3))),
    ):
        for inputs, outputs, k in stack:
            size = 720 // shrink, 1280 // shrink
            yield Layer("720p", inputs, outputs, size, (k, k), (1, 1), (k // 2, k // 2))


def _audio(draw: random.Random) -> Iterator[Layer]:
    """From wav2vec 2.0, M5, WaveNet, HiFi-GAN, Whisper and Conformer, on one to five seconds of sound."""
    for inputs, outputs, per_second, kernel, stride, dilation, groups in (
        (1, 512, 16000, 10, 5, 1, 1), (512, 512, 800, 3, 2, 1, 1), (512, 512, 100, 2, 2, 1, 1),
        (768, 768, 50, 128, 1, 1, 16), (1, 32, 16000, 80, 16, 1, 1), (1, 128, 8000, 80, 4, 1, 1),
        (32, 32, 250, 3, 1, 1, 1), (32, 64, 16000, 2, 1, 512, 1), (64, 64, 16000, 3, 1, 16, 1),
        (32, 32, 22050, 11, 1, 5, 1), (128, 128, 5512, 7, 1, 3, 1), (32, 1, 22050, 7, 1, 1, 1),
        (1, 16, 22050, 15, 1, 1, 1), (128, 256, 5512, 41, 4, 1, 16), (80, 384, 100, 3, 1, 1, 1),
        (256, 256, 100, 31, 1, 1, 256), (512, 512, 2000, 3, 1, 8, 512), (1, 1, 44100, 65, 1, 1, 1),
    ):  # fmt: skip
        length, padding = int(per_second * draw.uniform(1, 5)), (kernel - 1) * dilation // 2
        geometry = (1, length), (1, kernel), (1, stride), (0, padding), (1, dilation)
        yield Layer("audio", inputs, outputs, *geometry, groups)


def _odd(draw: random.Random) -> Layer:
    def between(low: int, high: int) -> int:
        return round(low * (high / low) ** draw.random())

    groups, stride = draw.choice((1, 1, 1, 1, 1, 2, 3, 5)), draw.choice((1, 1, 1, 1, 2, 2, 3))
    kernel, dilation = draw.choice((1, 2, 3, 3, 3, 4, 5, 7)), draw.choice((1, 1, 1, 1, 1, 2, 3))
    span = (kernel - 1) * dilation + 1
    padding, height = draw.choice((0, span // 2)), span + between(2, 120)
    size = height, max(span, round(height * draw.uniform(0.6, 1.6)))
    inputs, outputs = (groups * between(2, 400 // groups) for _ in range(2))
    pairs = (kernel, kernel), (stride, stride), (padding, padding), (dilation, dilation)
    return Layer("odd", inputs, outputs, size, *pairs, groups)
