"""Fused Ghost programs in one native call. This lays out their memory; csrc/adderops.h has the structs."""

import ctypes
import functools
import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from adderops.backends import cpu
from adderops.backends.ghost_interface import ACTIVATIONS
from adderops.backends.ghost_program import KINDS, Program, prepared
from adderops.backends.native import DTYPES

_NONE, _INPUT, _OUTPUT = -1, -2, -3
_LANES = 16  # of the widest vector


class _Params(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in ("steps", "batch", "dtype", "channels_last", "arena"))


class _Plan(NamedTuple):
    steps: Tensor
    arena: int
    packed: int
    output: tuple[int, int, int]


def run(program: Program, input: Tensor, dense: Tensor, fine: Tensor) -> Tensor:
    batch, _, height, width = input.shape
    plan, channels_last = (
        _plan(program, height, width),
        input.is_contiguous(memory_format=torch.channels_last),
    )
    layout = torch.channels_last if channels_last else torch.contiguous_format
    output = torch.empty((batch, *plan.output), dtype=input.dtype, device="cpu", memory_format=layout)
    params = _Params(len(program.steps), batch, DTYPES.index(input.dtype), channels_last, plan.arena)
    tensors = plan.steps, prepared(_pack, program, dense, fine), None, None, input, output
    cpu.call("adderops_ghost_program_run", params, tensors)
    return output


def _pack(program: Program, dense: Tensor, fine: Tensor) -> Tensor:
    plan = _layout(program, [(channels, 1, 1) for channels in program.channels])
    packed = fine.new_empty(plan.packed)
    params = _Params(len(program.steps), 0, DTYPES.index(fine.dtype))
    cpu.call(
        "adderops_ghost_program_pack", params, (plan.steps, packed, dense.to(fine.dtype), fine, None, None)
    )
    return packed


@functools.lru_cache(maxsize=1024)
def _plan(program: Program, height: int, width: int) -> _Plan:
    return _layout(program, program.shapes(height, width))


def _layout(program: Program, shapes: list[tuple[int, int, int]]) -> _Plan:
    places, arena = _places(program, shapes)
    rows, packed = [], 0
    for index, (step, slots) in enumerate(zip(program.steps, program.slots, strict=True)):
        values = step.source, step.other, index + 1
        rows.append(
            [
                *(KINDS.index(step.kind), ACTIVATIONS.index(step.activation)),
                *(_NONE if value is None else places[value] for value in values),
                *itertools.chain(*(shapes[value or 0] for value in values)),
                *(step.primary, step.multiplier, *step.conv, *step.kernel, step.stride),
                *(slot.offset for slot in slots),
                packed,
            ]
        )
        each = 3 + step.multiplier * (3 + math.prod(step.kernel)) + math.prod(slots[0].shape[1:])
        packed += _whole_vectors(step.primary) * each
    return _Plan(torch.tensor(rows, dtype=torch.int64, device="cpu"), arena, packed, shapes[-1])


def _places(program: Program, shapes: list[tuple[int, int, int]]) -> tuple[list[int], int]:
    """Each value takes the lowest gap that fits it, which keeps reusing the lines that are in cache."""
    places, arena = [_INPUT], 0
    live: list[tuple[int, int, int]] = []  # start, end and last step
    for index, shape in enumerate(shapes[1:-1]):
        live = sorted(each for each in live if each[2] >= index)
        size, start = _whole_vectors(math.prod(shape)), 0
        for taken, end, _ in live:
            if start + size <= taken:
                break
            start = end
        live.append((start, start + size, program.last_use.get(index + 1, index)))
        places.append(start)
        arena = max(arena, start + size)
    return [*places, _OUTPUT], arena


def _whole_vectors(count: int) -> int:
    return -(-count // _LANES) * _LANES
