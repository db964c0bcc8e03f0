"""The operator that runs a fused Ghost program. backends/ghost_program.py defines programs."""

import functools
import importlib.util
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from adderops import backends
from adderops.backends.ghost_interface import GhostGeometry, Norm
from adderops.backends.ghost_program import GhostProgramKernels, Program, Step, parse, prepared
from adderops.backends.reference.ghost import formula
from adderops.ops import layout
from adderops.ops.dispatch import is_plain
from adderops.ops.ghost import ghost as call_ghost
from adderops.ops.ghost_call import PRECISION
from adderops.ops.pointwise import gated

_library = torch.library.Library("adderops", "FRAGMENT")
_library.define(
    "ghost_program(Tensor input, Tensor dense, Tensor fine, str program, str? backend) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
ghost_program = torch.ops.adderops.ghost_program.default

Weights = Sequence[Sequence[Tensor]]


def views(program: Program, dense: Tensor, fine: Tensor) -> Weights:
    return [
        (conv.view(dense).permute(0, 3, 1, 2), *(slot.view(fine) for slot in rest))
        for conv, *rest in program.slots
    ]


def compose(
    program: Program, input: Tensor, weights: Weights, backend: str | None, plain: bool = False
) -> Tensor:
    """Step by step. With `plain`, from torch's operators alone."""
    values: dict[int | None, Tensor] = {0: input}
    for index, step in enumerate(program.steps):
        values[index + 1] = _step(
            step, values[step.source], values.get(step.other), weights[index], backend, plain
        )
        for value in (step.source, step.other):
            if program.last_use[value] == index:
                values.pop(value, None)
    return values[len(program.steps)]


def _step(
    step: Step, x: Tensor, other: Any, weights: Sequence[Tensor], backend: str | None, plain: bool
) -> Tensor:
    if step.kind == "mean":
        return x.mean((2, 3), keepdim=True)
    if step.kind == "halve":
        return F.avg_pool2d(x, 2)
    if step.kind == "gate":
        gate = F.hardsigmoid(other) if step.activation == "hardswish" else other.sigmoid()
        return x * gate if gate.shape[2:] == (1, 1) else gated(x, gate)
    conv, first_bias, taps, second_bias = weights
    keep = step.kind == "module"
    if keep:
        x = F.conv2d(x, conv.to(x.dtype), None, step.stride, (step.conv[0] // 2, step.conv[1] // 2))
    first = Norm(bias=first_bias if keep else None)
    weight, second = (taps, Norm(bias=second_bias)) if step.multiplier else (None, Norm())
    geometry = GhostGeometry(1 if keep else step.stride, keep, step.activation, True)
    if plain:
        return formula(x, weight, other, first, second, geometry, step.channels)[0]
    return call_ghost(x, weight, other, *first, *second, step.channels, *geometry[:3], backend)[0]


def _checked(input: Tensor, dense: Tensor, fine: Tensor, text: str) -> Program:
    program = parse(text)
    if (
        input.dim() != 4
        or input.shape[1] != program.channels[0]
        or input.shape[2] == 0
        or input.shape[3] == 0
    ):
        raise RuntimeError(
            f"expected a 4-D input with {program.channels[0]} channels and some pixels, "
            f"got shape {tuple(input.shape)}"
        )
    if not PRECISION.get(input.dtype) == PRECISION.get(dense.dtype) == fine.dtype:
        raise RuntimeError(f"the input is {input.dtype} but the weights are {dense.dtype}")
    for weights, size in zip((dense, fine), program.sizes, strict=True):
        if weights.device != input.device:
            raise RuntimeError(f"the input is on {input.device} but the weights are on {weights.device}")
        if weights.shape != (size,) or not weights.is_contiguous():
            raise RuntimeError(
                f"the program needs {size} contiguous weights, got shape {tuple(weights.shape)}"
            )
    return program


@functools.cache
def _kernels(name: str) -> GhostProgramKernels | None:
    found = importlib.util.find_spec(f"{backends.__name__}.{name}.ghost_program")
    return backends.kernels(name, "ghost_program") if found else None


def _allocate(input: Tensor, dense: Tensor, fine: Tensor, text: str, backend: str | None) -> Tensor:
    shape = _checked(input, dense, fine, text).shapes(*input.shape[2:])[-1]
    return torch.empty(
        (input.shape[0], *shape),
        dtype=input.dtype,
        device=input.device,
        memory_format=layout.memory_format(input),
    )


def _forward(input: Tensor, dense: Tensor, fine: Tensor, text: str, backend: str | None) -> Tensor:
    program = _checked(input, dense, fine, text)
    if not input.shape[0]:
        return _allocate(input, dense, fine, text, backend)
    if kernels := _kernels(backends.select(backend, input.device, input.dtype)):
        output = kernels.run(program, layout.dense(input), dense, fine)
    else:
        with torch.autocast(input.device.type, enabled=False):
            maps = input.contiguous(memory_format=torch.channels_last)
            output = compose(program, maps, prepared(views, program, dense, fine), backend)
    return output.to(input.dtype).contiguous(memory_format=layout.memory_format(input))


def call_program(input: Tensor, dense: Tensor, fine: Tensor, text: str, backend: str | None) -> Tensor:
    """`ghost_program`, around the dispatcher where that would add nothing but its cost."""
    direct = is_plain((input, dense, fine)) and not torch._C._any_requires_grad(input, dense, fine)
    return (_forward if direct else ghost_program)(input, dense, fine, text, backend)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    if inputs[1].requires_grad or inputs[2].requires_grad:
        raise RuntimeError("fused weights cannot be trained: train the model that was given to fuse")
    ctx.save_for_backward(*inputs[:3])
    ctx.program, ctx.backend = parse(inputs[3]), inputs[4]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Only saliency maps and the like come here, so it recomputes the steps."""
    input, dense, fine = ctx.saved_tensors
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        input = input.view_as(input) if differentiable else input.detach().requires_grad_()
        output = compose(ctx.program, input, views(ctx.program, dense, fine), ctx.backend)
    return *torch.autograd.grad(output, input, grad, create_graph=differentiable), None, None, None, None


@register_flop_formula(torch.ops.adderops.ghost_program)
def _flops(input: Sequence[int], dense: Any, fine: Any, text: str, *_: Any, **__: Any) -> int:
    program = parse(text)
    steps = zip(program.slots, program.shapes(*input[2:])[1:], strict=True)
    return (
        2
        * input[0]
        * sum(
            (math.prod(slots[0].shape) + math.prod(slots[2].shape)) * height * width
            for slots, (_, height, width) in steps
        )
    )


_library.impl(ghost_program, _forward, "CompositeExplicitAutograd")
torch.library.register_fake(ghost_program, _allocate, lib=_library)
torch.library.register_autograd(ghost_program, _backward, setup_context=_save, lib=_library)
