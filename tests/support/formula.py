"""The adder formulas in float64, sharing no code with the package, and the cases they are checked on."""

import dataclasses
import itertools

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

OUTPUT_TOLERANCE = 5e-6
GRADIENT_TOLERANCE = 2e-5
FLOAT64_TOLERANCE = 1e-13


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    error = (actual.detach().cpu().double() - expected).norm()
    return 0.0 if error == 0 else (error / expected.norm()).item()


@dataclasses.dataclass(frozen=True)
class Case:
    batch: int
    in_channels: int
    out_channels: int
    size: tuple[int, int]
    kernel: tuple[int, int] = (3, 3)
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1

    @property
    def arguments(self):
        return self.stride, self.padding, self.dilation, self.groups

    @property
    def output_shape(self):
        axes = zip(self.size, self.kernel, self.stride, self.padding, self.dilation, strict=True)
        return (
            self.batch,
            self.out_channels,
            *((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes),
        )

    def tensors(self, dtype=torch.float32, seed=0):
        """Input, weight, bias and upstream gradient."""
        generator = torch.Generator().manual_seed(seed)
        shapes = (
            (self.batch, self.in_channels, *self.size),
            (self.out_channels, self.in_channels // self.groups, *self.kernel),
            (self.out_channels,),
            self.output_shape,
        )
        return [torch.randn(shape, generator=generator, dtype=dtype) for shape in shapes]


@st.composite
def cases(draw, max_size=12, max_channels=20):
    def pair(low, high):
        return draw(st.tuples(st.integers(low, high), st.integers(low, high)))

    groups = draw(st.sampled_from([1, 1, 1, 2, 3, max_channels]))
    channels = [groups * draw(st.integers(1, max(2, max_channels // groups))) for _ in range(2)]
    kernel, stride, padding, dilation = pair(1, 4), pair(1, 3), pair(0, 3), pair(1, 3)
    axes = zip(pair(1, max_size), kernel, padding, dilation, strict=True)
    size = tuple(max(n, d * (k - 1) + 1 - 2 * p) for n, k, p, d in axes)
    return Case(draw(st.integers(1, 4)), *channels, size, kernel, stride, padding, dilation, groups)


def adder_conv2d(case, input, weight, bias, grad, sign=False):
    """The output and the gradients of the input and the weight, one tap and output channel at a time."""
    input, weight, grad = (t.detach().cpu().double() for t in (input, weight, grad))
    (sh, sw), (ph, pw), (dh, dw), groups = case.arguments
    _, out_channels, rows, columns = case.output_shape
    padded = F.pad(input, (pw, pw, ph, ph))
    output = torch.zeros(case.output_shape, dtype=torch.float64)
    padded_grad, weight_grad = torch.zeros_like(padded), torch.zeros_like(weight)
    for k, i, j in itertools.product(range(out_channels), *map(range, case.kernel)):
        first = k // (out_channels // groups) * weight.shape[1]
        under_tap = (
            slice(None),
            slice(first, first + weight.shape[1]),
            slice(i * dh, i * dh + (rows - 1) * sh + 1, sh),
            slice(j * dw, j * dw + (columns - 1) * sw + 1, sw),
        )
        difference = padded[under_tap] - weight[k, :, i, j, None, None]
        g = grad[:, k, None]
        output[:, k] -= difference.abs().sum(1)
        padded_grad[under_tap] -= g * (difference.sign() if sign else difference.clamp(-1, 1))
        weight_grad[k, :, i, j] = (g * (difference.sign() if sign else difference)).sum((0, 2, 3))
    if bias is not None:
        output += bias.detach().cpu().double()[:, None, None]
    return output, padded_grad[:, :, ph : ph + case.size[0], pw : pw + case.size[1]], weight_grad
