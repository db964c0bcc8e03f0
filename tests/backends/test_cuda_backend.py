"""The CUDA adder kernels: their own source on the host under the sanitizers, and on a GPU if there is one."""

# ruff: noqa: F811 (imported fixtures)

import dataclasses
import itertools

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import formula
from adderops.functional import adder_conv2d
from backend_suite import LAYOUTS, AdderConvSuite, check, in_layout, over, run
from formula import Case, relative_error
from native.emulated_cuda import device, emulated_cuda, emulator  # noqa: F401

POINTWISE = {"kernel": (1, 1), "padding": (0, 0)}

# Each reaches the named kernel on any card: in the forward pass, and transposed in the input gradient.
# All have ragged edges, and the tiled ones more than one block and more than one segment.
KERNELS = {
    "Tile<128, 64, 1>": Case(2, 8, 124, (9, 9), (5, 4), padding=(2, 1)),
    "Tile<64, 64, 2>": Case(2, 36, 60, (7, 6)),
    "Tile<128, 32, 1>": Case(3, 20, 28, (7, 7)),
    "Tile<256, 16, 1>": Case(3, 20, 44, (10, 9)),
    "0, 8>": Case(11, 40, 40, (5, 6), groups=40),
    "0, 1>": Case(2, 18, 3, (9, 8), groups=3),
}
BY_KERNEL = dict(zip(("wide", "sliced", "32", "16", "direct-8", "direct-1"), KERNELS.values(), strict=True))
GEOMETRIES = {
    "grouped-tiles": Case(2, 24, 60, (6, 5), groups=3),
    "stride-shares-factor-with-dilation": Case(2, 6, 7, (23, 22), (4, 5), (6, 4), (3, 5), (4, 6)),
    "stride-coprime-to-dilation": Case(2, 6, 7, (23, 22), (6, 4), (5, 7), (2, 1), (3, 4)),
    "stride-beyond-input": Case(2, 6, 7, (3, 4), (2, 2), (2**31 - 1, 9), (0, 1)),
    "linear": Case(70, 50, 130, (1, 1), **POINTWISE),
    "batched-distances": Case(1, 3 * 12, 3 * 9, (1, 70), groups=3, **POINTWISE),
}


# Few results and a long, ragged reduction.
SPLIT = {
    "sliced": Case(1, 250, 60, (3, 3), (2, 2), (2, 1)),
    "32": Case(1, 2 * 150, 2 * 28, (3, 2), (1, 3), groups=2),
    "16": Case(5, 203, 1, (1, 1), **POINTWISE),
}


def transposed(case):
    return dataclasses.replace(case, in_channels=case.out_channels, out_channels=case.in_channels)


class TestCuda(AdderConvSuite):
    def test_float64(self, device):
        case = Case(1, 2, 3, (4, 4))
        with pytest.raises(RuntimeError, match="float64"):
            run(case, device, *case.tensors(torch.float64))


@pytest.mark.parametrize("multiprocessors", [16, 132])
@pytest.mark.parametrize("kernel", KERNELS)
def test_cases_reach_their_kernels(emulator, kernel, multiprocessors):
    emulator.configure(multiprocessors)
    case = KERNELS[kernel]
    input, weight, *_ = case.tensors()
    adder_conv2d(input, weight, None, *case.arguments)
    run(transposed(case), "cpu", *transposed(case).tensors())
    forward, _, input_grad, *_ = emulator.launched
    assert "(adderops::Pass)0" in forward
    assert kernel in forward
    assert "(adderops::Pass)1" in input_grad
    assert kernel.replace("0, ", "1, ") in input_grad


def test_small_maps_are_sliced_only_where_that_evens_the_load(emulator):
    case = Case(4, 32, 64, (8, 8), **POINTWISE)
    for multiprocessors, tile in ((2, "Tile<128, 64, 1>"), (4, "Tile<64, 64, 2>")):
        emulator.configure(multiprocessors)
        adder_conv2d(*case.tensors()[:2])
        assert tile in emulator.launched[-1]


@over("layout", LAYOUTS)
@over("case", SPLIT)
def test_long_reductions_of_few_results_are_split(emulator, case, layout):
    for each in (case, transposed(case)):
        check(each, "cpu", *in_layout(layout, each.tensors()))
    assert emulator.launches[::5] == [2, 2]  # the first forward pass and the second input gradient


def test_a_full_card_splits_nothing(emulator):
    emulator.configure(multiprocessors=1)
    adder_conv2d(*Case(2, 200, 64, (8, 8), **POINTWISE).tensors()[:2])
    assert emulator.launches == [1]


@pytest.mark.parametrize("sign", [False, True])
@over("layout", LAYOUTS)
@over("case", BY_KERNEL)
def test_every_kernel(device, case, layout, sign):
    for each in (case, transposed(case)):
        check(each, device, *in_layout(layout, each.tensors()), sign=sign)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@over("case", BY_KERNEL)
def test_16_bit_input_is_widened_exactly(device, case, dtype):
    for each in (case, transposed(case)):
        input, *others = each.tensors()
        narrow, wide = (run(each, device, x, *others) for x in (input.to(dtype), input.to(dtype).float()))
        assert torch.equal(narrow[0], wide[0])
        assert torch.equal(narrow[1], wide[1].to(dtype))


@over("layout", LAYOUTS)
@over("case", GEOMETRIES)
def test_geometries(device, case, layout):
    check(case, device, *in_layout(layout, case.tensors()))


def test_random_tiled_layers(device):
    @settings(max_examples=25, suppress_health_check=list(HealthCheck))
    @given(formula.cases(max_size=9), st.integers(5, 66), st.integers(5, 66), st.sampled_from(list(LAYOUTS)))
    def matches(case, inputs, outputs, layout):
        groups = min(case.groups, 2)
        case = dataclasses.replace(
            case, in_channels=groups * inputs, out_channels=groups * outputs, groups=groups
        )
        check(case, device, *in_layout(LAYOUTS[layout], case.tensors()))

    matches()


def test_padding_beyond_32_bit_coordinates(device):
    """With dilation equal to the padding, the outer taps meet only zeros, however far away they are."""
    near, far = (Case(2, 8, 8, (3, 3), padding=(n, n), dilation=(n, n)) for n in (3, 2**31 - 1))
    input, weight, bias, grad = (t.to(device) for t in near.tensors())
    expected = formula.adder_conv2d(near, input, weight, bias, grad, sign=True)
    for actual, wanted in zip(run(far, device, input, weight, bias, grad, sign=True), expected, strict=True):
        assert relative_error(actual, wanted) <= formula.OUTPUT_TOLERANCE


def test_channels_last_tensors_off_16_byte_boundaries(device):
    def shifted(tensor):
        storage = torch.empty(tensor.numel() + 1, device=device)
        return storage[1:].as_strided(tensor.shape, tensor.stride()).copy_(tensor)

    case = Case(2, 16, 16, (5, 5))
    check(case, device, *map(shifted, in_layout(torch.channels_last, case.tensors())), sign=True)


@pytest.mark.parametrize(
    ("scale", "offset"), [(1, 0), (1e-4, 0), (0.2, 0), (1, -63.5), (1, -4096), (1, 2**25), (1e-4, 3)]
)
def test_saturating_form_with_a_constant_gradient(device, scale, offset):
    """Roundings that a random gradient averages away add up over 4,608 equal ones."""
    case = Case(1, 8, 512, (4, 4))
    input, weight, _, grad = case.tensors()
    input, weight, grad = input * scale + offset, weight * scale + offset, torch.full_like(grad, 0.1)
    expected = formula.adder_conv2d(case, input, weight, None, grad)[1]
    assert (
        relative_error(run(case, device, input, weight, None, grad)[1], expected)
        <= formula.GRADIENT_TOLERANCE
    )


@pytest.mark.parametrize(
    "shape", [(1, 1, 50, 100), (8, 8, 25, 25), (8, 5000, 1, 1)], ids=["direct", "tiled", "split"]
)
def test_long_sums_of_equal_terms(device, shape):
    input, weight = torch.ones(1, *shape[1:], device=device), torch.full(shape, 0.9, device=device)
    expected = -(input.double() - weight.double()).sum((1, 2, 3)).cpu()
    assert relative_error(adder_conv2d(input, weight).flatten(), expected) <= formula.OUTPUT_TOLERANCE


def test_sign_of_subnormal_differences(device):
    case = Case(1, 8, 8, (4, 4))
    input, weight, _, grad = case.tensors()
    input, weight = input.round() * 2.0**-149, weight.round() * 2.0**-149
    expected = formula.adder_conv2d(case, input, weight, None, grad, sign=True)
    for actual, wanted in zip(run(case, device, input, weight, None, grad, sign=True), expected, strict=True):
        assert relative_error(actual, wanted) <= formula.GRADIENT_TOLERANCE


@pytest.mark.parametrize(("multiprocessors", "launches"), [(1, 1), (132, 2)])
def test_sign_weight_gradient_over_many_pixels(emulator, multiprocessors, launches):
    emulator.configure(multiprocessors)
    case = Case(3, 1, 2, (110, 110), **POINTWISE)
    check(case, "cpu", *case.tensors(), sign=True)
    assert emulator.launches[-1] == launches


def test_nan_input_has_a_nan_gradient(device):
    case = Case(1, 8, 8, (4, 4), **POINTWISE)
    tensors = case.tensors()
    tensors[0][0, 1, 2, 3] = float("nan")
    assert torch.equal(run(case, device, *tensors)[1].isnan(), tensors[0].isnan())


@over("case", {name: BY_KERNEL[name] for name in ("32", "direct-8")})
def test_grid_beyond_the_limit_of_one_launch(emulator, case):
    emulator.configure(max_blocks=1)
    check(case, "cpu", *case.tensors(), sign=True)


@over("case", {"tiled": Case(3, 8, 8, (4, 4)), "direct": Case(9, 4, 4, (4, 4), groups=4)})
def test_offsets_beyond_32_bits(emulator, monkeypatch, case):
    call = emulator.call
    monkeypatch.setattr(
        emulator, "call", lambda entry, *arguments: call("far_" * ("_conv_" in entry) + entry, *arguments)
    )
    for layout, sign in itertools.product(LAYOUTS.values(), (False, True)):
        check(case, "cpu", *in_layout(layout, case.tensors()), sign=sign)


def test_refused_launch_raises(emulator):
    emulator.configure(max_blocks=0)  # so that the grid is invalid
    with pytest.raises(RuntimeError, match="adderops_cuda_conv_forward: invalid configuration"):
        adder_conv2d(*Case(1, 2, 3, (4, 4)).tensors()[:2])
