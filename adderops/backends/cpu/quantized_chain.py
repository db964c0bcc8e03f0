"""Several quantized layers in one native call. This lays out their memory, for the structs of adderops.h."""

import ctypes
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from adderops.backends import cpu
from adderops.backends.cpu.quantized import packed_weight
from adderops.backends.interface import ConvGeometry
from adderops.backends.native import conv_params

_NONE, _INPUT, _OUTPUT = -1, -2, -3
_LINE = 16  # elements of a cache line
# Each thread keeps one sample's maps between calls. Larger ones leave the caches anyway.
MAX_ARENA = 4 << 20


class _Params(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in ("steps", "batch", "arena"))


class Step(NamedTuple):
    """Value 0 is the chain's input, and value i + 1 the result of step i."""

    source: int
    residual: int | None
    state: Sequence[Tensor]  # the weight, then the contiguous grid, bias, scale and shift
    geometry: ConvGeometry
    activation: str


class Chain:
    """Checked steps, for float32 values of the given shapes. It lasts until a weight changes."""

    def __init__(
        self, steps: Sequence[Step], shapes: Sequence[Sequence[int]], layout: torch.memory_format
    ) -> None:
        maps = [
            torch.empty(shape, device="meta", dtype=torch.float32, memory_format=layout) for shape in shapes
        ]
        places, self.arena = _places(steps, [math.prod(shape[1:]) for shape in shapes])
        rows = []
        self._weights: list[Tensor] = []
        for value, (source, residual, (weight, *rest), geometry, activation) in enumerate(steps, start=1):
            params = conv_params(maps[source], weight, maps[value], geometry, activation=activation)
            added = _NONE if residual is None else places[residual]
            rows.append([*memoryview(bytes(params)).cast("q"), places[source], added, places[value]])
            self._weights += packed_weight(weight, geometry, params), *rest
        self._steps = torch.tensor(rows, dtype=torch.int64, device="cpu")
        self._params = _Params(len(steps), shapes[0][0], self.arena)
        self._layout, self._output = layout, (maps[-1].shape, maps[-1].stride())

    def __call__(self, input: Tensor) -> Tensor:
        output = input.new_empty_strided(*self._output)
        tensors = self._steps, input.contiguous(memory_format=self._layout), output, *self._weights
        cpu.call("adderops_quantized_chain_run", self._params, tensors)
        return output


def _places(steps: Sequence[Step], sizes: Sequence[int]) -> tuple[list[int], int]:
    """The arena is a few equal slots, and each value takes the first that is free."""
    last_use = {value: index for index, step in enumerate(steps) for value in step[:2]}
    slot = -(-max(sizes[1:-1], default=0) // _LINE) * _LINE
    places = [_INPUT]
    for index in range(len(steps) - 1):
        taken = {place for value, place in enumerate(places) if last_use.get(value, -1) >= index}
        places.append(next(i * slot for i in range(len(steps)) if i * slot not in taken))
    return [*places, _OUTPUT], max(0, max(places) + slot)
