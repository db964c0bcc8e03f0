"""The layers that are timed."""

import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor

from bench.session import Session

# Below this, a call's fixed cost shows, and the targets for arithmetic and threads do not apply.
LARGE_TERMS = 50e6

LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}


@dataclasses.dataclass(frozen=True)
class Layer:
    network: str
    in_channels: int
    out_channels: int
    size: int
    kernel: int
    stride: int = 1
    padding: int = 0
    groups: int = 1
    batch: int = 1

    def __str__(self) -> str:
        stride = f"/{self.stride}" if self.stride > 1 else ""
        channels, kernel = f"{self.in_channels}-{self.out_channels}", f"{self.kernel}x{self.kernel}{stride}"
        return f"{self.network} {channels} {kernel} {self.size}px b{self.batch}"

    @property
    def output_size(self) -> int:
        return (self.size + 2 * self.padding - self.kernel) // self.stride + 1

    @property
    def weight_shape(self) -> tuple[int, int, int, int]:
        return self.out_channels, self.in_channels // self.groups, self.kernel, self.kernel

    @property
    def terms(self) -> int:
        return self.batch * self.output_size**2 * torch.Size(self.weight_shape).numel()

    def least_bytes(self, which: str) -> int:
        """What a pass must move if it reads each float32 operand once and writes its result once."""
        input = self.batch * self.in_channels * self.size**2
        output = self.batch * self.out_channels * self.output_size**2
        weight = torch.Size(self.weight_shape).numel()
        gradient = {"forward": 0, "input gradient": input, "weight gradient": weight}[which]
        return 4 * (input + weight + output + gradient)

    def tensors(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """An upstream gradient, an input as a ReLU leaves it, and a freshly initialised weight."""
        grad = torch.randn(self.batch, self.out_channels, self.output_size, self.output_size, device=device)
        input = torch.randn(self.batch, self.in_channels, self.size, self.size, device=device).relu_()
        return grad, input, torch.randn(self.weight_shape, device=device)


# Each with its large batch on a CPU and on a GPU, and whether the short list has it.
_LAYERS = (
    (Layer("lenet5", 1, 6, 32, 5), 256, 1024, False),
    (Layer("lenet5", 6, 16, 14, 5), 256, 1024, False),
    (Layer("resnet20", 16, 16, 32, 3, 1, 1), 128, 256, True),
    (Layer("resnet20", 16, 32, 32, 3, 2, 1), 128, 256, False),
    (Layer("resnet20", 64, 64, 8, 3, 1, 1), 128, 256, False),
    (Layer("vgg-small", 128, 128, 32, 3, 1, 1), 8, 128, False),
    (Layer("vgg-small", 512, 512, 8, 3, 1, 1), 8, 128, True),
    (Layer("resnet18", 256, 512, 14, 3, 2, 1), 16, 64, False),
    (Layer("resnet50", 64, 64, 56, 3, 1, 1), 8, 64, True),
    (Layer("resnet50", 256, 64, 56, 1), 16, 64, True),
    (Layer("resnet50", 512, 2048, 7, 1), 16, 64, True),
    (Layer("depthwise", 144, 144, 56, 3, 1, 1, 144), 16, 64, True),
    (Layer("odd", 37, 53, 29, 3, 1, 1), 7, 67, False),
)


def layers(session: Session) -> Iterator[Layer]:
    """Each layer at batch 1 and at its large batch. The short list has large batches only."""
    for layer, cpu_batch, gpu_batch, short in _LAYERS:
        large = dataclasses.replace(layer, batch=gpu_batch if session.device.type == "cuda" else cpu_batch)
        for case in ([large] if short else []) if session.quick else [layer, large]:
            if session.wants(str(case)):
                yield case
