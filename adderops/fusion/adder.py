"""Merges adder layers with what follows them, and folds norms into the ordinary convolutions among them.

Only the innermost module that holds a whole chain gets a new `forward`. Every module keeps its place and its
meaning, so code that is not rewritten stays correct, whichever of them it calls.
"""

import functools
from collections import defaultdict
from typing import Any

from torch import fx, nn

from adderops.fusion import loading, settling, tracing
from adderops.fusion.chains import Chain, Finder
from adderops.layers import fusible
from adderops.layers.adder import AdderLayer
from adderops.layers.fused_adder import FusedAdder, MergedAdder
from adderops.layers.pooling import FusedMaxPool2d
from adderops.layers.rewired import rewire
from adderops.rewriting import rewrite


def fuse_all(model: nn.Module) -> nn.Module:
    if not any(isinstance(each, AdderLayer) for each in model.modules()):
        return model
    plan = _Plan()
    plan.visit(model)
    holders: dict[nn.Module, nn.Module] = {}
    for layer, fused in plan.fused.items():
        holders[layer] = MergedAdder(plan.settled(layer)) if isinstance(layer, AdderLayer) else layer
        for name, each in fused.items():
            holders[layer].add_module(name, each)
    for module, source in plan.sources.items():
        rewire(module, source)
        module.register_load_state_dict_pre_hook(functools.partial(loading.merge_state, plan.merges[module]))
    for module in model.modules():
        if type(module) is nn.MaxPool2d:
            module.__class__ = FusedMaxPool2d
    return rewrite(model, [lambda _, module: holders.get(module)])


class _Plan:
    """Changes nothing, so that every trace sees the model as it was."""

    def __init__(self) -> None:
        self.sources: dict[nn.Module, str] = {}
        self.merges: dict[nn.Module, list[loading.Merge]] = {}
        self.fused: defaultdict[nn.Module, dict[str, nn.Module]] = defaultdict(dict)
        self.settled = functools.cache(settling.settled)
        self._whole_graph = functools.cache(self._trace_whole)
        self._inlinable: set[nn.Module] = set()
        self._visited: set[nn.Module] = set()

    def visit(self, module: nn.Module) -> None:
        if module in self._visited:
            return
        self._visited.add(module)
        inlined = self._rewrite(module)
        for owner in (module, *inlined):
            for child in owner.children():
                if child not in inlined:
                    self.visit(child)

    def _trace_whole(self, module: nn.Module) -> fx.Graph | None:
        """With every module inside it inlined that can be."""
        for each in module.modules():
            if each is not module:
                self._whole_graph(each)
        graph = None
        if tracing.is_traceable(module):
            graph = tracing.trace(module, self._inlinable) or tracing.trace(module, ())
        if graph is not None and fusible.is_unobserved(module):
            self._inlinable.add(module)
        return graph

    def _rewrite(self, module: nn.Module) -> list[nn.Module]:
        """Plans the module's new `forward`, if it needs one, and returns the modules inlined into it."""
        whole = self._whole_graph(module)
        inlined = None if whole is None else _crossed(Finder(module, whole).chains())
        graph = None if inlined is None else tracing.trace(module, inlined)
        if inlined is None or graph is None:
            return []
        self.merges[module] = [self._merge(graph, chain) for chain in Finder(module, graph).chains()]
        for node in graph.find_nodes(op="get_attr"):  # such as the statistics of F.batch_norm
            if not node.users:
                graph.erase_node(node)
        self.sources[module] = tracing.source(graph)
        return inlined

    def _merge(self, graph: fx.Graph, chain: Chain) -> loading.Merge:
        layer, siblings, first = self.settled(chain.layer), self.fused[chain.layer], chain.nodes[0]
        name = f"fused{len(siblings) + sum(each.startswith('fused') for each in chain.layer._modules)}"
        if isinstance(layer, AdderLayer):
            siblings[name] = FusedAdder(layer, chain.norm, chain.activation, chain.addition)
        else:
            siblings[name] = _folded(settling.settled(layer), chain)
        residual = () if chain.residual is None else (chain.anchor.args[chain.residual],)
        with graph.inserting_before(chain.anchor):
            call = graph.call_module(f"{first.target}.{name}", (*first.args, *residual))
        chain.nodes[-1].replace_all_uses_with(call)
        for node in reversed(chain.nodes):
            graph.erase_node(node)
        return loading.Merge(str(first.target), name, chain.state)


def _crossed(chains: list[Chain]) -> list[nn.Module] | None:
    """The modules to inline for the chains that no child holds whole. None if there is no such chain."""
    inlined: dict[nn.Module, None] = {}
    waiting = [[node.meta["inside"] for node in (*chain.nodes, *chain.between)] for chain in chains]
    while ready := [
        each for each in waiting if all(module in inlined for _, module in set(each[0]).intersection(*each))
    ]:
        waiting = [each for each in waiting if each not in ready]
        inlined |= {module: None for each in ready for inside in each for _, module in inside}
    return list(inlined) if len(waiting) < len(chains) else None


def _folded(conv: Any, chain: Chain) -> nn.Module:
    state = settling.folded(conv.weight, 0 if conv.bias is None else conv.bias, chain.norm)
    conv.weight, conv.bias = (nn.Parameter(each, conv.weight.requires_grad) for each in state)
    return conv
