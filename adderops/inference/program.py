"""Runs a graph of torch's operations: as plans where they can stand for its nodes, and else in torch.

Plans are made when they are first needed, since only then are the shapes of their inputs known.
"""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from adderops import backends
from adderops.inference import stretch
from adderops.inference.lowering import Lowering, Value
from adderops.inference.operations import operation_of
from adderops.inference.stepwise import Stepwise
from adderops.inference.watch import WeightWatch
from adderops.ops import capture
from adderops.ops.norm import adder_output
from adderops.plan import passes, serial, steps
from adderops.plan.plan import Plan

# Sized to the batch sizes and image shapes that a server sees.
_MAX_CALLS = 1024
# Each holds a copy of its weights. Only a change of the steps themselves, or of their type, needs another.
_MAX_PLANS = 4

_CALLS = "call_function", "call_method"

Known = dict[fx.Node, Any]  # the results of the nodes so far


class Packed:
    """A plan with its weights folded and packed for one backend, which serves inputs of any shape."""

    def __init__(self, lowering: Lowering, plan: Plan, backend: str, sealed: Collection[int]) -> None:
        watched = [each for each in lowering.weights if id(each.tensor) not in sealed]
        self._origins = [each.origin for each in watched]
        self._fixed = not any(isinstance(each, fx.Node) for each in self._origins)
        with torch.inference_mode(False), torch.no_grad():
            filled = [
                dataclasses.replace(step, **lowering.fillers.get(step.target, dict)()) for step in plan.steps
            ]
            self.plan = passes.optimised(plan._replace(steps=tuple(filled)), lowering.precision)
        self.executor = _executor(self.plan, backend, lowering)
        self._watch = WeightWatch([each.tensor for each in watched])

    def is_current(self, known: Known) -> bool:
        if not self._origins:
            return True
        weights = self._origins if self._fixed else [known.get(each, each) for each in self._origins]
        needs_gradients = torch.is_grad_enabled() and any(each.requires_grad for each in weights)
        return not needs_gradients and self._watch.holds(weights)


def _executor(plan: Plan, backend: str, lowering: Lowering) -> Any:
    if backend == "cpu":
        return backends.kernels(backend, "executor").Executor(plan)
    # Maps are 16-bit only if torch's would all be. A raw adder output never is.
    dtypes = {lowering.dtypes[step.target] for step in plan.steps}
    return Stepwise(plan, backend, dtypes.pop() if len(dtypes) == 1 else lowering.precision)


class Call:
    """A packed plan, bound to the shapes of its inputs."""

    def __init__(self, found: stretch.Stretch, packed: Packed, outputs: Sequence[Value]) -> None:
        lowering, inputs = found.lowering, list(found.lowering.inputs.values())
        self.end, self.packed = found.end, packed
        self._origins, self._results = list(lowering.inputs), found.results
        self._places = {each.number: index for index, each in enumerate((*inputs, *outputs))}
        self._layouts = [lowering.described(each).memory_format for each in inputs]
        self._raw = [self._places[each.number] for each in outputs if each.is_raw]
        self._run = packed.executor.bind(*([*map(lowering.described, each)] for each in (inputs, outputs)))

    def run(self, known: Known) -> None:
        tensors = [known[each] for each in self._origins]
        inputs = zip(map(adder_output.plain, tensors), self._layouts, strict=True)
        tensors += self._run([input.contiguous(memory_format=layout) for input, layout in inputs])
        for place in self._raw:  # so that torch's norms take it as they take an adder layer's
            tensors[place] = adder_output.wrap(tensors[place])
        for node, result in self._results.items():
            is_split = type(result) is tuple
            known[node] = (
                tuple(self._tensor(each, tensors) for each in result)
                if is_split
                else self._tensor(result, tensors)
            )

    def _tensor(self, result: Any, tensors: Sequence[Tensor]) -> Any:
        if not isinstance(result, Value):
            return result
        tensor = tensors[self._places[result.number]]
        return tensor if tensor.shape == result.shape else tensor.reshape(result.shape)


class Plans:
    """What one model has prepared for one program. `sealed` has the ids of weights that cannot change."""

    def __init__(self, sealed: Collection[int] = ()) -> None:
        self.sealed = sealed
        self.reads: dict[int, tuple[fx.Node, ...]] = {}  # by the first node: the results that decide its call
        self.calls: dict[Any, Call | str] = {}  # or why the node runs in torch
        self.packed: dict[int, dict[str, Packed]] = {}  # by the first node, and then by the steps


class Program:
    def __init__(self, graph: fx.Graph, owner: Any = None) -> None:
        """`owner` has the attributes and modules that the graph names."""
        self._owner = owner
        self.placeholders = graph.find_nodes(op="placeholder")
        nodes = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
        self._output = graph.output_node()
        index = {node: each for each, node in enumerate((*nodes, self._output))}
        last_uses = {node: max(map(index.__getitem__, node.users), default=-1) for node in graph.nodes}
        operations = [operation_of(node.target) if node.op in _CALLS else None for node in nodes]
        weights = frozenset(
            operand
            for node, operation in zip(nodes, operations, strict=True)
            if operation and operation.weighted
            for operand in node.all_input_nodes[1:]
            if operand.op == "placeholder"
        )
        self.first_weight = min(map(self.placeholders.index, weights), default=None)
        self.graph = stretch.Graph(nodes, operations, last_uses, weights)

    def run(self, args: Sequence[Any], plans: Plans) -> Any:
        note = capture.state.listener
        known = dict(zip(self.placeholders, args, strict=True))
        nodes, operations, position = self.graph.nodes, self.graph.operations, 0
        while position < len(nodes):
            node = nodes[position]
            call = self._call(position, known, plans) if operations[position] else "no step covers it"
            if note:
                note(node, call)
            if isinstance(call, str):
                known[node] = _in_torch(node, known, self._owner)
                used, position = (*node.all_input_nodes, node), position + 1
            else:
                call.run(known)
                used, position = plans.reads[position], call.end
            for each in used:
                if self.graph.last_uses[each] < position:
                    known.pop(each, None)
        result = self._output.args[0]
        return known[result] if isinstance(result, fx.Node) else _arguments(result, known)

    def _call(self, position: int, known: Known, plans: Plans) -> Call | str:
        def key() -> tuple[Any, ...]:
            return position, _context(), *[_described(known[each]) for each in plans.reads.get(position, ())]

        def read(node: fx.Node) -> Any:
            # Keys only grow, so those of earlier calls match no more.
            if node not in self.graph.weights and node not in (reads := plans.reads.get(position, ())):
                plans.reads[position] = *reads, node
            return known[node]

        call = plans.calls.get(key())
        if call is None or (isinstance(call, Call) and not call.packed.is_current(known)):
            if call is not None or len(plans.calls) >= _MAX_CALLS + len(self.graph.nodes):
                plans.calls.clear()
            call = self._prepared(position, stretch.longest(self.graph, position, read), known, plans)
            plans.calls[key()] = call
        return call

    def _prepared(self, position: int, found: stretch.Stretch, known: Known, plans: Plans) -> Call | str:
        lowering = found.lowering
        inputs = tuple(each.number for each in lowering.inputs.values())
        values = {
            each.number: each for result in found.results.values() for each in stretch.values_in(result)
        }
        outputs = [each for number, each in values.items() if number not in inputs]
        if not outputs or not any(
            isinstance(each, steps.Conv | steps.Adder | steps.Pool) for each in lowering.steps
        ):
            return found.reason if found.end == position else "it is next to no layer that a step covers"
        plan = Plan(inputs, tuple(lowering.steps), tuple(each.number for each in outputs))
        backend = backends.select(None, lowering.device, lowering.precision)
        text = repr((serial.to_data(plan)[0], lowering.options, lowering.dtypes, lowering.device, backend))
        others = plans.packed.setdefault(position, {})
        packed = others.get(text)
        if packed is None or not packed.is_current(known):
            if len(others) >= _MAX_PLANS:
                others.clear()
                plans.calls.clear()
            packed = others[text] = Packed(lowering, plan, backend, plans.sealed)
        return Call(found, packed, outputs)


def _context() -> tuple[Any, ...]:
    autocast = [torch.get_autocast_dtype(each) for each in ("cpu", "cuda") if torch.is_autocast_enabled(each)]
    return backends.requested(), torch.is_grad_enabled(), *autocast


def _described(value: Any) -> Any:
    """All that a rule may have asked of it."""
    if isinstance(value, Tensor):
        kind, value = type(value), adder_output.plain(value)
        is_dense = value.layout == torch.strided and not value.is_nested
        return is_dense and (
            kind,
            value.shape,
            value.stride(),
            value.dtype,
            value.device,
            value.requires_grad,
        )
    if isinstance(value, tuple | list):
        return tuple(map(_described, value))
    return (type(value), value) if isinstance(value, int | float) else type(value)


def _arguments(arguments: Any, known: Known) -> Any:
    return fx.node.map_arg(arguments, known.__getitem__)


def _in_torch(node: Any, known: Known, owner: Any) -> Any:
    args, kwargs = _arguments(node.args, known), _arguments(node.kwargs, known)
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    target = (
        node.target
        if node.op == "call_function"
        else functools.reduce(getattr, node.target.split("."), owner)
    )
    return target if node.op == "get_attr" else target(*args, **kwargs)
