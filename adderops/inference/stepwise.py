"""Runs a plan one step at a time: torch's convolutions and poolings, and a backend's kernels for the rest.

Nothing here waits for the device or keeps memory between calls, so a CUDA graph can capture a call.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from adderops import backends
from adderops.backends.batch_norm_interface import Norm
from adderops.backends.ghost_interface import KERNEL_SIZES, STRIDES, GhostGeometry
from adderops.backends.reference.batch_norm import ACTIVATE
from adderops.ops.adder import fused_adder_conv, quantized
from adderops.plan import steps
from adderops.plan.plan import Maps, Plan, Shape

_FUNCTIONS: dict[str, Any] = ACTIVATE | {"sigmoid": torch.sigmoid, "hardsigmoid": F.hardsigmoid}


class Stepwise:
    """Has the interface of the CPU's `Executor`. Every value has one layout, and the type `dtype`."""

    def __init__(self, plan: Plan, backend: str, dtype: torch.dtype) -> None:
        self._plan = plan._replace(steps=tuple(_prepared(step, dtype) for step in plan.steps))
        self._backend, self._dtype, self._kernels = backend, dtype, backends.kernels(backend, "ghost")
        # Tensor cores want channels-last, but one step alone would not repay converting to it and back.
        self._converts = len(plan.steps) > 1

    def bind(
        self, inputs: Sequence[Maps], outputs: Sequence[Maps]
    ) -> Callable[[Sequence[Tensor]], list[Tensor]]:
        plan, last_uses, batch = self._plan, self._plan.last_uses(), inputs[0].shape[0]
        shapes = plan.shapes([each.sample for each in inputs])
        layout = torch.channels_last if self._converts else inputs[0].memory_format

        def run(tensors: Sequence[Tensor]) -> list[Tensor]:
            values: dict[int | None, Any] = {None: None}
            for number, tensor in zip(plan.inputs, tensors, strict=True):
                maps = tensor.reshape(batch, *shapes[number])
                values[number] = maps.to(self._dtype).contiguous(memory_format=layout)
            with torch.autocast(tensors[0].device.type, enabled=False):
                for index, step in enumerate(plan.steps):
                    result = self._run(step, values, shapes[step.target], layout)
                    values[step.target] = result.contiguous(memory_format=layout)
                    for number in step.operands:
                        if last_uses[number] == index and number not in plan.outputs:
                            values.pop(number, None)
            results = [
                values[number].to(maps.dtype) for number, maps in zip(plan.outputs, outputs, strict=True)
            ]
            return [
                result.contiguous(memory_format=maps.memory_format).reshape(maps.shape)
                for result, maps in zip(results, outputs, strict=True)
            ]

        return run

    def _run(
        self, step: Any, values: dict[int | None, Any], shape: Shape, layout: torch.memory_format
    ) -> Tensor:
        x, residual = values[step.source], values[getattr(step, "residual", None)]

        def empty() -> Tensor:
            return torch.empty((len(x), *shape), dtype=x.dtype, device=x.device, memory_format=layout)

        def ghost(maps: Tensor, weight: Tensor | None, first: Norm, second: Norm, stride: int = 1) -> Tensor:
            geometry = GhostGeometry(
                stride, first.bias is not None, step.activation, layout == torch.channels_last
            )
            maps = maps.contiguous(memory_format=layout)
            self._kernels.forward(maps, weight, residual, first, second, geometry, out := empty())
            return out

        match step:
            case steps.Adder():
                return self._adder(step, x, residual)
            case steps.Ghost():
                norms = Norm(bias=step.bias), Norm(bias=step.cheap_bias)
                return ghost(_convolved(x, step), step.cheap_weight, *norms)
            case steps.Conv() if _is_depthwise(step):
                return ghost(x, step.weight, Norm(), Norm(bias=step.bias), step.window.stride[0])
            case steps.Conv() if _suits_ghost_kernels(step):
                return ghost(_convolved(x, step), None, Norm(bias=step.bias), Norm())
            case steps.Conv():
                return _FUNCTIONS[step.activation](
                    (_convolved(x, step) + residual).add_(step.bias[:, None, None])
                )
            case steps.Elementwise():
                if step.bias is not None and step.scale is not None and step.shift is not None:
                    x = (x + step.bias[:, None, None]) * step.scale[:, None, None] + step.shift[:, None, None]
                total = x if residual is None else x + residual
                return _FUNCTIONS[step.activation](total).to(self._dtype, copy=total is values[step.source])
            case steps.Gate() if step.function != "identity" and hasattr(self._kernels, "gate"):
                self._kernels.gate(
                    x, values[step.gates], step.function, layout == torch.channels_last, out := empty()
                )
                return out
            case steps.Gate():
                gates = _FUNCTIONS[step.function](values[step.gates])
                return x * (F.interpolate(gates, shape[1:]) if step.resize else gates)
            case steps.Pool(window=None):
                return (x.amax if step.reduction == "max" else x.mean)((2, 3), keepdim=True)
            case steps.Pool(window=steps.Window(kernel, stride, padding)):
                if step.reduction == "max":
                    return F.max_pool2d(x, kernel, stride, padding[:2], 1, step.ceil_mode)
                return F.avg_pool2d(x, kernel, stride, padding[:2], step.ceil_mode, step.count_include_pad)
            case steps.Concat():
                return torch.cat([values[number] for number in step.operands], 1)
            case steps.Slice():
                return empty().copy_(x[:, step.start : step.stop])
            case steps.Resize():
                return F.interpolate(x, shape[1:])
        return empty().copy_(x.reshape(len(x), *shape))  # Flatten

    def _adder(self, step: steps.Adder, x: Tensor, residual: Tensor | None) -> Tensor:
        geometry = *step.window[1:], step.groups
        epilogue = step.bias, step.scale, step.shift, residual
        if step.grid is not None:
            options = *geometry, step.activation, self._backend
            return quantized.forward((x, step.weight, step.grid, *epilogue), options)
        return fused_adder_conv.forward(
            (x, step.weight, *epilogue), (*geometry, False, False, self._backend, step.activation)
        )


def _suits_ghost_kernels(step: steps.Conv) -> bool:
    """They add a residual after the activation."""
    return step.residual is None or step.activation == "identity"


def _is_depthwise(step: steps.Conv) -> bool:
    window = step.window
    return (
        step.weight.shape[:2] == (step.groups, 1)
        and window.is_centred
        and window.stride[0] in STRIDES
        and set(window.kernel) <= set(KERNEL_SIZES)
        and _suits_ghost_kernels(step)
    )


def _prepared(step: steps.Step, dtype: torch.dtype) -> steps.Step:
    """Torch's convolution wants its weight in the maps' type, and our depthwise kernels a contiguous one."""
    if isinstance(step, steps.Ghost):
        return dataclasses.replace(
            step, weight=step.weight.to(dtype), cheap_weight=step.cheap_weight.contiguous()
        )
    if isinstance(step, steps.Conv):
        weight = (
            step.weight.contiguous()
            if _is_depthwise(step)
            else step.weight.to(dtype, memory_format=torch.channels_last)
        )
        return dataclasses.replace(step, weight=weight)
    return step


def _convolved(x: Tensor, step: steps.Conv | steps.Ghost) -> Tensor:
    _, stride, (top, left, bottom, right), dilation = step.window
    if (top, left) != (bottom, right):
        x, top, left = F.pad(x, (left, right, top, bottom)), 0, 0
    return F.conv2d(x, step.weight, None, stride, (top, left), dilation, getattr(step, "groups", 1))
