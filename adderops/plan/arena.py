"""Places a plan's values in an arena: one block of memory, which values that never meet take turns in."""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from adderops.plan.plan import Shape
from adderops.plan.steps import Concat, Slice, Step


class View(NamedTuple):
    """A value that is some channels of another, and needs no memory of its own."""

    base: int  # never a view itself
    first_channel: int


class Arena(NamedTuple):
    offsets: dict[int, int]
    size: int


def views(steps: Sequence[Step], shapes: Mapping[int, Shape], movable: Container[int]) -> dict[int, View]:
    """Puts slices inside their sources and parts inside their concatenations, which spares the copies.

    Only values in `movable` become views or bases.
    """
    found: dict[int, View] = {}
    for step in steps:
        if isinstance(step, Slice) and step.source in movable and step.target in movable:
            found[step.target] = View(step.source, step.start)
        elif isinstance(step, Concat) and step.target in movable:
            first = 0
            for part in step.operands:
                if part in movable and part not in found:
                    found[part] = View(step.target, first)
                first += shapes[part][0]

    def resolved(view: View) -> View:
        while outer := found.get(view.base):
            view = View(outer.base, outer.first_channel + view.first_channel)
        return view

    return {value: resolved(view) for value, view in found.items()}


def lifetimes(steps: Sequence[Step], views: Mapping[int, View]) -> dict[int, range]:
    """The indices of the steps from each value's first use to its last. A view's uses count as its base's."""
    first: dict[int, int] = {}
    last: dict[int, int] = {}
    for index, step in enumerate(steps):
        for value in (*step.operands, step.target):
            base = views[value].base if value in views else value
            first.setdefault(base, index)
            last[base] = index
    return {value: range(start, last[value] + 1) for value, start in first.items()}


def place(sizes: Mapping[int, int], lifetimes: Mapping[int, range], alignment: int = 1) -> Arena:
    """Each value of `sizes` takes the lowest gap that fits it, which reuses lines that are in cache.

    A step's target never overlaps what the step reads.
    """
    offsets, total = {}, 0
    live: list[tuple[int, int, int]] = []  # start, end, and the index past the last use
    for value in sorted(sizes, key=lambda value: lifetimes[value].start):
        lifetime, size, start = lifetimes[value], -(-sizes[value] // alignment) * alignment, 0
        live = sorted([each for each in live if each[2] > lifetime.start])
        for taken, end, _ in live:
            if start + size <= taken:
                break
            start = end
        live.append((start, start + size, lifetime.stop))
        offsets[value], total = start, max(total, start + size)
    return Arena(offsets, total)
