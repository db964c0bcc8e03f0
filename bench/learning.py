"""How adder networks learn in textbook loops, beside their conv twins. Reads MNIST from ADDEROPS_TEST_DATA.

`optimizers` trains with each one's usual rate. `statistics` compares eval mode with freshly measured
BatchNorm statistics while SGD runs at the paper's rate.
"""

import argparse
import copy
import os
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn, optim

import adderops

Data = tuple[Tensor, Tensor]
Make = Callable[[], nn.Module]

TRAINING = 8000  # of MNIST's 10,000 test images. The others are scored
# At 300 steps, half of the U-Nets of either kind have yet to tell the digits apart.
STEPS, SEGMENTATION_STEPS, SEEDS = 300, 700, 3
OPTIMIZERS: dict[str, Callable[..., optim.Optimizer]] = {
    "AdamW": partial(optim.AdamW, lr=1e-3),
    "RMSprop": partial(optim.RMSprop, lr=1e-3),
    "SGD": partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=5e-4),
}


def unit(layer: Callable[..., nn.Module], inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(layer(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU())


def cnn(layer: Callable[..., nn.Module] = nn.Conv2d) -> nn.Module:
    body = [unit(layer, *shape) for shape in ((16, 32, 2), (32, 32, 1), (32, 64, 2))]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    return nn.Sequential(nn.AvgPool2d(2), unit(nn.Conv2d, 1, 16), *body, *head)


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()

        def pair(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(unit(nn.Conv2d, inputs, outputs), unit(nn.Conv2d, outputs, outputs))

        self.down1, self.down2, self.middle = pair(1, 8), pair(8, 16), pair(16, 32)
        self.grow2, self.up2 = nn.ConvTranspose2d(32, 16, 2, 2), pair(32, 16)
        self.grow1, self.up1 = nn.ConvTranspose2d(16, 8, 2, 2), pair(16, 8)
        self.head = nn.Conv2d(8, 3, 1)

    def forward(self, x: Tensor) -> Tensor:
        fine = self.down1(x)
        coarse = self.down2(F.max_pool2d(fine, 2))
        x = self.up2(torch.cat([self.grow2(self.middle(F.max_pool2d(coarse, 2))), coarse], 1))
        return self.head(self.up1(torch.cat([self.grow1(x), fine], 1)))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.out = (
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)),
            nn.Linear(width, width),
        )
        hidden = nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), *hidden)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4).unbind()
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.patches, self.places = nn.Conv2d(1, width, 8, 8), nn.Parameter(0.02 * torch.randn(16, width))
        self.blocks = nn.Sequential(Block(width), Block(width), nn.LayerNorm(width))
        self.head = nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.patches(x).flatten(2).mT + self.places).mean(1))


def digits() -> Data:
    with np.load(Path(os.environ["ADDEROPS_TEST_DATA"]) / "mnist_test.npz") as file:
        images, labels = torch.tensor(file["images"]), torch.tensor(file["labels"]).long()
    return (F.pad(images[:, None] / 255, (2,) * 4) - 0.13) / 0.31, labels


def strokes(data: Data) -> Data:
    """Noisy digits at 16x16. A pixel is background, the stroke of a digit under 5, or that of another."""
    images = F.avg_pool2d(data[0], 2)
    noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
    return images + 0.3 * noise, (images[:, 0] > 0.5) * (1 + (data[1] >= 5))[:, None, None]


def steps(model: nn.Module, optimizer: optim.Optimizer, data: Data, count: int, size: int) -> Iterator[int]:
    for step, batch in enumerate(torch.randint(TRAINING, (count, size)), 1):
        optimizer.zero_grad()
        F.cross_entropy(model.train()(data[0][batch]), data[1][batch]).backward()
        optimizer.step()
        yield step


@torch.no_grad()
def score(model: nn.Module, data: Data) -> float:
    """Top-1, or for maps the mean intersection over union, in percent."""
    found = torch.cat([model.eval()(part).argmax(1) for part in data[0][TRAINING:].split(250)])
    labels = data[1][TRAINING:]
    if labels.dim() == 1:
        return 100 * (found == labels).float().mean().item()
    classes = [(found == each, labels == each) for each in labels.unique()]
    return 100 * statistics.mean(((a & b).sum() / (a | b).sum()).item() for a, b in classes)


def converted(make: Make) -> Make:
    return lambda: adderops.convert(make(), report=None)


def header(corner: str, columns: list[str]) -> None:
    print(f"| {corner} | {' | '.join(columns)} |\n| --- |{' ---: |' * len(columns)}")


def compare_optimizers(data: Data) -> None:
    def trained(make: Make, optimizer_name: str, data: Data, seed: int) -> float:
        torch.manual_seed(seed)
        model, count = make(), STEPS if data[1].dim() == 1 else SEGMENTATION_STEPS
        optimizer = OPTIMIZERS[optimizer_name](model.parameters())
        schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, count)
        for _ in steps(model, optimizer, data, count, 32):
            schedule.step()
        return score(model, data)

    networks: dict[str, tuple[Make, Make, Data]] = {
        "CNN, raw layers": (partial(cnn, adderops.AdderConv2d), cnn, data),
        "CNN, converted": (converted(cnn), cnn, data),
        "U-Net, converted, 700 steps": (converted(UNet), UNet, strokes(data)),
        "Transformer, converted": (converted(Transformer), Transformer, data),
    }
    header("Adder / twin", list(OPTIMIZERS))
    for name, (*pair, own) in networks.items():
        cells = [
            " / ".join(
                f"{statistics.mean(trained(make, each, own, seed) for seed in range(SEEDS)):.1f}"
                for make in pair
            )
            for each in OPTIMIZERS
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def compare_statistics(data: Data) -> None:
    def gaps(make: Make, size: int) -> Iterator[float]:
        torch.manual_seed(0)
        model = make()
        for step in steps(model, OPTIMIZERS["SGD"](model.parameters()), data, 400, size):
            if step >= 100 and step % 10 == 0:
                fresh = copy.deepcopy(model)
                optim.swa_utils.update_bn(data[0][:2048].split(256), fresh)
                yield score(fresh, data) - score(model, data)

    networks: dict[str, Make] = {
        "LeNet-5-BN": adderops.models.lenet5,
        "CNN, raw layers": partial(cnn, adderops.AdderConv2d),
        "CNN, converted": converted(cnn),
        "CNN, conv twin": cnn,
    }
    sizes = 256, 64, 32, 8
    header("Mean / worst gap", [f"Batch {size}" for size in sizes])
    for name, make in networks.items():
        found = [list(gaps(make, size)) for size in sizes]
        cells = [f"{statistics.mean(each):.1f} / {max(each):.1f}" for each in found]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    tables = {"optimizers": compare_optimizers, "statistics": compare_statistics}
    parser = argparse.ArgumentParser(prog="python -m bench.learning", description=__doc__)
    parser.add_argument("table", choices=tables)
    table = parser.parse_args().table
    if "ADDEROPS_TEST_DATA" not in os.environ:
        parser.error("set ADDEROPS_TEST_DATA to the folder of mnist_test.npz")
    tables[table](digits())


if __name__ == "__main__":
    main()
