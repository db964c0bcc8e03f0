"""Train a small AdderNet on the handwritten digits that scikit-learn ships, and compare its speed."""

import statistics
import time
import timeit
from collections.abc import Callable

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

import adderops

EPOCHS, BATCH = 15, 64


class PlainAdder(nn.Conv2d):
    """The usual PyTorch formula, which stores every difference between an input and a weight."""

    def forward(self, x: Tensor) -> Tensor:
        columns = F.unfold(x, 3, padding=1, stride=self.stride[0])
        distances = (columns[:, None] - self.weight.flatten(1)[:, :, None]).abs().sum(2)
        return -distances.unflatten(2, (x.shape[2] // self.stride[0], -1))


def network(layer: Callable[..., nn.Module]) -> nn.Module:
    """As in the paper, the first and last layers multiply, and BatchNorm follows every adder layer."""

    def block(convolution: nn.Module, channels: int) -> nn.Module:
        return nn.Sequential(convolution, nn.BatchNorm2d(channels), nn.ReLU())

    return nn.Sequential(
        block(nn.Conv2d(1, 16, 3, padding=1, bias=False), 16),
        block(layer(16, 32, 3, padding=1, bias=False), 32),
        block(layer(32, 64, 3, stride=2, padding=1, bias=False), 64),
        nn.Flatten(),
        nn.Linear(64 * 4 * 4, 10),
    )


def train(model: nn.Module, images: Tensor, labels: Tensor) -> None:
    # An ordinary loop: the adder layers apply their adaptive learning rate inside optimizer.step().
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    start = time.perf_counter()
    for epoch in range(1, EPOCHS + 1):
        total = 0.0
        for batch in torch.randperm(len(images)).split(BATCH):
            loss = F.cross_entropy(model(images[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item() * len(batch)
        schedule.step()
        elapsed = time.perf_counter() - start
        print(f"epoch {epoch:2}/{EPOCHS}  loss {total / len(images):.4f}  {elapsed:4.1f} s", flush=True)


def milliseconds(call: Callable[[], object]) -> float:
    warm_up = timeit.timeit(call, number=2) / 2
    return statistics.median(timeit.repeat(call, number=1, repeat=max(3, int(0.3 / warm_up)))) * 1e3


def speeds(model: nn.Module, images: Tensor, labels: Tensor) -> tuple[float, float]:
    both = milliseconds(lambda: F.cross_entropy(model(images), labels).backward())
    with torch.no_grad():
        model.eval()
        return milliseconds(lambda: model(images)), both


def main() -> None:
    torch.manual_seed(0)
    pixels, digits = load_digits(return_X_y=True)
    pixels = (pixels / 16).astype("float32").reshape(-1, 1, 8, 8)
    parts = train_test_split(pixels, digits, test_size=0.25, stratify=digits, random_state=0)
    images, test_images, labels, test_labels = map(torch.from_numpy, parts)

    print(f"Training an AdderNet on {len(images)} digits of 8x8 pixels")
    model = network(adderops.AdderConv2d)
    train(model, images, labels)
    with torch.no_grad():
        accuracy = (model.eval()(test_images).argmax(1) == test_labels).float().mean()
    print(f"\nAccuracy on {len(test_images)} held-out digits: {accuracy:.1%}\n")

    print(
        f"{f'Batch {BATCH}, {torch.get_num_threads()} CPU threads':<26}{'inference':>12}{'with backward':>16}"
    )
    for name, layer in (
        ("adderops.AdderConv2d", adderops.AdderConv2d),
        ("nn.Conv2d", nn.Conv2d),
        ("plain PyTorch formula", PlainAdder),
    ):
        inference, both = speeds(network(layer), images[:BATCH], labels[:BATCH])
        print(f"{name:<26}{inference:>9.2f} ms{both:>13.2f} ms")


if __name__ == "__main__":
    main()
