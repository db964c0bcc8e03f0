"""Ghost layers and networks as programs. A module that cannot be one whole leaves its children to try."""

from collections.abc import Callable
from typing import Any

from torch import nn

from adderops.fusion.program_builder import ProgramBuilder, Unfusible, require
from adderops.layers import fusible
from adderops.layers.ghost import GhostBottleneck, GhostModule, GhostModuleV2, SqueezeExcite
from adderops.models.ghost import ConvNormAct, GhostNet
from adderops.rewriting import rewrite


def fuse_all(model: nn.Module) -> nn.Module:
    return rewrite(model, [_fuse])


def _fuse(name: str, module: Any) -> nn.Module | None:
    try:
        if fusible.is_plain(module, GhostNet):
            return _network(module)
        if type(module) in (GhostModule, GhostModuleV2, GhostBottleneck, ConvNormAct):
            builder = ProgramBuilder()
            _emit(builder, 0, module)
            return builder.finish()
    except Unfusible:
        pass
    return None


def _network(model: GhostNet) -> nn.Module:
    """The head is a program of its own, so that many samples share one reading of its large weights."""
    features, head = ProgramBuilder(), ProgramBuilder()
    features.pool(
        "mean", _emit(features, features.conv(0, model.conv_stem, model.bn1, model.act1), model.blocks)
    )
    head.conv(head.conv(0, model.conv_head, None, model.act2), model.classifier)
    return nn.Sequential(features.finish(), head.finish(), nn.Flatten()).eval()


def _emit(builder: ProgramBuilder, x: int, module: nn.Module) -> int:
    require(fusible.is_unobserved(module))
    return require(_EMITTERS.get(type(module)))(builder, x, module)


def _sequence(builder: ProgramBuilder, x: int, sequence: nn.Sequential) -> int:
    for module in sequence:
        x = _emit(builder, x, module)
    return x


def _module(builder: ProgramBuilder, x: int, module: GhostModule, residual: int | None = None) -> int:
    conv, norm, act = require(fusible.members(module.primary_conv, 3))
    cheap = None if module.cheap_operation is None else require(fusible.members(module.cheap_operation, 3))
    return builder.conv(x, conv, norm, act, cheap, module.out_chs, residual)


def _attention(builder: ProgramBuilder, x: int, module: GhostModuleV2) -> int:
    maps, short = _module(builder, x, module), require(fusible.members(module.short_conv, 6))
    gates = builder.conv(builder.pool("halve", x), *short[:2])
    gates = builder.depthwise(builder.depthwise(gates, *short[2:4]), *short[4:])
    return builder.gate(maps, gates, module.gate_fn)


def _squeeze_excite(builder: ProgramBuilder, x: int, module: SqueezeExcite) -> int:
    reduced = builder.conv(builder.pool("mean", x), module.conv_reduce, None, module.act1)
    return builder.gate(x, builder.conv(reduced, module.conv_expand), module.gate)


def _bottleneck(builder: ProgramBuilder, x: int, block: GhostBottleneck) -> int:
    shortcut = x
    if fusible.members(block.shortcut, 0) is None:
        modules = require(fusible.members(block.shortcut, 4))
        shortcut = builder.conv(builder.depthwise(x, *modules[:2]), *modules[2:])
    y = _emit(builder, x, block.ghost1)
    if block.conv_dw is not None:
        y = builder.depthwise(y, block.conv_dw, block.bn_dw)
    if block.se is not None:
        y = _emit(builder, y, block.se)
    require(fusible.is_plain(block.ghost2, GhostModule))
    return _module(builder, y, block.ghost2, shortcut)


_EMITTERS: dict[type, Callable[[ProgramBuilder, int, Any], int]] = {
    nn.Sequential: _sequence,
    GhostModule: _module,
    GhostModuleV2: _attention,
    SqueezeExcite: _squeeze_excite,
    GhostBottleneck: _bottleneck,
    ConvNormAct: lambda builder, x, module: builder.conv(x, module.conv, module.bn1, module.act1),
}
