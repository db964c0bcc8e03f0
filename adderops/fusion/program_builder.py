"""Turns torch's modules into the steps of a Ghost program, folding their norms in float64."""

from typing import Any

import torch
from torch import Tensor, nn

from adderops.backends.ghost_program import Program, Step
from adderops.layers import fusible
from adderops.layers.fused_ghost import FusedGhost
from adderops.ops.ghost_call import PRECISION


class Unfusible(Exception):
    """A module that a program cannot stand in for."""


def require(value: Any) -> Any:
    if not value:
        raise Unfusible
    return value


class ProgramBuilder:
    """Each method adds a step that reads the value `source`, and returns the value that it makes."""

    def __init__(self) -> None:
        self._channels = 0
        self._steps: list[Step] = []
        self._weights: list[tuple[Tensor | None, ...]] = []
        self._formats: set[tuple[torch.dtype, torch.device]] = set()

    def conv(
        self,
        source: int,
        conv: Any,
        norm: Any = None,
        act: Any = None,
        cheap: tuple[Any, ...] | None = None,
        channels: int | None = None,
        residual: int | None = None,
    ) -> int:
        """A dense convolution or linear layer. With a `cheap` branch, a Ghost module of `channels`."""
        require(fusible.is_plain(conv, nn.Linear) or fusible.is_dense(conv))
        weight, bias = self._fold(conv, norm)
        weight = weight if weight.dim() == 4 else weight[:, :, None, None]
        primary, activation = len(weight), require(fusible.activation_name(act))
        step = Step("module", source, primary, residual, activation, primary, conv=tuple(weight.shape[2:]))
        step = step._replace(stride=getattr(conv, "stride", (1,))[0])
        taps = second_bias = None
        if cheap:
            require(fusible.is_depthwise(cheap[0], True) and fusible.activation_name(cheap[2]) == activation)
            taps, second_bias = self._fold(*cheap[:2])
            step = step._replace(multiplier=len(taps) // primary, kernel=tuple(taps.shape[2:]))
            step = step._replace(channels=channels or primary + len(taps))
        self._expect(source, weight.shape[1])
        return self._add(step, weight.permute(0, 2, 3, 1), bias, taps, second_bias)

    def depthwise(self, source: int, conv: Any, norm: Any) -> int:
        require(fusible.is_depthwise(conv, False))
        taps, bias = self._fold(conv, norm)
        self._expect(source, len(taps))
        step = Step("depthwise", source, len(taps), primary=len(taps), multiplier=1, kernel=conv.kernel_size)
        return self._add(step._replace(stride=conv.stride[0]), None, None, taps, bias)

    def pool(self, kind: str, source: int) -> int:
        return self._add(Step(kind, source, self._channels_of(source)))

    def gate(self, source: int, gates: int, function: nn.Module) -> int:
        activation = {nn.Sigmoid: "silu", nn.Hardsigmoid: "hardswish"}.get(type(function))
        require(fusible.is_unobserved(function))
        return self._add(Step("gate", source, self._channels_of(source), gates, require(activation)))

    def finish(self) -> FusedGhost:
        require(len(self._formats) == 1)
        ((dtype, device),) = self._formats
        require(dtype in PRECISION)
        try:
            program = Program(self._channels, self._steps)
        except ValueError as error:  # layers that do not fit each other are left to say so themselves
            raise Unfusible from error
        dense = torch.zeros(program.sizes[0], dtype=dtype, device=device)
        fine = torch.zeros(program.sizes[1], dtype=PRECISION[dtype], device=device)
        for slots, weights in zip(program.slots, self._weights, strict=True):
            for slot, flat, weight in zip(slots, (dense, fine, fine, fine), weights, strict=False):
                if weight is not None:
                    require(weight.shape == slot.shape)
                    slot.view(flat).copy_(weight)
        return FusedGhost(program.text, dense, fine)

    def _channels_of(self, value: int) -> int:
        return self._steps[value - 1].channels if value else self._channels

    def _expect(self, source: int, channels: int) -> None:
        if not self._steps:
            self._channels = channels
        require(self._channels_of(source) == channels)

    def _add(self, step: Step, *weights: Tensor | None) -> int:
        self._steps.append(step)
        self._weights.append(weights)
        return len(self._steps)

    def _fold(self, layer: Any, norm: Any) -> tuple[Tensor, Tensor]:
        self._formats.add((layer.weight.dtype, layer.weight.device))
        weight = layer.weight.double()
        bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.double()
        if norm is None or fusible.is_plain(norm, nn.Identity):
            return weight, bias
        require(fusible.is_plain(norm, nn.BatchNorm2d) or fusible.is_plain(norm, nn.SyncBatchNorm))
        require(norm.running_mean is not None)
        scale = (norm.running_var.double() + norm.eps).rsqrt()
        scale = scale if norm.weight is None else scale * norm.weight
        bias = (bias - norm.running_mean) * scale
        return weight * scale[:, None, None, None], bias if norm.bias is None else bias + norm.bias
