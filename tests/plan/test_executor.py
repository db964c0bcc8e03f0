"""The native executor against the formulas: on every instruction set, on Arm, and under the sanitizers."""

import dataclasses
import itertools
import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from adderops.backends import cpu
from adderops.backends.cpu import executor
from adderops.backends.cpu.executor import Executor
from adderops.plan import arena, steps
from adderops.plan.plan import Maps
from adderops.plan.steps import Window
from native.builds import require
from native.variants import IN_PROCESS, cpu_library, cpu_variant  # noqa: F401
from plan_formula import KINDS, Builder, centred, evaluate, random_plan
from test_native_structs import errors

FLOATS = torch.float32, torch.float16, torch.bfloat16
# Relative to an output's largest value. Those of 16 bits are one rounding.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 3e-5, torch.float16: 6e-4, torch.bfloat16: 4e-3}
PLAIN = {"activation": "identity", "residual": None}


@pytest.fixture(autouse=True)
def _restore_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


def laid_out(x, channels_last):
    return x.contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)


def bound(plan, inputs, dtypes=None, layouts=None):
    """By default the outputs have the first input's dtype and layout."""
    described = [Maps(tuple(x.shape), x.dtype, not x.is_contiguous()) for x in inputs]
    shapes, first = plan.shapes([maps.sample for maps in described]), described[0]
    dtypes = dtypes or [first.dtype] * len(plan.outputs)
    layouts = layouts or [first.channels_last] * len(plan.outputs)
    outputs = [
        Maps((first.shape[0], *shapes[value]), dtype, layout)
        for value, dtype, layout in zip(plan.outputs, dtypes, layouts, strict=True)
    ]
    return Executor(plan).bind(described, outputs)


def check(plan, inputs, dtypes=None, layouts=None, threads=1, note=""):
    torch.set_num_threads(threads)
    results = bound(plan, inputs, dtypes, layouts)(inputs)
    torch.set_num_threads(1)
    for result, expected in zip(results, evaluate(plan, inputs), strict=True):
        error = (result.double() - expected).abs().max() / expected.abs().max().clamp(min=1)
        assert error <= TOLERANCES[result.dtype], note
    return results


def check_random(seed, **options):
    chance = random.Random(f"call {seed}")
    dtype = torch.float64 if seed % 5 == 4 and options.get("kinds") != ["quantized"] else torch.float32
    builder, plan = random_plan(seed, dtype, **options)
    dtypes = FLOATS if seed % 5 == 3 else [dtype]
    inputs = builder.inputs(chance.choice([1, 1, 2, 3, 7]))
    inputs = [laid_out(x.to(chance.choice(dtypes)), chance.random() < 0.5) for x in inputs]
    layouts = [chance.random() < 0.5 for _ in plan.outputs]
    dtypes = chance.choices(dtypes, k=len(layouts))
    check(plan, inputs, dtypes, layouts, chance.choice([1, 2, 3, 7]), f"seed {seed}")


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind(cpu_variant, kind):  # noqa: F811
    for seed in range(20 if cpu_variant in IN_PROCESS else 5):
        check_random(100 * KINDS.index(kind) + seed, kinds=[kind], length=2)


def test_random_plans(cpu_variant):  # noqa: F811
    for seed in range(60 if cpu_variant in IN_PROCESS else 15):
        check_random(seed)


# Each reaches one of the ways in which a product cuts up its work: batch, input, filters and window.
TILED = {
    "several-images": (23, (5, 3, 3), 16, centred(3, 3)),
    "rows": (1, (64, 40, 9), 16, centred(3, 3)),
    "columns": (1, (90, 5, 200), 16, centred(3, 1)),
    "signal": (1, (12, 1, 3000), 16, Window((1, 3), (1, 2))),
    "pointwise": (2, (80, 21, 23), 16, Window()),
    "shared-panels": (1, (70, 2, 3), 96, centred(3, 3)),
    "linear": (3, (1000, 1, 1), 77, Window()),
    "far-taps": (2, (4, 9, 9), 16, Window((2, 3), (5, 7), (20, 30, 20, 30), (20, 30))),
}


@pytest.mark.parametrize("kind", ["conv", "adder"])
@pytest.mark.parametrize("case", TILED)
def test_tiling(cpu_variant, kind, case):  # noqa: F811
    batch, shape, filters, window = TILED[case]
    builder = Builder(0, [shape])
    getattr(builder, kind)(0, filters, window)
    (x,) = builder.inputs(batch)
    check(builder.plan(), [laid_out(x, True)], threads=3)
    if cpu_variant in IN_PROCESS:
        check(builder.plan(), [x], threads=2)


def network(seed=0):
    """It has a residual, a concatenation and a slice that need no copies, and a head with large weights."""
    builder = Builder(seed, [(3, 12, 12)])
    stem = builder.conv(0, 16, centred(3, 3), activation="relu")
    added = builder.adder(stem, 16, centred(3, 3), residual=stem, activation="relu")
    joined = builder.add(steps.Concat, added, others=(builder.ghost(stem, 8, Window(), 1, (3, 3), 16),))
    sliced = builder.depthwise(builder.add(steps.Slice, joined, start=5, stop=29), 1, centred(3, 3, 2))
    pooled = builder.add(steps.Pool, builder.gate(sliced), reduction="max", window=Window((2, 2), (2, 2)))
    builder.conv(
        builder.conv(builder.flatten(pooled), 400, Window(), activation="silu"), 10, Window(), **PLAIN
    )
    return builder


@pytest.mark.parametrize(("batch", "threads"), [(1, 4), (5, 2), (17, 2), (200, 2)])
def test_groups_of_samples(batch, threads):
    builder = network()
    check(builder.plan(), builder.inputs(batch), threads=threads)


def test_values_pass_between_stages_of_many_groups(monkeypatch):
    for name, value in ("_LARGE_WEIGHT_BYTES", 0), ("_GROUP_BYTES", 0), ("_GROUP_PIXELS", 1):
        monkeypatch.setattr(executor, name, value)
    builder = Builder(0, [(8, 16, 16)])
    value = 0
    for filters in 2, 16, 100:  # each stage passes on a larger value than it got
        value = builder.conv(value, filters, centred(3, 3, 2), **PLAIN)
        value = builder.elementwise(value, **PLAIN)
    check(builder.plan(), builder.inputs(5))
    for seed in range(40):
        check_random(seed, kinds=["conv", "pool", "gate", "concat", "slice"], length=12)


def test_a_streamed_part_leaves_the_rest_of_its_concatenation():
    builder = Builder(0, [(4, 260, 260)])  # the Ghost kernels stream results of 16 MB
    parts = builder.conv(0, 4, Window()), builder.ghost(0, 32, Window(), 1, (3, 3), 64)
    builder.add(steps.Pool, builder.add(steps.Concat, parts[0], others=parts[1:]), reduction="mean")
    check(builder.plan(), builder.inputs(1))


def test_failed_allocations_are_reported(monkeypatch):
    library = cpu_library("sanitized")
    monkeypatch.setattr(cpu, "library", lambda: library)
    builder = network()
    inputs = builder.inputs(3)
    run = bound(builder.plan(), inputs)
    torch.set_num_threads(1)
    monkeypatch.setattr(library, "starves", True)
    before = library.failed_allocations
    run(inputs)
    assert library.failed_allocations > before


def test_bits_repeat_across_calling_threads():
    builder = network()
    batches = [builder.inputs(3) for _ in range(4)]
    run = bound(builder.plan(), batches[0])
    count = torch.get_num_threads()
    expected = [run(inputs)[0] for inputs in batches]
    with ThreadPoolExecutor(4, initializer=torch.set_num_threads, initargs=(count,)) as pool:
        for (result,), first in zip(pool.map(run, batches * 10), expected * 10, strict=True):
            assert torch.equal(result, first)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "quantized"])
def test_non_finite_values_reach_exactly_their_windows(kind, value):
    for seed in range(6):
        builder, plan = random_plan(seed, kinds=[kind], length=1)
        if kind == "adder" and math.isinf(value):  # its sum is NaN or infinite, which activations tell apart
            plan = plan._replace(steps=(dataclasses.replace(plan.steps[0], activation="identity"),))
        clean = [laid_out(x, seed % 2) for x in builder.inputs(3)]
        spoiled = [x.clone() for x in clean]
        for x in spoiled:
            x[1, -1, x.shape[2] // 2, -1] = value
        run = bound(plan, clean)
        for result, usual, expected in zip(run(spoiled), run(clean), evaluate(plan, spoiled), strict=True):
            assert torch.equal(result.isfinite(), expected.isfinite()), f"seed {seed}"
            assert torch.equal(result[::2], usual[::2]), f"seed {seed}"


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("window", [None, centred(3, 3, 2)])
@pytest.mark.parametrize("reduction", ["max", "mean"])
def test_pools_of_negative_maps_with_nan(cpu_variant, reduction, window, channels_last):  # noqa: F811
    builder = Builder(0, [(19, 23, 27)])
    builder.add(steps.Pool, 0, reduction=reduction, window=window)
    x = builder.inputs(2)[0] - 10
    x[0, 0, 0, 0] = x[0, 5, 11, 13] = x[1, -1, -1, -1] = math.nan
    inputs = [laid_out(x, channels_last)]
    (result,), (expected,) = bound(builder.plan(), inputs)(inputs), evaluate(builder.plan(), inputs)
    assert torch.allclose(result.double(), expected, rtol=1e-6, equal_nan=True)


def raw_adder(weight, window, grid=None):
    builder, count = Builder(0, [(weight.shape[1], 9, 9)]), len(weight)
    vectors = {"bias": torch.zeros(count), "scale": torch.ones(count), "shift": torch.zeros(count)}
    builder.add(steps.Adder, 0, weight=weight, window=window, grid=grid, **vectors)
    return builder.plan()


@pytest.mark.parametrize(("scale", "offset"), [(1e-4, 0), (1e4, 0), (1, 1000)])
@pytest.mark.parametrize("channels", [16, 512])
def test_adder_error_bound(channels, scale, offset):
    builder = Builder(0, [(channels, 9, 9)])
    plan = raw_adder(builder.normal(32, channels, 3, 3) * scale + offset, Window((3, 3)))
    inputs = [laid_out(builder.inputs(2)[0] * scale + offset, True)]
    (result,), (expected,) = bound(plan, inputs)(inputs), evaluate(plan, inputs)
    assert (result - expected).norm() <= 5e-6 * expected.norm()


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_non_finite_adder_weight_spoils_only_its_channel(value):
    builder = Builder(0, [(16, 9, 9)])
    weight, inputs = builder.normal(32, 16, 3, 3), builder.inputs(1)
    weight[5, 3, 0, 0] = value
    (result,) = bound(raw_adder(weight, centred(3, 3)), inputs)(inputs)
    assert torch.equal(result.isfinite(), (torch.arange(32) != 5)[:, None, None].expand_as(result))


@pytest.mark.parametrize("channels_last", [False, True])
def test_quantized_sums_are_exact(cpu_variant, channels_last):  # noqa: F811
    builder = Builder(0, [(19, 9, 9)])
    weight = (builder.normal(21, 19, 3, 3) * 32 + 100).clamp(0, 255).to(torch.uint8)
    plan = raw_adder(weight, centred(3, 3), torch.tensor([32.0, 100, 255]))
    (x,) = builder.inputs(2)
    x[0, 0, 0, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    inputs = [laid_out(x, channels_last)]
    assert torch.equal(bound(plan, inputs)(inputs)[0].double(), evaluate(plan, inputs)[0])


def test_later_steps_read_a_16_bit_output_unrounded():
    builder = Builder(0, [(8, 5, 5)])
    first = builder.conv(0, 8, Window(), **PLAIN)
    plan = builder.plan(first, builder.conv(first, 8, Window(), **PLAIN))
    check(plan, builder.inputs(2), [torch.bfloat16, torch.float32])


@pytest.mark.parametrize("sides", [(), (30,)])
def test_vectors_and_signals(sides):
    builder = Builder(0, [(6, 1, math.prod(sides))])
    builder.conv(builder.adder(0, 16, centred(1, 3)), 5, centred(1, 1))
    x = builder.normal(4, 6, *sides)
    described = [Maps((4, channels, *sides), x.dtype, False) for channels in (6, 5)]
    (result,) = Executor(builder.plan()).bind(described[:1], described[1:])([x])
    assert result.shape == (4, 5, *sides)
    assert (result.flatten() - evaluate(builder.plan(), [x])[0].flatten()).abs().max() < 1e-5


@pytest.mark.parametrize("kind", ["conv", "depthwise", "adder", "quantized", "ghost", "elementwise"])
def test_weights_with_any_strides(kind):
    builder, plan = random_plan(1, kinds=[kind], length=2)

    def strided(step):
        tensors = {name: each for name, each in vars(step).items() if isinstance(each, torch.Tensor)}
        return dataclasses.replace(
            step, **{name: torch.stack([each] * 2, -1)[..., 0] for name, each in tensors.items()}
        )

    check(plan._replace(steps=tuple(map(strided, plan.steps))), builder.inputs(2))


def test_tables_have_the_headers_order():
    require("cc")
    fields = {
        "weights": (*executor._WEIGHTS, "packed"),
        "value": (*executor._Storage._fields, "first_channel", "channels", "height", "width"),
    }
    conditions = [f"ADDEROPS_PLAN_{name.upper()} == {i}" for i, name in enumerate(executor._KINDS)]
    conditions += [f"ADDEROPS_{name.upper()} == {i}" for i, name in enumerate(executor._ACTIVATIONS)]
    for struct, names in fields.items():
        conditions += [f"offsetof(adderops_plan_{struct}, {name}) == {8 * i}" for i, name in enumerate(names)]
        conditions.append(f"sizeof(adderops_plan_{struct}) == {8 * len(names)}")
    assert not errors(conditions)


def test_mixed_precisions_are_refused():
    builder = network()
    with pytest.raises(ValueError, match="all float64, or none"):
        bound(builder.plan(), [builder.inputs(1)[0].double()])


def test_values_that_meet_never_overlap_in_the_arena():
    for seed in range(30):
        builder, plan = random_plan(seed, kinds=["elementwise", "concat", "slice", "pool"], length=15)
        inner = builder.shapes.keys() - {*plan.inputs, *plan.outputs}
        views = arena.views(plan.steps, builder.shapes, inner)
        lifetimes = arena.lifetimes(plan.steps, views)
        sizes = {value: math.prod(builder.shapes[value]) for value in inner - views.keys()}
        offsets, size = arena.place(sizes, lifetimes, 16)
        assert all(offsets[value] % 16 == 0 and offsets[value] + sizes[value] <= size for value in sizes)
        for a, b in itertools.combinations(sorted(sizes, key=offsets.get), 2):
            assert offsets[a] + sizes[a] <= offsets[b] or not {*lifetimes[a]} & {*lifetimes[b]}
