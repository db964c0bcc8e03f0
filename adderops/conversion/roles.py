"""What each layer is to its model, such as an output or the end of a branch, read from sketches."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from adderops.conversion.dataflow import LAYERS, SEALED, is_norm
from adderops.conversion.forms import ORDINARY_TYPES
from adderops.conversion.norms import is_frozen_class
from adderops.conversion.sketch import Node, Sketcher, is_faint
from adderops.rewriting import copy_model, held_modules, rewrite

# Weighted layers that have no adder form.
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
OTHER_LAYERS = (
    *_CONVOLUTIONS,
    nn.Bilinear,
    nn.RNNBase,
    nn.RNNCellBase,
    nn.Embedding,
    nn.EmbeddingBag,
    *SEALED,
)
# These hand an offset on unchanged, so a norm after them does as well.
_TRANSPARENT = {f"{pool}{axes}d" for pool in ("max_pool", "adaptive_avg_pool") for axes in (1, 2)}
# These give 0 for 0, and pass a gradient there, which ReLU does not.
_KEEPING_ZERO = {
    *("mul", "div", "truediv", "neg", "dropout", "dropout1d", "dropout2d", "interpolate", "pixel_shuffle"),
    *("view", "view_as", "reshape", "permute", "transpose", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("contiguous", "clone", "to", "getitem", "chunk", "split", "unbind"),
    *("gelu", "silu", "mish", "tanh", "elu", "leaky_relu", "prelu"),
}


def _is_norm(module: nn.Module | None) -> bool:
    return module is not None and (
        is_norm(module) or isinstance(module, nn.RMSNorm) or is_frozen_class(module)
    )


def _is_weighted(node: Node) -> bool:
    return node.op == "weighted" or (node.op == "module" and not _is_norm(node.module))


def _walk(starts: Iterable[Node], step: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found, waiting = set(), list(starts)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += step(node)
    return found


class _Graph:
    def __init__(self, nodes: list[Node]) -> None:
        self.nodes, self.result = nodes, nodes[-1]
        self.calls = [node for node in nodes if node.op == "module" and isinstance(node.module, LAYERS)]
        self.users: defaultdict[Node, list[Node]] = defaultdict(list)
        for node in nodes:
            for each in node.inputs if node.op != "result" or node is self.result else ():
                self.users[each].append(node)

    def after(self, call: Node, past_lost: bool) -> set[Node]:
        """Where a layer's result goes, up to the next weighted layers."""

        def step(node: Node) -> list[Node]:
            return [] if _is_weighted(node) or (node.op == "lost" and not past_lost) else self.users[node]

        return _walk(self.users[call], step)

    def norms_after(self, node: Node) -> list[nn.Module | None]:
        """One for each use of a value: the norm that it goes straight to, if any."""
        found: list[nn.Module | None] = []
        for user in self.users[node]:
            if user.op in _TRANSPARENT:
                found += self.norms_after(user)
            elif user.op != "lost":
                found.append(user.module if user.op == "module" and _is_norm(user.module) else None)
        return found or [None]

    def residuals(self) -> Iterator[tuple[Node, Node, Node]]:
        """Each `x + f(x)` with weighted layers in `f`, as the sum, `x` and `f(x)`."""
        # Bit sets of ancestors: all of a node's, and those with a weighted layer on the way from them.
        every, deep = defaultdict[Node, int](int), defaultdict[Node, int](int)
        terms: dict[Node, int] = {}
        for index, node in enumerate(self.nodes):
            terms[node] = every[node] = 1 << index
            for each in node.inputs:
                every[node] |= every[each]
                deep[node] |= every[each] if _is_weighted(node) else deep[each]
                if node.op == "add":  # in `x + f(x) + g(x)`, `x` is a term of the first sum
                    terms[node] |= terms.get(each, 0)
            if node.op == "add" and len(node.inputs) == 2:
                for skip, branch in (node.inputs, node.inputs[::-1]):
                    if terms.get(skip, 0) & deep[branch]:
                        yield node, skip, branch
                        break

    def closing(self, node: Node) -> tuple[Node, Node | None] | None:
        """The layer that ends a branch and its norm, if any, where a result of 0 makes the branch 0.

        None if another factor is 0 already, as in ReZero and adaLN-Zero: neither would get a gradient.
        """
        if node.op == "mul" and len(node.inputs) == 2:
            pairs = (node.inputs, node.inputs[::-1])
            return next(filter(None, (self.closing(a) for a, b in pairs if not self._is_zero(b))), None)
        if node.op in _KEEPING_ZERO:
            return self.closing(node.inputs[0]) if node.inputs else None
        if node.op == "module" and _is_norm(node.module) and node.inputs and node.inputs[0] in self.calls:
            return node.inputs[0], node
        return (node, None) if node in self.calls else None

    def _is_zero(self, node: Node) -> bool:
        layer: Any = node.module
        if node in self.calls:
            return all(map(is_faint, layer.parameters()))
        return node.op == "silenced" or (node.op in _KEEPING_ZERO and any(map(self._is_zero, node.inputs)))

    def reaching_result(self, idle: set[nn.Module | None]) -> set[Node]:
        """The nodes from which a value gets to the result without passing a weighted layer.

        Of `x + f(x)` only `f` counts, or else every block of a headless residual network would. But `x` does
        if it is a bare layer's prediction, which `f` refines. A module whose result was lost is taken to
        return those of the `idle` layers that it called or was given.
        """
        residuals = {total: (skip, branch) for total, skip, branch in self.residuals()}

        def back(node: Node) -> list[Node]:
            return [] if _is_weighted(node) else node.inputs

        def step(node: Node) -> list[Node]:
            if node in residuals:
                skip, branch = residuals[node]
                return [branch, skip] if skip in self.calls else [branch]
            if node.op == "lost":
                return [each for each in _walk(node.inputs, back) if each.module in idle]
            return back(node)

        return _walk([self.result], step)


class Roles:
    """Modules go by their names in `held_modules(model)`.

    Attributes:
        order: the layers, in the order of first use. Those that no sketch reached come last.
        trained: the layers that were seen to run in training mode.
        unseen: the layers whose role is guessed from the order of definition and their widths.
        outputs: the layers whose result leaves the model with no further weighted layer.
        read: the modules whose parameters are used from outside.
        inspected: the layers whose parameters are looked up by name, if only as in `layer.weight.dtype`.
        escaped: the modules that `forward` runs in the source model, not in its copy.
        following: for each layer, the norms that its result goes straight to. None stands for another use.
        behind: for each layer, the norms that its result reaches before another weighted layer.
        closing: for a layer that ends a residual branch, the norm after it, if there is one.
    """

    def __init__(self, source: nn.Module, expected: Iterable[str]) -> None:
        """`expected` names the layers that are believed to run."""
        sketcher = Sketcher(lambda module: isinstance(module, LAYERS + OTHER_LAYERS) or _is_norm(module))

        def stand_in(_: str, module: nn.Module) -> nn.Module | None:
            """A new object, so that a stored `layer.forward` is looked up again."""
            return sketcher.adopt(copy.copy(module)) if type(module) in ORDINARY_TYPES else None

        theirs, scratch = held_modules(source), rewrite(copy_model(source), [stand_in])
        self._names: dict[Any, str] = {
            sketcher.adopt(m): name for m, name in held_modules(scratch).items() if m not in theirs
        }

        def sketches(module: nn.Module, training: bool) -> list[_Graph]:
            module.train(training)
            sketcher.has_guessed = False
            first = _Graph(sketcher.sketch(module, True))
            return [first, _Graph(sketcher.sketch(module, False))] if sketcher.has_guessed else [first]

        def called(graphs: list[_Graph]) -> list[str]:
            return list(dict.fromkeys(self._name(call) for graph in graphs for call in graph.calls))

        whole = sketches(scratch, True)
        self.trained = set(called(whole))
        whole += sketches(scratch, False)
        self.unseen = set(expected) - set(called(whole))
        graphs, parts = list(whole), {scratch: whole}
        reached = {node.module for graph in whole for node in graph.nodes}
        for part in scratch.modules():  # parents first, so each is as large as it can be
            missing = (self._names.get(each) for each in part.modules() if each not in reached)
            is_callable = inspect.getattr_static(type(part), "forward") is not nn.Module.forward
            if part not in reached and is_callable and not self.unseen.isdisjoint(missing):
                parts[part] = sketches(part, True)
                graphs += parts[part]
                reached |= {node.module for graph in parts[part] for node in graph.nodes}
        self.order = called(graphs)
        self.read, self.escaped = (
            {name for module, name in names.items() if not sketcher.used.isdisjoint(module.parameters(False))}
            for names in (self._names, theirs)
        )
        self.inspected = {name for module, name in self._names.items() if module in sketcher.inspected}
        self._find_norms(graphs)
        self._find_outputs(graphs, parts)

    def _name(self, node: Node) -> str:
        return self._names[node.module]

    def _find_norms(self, graphs: list[_Graph]) -> None:
        self.following: defaultdict[str, set[str | None]] = defaultdict(set)
        self.behind: defaultdict[str, set[str]] = defaultdict(set)
        ends: dict[Node, Node | None] = {}
        for graph in graphs:
            ends.update(filter(None, (graph.closing(branch) for _, _, branch in graph.residuals())))
            for call in graph.calls:
                name, later = self._name(call), graph.after(call, past_lost=False)
                self.following[name] |= {self._names.get(each) for each in graph.norms_after(call)}
                self.behind[name] |= {self._name(n) for n in later if n.op == "module" and _is_norm(n.module)}
        # A module that is also called elsewhere must not start at zero.
        calls = {node for graph in graphs for node in graph.nodes if node.op == "module"}
        elsewhere = {node.module for node in calls - {*ends, *ends.values()}}
        self.closing = {
            self._name(call): norm and self._name(norm)
            for call, norm in ends.items()
            if (norm or call).module not in elsewhere
        }

    def _find_outputs(self, graphs: list[_Graph], parts: dict[nn.Module, list[_Graph]]) -> None:
        """`parts` has the sketches of the model, then those of the modules that they did not reach."""
        whole, layers = next(iter(parts.values())), {call.module for graph in graphs for call in graph.calls}
        certain = {node.module for graph in whole for node in graph.reaching_result(set())}
        # A layer that feeds no other is an output too: `forward` may keep its result in an attribute.
        likely = {call.module for graph in whole for call in graph.calls} - _feeding(graphs, past_lost=True)
        idle = layers - _feeding(graphs, past_lost=False)
        called = {node.module for graph in graphs for node in graph.nodes if node.op == "result"}
        returned: set[nn.Module | None] = set()  # the modules whose result is part of the model's
        for part, sketches in parts.items():
            callers = [each for each in self._names if each in called and part in [*each.modules()][1:]]
            for graph in sketches if not callers or callers[-1] in returned else ():
                reached = graph.reaching_result(idle)
                likely |= {node.module for node in reached}
                results = (node for node in graph.nodes if node.op == "result")
                returned |= {part, *(node.module for node in results if not reached.isdisjoint(node.inputs))}
        # Where nothing shows what takes a result, an unseen layer does that comes later and has its width.
        order = sorted((m for m in self._names if m in layers), key=lambda m: self._names[m] in self.unseen)
        for index, layer in enumerate(order):
            if any(self._names[each] in self.unseen and _fits(layer, each) for each in order[index + 1 :]):
                likely.discard(layer)
        self.outputs = {self._names[layer] for layer in order if layer in certain or layer in likely}


def _feeding(graphs: list[_Graph], *, past_lost: bool) -> set[nn.Module | None]:
    """The layers whose result goes on to a weighted layer."""
    calls = ((graph, call) for graph in graphs for call in graph.calls)
    return {call.module for graph, call in calls if any(map(_is_weighted, graph.after(call, past_lost)))}


def _fits(first: Any, second: Any) -> bool:
    """Whether the second layer can take the first's result, flattened if need be."""
    given = getattr(first, "out_channels", None) or first.out_features
    taken = getattr(second, "in_channels", None) or second.in_features
    is_flattened = hasattr(first, "out_channels") and hasattr(second, "in_features")
    return taken % given == 0 if is_flattened else taken == given
