"""An adder layer's output is a tensor subclass, so that the next norm knows what it gets, whatever its class.

The subclass sends torch's norms to norms.py. It survives the operations that commonly stand between a layer
and its norm. All others, the norms among them, give plain tensors.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from adderops.ops import norms
from adderops.ops.dispatch import is_exporting, is_exporting_onnx
from adderops.ops.running_statistics import Offsets

# Operations go by name, which a function, a method, its in-place form and its aten operator share.
# These hand each channel's offset on.
_PRESERVING = """
    alias clone contiguous cpu cuda detach double float to type type_as
    flatten movedim permute reshape reshape_as squeeze transpose unflatten unsqueeze view view_as
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool1d adaptive_max_pool2d amax mean
    avg_pool1d avg_pool2d max_pool1d max_pool2d dropout dropout1d dropout2d feature_dropout
    interpolate upsample_bilinear2d upsample_nearest2d pad add iadd radd cat concat concatenate
"""
# These scale it, or move it to other channels.
_ALTERING = """
    abs div idiv imul isub itruediv mul neg rmul sub sum truediv
    chunk getitem index_select narrow pixel_shuffle pixel_unshuffle select slice split split_with_sizes stack
    elu gelu hardswish hardtanh leaky_relu mish prelu relu relu6 silu
"""
_KEEPS_OFFSETS = dict.fromkeys(_PRESERVING.split(), True) | dict.fromkeys(_ALTERING.split(), False)
# These take only a dtype or a shape from their second tensor.
_CASTS = "to", "type_as", "reshape_as", "view_as"


def _spellings(name: str) -> Iterator[Any]:
    for spelling in (name, f"{name}_", f"__{name}__"):
        yield from (getattr(owner, spelling) for owner in (torch, F, Tensor) if hasattr(owner, spelling))
        if not spelling.startswith("_") and (packet := getattr(torch.ops.aten, spelling, None)):
            yield from (getattr(packet, overload) for overload in packet.overloads())


_NAMES = {
    each: name for name in (*_KEEPS_OFFSETS, *norms.NAMES) for each in _spellings(name) if callable(each)
}


# Guards tell a graph's inputs apart by address, so these must outlive them. They go with the next output.
_graph_inputs: dict[int, Tensor] = {}


def _graph_input(tensor: Tensor) -> Tensor:
    alias = _graph_inputs[id(tensor)] = tensor.as_subclass(Tensor)
    return alias


def _set_offsets(tensor: Any, offsets: Offsets) -> None:
    tensor._adder_offsets = offsets
    if not is_dynamo_compiling():
        _graph_inputs.clear()


class _AtGraphBoundary:
    """An attribute that only Dynamo uses. Inside a graph it is what was last assigned. Dynamo reads it from
    a graph's real inputs and writes it to the real outputs, where it would trace a property instead."""

    def __init__(
        self, read: Callable[[Any], Any], write: Callable[[Any, Any], None] = lambda *_: None
    ) -> None:
        self._read, self._write = read, write

    def __get__(self, tensor: Any, _: Any = None) -> Any:
        return self if tensor is None else self._read(tensor)

    def __set__(self, tensor: Any, value: Any) -> None:
        self._write(tensor, value)


class AdderOutput(Tensor):
    """Prints, copies and pickles as a plain tensor."""

    _adder_offsets = Offsets()
    _made_in_graph = _AtGraphBoundary(lambda _: False)
    # A graph takes this in the subclass's place, on which torch's check of a first call would raise.
    _as_input = _AtGraphBoundary(_graph_input)
    # Only the latest layer's enters a graph. A residual stream's grow, and would recompile every block.
    _offsets_in_graph = _AtGraphBoundary(
        lambda self: Offsets(self._adder_offsets.weights[-1:], self._adder_offsets.starts[-1:]),
        _set_offsets,
    )

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _NAMES.get(func, ""), kwargs or {}
        if name in norms.NAMES and args and isinstance(args[0], cls):
            return norms.call(name, func, offsets_of(args[0]), (plain(args[0]), *args[1:]), kwargs)
        # Another subclass has its own rules, and Dynamo traces all of torch only on plain tensors.
        if is_dynamo_compiling() or any(kind not in (cls, Tensor) for kind in types):
            result = func(*map(_all_plain, args), **{key: _all_plain(each) for key, each in kwargs.items()})
        else:
            result = Tensor.__torch_function__(func, (), args, kwargs)
        return _handed_on(name, result, args, kwargs)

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


def _redeclared(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    def call(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            return method(self, *args, **kwargs)
        return _handed_on(name, getattr(plain(self), name)(*args, **kwargs), (self, *args), kwargs)

    return call


# Dynamo takes the methods that a subclass inherits from Python, such as `split`, for properties.
for _name, _method in vars(Tensor).items():
    if inspect.isfunction(_method) and not _name.startswith("_"):
        setattr(AdderOutput, _name, _redeclared(_name, _method))


def wrap(output: Tensor, weights: Sequence[Tensor] = ()) -> Tensor:
    """A layer's new output as an `AdderOutput`. `weights` holds the layer's weight if its form is raw."""
    if is_exporting():
        if not is_exporting_onnx():
            output = _wrap_in_graph(output, weights)
        if is_dynamo_compiling():
            return output
    return _adopted(output, Offsets.of(weights))


def offsets_of(tensor: Tensor) -> Offsets | None:
    """None unless the tensor comes from an adder layer."""
    if is_dynamo_compiling() and type(tensor) is AdderOutput:
        return tensor._offsets_in_graph
    return getattr(tensor, "_adder_offsets", None)


def plain(tensor: Any) -> Any:
    if type(tensor) is not AdderOutput:
        return tensor
    if not is_dynamo_compiling():
        return tensor.as_subclass(Tensor)
    if tensor._made_in_graph:  # Dynamo cannot trace the above, but takes this call's result for plain
        return Tensor.__torch_function__(Tensor.type_as, (), (tensor, tensor))
    return tensor._as_input


def _all_plain(value: Any) -> Any:
    return type(value)(map(plain, value)) if type(value) in (tuple, list) else plain(value)


def _adopted(tensor: Any, offsets: Offsets) -> Tensor:
    """Changes a plain tensor's class. Another subclass keeps its own, and only our norms read its offsets."""
    offsets = offsets if offsets.weights and tensor.requires_grad else Offsets()  # for a step that may follow
    if type(tensor) is Tensor and is_dynamo_compiling():
        tensor = tensor.as_subclass(AdderOutput)
        tensor._made_in_graph, tensor._offsets_in_graph = True, offsets
        return tensor
    if type(tensor) is Tensor:  # a view would make autograd copy for each later in-place operation
        tensor.__class__ = AdderOutput
    _set_offsets(tensor, offsets)
    return tensor


def _handed_on(name: str, result: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if name not in _KEEPS_OFFSETS or (name in _CASTS and not isinstance(args[0], AdderOutput)):
        return result
    offsets = _carried(name, args, kwargs) if _KEEPS_OFFSETS[name] else Offsets()
    if type(result) in (tuple, list):
        return type(result)([_passed_on(each, offsets) for each in result])
    return _passed_on(result, offsets)


def _passed_on(result: Any, offsets: Offsets) -> Any:
    suits_a_norm = type(result) is Tensor and result.dim() > 1 and result.is_floating_point()
    return _adopted(result, offsets) if suits_a_norm or type(result) is AdderOutput else result


def _carried(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Offsets:
    """The offsets of the result of an operation that hands them on."""
    joins = name in ("cat", "concat", "concatenate")
    if not args or "alpha" in kwargs or (joins and (args[1] if len(args) > 1 else kwargs.get("dim")) != 1):
        return Offsets()
    weights: tuple[Tensor, ...] = ()
    starts: tuple[int, ...] = ()
    start = 0
    for operand in args[0] if joins else args[: 2 if name.endswith("add") else 1]:
        if isinstance(operand, AdderOutput) and (own := offsets_of(operand)):
            weights, starts = weights + own.weights, starts + tuple([start + each for each in own.starts])
        if joins and operand.dim() > 1:
            start += operand.shape[1]
    return Offsets(weights, starts)


def _wrap_at_run_time(output: Tensor, weights: Sequence[Tensor]) -> Tensor:
    return _adopted(output.view_as(output), Offsets.of(weights))


# An exported program records only operators, so one of them makes the subclass as the program runs.
_library = torch.library.Library("adderops", "FRAGMENT")
_library.define("adder_output(Tensor(a) output, Tensor[] weights) -> Tensor(a)")
_library.impl("adder_output", _wrap_at_run_time, "CompositeImplicitAutograd")
_wrap_in_graph: Callable[..., Tensor] = torch.ops.adderops.adder_output.default
