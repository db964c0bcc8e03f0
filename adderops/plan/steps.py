"""The steps of a plan.

Every value is a batch of maps, `(N, C, H, W)`, and all values of a call share `N`. A signal is one row of
pixels and a vector is one pixel, so a linear layer is a 1x1 convolution. No step mixes samples or changes a
value, and none fixes a size but that of its weights. Weights are float32, or all float64.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor

# Any step that has an `activation` takes these. Each passes NaN on.
ACTIVATIONS = ("identity", "relu", "relu6", "silu", "hardswish")
# Only `Gate` and `Elementwise` take these.
GATES = ("sigmoid", "hardsigmoid")


class Window(NamedTuple):
    kernel: tuple[int, int] = (1, 1)
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int, int, int] = (0, 0, 0, 0)  # top, left, bottom, right
    dilation: tuple[int, int] = (1, 1)

    @property
    def is_centred(self) -> bool:
        """Whether it is odd, undilated and padded by half its size, with one stride."""
        height, width = self.kernel
        return (
            height % 2 == width % 2 == 1
            and self.padding == (height // 2, width // 2) * 2
            and self.dilation == (1, 1)
            and self.stride[0] == self.stride[1]
        )


ONE_PIXEL = Window()


@dataclass(frozen=True, eq=False, kw_only=True)
class Step:
    """Makes the value `target` from the value `source`, which the formulas call `x`."""

    source: int
    target: int

    # The fields that hold the numbers of the values that it reads.
    READS: ClassVar[tuple[str, ...]] = ("source",)

    @property
    def operands(self) -> list[int]:
        found = [getattr(self, name) for name in self.READS]
        return [value for each in found if each is not None for value in _as_tuple(each)]


def _as_tuple(values: int | tuple[int, ...]) -> tuple[int, ...]:
    return values if isinstance(values, tuple) else (values,)


@dataclass(frozen=True, eq=False, kw_only=True)
class WithEpilogue(Step):
    residual: int | None = None  # has the target's shape
    activation: str = "identity"

    READS = "source", "residual"


@dataclass(frozen=True, eq=False, kw_only=True)
class Conv(WithEpilogue):
    """`activation(conv2d(x, weight) + bias + residual)`, with any number of groups."""

    weight: Tensor  # (out, in / groups, *kernel)
    bias: Tensor
    window: Window = ONE_PIXEL
    groups: int = 1


@dataclass(frozen=True, eq=False, kw_only=True)
class Adder(WithEpilogue):
    """`activation((bias - sum(abs(x - weight))) * scale + shift + residual)`.

    With a `grid`, the weight is uint8 and the sum is that of backends/quantized_interface.py.
    """

    weight: Tensor  # (out, in / groups, *kernel)
    bias: Tensor
    scale: Tensor
    shift: Tensor
    grid: Tensor | None = None
    window: Window = ONE_PIXEL
    groups: int = 1


@dataclass(frozen=True, eq=False, kw_only=True)
class Ghost(WithEpilogue):
    """A Ghost module, whose residual comes after its activation:

    y = activation(conv2d(x, weight) + bias)
    cat([y, activation(depthwise(y, cheap_weight) + cheap_bias)])[:, :channels] + residual

    Both windows are centred. The depthwise one has stride 1, and sides of 1, 3, 5 or 7.
    """

    weight: Tensor  # (primary, in, *kernel)
    bias: Tensor
    cheap_weight: Tensor  # (primary * multiplier, 1, height, width)
    cheap_bias: Tensor
    channels: int  # at least `primary`
    window: Window = ONE_PIXEL


@dataclass(frozen=True, eq=False, kw_only=True)
class Elementwise(WithEpilogue):
    """`activation((x + bias) * scale + shift + residual)`. It has all three vectors, or none."""

    bias: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Gate(Step):
    """`x * function(gates)`. The gates have the channels of `x`, and either one pixel or its size.

    With `resize` they have any size, and are resized as by `Resize`.
    """

    gates: int
    function: str = "identity"  # or one of GATES
    resize: bool = False

    READS = "source", "gates"


@dataclass(frozen=True, eq=False, kw_only=True)
class Pool(Step):
    """As torch's `max_pool2d` and `avg_pool2d`, without dilation. Without a window it takes whole maps."""

    reduction: str  # "max" or "mean"
    window: Window | None = None  # opposite sides have equal padding, of at most half the kernel
    ceil_mode: bool = False
    count_include_pad: bool = True


@dataclass(frozen=True, eq=False, kw_only=True)
class Concat(Step):
    """The channels of `source`, and then those of the `others`."""

    others: tuple[int, ...]

    READS = "source", "others"


@dataclass(frozen=True, eq=False, kw_only=True)
class Slice(Step):
    """`x[:, start:stop]`, which is not empty."""

    start: int
    stop: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Resize(Step):
    """As torch's `interpolate(x, size)` by nearest neighbours. The size is given by one of three fields."""

    size: tuple[int, int] | None = None
    factor: tuple[int, int] | None = None  # times that of `x`
    like: int | None = None  # a value, of which only the size is read

    READS = "source", "like"


@dataclass(frozen=True, eq=False, kw_only=True)
class Flatten(Step):
    """To `(N, C * H * W, 1, 1)`, in the order of torch's `flatten`."""


KINDS = Conv, Adder, Ghost, Elementwise, Gate, Pool, Concat, Slice, Resize, Flatten
