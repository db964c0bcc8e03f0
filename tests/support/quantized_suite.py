"""What every backend's quantized kernels must do, against integer arithmetic in NumPy.

A test module subclasses `QuantizedSuite` and supplies the `device` fixture, which also selects the backend.
"""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import formula
from adderops import backends
from adderops.ops.adder import quantized
from backend_suite import CASES, LAYOUTS, SMALL, over
from formula import Case

SIGNED = (40.0, 101, 255)  # gain, zero point and top level: about 1% of normal values are clamped
ACTIVATIONS = {
    "identity": lambda x: x,
    "relu": F.relu,
    "relu6": F.relu6,
    "silu": F.silu,
    "hardswish": F.hardswish,
}


def levels(values, grid):
    gain, zero_point, top = grid
    with np.errstate(all="ignore"):
        rounded = np.rint(values.float().numpy() * np.float32(gain)).astype(np.float64)
    return np.nan_to_num(np.clip(rounded + zero_point, 0, top), nan=0).astype(np.int64)


def integer_sums(case, input, weight, grid):
    """Shares no code with the package."""
    (sh, sw), (ph, pw), (dh, dw), groups = case.arguments
    batch, out_channels, rows, columns = case.output_shape
    x = levels(F.pad(input.cpu(), (pw, pw, ph, ph)), grid)
    x = x.reshape(batch, groups, 1, -1, *x.shape[2:])
    w = weight.cpu().numpy().astype(np.int64).reshape(groups, out_channels // groups, *weight.shape[1:])
    sums = 0
    for i, j in itertools.product(*map(range, case.kernel)):
        under_tap = x[..., i * dh :: sh, j * dw :: sw][..., :rows, :columns]
        sums = sums + np.abs(under_tap - w[..., i, j, None, None]).sum(3)
    return torch.from_numpy(sums.reshape(case.output_shape))


def operands(case, layout=torch.contiguous_format, top=255):
    input, weight, _, _ = case.tensors()
    weight = torch.randint(
        top + 1, weight.shape, generator=torch.Generator().manual_seed(1), dtype=torch.uint8
    )
    return input.contiguous(memory_format=layout), weight


def run(case, device, input, weight, grid, affine=(None,) * 3, residual=None, activation="identity"):
    tensors = input, weight, torch.tensor(grid, dtype=torch.float32), *affine, residual
    options = case.stride, case.padding * 2, case.dilation, case.groups, activation, backends.chosen()
    return quantized.forward(tuple(None if t is None else t.to(device) for t in tensors), options).cpu()


def check(case, device, input, weight, grid=SIGNED):
    sums = run(case, device, input, weight, grid)
    assert sums.dtype == torch.int32
    assert torch.equal(sums.long(), integer_sums(case, input, weight, grid))


def check_finished(case, device, input, weight, activation="relu", with_residual=True):
    distance = integer_sums(case, input, weight, SIGNED).double() / SIGNED[0]
    bias, scale, shift = torch.randn(3, case.out_channels)
    affine = bias + distance.mean().item(), scale * 3 / distance.std().item(), shift
    residual = torch.randn(case.output_shape).to(input.dtype) if with_residual else None
    output = run(case, device, input, weight, SIGNED, affine, residual, activation)
    bias, scale, shift = (each.double()[:, None, None] for each in affine)
    expected = ACTIVATIONS[activation]((bias - distance) * scale + shift + (residual if with_residual else 0))
    assert output.dtype == input.dtype
    rounding = max(torch.finfo(input.dtype).eps, 1e-6)
    torch.testing.assert_close(
        output.double(), expected, rtol=rounding, atol=4e-7 * (distance * scale).abs().max().item()
    )


class QuantizedSuite:
    examples = 40  # random geometries; slow backends lower it
    cases, layers = tuple(CASES), formula.cases()

    @over("layout", LAYOUTS)
    def test_sums_are_exact(self, device, layout):
        for name in self.cases:
            check(CASES[name], device, *operands(CASES[name], layout))

    def test_random_layers(self, device):
        @settings(max_examples=self.examples, suppress_health_check=list(HealthCheck))
        @given(
            self.layers,
            *[st.sampled_from(list(LAYOUTS.values()))] * 2,
            st.integers(4, 8),
            st.integers(-9, 40),
        )
        def exact(case, layout, weight_layout, bits, zero_point):
            input, weight = operands(case, layout, 2**bits - 1)
            weight = weight.contiguous(memory_format=weight_layout)
            check(case, device, input, weight, (2**bits / 5, zero_point, 2**bits - 1))

        exact()

    @pytest.mark.parametrize(
        "grid", [(2.0, 3, 15), (2.0, 128, 255), (1 / 3, 1, 255), (2.0, -(2**22) + 256, 255)]
    )
    def test_rounding(self, device, grid):
        """Ties go to even before the zero point is added, and the product is rounded to float32 first."""
        halves = (torch.arange(-8, 532) / 2 - grid[1]) / grid[0]
        special = torch.tensor([-0.0, 1e-45, 3e38, -3e38, torch.inf, -torch.inf, torch.nan])
        input = torch.cat([halves, halves.nextafter(halves + 1), halves.nextafter(halves - 1), special])
        case = Case(1, 1, 1, (1, len(input)), (1, 1), padding=(0, 0))
        check(case, device, input.view(1, 1, 1, -1), torch.zeros(1, 1, 1, 1, dtype=torch.uint8), grid)

    @pytest.mark.parametrize(
        "case",
        [
            Case(1, 2100, 3, (1, 2), (1, 1), padding=(0, 0)),
            Case(1, 3, 3, (17, 18), (17, 17), padding=(0, 0), groups=3),
        ],
        ids=["dense", "depthwise"],
    )
    def test_largest_differences_overflow_nothing(self, device, case):
        input, weight = operands(case)
        check(case, device, input.fill_(100), weight.zero_())

    @over("layout", LAYOUTS)
    @pytest.mark.parametrize("activation", ACTIVATIONS)
    def test_scale_residual_and_activation(self, device, activation, layout):
        for index, case in enumerate((CASES["odd-channels"], SMALL["depthwise"])):
            check_finished(case, device, *operands(case, layout), activation, (activation == "relu") != index)

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
    def test_other_dtypes(self, device, dtype):
        case = CASES["odd-channels"]
        input, weight = operands(case, torch.channels_last)
        check(case, device, input.to(dtype), weight)
        check_finished(case, device, input.to(dtype), weight)

    @pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
    def test_a_changed_weight_is_used(self, device, mode):
        case = CASES["grouped"]
        with mode():
            input, weight = operands(case)
            weight = weight.to(device)
            check(case, device, input, weight)
            check(case, device, input, weight.bitwise_xor_(5))
