"""An adder layer's output is a tensor subclass, so that the next norm knows what it gets, whatever its class.

The subclass sends torch's norms to norms.py. It survives the operations that commonly stand between a layer
and its norm. All others, the norms among them, give plain tensors.

An output that belongs to another subclass keeps that class, and does the same through a `_Guest`.
"""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode, has_torch_function

from adderops.ops.dispatch import is_exporting, is_exporting_onnx, uncompiled
from adderops.ops.norm import following, norms, offset_rules
from adderops.ops.norm.offset_rules import RULES
from adderops.ops.norm.offsets import ABSENT, WHOLE, Offsets, Term, bundled
from adderops.ops.registration import define

# An older Dynamo drops a tensor hook on an alias. Torch's version string compares as a version.
_LOSES_HOOKS = bool(torch.__version__ < "2.14")
# These take only a dtype or a shape from their second tensor.
_CASTS = "to", "type_as", "reshape_as", "view_as"


def _spellings(name: str) -> Iterator[Any]:
    for spelling in (name, f"{name}_", f"__{name}__"):
        yield from (getattr(owner, spelling) for owner in (torch, F, Tensor) if hasattr(owner, spelling))
        if not spelling.startswith("_") and (packet := getattr(torch.ops.aten, spelling, None)):
            yield from (getattr(packet, overload) for overload in packet.overloads())


_NAMES = {each: name for name in (*RULES, *norms.NAMES) for each in _spellings(name) if callable(each)}
del _NAMES[Tensor.__rsub__]  # Dynamo's guards fail on this key


def _name_of(func: Any) -> str:
    return _NAMES.get(func) or ("rsub" if getattr(func, "__name__", "") == "__rsub__" else "")


# Guards tell a graph's inputs apart by address, so these must outlive them. They go with the next output.
_graph_inputs: dict[int, Tensor] = {}


def _graph_input(tensor: Tensor) -> Tensor:
    alias = _graph_inputs[id(tensor)] = tensor.as_subclass(Tensor)
    return alias


def _set_offsets(tensor: Any, offsets: Offsets) -> None:
    tensor._adder_offsets = offsets
    if not is_dynamo_compiling():
        _graph_inputs.clear()


def _as_one_term(tensor: Any) -> Offsets:
    offsets = tensor._adder_offsets = bundled(tensor._adder_offsets)
    return offsets


class _AtGraphBoundary:
    """An attribute that only Dynamo uses. Inside a graph it is what was last assigned. Dynamo reads it from
    a graph's real inputs and writes it to the real outputs, where it would trace a property instead."""

    def __init__(
        self, read: Callable[[Any], Any], write: Callable[[Any, Any], None] = lambda *_: None
    ) -> None:
        self._read, self._write = read, write

    def __get__(self, tensor: Any, _: Any = None) -> Any:
        if tensor is None:
            return self
        _leave_reads_uncompiled()
        return self._read(tensor)

    def __set__(self, tensor: Any, value: Any) -> None:
        self._write(tensor, value)


@functools.cache
def _leave_reads_uncompiled() -> None:
    """After a graph break Dynamo would compile them too. Its own tracing makes the first, so it is loaded."""
    _AtGraphBoundary.__get__ = torch.compiler.disable(_AtGraphBoundary.__get__)  # type: ignore[method-assign]


class AdderOutput(Tensor):
    """Prints, copies and pickles as a plain tensor."""

    _adder_offsets: Offsets = ()
    _made_in_graph = _AtGraphBoundary(lambda _: False)
    _made_from = _AtGraphBoundary(lambda _: None)
    # A graph takes this in the subclass's place, on which torch's check of a first call would raise.
    _as_input = _AtGraphBoundary(_graph_input)
    _offsets_in_graph = _AtGraphBoundary(_as_one_term, _set_offsets)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_of(func), kwargs or {}
        if not name and len(types) == 1 and not is_dynamo_compiling():  # such as `dim`, which every norm asks
            return Tensor.__torch_function__(func, (), args, kwargs)
        if name in norms.NAMES and args and isinstance(args[0], cls):
            return norms.call(name, func, offsets_of(args[0]), (plain(args[0]), *args[1:]), kwargs)
        # Another subclass has its own rules, and Dynamo traces all of torch only on plain tensors.
        if is_dynamo_compiling() or any(kind not in (cls, Tensor) for kind in types):
            operands = [_all_plain(each) for each in args]
            result = func(*operands, **{key: _all_plain(each) for key, each in kwargs.items()})
            output = _handed_on(name, result, args, kwargs)
            if (
                is_dynamo_compiling()
                and type(output) is cls
                and args
                and type(args[0]) is cls
                and result is operands[0]
            ):
                args[0]._offsets_in_graph = output._offsets_in_graph  # the operation was in place
            return output
        return _handed_on(name, Tensor.__torch_function__(func, (), args, kwargs), args, kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._as_stored())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_stored().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._as_stored(), memo)

    def __coerce_same_metadata_as_tangent__(self, *_: Any) -> Tensor:
        """How torch.compile's backward pass takes a gradient that was computed from an output."""
        return plain(self)

    def _as_stored(self) -> Tensor:
        if not self.is_leaf:
            return plain(self)
        data = plain(self).detach()
        data = nn.Parameter(data) if isinstance(self, nn.Parameter) else data
        return data.requires_grad_(self.requires_grad)


def _hook_in_graph(tensor: Any, hook: Callable[..., Any]) -> Any:
    """A hook on a plain alias would be lost for a graph's input, and under Dynamo 2.11 for any tensor."""
    if not tensor._made_in_graph:
        return _hook_after_a_break(tensor, hook)
    # As a second output of the graph, the source would make torch take both from before the hook.
    source, tensor._made_from = tensor._made_from, None
    return _hook_after_a_break(tensor, hook) if source is None else source.register_hook(hook)


@uncompiled
def _hook_after_a_break(tensor: Tensor, hook: Callable[..., Any]) -> Any:
    return tensor.register_hook(hook)


def _redeclared(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            return method(self, *args, **kwargs)
        if name == "register_hook" and (_LOSES_HOOKS or not self._made_in_graph):
            return _hook_in_graph(self, *args, **kwargs)
        return _handed_on(name, getattr(plain(self), name)(*args, **kwargs), (self, *args), kwargs)

    return call


# Dynamo takes the methods that a subclass inherits from Python, such as `split`, for properties.
for _name, _method in vars(Tensor).items():
    if inspect.isfunction(_method) and not _name.startswith("_"):
        setattr(AdderOutput, _name, _redeclared(_name, _method))


class _Guest:
    """The `__torch_function__` of one tensor of another subclass. Torch asks the tensor before its class.

    The class still handles every call, and does not see this attribute while it does.
    """

    def __init__(self, offsets: Offsets = ()) -> None:
        self.offsets = offsets

    def __call__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_of(func), kwargs or {}
        found = {id(each): each for each in _tensors((args, kwargs)) if _guest_of(each)}.values()
        kinds = [type(each) for each in found if _guest_of(each) is self]
        kind = kinds[0] if kinds else next(each for each in types if each is not Tensor)
        offsets = offsets_of(args[0]) if name in norms.NAMES and args else None
        guests = [vars(each).pop(_HANDLER, self) for each in found]
        try:
            with contextlib.nullcontext() if offsets is None else _OurNorms(offsets):
                result = kind.__torch_function__(func, types, args, kwargs)
        finally:
            for each, guest in zip(found, guests, strict=True):
                guest.move_into(each)
        return _handed_on(name, result, args, kwargs)

    def move_into(self, tensor: Tensor) -> None:
        # Other tensors, or a pickle, may share the old dictionary.
        tensor.__dict__ = {**vars(tensor), _HANDLER: self}

    def __reduce__(self) -> Any:
        """For a class that copies its attributes itself."""
        return _Guest, ()


_HANDLER = "__torch_function__"


def _guest_of(tensor: Any) -> _Guest | None:
    guest = getattr(tensor, _HANDLER, None)
    return guest if type(guest) is _Guest else None


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors(each)


class _OurNorms(TorchFunctionMode):
    """Takes over a norm once another subclass has handed it on to torch."""

    def __init__(self, offsets: Offsets) -> None:
        super().__init__()
        self._offsets = offsets

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_of(func), kwargs or {}
        if name == "group_norm" and args and _is_decomposing(args[0]):  # the program may get any layout
            return norms.on_a_copy(args[0], lambda input: func(input, *args[1:], **kwargs))
        if name in norms.NAMES and args and not _is_decomposing(args[0]):
            return norms.call(name, func, self._offsets, (args[0].as_subclass(Tensor), *args[1:]), kwargs)
        return func(*args, **kwargs)


def wrap(output: Tensor, weight: Tensor | None = None, centred: bool = False) -> Tensor:
    """A layer's new output as an `AdderOutput`."""
    if is_exporting():
        if not is_exporting_onnx():
            output = _wrap_in_graph(output, weight, centred)
        if is_dynamo_compiling():
            return output
    return _from_layer(output, weight, centred)


def _from_layer(output: Tensor, weight: Tensor | None, centred: bool) -> Tensor:
    following.settle()
    if weight is None or not output.requires_grad:
        return _adopted(output, ())
    return _adopted(output, (Term(weight, ABSENT if centred else WHOLE, weight.dim() == 2),))


def keyed(output: Tensor, key: Tensor) -> Tensor:
    """A layer's output, whose weight goes by this key. An exported program has no layer to measure it."""
    if isinstance(output, Tensor) and not is_exporting() and (offsets := offsets_of(output)):
        return _adopted(
            plain(output) if is_dynamo_compiling() else output,
            (Term(key, offsets[0].share, offsets[0].channels_last),),
        )
    return output


def offsets_of(tensor: Any) -> Offsets | None:
    """None unless the tensor comes from an adder layer."""
    if type(tensor) is AdderOutput:
        return tensor._offsets_in_graph if is_dynamo_compiling() else tensor._adder_offsets
    if type(tensor) is not Tensor and not is_dynamo_compiling() and (guest := _guest_of(tensor)):
        return guest.offsets
    return getattr(tensor, "_adder_offsets", None)


def plain(tensor: Any) -> Any:
    if type(tensor) is not AdderOutput:
        return tensor
    if not is_dynamo_compiling():
        return tensor.as_subclass(Tensor)
    if tensor._made_in_graph:  # Dynamo cannot trace the above, but takes this call's result for plain
        return Tensor.__torch_function__(Tensor.type_as, (), (tensor, tensor))
    return tensor._as_input


def for_our_norm(tensor: Tensor) -> Tensor:
    """Plain but with its offsets, since each question to the subclass costs as much as a small operator."""
    if type(tensor) is not AdderOutput or is_dynamo_compiling():
        return tensor
    alias: Any = tensor.as_subclass(Tensor)
    alias._adder_offsets = tensor._adder_offsets
    return alias


def _all_plain(value: Any) -> Any:
    return type(value)(map(plain, value)) if type(value) in (tuple, list) else plain(value)


def _adopted(tensor: Any, offsets: Offsets) -> Tensor:
    """Changes a plain tensor's class. Another subclass keeps its own."""
    offsets = offsets if offsets and tensor.requires_grad else ()  # for a step that may follow
    if type(tensor) is Tensor and not is_dynamo_compiling():
        # A view would make autograd copy for each later in-place operation.
        tensor.__class__, tensor._adder_offsets = AdderOutput, offsets  # type: ignore[attr-defined]
        _graph_inputs.clear()
        return tensor
    if type(tensor) is Tensor:
        source = tensor if _LOSES_HOOKS and tensor.requires_grad and torch.is_grad_enabled() else None
        output: Any = (tensor if source is None else tensor.type_as(tensor)).as_subclass(AdderOutput)
        output._made_in_graph, output._made_from, output._offsets_in_graph = True, source, offsets
        return output
    if _takes_a_guest(tensor):
        _Guest(offsets).move_into(tensor)
        return tensor
    _set_offsets(tensor, offsets)
    return tensor


def _takes_a_guest(tensor: Any) -> bool:
    """Not so a subclass that works below autograd, as fake tensors do. Only our norms read its offsets."""
    kind = type(tensor)
    if kind is AdderOutput or is_dynamo_compiling() or not issubclass(kind, Tensor):
        return False
    if kind.__torch_dispatch__ is Tensor.__torch_dispatch__:
        return has_torch_function((tensor,))
    return _is_decomposing(tensor)


def _is_decomposing(tensor: Tensor) -> bool:
    """Whether `run_decompositions` is tracing it, whose result has no operator to make the subclass."""
    return type(tensor).__name__ == "FunctionalTensor" and is_exporting()


def _handed_on(name: str, result: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if name not in RULES or (name in _CASTS and offsets_of(args[0]) is None):
        return result
    several = type(result) in (tuple, list)
    results = result if several else (result,)
    if not (results and _suits_a_norm(results[0])):
        return result
    carried = offset_rules.carried(offset_rules.Call(name, args, kwargs, results, offsets_of))
    if several:
        pairs = zip(results, carried, strict=True)
        return type(result)([_adopted(each, own) if _suits_a_norm(each) else each for each, own in pairs])
    return _adopted(result, carried[0])


def _suits_a_norm(result: Any) -> bool:
    if type(result) is AdderOutput:
        return True
    return (
        (type(result) is Tensor or _takes_a_guest(result)) and result.dim() > 1 and result.is_floating_point()
    )


def _wrap_at_run_time(output: Tensor, weight: Tensor | None, centred: bool) -> Tensor:
    return _from_layer(output.view_as(output), weight, centred)


# An exported program records only operators, so one of them makes the subclass as the program runs.
_wrap_in_graph: Callable[..., Tensor] = define(
    "adder_output(Tensor(a) output, Tensor? weight, bool centred) -> Tensor(a)", _wrap_at_run_time
)
