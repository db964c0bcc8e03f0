"""Runs a plan in one native call. This fills the tables of csrc/adderops.h, and csrc/cpu/plan reads them."""

import ctypes
import itertools
import math
from array import array
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_int64
from typing import NamedTuple

import torch
from torch import Tensor

from adderops.backends import cpu, native
from adderops.plan import arena, steps
from adderops.plan.plan import Maps, Plan, Shape
from adderops.plan.steps import Step, Window

_KINDS = (
    *("conv", "adder", "quantized", "ghost", "elementwise", "gate"),
    *("max_pool", "mean_pool", "resize", "flatten", "copy"),
)
_ACTIVATIONS = steps.ACTIVATIONS + steps.GATES
_WEIGHTS = "weight", "bias", "scale", "shift", "grid", "cheap_weight", "cheap_bias"
_GROUP_ARENA, _BATCH_ARENA = -1, -2
_CPU = torch.device("cpu")

_LINE = 16  # float32 elements of a cache line
# The maps of the samples that go through a stage together fit L2, and share the weights' way there.
_GROUP_BYTES = 512 << 10
# Larger weights come from beyond L2 for every group, so a group has enough pixels to repay that.
_LARGE_WEIGHT_BYTES, _GROUP_PIXELS = 256 << 10, 96
# Smaller maps then need larger groups. So a new stage starts where no later map has more pixels than these.
_STAGE_PIXELS = 64, 16, 4
# With fewer filters or several groups, adder kernels put pixels in the lanes and suit contiguous maps.
# On many pixels, so do layers with just that many.
_FEW_FILTERS, _MANY_PIXELS = 16, 1024


def _integers(*names: str) -> tuple[tuple[str, type[c_int64]], ...]:
    return tuple((name, c_int64) for name in names)


class _PlanStep(ctypes.Structure):
    _fields_ = (
        *_integers("kind", "activation", "source", "other", "target"),
        ("kernel", c_int64 * 2),
        ("stride", c_int64 * 2),
        ("padding", c_int64 * 4),
        ("dilation", c_int64 * 2),
        *_integers("groups", "count_include_pad", "multiplier"),
        ("cheap_kernel", c_int64 * 2),
        ("weight", native.Layout),
    )


class _PlanPacking(ctypes.Structure):
    _fields_ = (("step", _PlanStep), ("dtype", c_int64))


class _PlanStage(ctypes.Structure):
    _fields_ = _integers("steps", "group", "least_group", "arena")


class _Plan(ctypes.Structure):
    _fields_ = (
        *_integers("batch", "dtype", "batch_arena"),
        ("stages", _PlanStage * (1 + len(_STAGE_PIXELS))),
    )


class _Storage(NamedTuple):
    """Dense maps in memory: the first fields of an adderops_plan_value."""

    place: int
    offset: int
    dtype: int
    channels_last: bool
    all_channels: int


class Executor:
    """A plan with its weights packed. They must not change afterwards."""

    def __init__(self, plan: Plan) -> None:
        self._library = cpu.library()
        self._plan, self._output_copies = _with_output_copies(plan)
        values = *plan.inputs, *(step.target for step in self._plan.steps)
        self._indices = {value: index for index, value in enumerate(values)}
        weights = [[_dense(getattr(step, name, None)) for name in _WEIGHTS] for step in self._plan.steps]
        given = [each for step in weights for each in step if each is not None]
        self._dtype = next((each.dtype for each in given if each.is_floating_point()), None)
        self._weight_bytes = [sum(each.nbytes for each in step if each is not None) for step in weights]

        rows: list[_PlanStep] = []
        tensors: list[Tensor | None] = []
        self._first_rows = [0]  # of each step, and then the count of all
        parts = itertools.count(len(values))
        for step, own in zip(self._plan.steps, weights, strict=True):
            for row in self._rows(step, own[0], parts):
                rows.append(row)
                tensors += self._packed(step, row, own)
            self._first_rows.append(len(rows))
        self._constants = native.Constants([_table(b"".join(map(bytes, rows))), *tensors])

    def bind(
        self, inputs: Sequence[Maps], outputs: Sequence[Maps]
    ) -> Callable[[Sequence[Tensor]], list[Tensor]]:
        """The plan as a function of tensors that `inputs` describes, which it does not check."""
        params, values = self._lay_out(inputs, outputs)
        library, constants, outputs = self._library, self._constants, tuple(outputs)

        def run(tensors: Sequence[Tensor]) -> list[Tensor]:
            results = [maps.empty(_CPU) for maps in outputs]
            library.call("adderops_plan_run", params, (values, *tensors, *results), _runtime(), constants)
            return results

        return run

    def _rows(self, step: Step, weight: Tensor | None, parts: Iterator[int]) -> list[_PlanStep]:
        """Slices and concatenations copy from and to values of their own."""
        source, target = self._indices[step.source], self._indices[step.target]
        if isinstance(step, steps.Concat):
            return [_row(step, None, self._indices[part], -1, next(parts)) for part in step.operands]
        if isinstance(step, steps.Slice):
            return [_row(step, None, next(parts), -1, target)]
        other = step.gates if isinstance(step, steps.Gate) else getattr(step, "residual", None)
        return [_row(step, weight, source, -1 if other is None else self._indices[other], target)]

    def _packed(self, step: Step, row: _PlanStep, weights: list[Tensor | None]) -> list[Tensor | None]:
        """Its adderops_plan_weights."""
        weight, *rest = weights
        if weight is None:
            return [*weights, None]
        assert self._dtype is not None
        params = _PlanPacking(row, native.DTYPES.index(self._dtype))
        size, packed = torch.zeros((), dtype=torch.int64, device=_CPU), None
        self._library.call("adderops_plan_pack", params, (*weights, None, size), _runtime())
        if count := int(size):
            packed = torch.empty(count, dtype=torch.uint8, device=_CPU)
            self._library.call("adderops_plan_pack", params, (*weights, packed, size), _runtime())
        # Only a float adder step reads its weight again, for the shapes that suit the eager kernels.
        return [weight if _kind(step) == "adder" else None, *rest, packed]

    def _lay_out(self, inputs: Sequence[Maps], outputs: Sequence[Maps]) -> tuple[_Plan, Tensor]:
        plan, batch = self._plan, inputs[0].shape[0]
        dtype = self._precision((*inputs, *outputs))
        shapes = plan.shapes([maps.sample for maps in inputs])
        storage = {
            value: _Storage(place, 0, native.DTYPES.index(maps.dtype), maps.channels_last, maps.shape[1])
            for place, (value, maps) in enumerate(
                zip(plan.inputs + plan.outputs, (*inputs, *outputs), strict=True)
            )
        }
        code = native.DTYPES.index(dtype)
        for value, copy in self._output_copies.items():
            if storage[copy].dtype == code:  # later steps can read the output itself
                storage[value] = storage[copy]
        planar = _planar_values(plan, shapes, storage)
        views = arena.views(plan.steps, shapes, shapes.keys() - storage.keys() - planar)
        lifetimes = arena.lifetimes(plan.steps, views)

        ranges = self._stage_steps(shapes) if batch > 1 else [range(len(plan.steps))]
        sizes = {value: math.prod(shapes[value]) for value in lifetimes if value not in storage}
        arenas = _arenas(ranges, sizes, lifetimes)
        for each in arenas:
            place = _BATCH_ARENA if each is arenas[-1] else _GROUP_ARENA
            for value, offset in each.offsets.items():
                storage[value] = _Storage(place, offset, code, value not in planar, shapes[value][0])

        stages = tuple(
            self._stage(indices, shapes, each.size, batch, dtype)
            for indices, each in zip(ranges, arenas[:-1], strict=True)
        )
        values = array("q", list(itertools.chain.from_iterable(self._values(shapes, storage, views))))
        return _Plan(batch, code, arenas[-1].size, stages), _table(values.tobytes())

    def _stage_steps(self, shapes: dict[int, Shape]) -> list[range]:
        pixels = {value: height * width for value, (_, height, width) in shapes.items()}
        start = count = len(self._plan.steps)
        starts = {0, count}
        for most in sorted(_STAGE_PIXELS):
            while start and all(pixels[value] <= most for value in _values_of(self._plan.steps[start - 1])):
                start -= 1
            if sum(self._weight_bytes[start:]) > _LARGE_WEIGHT_BYTES:
                starts.add(start)
        return list(itertools.starmap(range, itertools.pairwise(sorted(starts))))

    def _precision(self, described: Sequence[Maps]) -> torch.dtype:
        precisions = {torch.promote_types(maps.dtype, torch.float32) for maps in described}
        if self._dtype is not None:
            precisions.add(self._dtype)
        if len(precisions) > 1:
            raise ValueError("a plan's weights, inputs and outputs must be all float64, or none")
        return precisions.pop()

    def _stage(
        self, indices: range, shapes: dict[int, Shape], size: int, batch: int, dtype: torch.dtype
    ) -> _PlanStage:
        rows = self._first_rows[indices.stop] - self._first_rows[indices.start]
        if len(indices) <= 1:  # a lone kernel shares out and prefetches a whole batch best itself
            return _PlanStage(rows, batch, batch + 1, size)
        group, least = _GROUP_BYTES // max(1, size * dtype.itemsize), 1
        if sum(self._weight_bytes[indices.start : indices.stop]) > _LARGE_WEIGHT_BYTES:
            pixels = max(math.prod(shapes[self._plan.steps[index].target][1:]) for index in indices)
            least = -(-_GROUP_PIXELS // pixels)
        return _PlanStage(rows, max(group, least), least, size)

    def _values(
        self, shapes: dict[int, Shape], storage: dict[int, _Storage], views: dict[int, arena.View]
    ) -> Iterator[tuple[int, ...]]:
        """The adderops_plan_value structs: the plan's values, and then the parts that `_rows` numbers."""

        def part(value: int, first: int, shape: Shape) -> tuple[int, ...]:
            base, start = views.get(value, (value, 0))
            return *storage[base], start + first, *shape

        for value in self._indices:
            yield part(value, 0, shapes[value])
        for step in self._plan.steps:
            if isinstance(step, steps.Slice):
                yield part(step.source, step.start, shapes[step.target])
            elif isinstance(step, steps.Concat):
                first = 0
                for operand in step.operands:
                    yield part(step.target, first, shapes[operand])
                    first += shapes[operand][0]


def _with_output_copies(plan: Plan) -> tuple[Plan, dict[int, int]]:
    """Copies each output that later steps read, since they must not see it rounded to 16 bits."""
    read = plan.last_uses()
    fresh = itertools.count(1 + max((*plan.inputs, *(step.target for step in plan.steps))))
    copies = {value: next(fresh) for value in plan.outputs if value in read}
    extended: list[Step] = []
    for step in plan.steps:
        extended.append(step)
        if step.target in copies:
            extended.append(steps.Concat(source=step.target, others=(), target=copies[step.target]))
    outputs = tuple(copies.get(value, value) for value in plan.outputs)
    return Plan(plan.inputs, tuple(extended), outputs), copies


def _planar_values(plan: Plan, shapes: dict[int, Shape], given: dict[int, _Storage]) -> set[int]:
    """The contiguous ones. An inner value is channels-last, unless its step is faster on planes."""
    planar = {value for value, maps in given.items() if not maps.channels_last or maps.all_channels == 1}
    for step in plan.steps:
        if step.source in planar and step.target not in given and _keeps_planes(step, shapes[step.target]):
            planar.add(step.target)
    return planar


def _keeps_planes(step: Step, target: Shape) -> bool:
    channels, height, width = target
    match step:
        case steps.Adder():
            is_narrow = channels <= _FEW_FILTERS if height * width > _MANY_PIXELS else channels < _FEW_FILTERS
            return step.groups > 1 or is_narrow
        case steps.Pool():
            return step.reduction == "max"
    return isinstance(step, steps.Elementwise)


def _arenas(stages: list[range], sizes: dict[int, int], lifetimes: dict[int, range]) -> list[arena.Arena]:
    """One for each stage, and a last one for the values that pass from one stage to another."""
    stage_of = [stage for stage, indices in enumerate(stages) for _ in indices]
    # Groups are at different steps at the same time, so a value that they share lives through whole stages.
    spans = {
        value: range(stage_of[lifetimes[value][0]], stage_of[lifetimes[value][-1]] + 1) for value in sizes
    }
    own: list[dict[int, int]] = [{} for _ in stages]
    passed: dict[int, int] = {}
    for value, span in spans.items():
        (own[span.start] if len(span) == 1 else passed)[value] = sizes[value]
    return [*(arena.place(each, lifetimes, _LINE) for each in own), arena.place(passed, spans, _LINE)]


def _values_of(step: Step) -> tuple[int, ...]:
    return *step.operands, step.target


def _kind(step: Step) -> str:
    match step:
        case steps.Adder(grid=Tensor()):
            return "quantized"
        case steps.Pool():
            return f"{step.reduction}_pool"
        case steps.Concat() | steps.Slice():
            return "copy"
    return type(step).__name__.lower()


def _row(step: Step, weight: Tensor | None, source: int, other: int, target: int) -> _PlanStep:
    activation = step.function if isinstance(step, steps.Gate) else getattr(step, "activation", "identity")
    window = getattr(step, "window", None) or Window(kernel=(0, 0))
    row = _PlanStep(
        kind=_KINDS.index(_kind(step)),
        activation=_ACTIVATIONS.index(activation),
        source=source,
        other=other,
        target=target,
        groups=getattr(step, "groups", 1),
        count_include_pad=getattr(step, "count_include_pad", False),
        **{name: tuple(sizes) for name, sizes in window._asdict().items()},
    )
    if weight is not None:
        row.weight = tuple(weight.shape), weight.stride()
    if isinstance(step, steps.Ghost):
        row.multiplier = len(step.cheap_weight) // len(step.weight)
        row.cheap_kernel = tuple(step.cheap_weight.shape[2:])
    return row


def _dense(tensor: Tensor | None) -> Tensor | None:
    if tensor is None:
        return None
    tensor = tensor.detach()
    return tensor if tensor.is_contiguous(memory_format=torch.channels_last) else tensor.contiguous()


def _table(contents: bytes) -> Tensor:
    return torch.frombuffer(bytearray(contents), dtype=torch.int64)


def _runtime() -> native.Runtime:
    return cpu._runtime(torch.get_num_threads())
