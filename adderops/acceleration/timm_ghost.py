"""timm's Ghost layers. Ours have the same attributes, so only the class changes, and hooks stay in place."""

from torch import nn

from adderops.layers.ghost import GhostBottleneck, GhostModule, GhostModuleV2, SqueezeExcite

_OURS = {kind.__name__: kind for kind in (GhostModule, GhostModuleV2, GhostBottleneck)}


def swap(name: str, module: nn.Module) -> nn.Module | None:
    kind = type(module)
    if kind.__module__ != "timm.models.ghostnet" or kind.__name__ not in _OURS:
        return None
    module.__class__ = _OURS[kind.__name__]
    se = getattr(module, "se", None)
    if type(se).__module__.startswith("timm.") and type(se).__name__ == "SqueezeExcite":
        se.__class__ = SqueezeExcite
    return module
