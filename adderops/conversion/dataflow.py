"""What torch.fx can prove of a model's layers: in which order they run, and whether a norm follows.

A module that cannot be traced is looked into child by child. Nothing is then known to follow those children.
These answers decide where norms are added, and so the keys of saved states: they must not change.
"""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

from torch import fx, nn

from adderops import torch_private
from adderops.layers.adder import AdderLayer
from adderops.rewriting import copy_model

LAYERS = (nn.Conv1d, nn.Conv2d, nn.Linear, AdderLayer)
# These hand an offset on unchanged, so a norm after them does as well.
_TRANSPARENT = (nn.Identity, nn.MaxPool1d, nn.MaxPool2d, nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d)
# These compute with their layers' weights, on paths that tracing does not show.
SEALED = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


def is_norm(module: Any) -> bool:
    return isinstance(module, nn.GroupNorm | nn.LayerNorm) or torch_private.is_norm_with_statistics(module)


class _Tracer(fx.Tracer):
    def __init__(self, opaque: set[type[nn.Module]]) -> None:
        super().__init__()
        self.opaque = opaque
        self.culprit: nn.Module | None = None

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        known = isinstance(m, LAYERS) or is_norm(m) or type(m) in self.opaque
        return known or super().is_leaf_module(m, module_qualified_name)

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        try:
            return super().call_module(m, m.forward, args, kwargs)  # the user's hooks must not see proxies
        except Exception:
            self.culprit = m if self.culprit is None else self.culprit
            raise


class Dataflow:
    """Layers go by their first names in `model.named_modules()`."""

    def __init__(self, model: nn.Module) -> None:
        self.normalised: dict[str, bool] = {}  # for the layers that are called, in the order of first use
        self.read: set[str] = set()  # modules whose parameters are used from outside
        scratch = copy_model(model).train()  # tracing leaves proxies and constants on modules
        self._names = {module: name for name, module in scratch.named_modules()}
        self._opaque: set[type[nn.Module]] = set()
        self._visit(scratch, False)

    def _visit(self, module: nn.Module, normalised: bool) -> None:
        if isinstance(module, LAYERS):
            name = self._names[module]
            self.normalised[name] = self.normalised.get(name, True) and normalised
        elif isinstance(module, SEALED):
            self.read.update(self._names[each] for each in module.modules())
        elif any(isinstance(each, LAYERS) for each in module.modules()):
            graph = self._trace(module)
            if graph is None:
                for child in module.children():
                    self._visit(child, False)
                return
            for node in graph.nodes:
                if node.op == "call_module":
                    self._visit(module.get_submodule(node.target), _meets_a_norm(module, node))
                elif node.op == "get_attr":
                    self.read.add(self._names[module.get_submodule(node.target.rpartition(".")[0])])

    def _trace(self, module: nn.Module) -> fx.Graph | None:
        while type(module) not in self._opaque:
            tracer = _Tracer(self._opaque)
            try:
                with warnings.catch_warnings(action="ignore"):
                    return tracer.trace(module, _defaults(module))
            except Exception:  # the user's forward, given proxies, may raise anything
                culprit = tracer.culprit
                if culprit is None or type(culprit) in self._opaque:
                    return None
                self._opaque.add(type(culprit))
        return None


def _defaults(module: nn.Module) -> dict[str, Any]:
    parameters = inspect.signature(module.forward).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def _meets_a_norm(root: nn.Module, node: fx.Node) -> bool:
    def normalises(user: Any) -> bool:
        module = root.get_submodule(user.target) if user.op == "call_module" else None
        return is_norm(module) or (isinstance(module, _TRANSPARENT) and _meets_a_norm(root, user))

    return bool(node.users) and all(map(normalises, node.users))
