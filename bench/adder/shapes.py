"""The layers that are timed."""

import dataclasses
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from bench.adder.formulas import Geometry, Pair
from bench.session import Session

# Below this, a call's fixed cost shows, and the targets for arithmetic and threads do not apply.
LARGE_TERMS = 50e6

LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}


@dataclasses.dataclass(frozen=True)
class Layer:
    network: str
    in_channels: int
    out_channels: int
    size: Pair
    kernel: Pair
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1
    batch: int = 1

    def __str__(self) -> str:
        marks = ("/", max(self.stride)), (" d", max(self.dilation)), (" g", self.groups)
        kernel = "{}x{}".format(*self.kernel) + "".join(f"{mark}{n}" for mark, n in marks if n > 1)
        size = "x".join(map(str, dict.fromkeys(self.size)))
        return f"{self.network} {self.in_channels}-{self.out_channels} {kernel} {size}px b{self.batch}"

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.stride, self.padding, self.dilation, self.groups)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.batch, self.in_channels, *self.size

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.out_channels, self.in_channels // self.groups, *self.kernel

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.batch, self.out_channels, *self.geometry.output_size(self.size, self.kernel)

    @property
    def terms(self) -> int:
        return math.prod(self.output_shape) * math.prod(self.weight_shape[1:])

    def result_bytes(self, which: str) -> int:
        shapes = {
            "forward": self.output_shape,
            "input gradient": self.input_shape,
            "weight gradient": self.weight_shape,
        }
        return 4 * math.prod(shapes[which])

    def least_bytes(self, which: str) -> int:
        """What a pass must move if it reads each float32 operand once and writes its result once."""
        tensors = 4 * sum(map(math.prod, (self.input_shape, self.weight_shape, self.output_shape)))
        return tensors if which == "forward" else tensors + self.result_bytes(which)

    def tensors(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """An upstream gradient, an input as a ReLU leaves it, and a freshly initialised weight."""
        shapes = self.output_shape, self.input_shape, self.weight_shape
        grad, input, weight = (_normal(shape, device) for shape in shapes)
        return grad, input.relu_(), weight


def _normal(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Repeats after a prime number of values, since drawing them all would take longer than timing."""
    count = math.prod(shape)
    values = torch.randn(min(count, 262_139), device=device)
    return values.repeat(math.ceil(count / len(values)))[:count].view(shape)


def square(
    network: str,
    in_channels: int,
    out_channels: int,
    size: int,
    kernel: int,
    stride: int = 1,
    padding: int = 0,
    groups: int = 1,
    batch: int = 1,
) -> Layer:
    pairs = (size, size), (kernel, kernel), (stride, stride), (padding, padding), (1, 1)
    return Layer(network, in_channels, out_channels, *pairs, groups, batch)


# Each with its large batch on a CPU and on a GPU, and whether the short list has it.
_LAYERS = (
    (square("lenet5", 1, 6, 32, 5), 256, 1024, False),
    (square("lenet5", 6, 16, 14, 5), 256, 1024, False),
    (square("resnet20", 16, 16, 32, 3, 1, 1), 128, 256, True),
    (square("resnet20", 16, 32, 32, 3, 2, 1), 128, 256, False),
    (square("resnet20", 64, 64, 8, 3, 1, 1), 128, 256, False),
    (square("vgg-small", 128, 128, 32, 3, 1, 1), 8, 128, False),
    (square("vgg-small", 512, 512, 8, 3, 1, 1), 8, 128, True),
    (square("resnet18", 256, 512, 14, 3, 2, 1), 16, 64, False),
    (square("resnet50", 64, 64, 56, 3, 1, 1), 8, 64, True),
    (square("resnet50", 256, 64, 56, 1), 16, 64, True),
    (square("resnet50", 512, 2048, 7, 1), 16, 64, True),
    (square("depthwise", 144, 144, 56, 3, 1, 1, 144), 16, 64, True),
    (square("odd", 37, 53, 29, 3, 1, 1), 7, 67, False),
)


def layers(session: Session) -> Iterator[Layer]:
    """Each layer at batch 1 and at its large batch. The short list has large batches only."""
    for layer, cpu_batch, gpu_batch, short in _LAYERS:
        large = dataclasses.replace(layer, batch=gpu_batch if session.device.type == "cuda" else cpu_batch)
        for case in ([large] if short else []) if session.quick else [layer, large]:
            if session.wants(str(case)):
                yield case
