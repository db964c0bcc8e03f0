"""The operations that an adder layer's output survives, and what each does to its offsets.

They go by name, which a function, a method, its in-place form and its aten operator share.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from adderops.ops.norm.offsets import Offsets, Term, erased, placed, scaled, sliced, summed


class Call(NamedTuple):
    name: str
    args: Sequence[Any]
    kwargs: dict[str, Any]
    results: Sequence[Tensor]
    offsets_of: Callable[[Any], Offsets | None]

    def argument(self, index: int, name: str, default: Any = None) -> Any:
        return self.args[index] if index < len(self.args) else self.kwargs.get(name, default)

    def offsets(self, value: Any) -> Offsets:
        return (self.offsets_of(value) or ()) if isinstance(value, Tensor) else ()


def carried(call: Call) -> Sequence[Offsets]:
    """The offsets of each result."""
    first = call.argument(0, "input", call.kwargs.get("tensors"))
    rule = RULES[call.name]
    if rule is _pieces:
        return _pieces(call, first)
    return [rule(call, first)] * len(call.results)


def _channel_dim(tensor: Tensor, offsets: Offsets) -> int:
    return tensor.dim() - 1 if offsets[0].channels_last else 1


def _kept(call: Call, input: Any) -> Offsets:
    return call.offsets(input)


def _lost(call: Call, input: Any) -> Offsets:
    operands = input if isinstance(input, (tuple, list)) else call.args
    return erased(tuple([term for each in operands for term in call.offsets(each)]))


def _reordered(call: Call, input: Any) -> Offsets:
    offsets = call.offsets(input)
    dims = call.argument(2, "dims") if call.name == "roll" else call.kwargs.get("dims", call.args[1:])
    dims = dims[0] if isinstance(dims, tuple) and len(dims) == 1 else dims
    dims = (dims,) if isinstance(dims, int) else dims
    if offsets and dims and _channel_dim(input, offsets) not in [each % input.dim() for each in dims]:
        return offsets
    return erased(offsets)


def _transposed(call: Call, input: Any) -> Offsets:
    offsets, result = call.offsets(input), call.results[0]
    if not offsets or input.dim() < 2:
        return offsets
    dim = _channel_dim(input, offsets)
    last = bool(result.shape[-1] == input.shape[dim] and result.stride()[-1] == input.stride()[dim])
    return tuple([Term(source, share, last) for source, share, _ in offsets])


def _times(call: Call, offsets: Offsets, factor: Any, divides: bool = False) -> Offsets:
    """A factor that varies within a channel turns the offset into spread, against which a step is small."""
    if not offsets:
        return offsets
    if isinstance(factor, int | float) and factor != 0:
        return offsets if factor == 1 else scaled(offsets, 1 / factor if divides else factor)
    if isinstance(factor, Tensor) and call.offsets_of(factor) is None:
        result = call.results[0]
        dim = _channel_dim(result, offsets) - result.dim()
        if factor.numel() == (factor.shape[dim] if -dim <= factor.dim() else 1):
            vector = factor.detach().flatten()
            return scaled(offsets, 1 / vector if divides else vector)
    return erased(offsets)


def _sum(call: Call, input: Any) -> Offsets:
    first, second = call.offsets(input), call.offsets(call.argument(1, "other"))
    if call.name == "rsub":
        first, second = second, first
    alpha = call.argument(2, "alpha", 1)
    return summed(first + _times(call, second, -alpha if call.name.endswith("sub") else alpha))


def _product(call: Call, input: Any) -> Offsets:
    other = call.argument(1, "other")
    offsets = call.offsets(input)
    return _times(call, offsets, other) if offsets else _times(call, call.offsets(other), input)


def _quotient(call: Call, input: Any) -> Offsets:
    return _times(call, call.offsets(input), call.argument(1, "other"), divides=True)


def _total(call: Call, input: Any) -> Offsets:
    offsets, result = call.offsets(input), call.results[0]
    if not offsets or not result.numel():
        return offsets
    dims = call.argument(1, "dim")
    count = 1
    for dim in (dims,) if isinstance(dims, int) else dims or ():
        count *= int(input.shape[dim])
    return scaled(offsets, count)


def _negated(call: Call, input: Any) -> Offsets:
    return scaled(call.offsets(input), -1)


def _bent(call: Call, input: Any) -> Offsets:
    """These are linear or flat far from zero, and a raw output lies on the side opposite to its factor."""
    offsets = call.offsets(input)
    positive = [term.share.factor < 0 for term in offsets]
    if all(positive):
        return offsets
    if any(positive) or call.name not in ("abs", "leaky_relu", "prelu"):
        return erased(offsets)
    if call.name == "prelu":
        return scaled(offsets, call.argument(1, "weight").detach().flatten())
    return scaled(offsets, -1 if call.name == "abs" else call.argument(1, "negative_slope", 0.01))


def _joined(call: Call, inputs: Any) -> Offsets:
    result, start = call.results[0], 0
    joined: Offsets = ()
    dim = call.argument(1, "dim", call.kwargs.get("axis", 0)) % result.dim()
    total = result.shape[dim]
    for input in inputs:
        size = input.shape[dim] if input.dim() > 1 else 0
        if size and (offsets := call.offsets(input)):
            if dim == _channel_dim(result, offsets):
                joined += placed(offsets, (int(start) / int(total), int(start + size) / int(total)))
            else:  # exact if the parts are equal or from one layer, and needs no guard on the batch's size
                joined += scaled(offsets, 1 / len(inputs))
        start += size
    return summed(joined)


def _pieces(call: Call, input: Any) -> Any:
    offsets = call.offsets(input)
    if not offsets or call.argument(2, "dim", 0) % input.dim() != _channel_dim(input, offsets):
        return [offsets] * len(call.results)
    dim, pieces, start = _channel_dim(input, offsets), [], 0
    for result in call.results:
        pieces.append(_from_channel(offsets, input, start, result.shape[dim]))
        start += result.shape[dim]
    return pieces


def _from_channel(offsets: Offsets, input: Tensor, start: int, count: int) -> Offsets:
    total = int(input.shape[_channel_dim(input, offsets)])
    start = int(start) + total if start < 0 else int(start)
    return offsets if count == total else sliced(offsets, (start / total, (start + int(count)) / total))


def _indexed(call: Call, input: Any) -> Offsets:
    """Follows an index that takes a run of channels, and leaves them in their dimension."""
    offsets, result = call.offsets(input), call.results[0]
    if not offsets or result.dim() < 2:
        return erased(offsets)
    dim = _channel_dim(input, offsets)
    if call.name == "getitem":
        index = call.args[1] if isinstance(call.args[1], tuple) else (call.args[1],)
    else:
        along = call.argument(1, "dim", 0) % input.dim()
        own = call.argument(2, "index" if call.name.endswith("select") else "start")
        if not call.name.endswith("select"):
            own = slice(own, None, call.argument(4, "step", 1))
        index = (slice(None),) * along + (own,)
    rest = (slice(None),) * (
        input.dim() - len([each for each in index if each is not None and each is not ...])
    )
    full: tuple[Any, ...] = ()
    for each in (*index, ...):
        full, rest = (full + rest, ()) if each is ... else ((*full, each), rest)
    if dim == 1 and result.dim() != input.dim() and not isinstance(full[0], slice):
        return erased(offsets)
    own = [each for each in full if each is not None][dim]
    if not isinstance(own, slice) or own.step not in (None, 1) or isinstance(own.start, Tensor):
        return erased(offsets)
    return _from_channel(offsets, input, own.start or 0, result.shape[_channel_dim(result, offsets)])


_NAMES: dict[Callable[[Call, Any], Any], str] = {
    _kept: """
        alias bfloat16 clone contiguous cpu cuda detach double expand expand_as float half to type type_as
        flatten reshape reshape_as squeeze unflatten unsqueeze view view_as pixel_shuffle pixel_unshuffle
        adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool1d adaptive_max_pool2d amax mean
        avg_pool1d avg_pool2d max_pool1d max_pool2d dropout dropout1d dropout2d feature_dropout
        interpolate upsample_bilinear2d upsample_nearest2d pad
        adaptive_avg_pool3d adaptive_max_pool3d avg_pool3d max_pool3d dropout3d
        max_pool1d_with_indices max_pool2d_with_indices grid_sample
    """,
    _transposed: "moveaxis movedim permute swapaxes swapdims t transpose",
    _sum: "add iadd radd isub rsub sub",
    _product: "imul mul rmul",
    _quotient: "div idiv itruediv truediv",
    _total: "sum",
    _negated: "neg",
    _bent: "abs elu gelu hardswish leaky_relu mish prelu relu silu",
    _joined: "cat concat concatenate",
    _pieces: "chunk split split_with_sizes",
    _indexed: "getitem index_select narrow select slice",
    _reordered: "flip roll",
    _lost: """
        channel_shuffle clamp clamp_max clamp_min clip gather hardtanh lerp masked_fill max_unpool2d maximum
        minimum relu6 repeat repeat_interleave stack tile unbind where
    """,
}
RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}
