"""Captures others' code with Dynamo, whose guards notice any change to what that code has read.

A frozen module needs no guards. Dynamo records it as one call, which its own trace then replaces.
"""

import copy
import itertools
import types
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from adderops import torch_private
from adderops.inference import tracing
from adderops.inference.program import Plans, Program
from adderops.inference.watch import ModuleWatch
from adderops.ops import capture, layout
from adderops.ops.norm import adder_output
from adderops.ops.registration import define

_serial = itertools.count()
# A graph can name a module only by a number.
_sealed: weakref.WeakValueDictionary[int, tracing.Sealed] = weakref.WeakValueDictionary()


def number_for(module: tracing.Sealed) -> int:
    _sealed[number := next(_serial)] = module
    return number


def sealed_call(number: int, *args: Tensor) -> Tensor:
    """Dynamo's fake tensors need fake weights. Real ones come only in a subgraph, as of `torch.cond`."""
    if type(adder_output.plain(args[0])) in (Tensor, nn.Parameter):
        return _sealed[number].forward(*args)
    source = _sealed[number].source
    weights = *source.parameters(), *source.buffers()
    fakes = {
        id(each): args[0].new_empty_strided(each.shape, each.stride(), dtype=each.dtype) for each in weights
    }
    return copy.deepcopy(source, fakes)(*args)


def _frozen(inputs: Sequence[Tensor], number: int, _architecture: str) -> Tensor:
    """In the input's layout, since a compiler must know the strides beforehand."""
    output = sealed_call(number, *inputs)
    is_maps = inputs[0].dim() == output.dim() == 4
    return (
        output.contiguous(memory_format=layout.memory_format(inputs[0])) if is_maps else output.contiguous()
    )


# How a user's own torch.compile calls a frozen module. Its disk cache tells modules apart by `architecture`.
frozen_call = define("frozen(Tensor[] inputs, int number, str architecture) -> Tensor", _frozen, _frozen)


class _Graph:
    """One of Dynamo's graphs. It holds no weights, since Dynamo keeps it and may use it for other models."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module
        self.first_weight = Program(module.graph).first_weight

    def run(self, *args: Any) -> Any:
        return capture.state.owner.run(self, args)


class _Spliced:
    """A graph with the traces of its frozen modules in it, and its plans for one set of weights."""

    def __init__(self, module: fx.GraphModule) -> None:
        graph, nodes, watched, sealed = fx.Graph(), dict[fx.Node, Any](), list[nn.Module](), set[int]()
        for node in module.graph.nodes:
            if node.target is sealed_call:
                number, *args = node.args
                inner = tracing.trace(_sealed[number], len(args))
                inputs = dict(
                    zip(inner.graph.find_nodes(op="placeholder"), map(nodes.get, args), strict=True)
                )
                nodes[node] = graph.graph_copy(inner.graph, inputs)
                watched += inner.modules
                sealed |= inner.sealed
            else:
                nodes[node] = graph.node_copy(node, nodes.__getitem__)
        self.program, self.plans, self.watch = Program(graph, module), Plans(sealed), ModuleWatch(watched)


class Captured:
    """Runs one module's code through Dynamo and plans. Its children are called through `entry`."""

    def __init__(self, module: nn.Module, entry: Callable[..., Any]) -> None:
        self._module, self._entry = module, entry
        self._compiled: Callable[..., Any] | None = None
        self._graphs: dict[Any, _Spliced] = {}
        self._graphs_run = 0

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._compiled is None:
            torch.compiler.allow_in_graph(sealed_call)
            torch_private.compile_only_inline(self._entry)
            self._compiled = torch.compile(_own_copy(_forward), backend=_backend)
        state, before = capture.state, self._graphs_run
        outer, state.owner, state.active = state.owner, self, True
        try:
            return self._compiled(self._module, *args, **kwargs)
        except Exception as error:
            # Dynamo wraps the errors of bad input, and has limits of its own. Either way the code knows best.
            if not type(error).__module__.startswith("torch._dynamo") or self._graphs_run != before:
                raise
            reason = type(error).__name__
        finally:
            state.owner, state.active = outer, outer is not None
        result = _forward(self._module, *args, **kwargs)
        name = type(self._module).__name__  # the input was good, so Dynamo would fail again
        warnings.warn(
            f"Dynamo cannot capture {name} ({reason}), so only its children run as plans", stacklevel=1
        )
        self._compiled = torch.compiler.disable(_forward)
        return result

    def run(self, graph: _Graph, args: Sequence[Any]) -> Any:
        self._graphs_run += 1
        # Code after a graph break can serve several blocks, each with its own weights.
        key = graph, graph.first_weight is not None and id(args[graph.first_weight])
        spliced = self._graphs.get(key)
        if spliced is None or not spliced.watch.holds():
            if len(self._graphs) > 8 + sum(1 for _ in self._module.modules()):  # weights have been replaced
                self._graphs.clear()
            spliced = self._graphs[key] = _Spliced(graph.module)
        return spliced.program.run(args, spliced.plans)


def _backend(module: fx.GraphModule, _example: Any) -> Callable[..., Any]:
    return _Graph(module).run


def _forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def _own_copy(function: Any) -> Callable[..., Any]:
    """Dynamo allows a few graphs for each code object, and remembers by its name which sizes have varied."""
    code = function.__code__.replace(co_name=f"fused_{next(_serial)}")
    return types.FunctionType(code, function.__globals__)
