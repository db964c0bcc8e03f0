"""What every backend's Ghost and batch norm kernels must do. Subclass `GhostSuite` beside a `device` fixture
that selects the backend and yields its device. Shapes are tiny, for emulators; `check` takes larger ones."""

from dataclasses import dataclass, replace

import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import ghost_formula
import running_suite
from adderops import backends
from adderops.ops.ghost.ghost import ghost

LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}
# Which of weight, bias, and mean with var a norm has, and whether it uses the batch's statistics.
NORMS = {
    "batch": (True, True, False, True),
    "bare_batch": (False, False, False, True),
    "frozen": (True, True, True, False),
    "bare_frozen": (False, False, True, False),
    "bias": (False, True, False, False),
    "none": (False, False, False, False),
}
# Relative L2 errors of results and of gradients. In 16 bits only the maps are rounded.
TOLERANCES = {
    torch.float64: (1e-12, 1e-11),
    torch.float32: (5e-6, 2e-5),
    torch.float16: (1e-3, 2e-3),
    torch.bfloat16: (8e-3, 1.6e-2),
}


@dataclass(frozen=True)
class Case:
    shape: tuple = (2, 5, 6, 7)
    multiplier: int = 1  # 0 for the primary form
    cut: int = 0
    kernel: tuple = (3, 3)
    stride: int = 1
    keep: bool = True  # False for the depthwise form
    activation: str = "relu"
    norms: tuple = ("batch", "batch")
    residual: bool = False
    layout: str = "nchw"
    dtype: torch.dtype = torch.float32
    scale: float = 1.0
    offset: float = 0.0

    @property
    def output_shape(self):
        batch, channels, height, width = self.shape
        channels = channels * (self.keep + self.multiplier) - self.cut
        return batch, channels, (height - 1) // self.stride + 1, (width - 1) // self.stride + 1

    def tensors(self):
        """The operator's input, weight and residual, its two norms' arguments, and an upstream gradient."""
        generator = torch.Generator().manual_seed(0)
        precision = torch.promote_types(self.dtype, torch.float32)

        def normal(*shape):
            return torch.randn(shape, generator=generator, dtype=precision)

        def maps(values):
            return values.to(self.dtype).clone(memory_format=LAYOUTS[self.layout])

        def norm(kind, size):
            weight, bias, statistics, batch = NORMS[kind if size else "none"]
            affine = 2 * normal(size) if weight else None, normal(size) if bias else None
            moments = (normal(size), normal(size).square() + 0.5) if statistics else (None, None)
            return *affine, *moments, 1e-3 * self.scale**2, batch

        channels, cheap = self.shape[1], self.shape[1] * self.multiplier
        return (
            maps((normal(*self.shape) + normal(channels, 1, 1)) * self.scale + self.offset),
            normal(cheap, 1, *self.kernel) / 2 if cheap else None,
            maps(normal(*self.output_shape)) if self.residual else None,
            *norm(self.norms[0], channels * self.keep),
            *norm(self.norms[1], cheap),
            maps(normal(*self.output_shape)),
        )


DEPTHWISE = Case(keep=False, activation="identity")
CASES = {
    "training": Case(),
    "frozen": Case(norms=("frozen", "frozen"), residual=True),
    "folded": Case(norms=("bias", "bias"), activation="identity", residual=True),
    "no_norm": Case(norms=("none", "none"), activation="relu6", scale=4.0),
    "first_frozen": Case(norms=("bare_frozen", "batch"), activation="silu"),
    "second_frozen": Case(norms=("bare_batch", "frozen"), activation="hardswish"),
    "odd": Case((2, 19, 3, 5), cut=1, residual=True),
    "ratio_4": Case((2, 3, 5, 4), multiplier=3, cut=2, kernel=(5, 5), activation="hardswish", residual=True),
    "all_cut": Case((3, 1, 4, 3), multiplier=2, cut=2),
    "size_1": Case(kernel=(1, 1), activation="silu", norms=("batch", "frozen")),
    "size_7": Case((1, 2, 5, 9), kernel=(7, 7), activation="relu6"),
    "one_pixel": Case((9, 4, 1, 1), norms=("batch", "frozen")),
    "long_rows": Case((1, 2, 3, 70)),
    "many_rows": Case((1, 2, 70, 3), kernel=(5, 5)),
    "primary": Case(multiplier=0, residual=True),
    "primary_frozen": Case(multiplier=0, norms=("frozen", "none"), activation="silu"),
    "depthwise": DEPTHWISE,
    "strided": replace(DEPTHWISE, stride=2, shape=(2, 5, 8, 7)),
    "strided_5": replace(DEPTHWISE, stride=2, kernel=(5, 5), shape=(2, 3, 7, 18), activation="relu"),
    "strided_1": replace(DEPTHWISE, stride=2, kernel=(1, 1), norms=("none", "bias"), residual=True),
    "horizontal": replace(DEPTHWISE, kernel=(1, 5), norms=("none", "frozen")),
    "vertical": replace(DEPTHWISE, kernel=(5, 1)),
}
BATCH_NORM_CASES = {
    "training": CASES["primary"],
    "frozen": CASES["primary_frozen"],
    "bare": Case((3, 19, 2, 3), 0, activation="identity", norms=("bare_batch", "none")),
    "no_norm": Case(multiplier=0, activation="hardswish", norms=("none", "none"), residual=True),
    "bfloat16": replace(CASES["primary"], dtype=torch.bfloat16),
}
_NAMES = ("output", "first mean", "first var", "second mean", "second var")
_LEAVES = {0: "input", 1: "weight", 2: "residual", 3: "weight1", 4: "bias1", 9: "weight2", 10: "bias2"}


def _differentiate(function, tensors, convert):
    *arguments, grad = (convert(each) if isinstance(each, torch.Tensor) else each for each in tensors)
    leaves = {name: arguments[i].requires_grad_() for i, name in _LEAVES.items() if arguments[i] is not None}
    results = function(*arguments)
    gradients = torch.autograd.grad(results[0], list(leaves.values()), grad)
    found = dict(zip((*_NAMES, *(f"{name} grad" for name in leaves)), (*results, *gradients), strict=True))
    return {name: value.detach().cpu() for name, value in found.items()}


def run(case, device, tensors):
    """The operator's results and gradients, by name."""
    form = case.output_shape[1], case.stride, case.keep, case.activation, backends.chosen()
    return _differentiate(lambda *args: ghost(*args, *form), tensors, lambda t: t.detach().to(device))


def run_batch_norm(case, device, tensors):
    """`run` on the batch norm operator, for a case in the primary form."""

    def call(input, _weight, residual, *norms):
        results = torch.ops.adderops.batch_norm(
            input, residual, *norms[:6], case.activation, backends.chosen()
        )
        return *results, *[results[1][:0]] * 2

    return _differentiate(call, tensors, lambda t: t.detach().to(device))


def expected(case, tensors):
    form = case.output_shape[1], case.stride, case.keep, case.activation
    return _differentiate(
        lambda *args: ghost_formula.ghost(*args[:3], args[3:9], args[9:], *form),
        tensors,
        lambda t: t.detach().double(),
    )


def check(case, device, slack=1, run=run):
    tensors = case.tensors()
    found, wanted = run(case, device, tensors), expected(case, tensors)
    assert found["output"].dtype == found["input grad"].dtype == case.dtype
    assert found["output"].is_contiguous(memory_format=LAYOUTS[case.layout])
    for name, value in wanted.items():
        assert found[name].shape == value.shape, name
        # A batch norm cancels the gradients of what only shifts or scales its input, and some means are near
        # zero, so these are measured against the size of their terms.
        floor = 0
        if name.endswith("mean"):
            floor = wanted[name.replace("mean", "var")].sqrt().norm()
        elif name.endswith("grad") and name != "input grad":
            floor = tensors[-1].double().norm()
        error = (found[name].double() - value).norm()
        bound = slack * TOLERANCES[case.dtype][name.endswith("grad")] * max(value.norm(), floor)
        assert error <= bound, f"{name} is off by {error:.3g}, over {bound:.3g}"


@st.composite
def cases(draw):
    sizes = st.sampled_from((1, 3, 5, 7))
    keep = draw(st.sampled_from((True, True, False)))
    multiplier = draw(st.sampled_from((1, 1, 0, 2, 3))) if keep else 1
    case = Case(
        shape=tuple(draw(st.integers(1, most)) for most in (3, 20, 9, 18)),
        multiplier=multiplier,
        cut=draw(st.integers(0, multiplier)) if keep else 0,
        kernel=(draw(sizes), draw(sizes)),
        stride=1 if keep else draw(st.sampled_from((1, 2))),
        keep=keep,
        activation=draw(st.sampled_from(tuple(ghost_formula.ACTIVATIONS))),
        norms=(draw(st.sampled_from(tuple(NORMS))), draw(st.sampled_from(tuple(NORMS)))),
        residual=draw(st.booleans()),
        layout=draw(st.sampled_from(tuple(LAYOUTS))),
    )
    batch, _, height, width = case.output_shape
    assume(batch * height * width >= 8)  # the statistics of fewer values are ill-conditioned
    return case


layouts = pytest.mark.parametrize("layout", LAYOUTS)


class GhostSuite:
    examples = 30  # of the property test

    @layouts
    @pytest.mark.parametrize("name", CASES)
    def test_matches_the_formula(self, device, name, layout):
        check(replace(CASES[name], layout=layout), device)

    @layouts
    @pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
    @pytest.mark.parametrize("name", ["odd", "first_frozen", "strided"])
    def test_other_dtypes(self, device, name, dtype, layout):
        check(replace(CASES[name], layout=layout, dtype=dtype), device)

    @layouts
    @pytest.mark.parametrize("name", BATCH_NORM_CASES)
    def test_batch_norm_matches_the_formula(self, device, name, layout):
        check(replace(BATCH_NORM_CASES[name], layout=layout), device, run=run_batch_norm)

    def test_random_cases(self, device):
        @settings(max_examples=self.examples, suppress_health_check=list(HealthCheck))
        @given(cases())
        def each(case):
            check(case, device, slack=2)

        each()

    @layouts
    @pytest.mark.parametrize("scale", [1e-4, 1e4])
    def test_input_scale(self, device, scale, layout):
        case = Case(scale=scale, layout=layout)
        tensors = case.tensors()
        tensors = (*tensors[:13], 1e-3, *tensors[14:])
        found, wanted = run(case, device, tensors), expected(case, tensors)
        for name in ("output", "first var", "input grad"):
            assert (found[name] - wanted[name]).norm() <= 2e-5 * wanted[name].norm(), name

    @layouts
    def test_statistics_are_stable_far_from_zero(self, device, layout):
        """As after an adder layer. Rounding the mean to float32 alone costs 3e-5 of the spread."""
        case = Case((3, 4, 9, 11), scale=4.0, offset=-2240.0, activation="silu", layout=layout)
        check(case, device, slack=20)

    @layouts
    @pytest.mark.parametrize("activation", ghost_formula.ACTIVATIONS)
    def test_nan_reaches_exactly_its_window(self, device, activation, layout):
        case = Case(norms=("frozen", "frozen"), activation=activation, layout=layout)
        tensors = case.tensors()
        tensors[0][1, 2, 0, 6] = torch.nan
        wanted = torch.zeros(case.output_shape, dtype=torch.bool)
        wanted[1, 2, 0, 6] = wanted[1, 7, :2, 5:] = True
        assert torch.equal(~run(case, device, tensors)["output"].isfinite(), wanted)

    @layouts
    def test_nan_spoils_only_its_channel_in_training(self, device, layout):
        case = Case(layout=layout)
        tensors = case.tensors()
        tensors[0][1, 2, 3, 3] = torch.nan
        spoiled = run(case, device, tensors)["output"].isnan().transpose(0, 1).flatten(1)
        assert spoiled.all(1).tolist() == spoiled.any(1).tolist() == [c in (2, 7) for c in range(10)]

    @layouts
    @pytest.mark.parametrize("norm", ["batch", "frozen"])
    def test_infinite_gradient_reaches_the_gradients(self, device, norm, layout):
        case = Case(activation="identity", norms=(norm, norm), layout=layout)
        tensors = case.tensors()
        tensors[-1][0, 6, 2, 2] = torch.inf
        found = run(case, device, tensors)
        for name in ("input", "weight", "weight1", "bias1", "weight2", "bias2"):
            assert not found[f"{name} grad"].isfinite().all(), name

    @layouts
    def test_same_bits_twice(self, device, layout):
        case = replace(CASES["odd"], layout=layout)
        once, again = (run(case, device, case.tensors()) for _ in range(2))
        assert all(torch.equal(once[name], again[name]) for name in once)

    def test_running_statistics_after_an_adder_layer(self, device):
        running_suite.check_updates_after_an_adder_layer(device, self.examples)

    @pytest.mark.parametrize("ratio", [2, 3])
    def test_running_statistics_of_a_module(self, device, ratio):
        running_suite.check_updates_in_a_ghost_module(device, ratio)

    def test_mixed_layouts_and_views(self, device):
        case = Case(residual=True, layout="nhwc")
        tensors = case.tensors()
        wanted = run(case, device, tensors)
        sliced = torch.cat([tensors[0], tensors[0]], 1)[:, :5]
        found = run(
            case,
            device,
            (sliced, tensors[1], tensors[2].contiguous(), *tensors[3:-1], tensors[-1].contiguous()),
        )
        torch.testing.assert_close(found, wanted)

    def test_empty_batch(self, device):
        case = Case((0, 5, 6, 7))
        found = run(case, device, case.tensors())
        assert found["output"].shape == (0, 10, 6, 7)
        assert not found["weight grad"].any()
