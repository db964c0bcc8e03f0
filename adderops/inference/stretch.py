"""Finds the longest run of a graph's nodes, from a given one on, that one plan can stand for.

A plan changes no value and makes no views, while torch's operations do both. So a run ends before an
operation whose write or view could be seen from outside it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from adderops.inference.lowering import Lowering, Operand, Uncovered, Value, Weight, require
from adderops.inference.operations import Operation
from adderops.ops.norm import adder_output


class Graph(NamedTuple):
    nodes: Sequence[fx.Node]  # the calls, in order
    operations: Sequence[Operation | None]  # of each
    last_uses: Mapping[fx.Node, int]  # the index of each node's last user. The output's is `len(nodes)`
    weights: frozenset[fx.Node]  # among the placeholders


class Stretch(NamedTuple):
    end: int
    reason: str  # why the node at the end is not part of it
    lowering: Lowering
    results: dict[fx.Node, Any]  # those that later nodes use: values, or constants such as shapes


def longest(graph: Graph, start: int, known: Callable[[fx.Node], Any]) -> Stretch:
    """`known` gives the result of an earlier node."""
    end, reason = len(graph.nodes), ""
    # A rule that gives up may have added steps and inputs, so the run is then lowered again without it.
    while isinstance(found := _lowered(graph, start, end, known), _Cut):
        end, reason = found
    return Stretch(end, reason, *found)


class _Cut(NamedTuple):
    end: int
    reason: str


def _lowered(graph: Graph, start: int, end: int, known: Callable[[fx.Node], Any]) -> Any:
    lowering, made = Lowering(), dict[fx.Node, Any]()

    def resolve(argument: Any) -> Any:
        if not isinstance(argument, fx.Node):
            return Weight(argument, argument) if isinstance(argument, Tensor) else argument
        return made[argument] if argument in made else _from_outside(graph, argument, known(argument))

    for index in range(start, end):
        node, operation = graph.nodes[index], graph.operations[index]
        if operation is None:
            return _Cut(index, "no step covers it")
        try:
            args, kwargs = _mapped((node.args, node.kwargs), resolve)
            lowering.overwritten = None
            result = operation.rule(lowering, *args, **kwargs)
            if operation.in_place:
                result = lowering.in_place(result, lowering.value(args[0]))
            if lowering.overwritten is not None:
                still_used = {each: value for each, value in made.items() if graph.last_uses[each] > index}
                made |= _after_write(still_used, lowering.overwritten, result)
        except Uncovered as error:
            return _Cut(index, str(error))
        except (TypeError, ValueError, IndexError, AttributeError):
            return _Cut(index, "no step takes these arguments")
        made[node] = result
    results = {node: each for node, each in made.items() if graph.last_uses[node] >= end}
    if (view := _escaping_view(lowering, results)) is not None:
        first = next(node for node, each in made.items() if any(v.number == view for v in values_in(each)))
        return _Cut(graph.nodes.index(first), "it makes a view that is used outside the plan")
    return lowering, results


def _from_outside(graph: Graph, node: fx.Node, value: Any) -> Any:
    if node in graph.weights:
        require(isinstance(value, Tensor), "its options change from call to call")
        return Weight(value, node)
    if not isinstance(value, Tensor):
        # The parts of another node's result have no origin, by which a later call could find them.
        require(not _holds_tensors(value), "it reads a part of another operation's result")
        return value
    plain = adder_output.plain(value)
    require(type(plain) in (Tensor, nn.Parameter), "an operand is of a tensor subclass")
    return Operand(plain, node, plain is not value)


def _after_write(made: Mapping[fx.Node, Any], old: Value, new: Value) -> dict[fx.Node, Value]:
    """Each node that gave the overwritten tensor now stands for the new value."""
    sharing = {
        node: each for node, each in made.items() if any(v.storage == old.storage for v in values_in(each))
    }
    is_whole = all(isinstance(each, Value) and each.number == old.number for each in sharing.values())
    require(is_whole, "it writes to a tensor that has views")
    return {node: replace(each, number=new.number) for node, each in sharing.items()}


def _escaping_view(lowering: Lowering, results: Mapping[fx.Node, Any]) -> int | None:
    """A value that would share its memory with an input or another output, and that the plan makes anew."""
    owners = {each.number: each.number for each in lowering.inputs.values()}
    for value in sorted(
        (each for result in results.values() for each in values_in(result)), key=lambda each: each.number
    ):
        if owners.setdefault(value.storage, value.number) != value.number:
            return value.number
    return None


def values_in(result: Any) -> list[Value]:
    return [each for each in (result if isinstance(result, tuple) else (result,)) if isinstance(each, Value)]


def _holds_tensors(value: Any) -> bool:
    found: list[Any] = []
    _mapped(value, found.append)
    return not all(each is None or isinstance(each, int | float) for each in found)


def _mapped(arguments: Any, function: Callable[[Any], Any]) -> Any:
    return fx.node.map_aggregate(arguments, function)
