"""The Ghost programs of 0.2.0, as JSON: the input's channels and a list of steps.

Value 0 is the input, and step `i` makes value `i + 1`. The weights lie in the order of the steps in two flat
tensors, each part padded to 16 elements. `dense` has the dense convolutions, channels-last. `fine` has their
biases, and the depthwise convolutions with theirs.
"""

import functools
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adderops.backends.reference.batch_norm import ACTIVATE
from adderops.inference import tracing
from adderops.layers import ghost
from adderops.models.ghost import ConvNormAct, GhostNet
from adderops.ops import layout
from adderops.ops.registration import define


class _Step(NamedTuple):
    kind: str  # module, depthwise, mean, halve or gate
    source: int
    channels: int
    other: int | None  # a module's residual, or the gates
    activation: str  # for a gate, the one that has this gate
    primary: int
    multiplier: int
    conv: Sequence[int]
    kernel: Sequence[int]
    stride: int


class Reader:
    """Takes one layer's weight and bias after the other from the flat tensors."""

    def __init__(self, dense: Tensor, fine: Tensor) -> None:
        self._flat, self._offsets = (dense, fine), [0, 0]

    def layer(self, shape: Sequence[int], is_depthwise: bool) -> tuple[Tensor, Tensor]:
        filters, channels, *kernel = shape
        if is_depthwise:
            return self._take(1, shape), self._take(1, [filters])
        return self._take(0, [filters, *kernel, channels]).movedim(-1, 1), self._take(1, [filters])

    def is_finished(self) -> bool:
        return self._offsets == [len(each) for each in self._flat]

    def _take(self, which: int, shape: Sequence[int]) -> Tensor:
        start, count = self._offsets[which], math.prod(shape)
        if start + count > len(self._flat[which]):
            raise ValueError("it has too few weights")
        self._offsets[which] += -(-count // 16) * 16
        return self._flat[which][start : start + count].view(*shape)


def layers_of(module: Any) -> Iterator[tuple[nn.Module, nn.Module | None, bool]]:
    """In the order of the program: each layer, its norm, and whether it was taken for a depthwise one."""
    if isinstance(module, Program):
        yield from (
            (each, None, depthwise) for each, depthwise in zip(module.layers, module.depthwise, strict=True)
        )
    elif isinstance(module, nn.Sequential):
        for child in module:
            yield from layers_of(child)
    elif isinstance(module, ConvNormAct):
        yield module.conv, module.bn1, False
    elif isinstance(module, ghost.GhostModule):
        primary: Any = module.primary_conv
        yield primary[0], primary[1], False
        if (cheap := module.cheap_operation) is not None:
            yield cheap[0], cheap[1], True  # type: ignore[index]
        short: Any = getattr(module, "short_conv", ())
        yield from ((short[index], short[index + 1], index > 0) for index in range(0, len(short), 2))
    elif isinstance(module, ghost.GhostBottleneck):
        if len(shortcut := module.shortcut):
            yield from ((shortcut[0], shortcut[1], True), (shortcut[2], shortcut[3], False))
        yield from layers_of(module.ghost1)
        if module.conv_dw is not None:
            yield module.conv_dw, module.bn_dw, True
        if module.se is not None:
            yield from ((module.se.conv_reduce, None, False), (module.se.conv_expand, None, False))
        yield from layers_of(module.ghost2)


def programs_of(module: nn.Module) -> dict[str, Iterable[tuple[nn.Module, nn.Module | None, bool]]]:
    """The layers of each program that 0.2.0 may have made of the module, by the prefix of its keys."""
    if isinstance(module, GhostNet):
        features = itertools.chain([(module.conv_stem, module.bn1, False)], layers_of(module.blocks))
        return {"0.": features, "1.": [(module.conv_head, None, False), (module.classifier, None, False)]}
    return {"": layers_of(module)} if isinstance(module, (*tracing.GHOSTS, Program)) else {}


@functools.cache
def _parsed(text: str) -> tuple[list[_Step], list[tuple[tuple[int, ...], bool, int]]]:
    """The steps, and for each layer its weight's shape, whether it is depthwise, and its stride."""
    channels, fields = json.loads(text)
    steps, layers = [_Step(*each) for each in fields], []
    for step in steps:
        if step.kind == "module":
            sources = steps[step.source - 1].channels if step.source else channels
            layers.append(((step.primary, sources, *step.conv), False, step.stride))
        if step.multiplier:
            stride = 1 if step.kind == "module" else step.stride
            layers.append(((step.primary * step.multiplier, 1, *step.kernel), True, stride))
    return steps, layers


def _run(text: str, input: Tensor, layers: Iterator[Callable[[Tensor], Tensor]]) -> Tensor:
    values = [input]
    for step in _parsed(text)[0]:
        x, activate = values[step.source], ACTIVATE[step.activation]
        if step.kind == "mean":
            x = x.mean((2, 3), keepdim=True)
        elif step.kind == "halve":
            x = F.avg_pool2d(x, 2)
        elif step.kind == "gate" and step.other is not None:
            gates = (F.hardsigmoid if step.activation == "hardswish" else torch.sigmoid)(values[step.other])
            is_mean = _parsed(text)[0][step.other - 1].kind == "module"
            x = x * (gates if is_mean else F.interpolate(gates, x.shape[2:]))
        else:
            x = activate(next(layers)(x))
            if step.kind == "module" and step.multiplier:
                x = torch.cat([x, activate(next(layers)(x))], 1)[:, : step.channels]
            x = x if step.other is None else x + values[step.other]
        values.append(x)
    return values[-1]


def _convolutions(text: str, dense: Tensor, fine: Tensor) -> Iterator[tuple[Tensor, Tensor, dict[str, Any]]]:
    reader, (steps, layers) = Reader(dense, fine), _parsed(text)
    groups = iter([step.primary for step in steps if step.multiplier])
    for shape, is_depthwise, stride in layers:
        options = {"stride": stride, "padding": (shape[2] // 2, shape[3] // 2)}
        weight, bias = reader.layer(shape, is_depthwise)
        yield weight.contiguous(), bias, options | {"groups": next(groups) if is_depthwise else 1}


class Program(nn.Module):
    """What a pickled program becomes, since its source is gone."""

    def __init__(self, text: str, dense: Tensor, fine: Tensor) -> None:
        super().__init__()
        self.text, self.layers = text, nn.Sequential()
        self.depthwise = tuple(is_depthwise for _, is_depthwise, _ in _parsed(text)[1])
        for weight, bias, options in _convolutions(text, dense, fine):
            filters, channels, height, width = weight.shape
            layer = nn.Conv2d(
                channels * options["groups"], filters, (height, width), **options, device="meta"
            )
            layer.weight, layer.bias = (nn.Parameter(each.to(dense, copy=True)) for each in (weight, bias))
            self.layers.append(layer)
        self.eval()

    def state_dict(self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        """In the old format, which a model that is fused today loads too."""
        flat: tuple[list[Tensor], list[Tensor]] = [], []
        for layer, is_depthwise in zip(self.layers, self.depthwise, strict=True):
            own: Any = layer
            flat[is_depthwise].append(own.weight if is_depthwise else own.weight.movedim(1, -1))
            flat[1].append(own.bias)
        destination = {} if destination is None else destination
        for name, parts in zip(("dense", "fine"), flat, strict=True):
            destination[prefix + name] = torch.cat(
                [F.pad(each.flatten(), (0, -each.numel() % 16)) for each in parts]
            )
        return destination

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        output = _run(self.text, x, iter(self.layers))
        return output if residual is None else output + residual


tracing.CONTAINERS.add(Program)


def _exported(input: Tensor, dense: Tensor, fine: Tensor, text: str, backend: str | None) -> Tensor:
    layers = (
        functools.partial(F.conv2d, weight=weight.to(fine), bias=bias, **options)
        for weight, bias, options in _convolutions(text, dense, fine)
    )
    return (
        _run(text, input.to(fine), layers)
        .to(input.dtype)
        .contiguous(memory_format=layout.memory_format(input))
    )


define(
    "ghost_program(Tensor input, Tensor dense, Tensor fine, str program, str? backend) -> Tensor", _exported
)
