"""A fused Ghost program as torch's convolutions and poolings, and one Triton launch for the rest of a step.

The program's steps are already checked, so this goes straight to the kernels.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from adderops.backends.ghost_interface import Norm
from adderops.backends.ghost_program import Program, prepared
from adderops.kernels import ghost

_shapes = functools.lru_cache(maxsize=1024)(Program.shapes)


def _operands(program: Program, dense: Tensor, fine: Tensor) -> list[tuple[Any, ...]]:
    """For each step: where its convolution lies in `dense`, its taps, and its two norms."""
    operands = []
    for step, (conv, *rest) in zip(program.steps, program.slots, strict=True):
        first, taps, second = (slot.view(fine) for slot in rest)
        filters, rows, columns, sources = conv.shape
        # cuDNN takes a 1x1 filter with these strides in the maps' own layout, and any other as channels-last.
        inner = (1, 1) if rows == columns == 1 else (columns * sources, sources)
        place = (filters, sources, rows, columns), (rows * columns * sources, 1, *inner), conv.offset
        norms = Norm(bias=first if filters else None), Norm(bias=second)
        operands.append((place, taps if step.multiplier else None, *norms))
    return operands


def run(program: Program, input: Tensor, dense: Tensor, fine: Tensor) -> Tensor:
    # Tensor cores want channels-last, but one step alone would not repay converting to it and back.
    channels_last = len(program.steps) > 1 or not input.is_contiguous()
    layout = torch.channels_last if channels_last else torch.contiguous_format
    shapes, operands = _shapes(program, *input.shape[2:]), prepared(_operands, program, dense, fine)
    batch, dtype, device = len(input), input.dtype, input.device
    dense = dense.to(dtype)
    start = dense.storage_offset()
    values: dict[int | None, Tensor] = {0: input.contiguous(memory_format=layout)}
    with torch.autocast(device.type, enabled=False):
        for index, step in enumerate(program.steps):
            x, other = values[step.source], values.get(step.other)
            if step.kind in ("mean", "halve"):
                out = x.mean((2, 3), keepdim=True) if step.kind == "mean" else F.avg_pool2d(x, 2)
                out = out.contiguous(memory_format=layout)
            else:
                out = torch.empty(
                    (batch, *shapes[index + 1]), dtype=dtype, device=device, memory_format=layout
                )
                (size, strides, offset), taps, first, second = operands[index]
                if step.kind == "gate":
                    ghost.gate(x, values[step.other], step.activation, channels_last, out)
                else:
                    if keep := step.kind == "module":
                        weight = dense.as_strided(size, strides, start + offset)
                        x = F.conv2d(x, weight, None, step.stride, (size[2] // 2, size[3] // 2))
                        x = x.contiguous(memory_format=layout)
                    geometry = 1 if keep else step.stride, keep, step.activation, channels_last
                    ghost.forward(x, taps, other, first, second, geometry, out)
            values[index + 1] = out
            for done in (step.source, step.other):
                if program.last_use[done] == index:
                    values.pop(done, None)
    return out
