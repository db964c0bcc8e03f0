"""Finds in a graph the runs of layer, norm, residual add and activation that can be one call.

Each value inside a run has one consumer, so nothing else can see or alias it. A run with a residual is
computed where its add was, so nothing between its layer and that add may write to the layer's input.
"""

import dataclasses
import inspect
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from adderops.fusion import settling
from adderops.fusion.inspection import is_trusted
from adderops.layers import fusible
from adderops.layers.adder import AdderLayer
from adderops.layers.fused_adder import Affine
from adderops.layers.rewired import in_place

# By a function, or by a method's name.
_ACTIVATIONS: dict[Any, str] = {
    **dict.fromkeys((F.relu, torch.relu, torch.relu_, "relu", "relu_"), "relu"),
    F.relu6: "relu6",
    F.silu: "silu",
    F.hardswish: "hardswish",
}
_ADDS = (operator.add, torch.add, "add", "add_")
# These never return their input, or a view of it.
_ALLOCATING = (AdderLayer, nn.Conv1d, nn.Conv2d, nn.Linear, nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm)


@dataclasses.dataclass
class Chain:
    layer: nn.Module
    norm: Affine
    state: settling.NormState
    nodes: list[fx.Node]  # the layer's first
    anchor: fx.Node  # where the whole is computed
    residual: int | None = None  # its place among the anchor's arguments
    addition: str = "y + r"
    activation: str = "identity"
    between: list[fx.Node] = dataclasses.field(default_factory=list)  # from the layer to the anchor


class Finder:
    def __init__(self, root: nn.Module, graph: fx.Graph) -> None:
        self._root = root
        for node in list(graph.nodes):
            if fusible.is_plain(self._module(node), nn.Identity) and _input(node):
                node.replace_all_uses_with(node.args[0])
                graph.erase_node(node)
        self._nodes: list[fx.Node] = list(graph.nodes)
        self._place = {node: index for index, node in enumerate(self._nodes)}
        self._taken: set[fx.Node] = set()

    def chains(self) -> list[Chain]:
        return [chain for node in self._nodes if (chain := self._chain(node))]

    def _chain(self, node: fx.Node) -> Chain | None:
        layer = self._module(node)
        if layer is None or not _input(node) or not settling.is_mergeable(layer):
            return None
        for user in list(node.users):
            if _asks_for_rank(user):  # as timm's norms do. The layer's input has the same
                user.replace_input_with(node, node.all_input_nodes[0])
        second = self._consumer(node)
        if second is None or (norm := self._norm(second, layer)) is None:
            return None
        chain = Chain(layer, *norm, [node, second], node)
        if isinstance(layer, AdderLayer):
            self._take_add(chain)
            if (last := self._consumer(chain.nodes[-1])) and (activation := self._activation(last)):
                chain.activation = activation
                chain.nodes.append(last)
        self._taken.update(chain.nodes)
        return chain

    def _take_add(self, chain: Chain) -> None:
        value = chain.nodes[-1]
        if (add := self._consumer(value)) is None or (operands := _summands(add)) is None:
            return
        first = operands[0] is value
        residual = operands[1 if first else 0]
        written = self._written(add)
        if not isinstance(residual, fx.Node) or residual is value or written is residual:
            return
        span = self._nodes[self._place[chain.anchor] + 1 : self._place[add]]
        if all(self._spares_older_values(each, chain.anchor) for each in span):
            chain.addition = "y += r" if written else "y + r" if first else "r + y"
            chain.anchor, chain.residual, chain.between = add, -1 if first else -2, span
            chain.nodes.append(add)

    def _consumer(self, node: fx.Node) -> fx.Node | None:
        """The only one. After `y.relu_()` as a statement, uses of `y` are uses of that call's result."""
        if not node.users:
            return None
        first = min(node.users, key=self._place.__getitem__)
        if self._written(first) is node and (self._activation(first) or _summands(first)):
            node.replace_all_uses_with(first, lambda user: user is not first)
        return first if len(node.users) == 1 and first not in self._taken else None

    def _module(self, node: Any) -> Any:
        return self._root.get_submodule(node.target) if node.op == "call_module" else None

    def _norm(self, node: fx.Node, layer: Any) -> tuple[Affine, settling.NormState] | None:
        if node.target is not F.batch_norm:
            norm = self._module(node)
            affine = settling.affine_of_module(norm, layer) if _input(node) else None
            return affine and (affine, settling.state_of_module(norm, str(node.target)))
        call = inspect.signature(F.batch_norm).bind(*node.args, **node.kwargs)
        call.apply_defaults()
        _, *tensors, training, _, eps = call.args
        if training or not all(each is None or each.op == "get_attr" for each in tensors):
            return None
        keys = [each and each.target for each in tensors]
        state = [key and operator.attrgetter(key)(self._root) for key in keys]
        affine = settling.affine(layer.weight, state, eps) if isinstance(eps, float) else None
        return affine and (affine, settling.NormState(keys, eps))

    def _activation(self, node: fx.Node) -> str | None:
        if len(node.args) != 1 or node.all_input_nodes != [node.args[0]] or node.kwargs.keys() - {"inplace"}:
            return None
        if node.op == "call_module":
            return fusible.activation_name(self._module(node))
        return _ACTIVATIONS.get(node.target) if node.op != "output" else None

    def _written(self, node: fx.Node) -> Any:
        """The operand that an in-place call overwrites."""
        if node.target is in_place:
            return node.args[1]
        if node.op == "call_module":
            writes = getattr(self._module(node), "inplace", False)
        else:
            name = getattr(node.target, "__name__", str(node.target)).split(".")[0]
            writes = node.op.startswith("call") and (node.kwargs.get("inplace") or name.endswith("_"))
        return next(iter(node.all_input_nodes), None) if writes else None

    def _spares_older_values(self, node: fx.Node, start: fx.Node) -> bool:
        """Whether the call is known not to write to any tensor that existed at `start`."""
        if (module := self._module(node)) is not None:
            forward = inspect.getattr_static(module, "forward")  # a scripted module's is no function
            known = (
                inspect.isfunction(forward)
                and is_trusted(forward)
                and all(map(settling.is_quiet, module.modules()))
            )
            if not known or (module._modules and not isinstance(module, _ALLOCATING)):
                return False
        elif (
            node.op == "call_function"
            and node.target is not getattr
            and (not is_trusted(node.target) or "out" in node.kwargs)
        ):
            return False
        if (origin := self._written(node)) is None:
            return True
        while (earlier := self._written(origin)) is not None:
            origin = earlier
        return self._place[origin] > self._place[start] and isinstance(self._module(origin), _ALLOCATING)


def _input(node: fx.Node) -> bool:
    """Whether the call has one argument, a positional one."""
    return len(node.args) == 1 and isinstance(node.args[0], fx.Node) and not node.kwargs


def _asks_for_rank(node: fx.Node) -> bool:
    return (
        node.args[1:] == ("ndim",)
        if node.target is getattr
        else (node.op, node.target) == ("call_method", "dim")
    )


def _summands(node: fx.Node) -> tuple[Any, ...] | None:
    if node.target is in_place:
        return node.args[1:] if node.args[0] == "iadd" else None
    is_add = node.op in ("call_function", "call_method") and node.target in _ADDS
    return node.args if is_add and len(node.args) == 2 and not node.kwargs else None
