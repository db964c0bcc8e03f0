"""An operator's registration with torch, and a way around the dispatcher for calls that do not need it.

A Python operator costs several tiny convolutions in the dispatcher. Where that would add nothing but
autograd, `Operator.__call__` goes straight to the same implementation and the same backward.

The autograd kernel is our own. `torch.library.register_autograd` would refuse `torch.func.grad` and silently
drop forward-mode tangents; this one works a level at a time, as those of torch's own operators do.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import _C, Tensor
from torch._C import (
    _dispatch_keys,
    _dispatch_tls_local_include_set,
    _has_torch_function,
    _is_torch_function_mode_enabled,
    _len_torch_dispatch_stack,
)
from torch._C._autograd import _profiler_enabled
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import Function, _SingleLevelFunction
from torch.compiler import is_dynamo_compiling
from torch.utils.flop_counter import register_flop_formula

_library = torch.library.Library("adderops", "FRAGMENT")

_PLAIN_KEYS = (
    "CPU",
    "CUDA",
    "AutogradCPU",
    "AutocastCPU",
    "AutocastCUDA",
    "ADInplaceOrView",
    "BackendSelect",
)
_OTHER_KEYS = ~functools.reduce(
    _C.DispatchKeySet.__or__, (_C.DispatchKeySet(getattr(_C.DispatchKey, name)) for name in _PLAIN_KEYS)
).raw_repr()

# Asking the autograd engine can cost an exception, which takes as long as a gradient of this many elements.
_WORTH_ASKING = 1024


def is_watched() -> bool:
    """Whether something must see every call, which a comparison of tensors would not reveal."""
    return (
        is_dynamo_compiling()
        or _is_torch_function_mode_enabled()
        # Guards overlook the key of some modes, such as selective checkpointing's and FakeTensorMode.
        or _len_torch_dispatch_stack() > 0
        or forward_ad._current_level >= 0
        or _profiler_enabled()
    )


def is_plain(tensors: Sequence[Tensor | None]) -> bool:
    """Whether these are ordinary tensors, and no mode, transform, tracer or profiler is watching."""
    if is_watched() or _has_torch_function(tensors):
        return False
    keys = _dispatch_tls_local_include_set().raw_repr()
    for tensor in tensors:
        if tensor is not None:
            keys |= _dispatch_keys(tensor).raw_repr()
    return not keys & _OTHER_KEYS


class Operator:
    """`torch.ops.adderops.<name>`, whose arguments are tensors and then options, with one tensor as result.

    Every rule takes the tensors and the options as two tuples.

    Args:
        compute: `(tracing, tensors, options)` checks the arguments and allocates the result, and fills it
            unless it is tracing.
        backward: `(grad, saved, options, needs)` gives one gradient or None for each tensor.
        saved: how many leading tensors `backward` takes.
        tangent: `(tensors, tangents, options)` gives the result's tangent. A missing tangent is None.
        vmap: `(size, dims, tensors, options)` gives the batched result, with the batch first.
        flops: `(shapes, result_shape)` counts operations for `FlopCounterMode`.
        portable: `(tensors, options)` computes the result with torch's own operators, for ONNX.
    """

    def __init__(
        self,
        schema: str,
        *,
        compute: Callable[..., Tensor],
        backward: Callable[..., tuple[Tensor | None, ...]],
        saved: int,
        tangent: Callable[..., Tensor],
        vmap: Callable[..., Tensor],
        flops: Callable[..., int],
        portable: Callable[..., Tensor] | None = None,
    ) -> None:
        name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        packet = getattr(torch.ops.adderops, name)
        self.overload = overload = packet.default
        self._compute, self.backward, self._tangent, self._portable = compute, backward, tangent, portable
        self._count = count = sum("Tensor" in str(argument.type) for argument in overload._schema.arguments)

        def batched(info: Any, dims: Sequence[int | None], *args: Any) -> tuple[Tensor, int]:
            return vmap(info.batch_size, dims[:count], *self._split(args)), 0

        def counted(*args: Any, out_shape: Sequence[int]) -> int:
            return flops(args[:count], out_shape)

        def record(ctx: Any, call: tuple[Any, ...], *tensors: Tensor | None) -> Tensor:
            run, ctx.rule, ctx.options = call
            ctx.save_for_backward(*tensors[:saved])
            return run(False, tensors, ctx.options)

        def differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
            tensors = ctx.saved_tensors
            return None, *ctx.rule(grad, tensors, ctx.options, _needs(ctx, tensors))

        title = name.title().replace("_", "")
        methods = {"forward": staticmethod(record), "backward": staticmethod(differentiate)}
        # `record((compute, backward, options), *tensors)` is a Function's `apply`, less the Python wrapper
        # that serves torch.func and costs as much as a tiny convolution.
        function: Any = type(title, (Function,), methods)
        self.record: Callable[..., Tensor] = super(Function, function).apply  # type: ignore[misc]
        self._function_of_one_level: Any = type(title, (_SingleLevelFunction,), methods)

        _library.impl(overload, functools.partial(self._kernel, False), "CompositeExplicitAutograd")
        _library.impl(overload, self._autograd_kernel, "Autograd", with_keyset=True)
        torch.library.register_fake(overload, functools.partial(self._kernel, True), lib=_library)
        torch.library.register_vmap(overload, batched, lib=_library)
        register_flop_formula(packet)(counted)

    def __call__(self, tensors: tuple[Tensor | None, ...], options: tuple[Any, ...]) -> Tensor:
        if not is_plain(tensors):
            # TorchScript's tracer records an operator before its autograd kernel runs.
            if not is_dynamo_compiling() and self._portable and _C._is_tracing() and is_exporting_onnx():
                return self._portable(tensors, options)
            return self.overload(*tensors, *options)
        if _C.is_grad_enabled() and _C._any_requires_grad(*tensors):
            return self.record((self._compute, self.backward, options), *tensors)
        return self._compute(False, tensors, options)

    def _split(self, args: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The tensors and the options, whose lists become tuples so that they can be hashed."""
        options = [tuple(each) if isinstance(each, list) else each for each in args[self._count :]]
        return args[: self._count], tuple(options)

    def _kernel(self, tracing: bool, *args: Any) -> Tensor:
        tensors, options = self._split(args)
        for tensor in tensors:
            if tensor is not None and tensor.layout != torch.strided:
                raise RuntimeError(f"adderops takes dense tensors, got one with layout {tensor.layout}")
        return self._compute(tracing, tensors, options)

    def _autograd_kernel(self, keyset: Any, *args: Any) -> Tensor:
        tensors, options = self._split(args)
        recorded, dual = (
            _C.is_grad_enabled() and _C._any_requires_grad(*tensors),
            forward_ad._current_level >= 0,
        )
        if not (recorded or dual or keyset.raw_repr() & _OTHER_KEYS):
            # Compiled graphs come this way, and a second trip through the dispatcher would double their cost.
            return self._compute(False, tensors, options)
        if self._portable and is_exporting_onnx():
            return self._portable(tensors, options)
        transformed = _C._are_functorch_transforms_active()
        if transformed or dual:
            # Torch has one level of dual tensors; nested transforms come here once each.
            duals = [
                (None, None) if each is None else forward_ad.unpack_dual(each, level=0) for each in tensors
            ]
            primals, tangents = zip(*duals, strict=True)
            if any(each is not None for each in tangents):
                result = self.overload(*primals, *options)
                return forward_ad.make_dual(result, self._tangent(primals, tangents, options), level=0)

        def below_autograd(*_: Any) -> Tensor:
            with _C._AutoDispatchBelowAutograd():
                return self.overload.redispatch(keyset & _C._after_autograd_keyset, *args)

        if not recorded:
            return below_autograd()
        if not transformed:
            return self.record((below_autograd, self.backward, options), *tensors)

        def at_outer_levels(*_: Any) -> Tensor:
            # A Function switches differentiation off inside, but enclosing transforms still need it.
            with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
                return below_autograd()

        with enable_single_level_autograd_function():
            return self._function_of_one_level.apply((at_outer_levels, self.backward, options), *tensors)


def operators_allowed() -> bool:
    """False under the transforms and exporters that need torch's own operators."""
    return not (
        _C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.jit.is_tracing()
        or (torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export())
    )


def is_exporting() -> bool:
    """Torch's own answer is also true under torch.compile 2.11."""
    return torch.compiler.is_exporting() and torch.compiler._is_exporting_flag


def is_exporting_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def _needs(ctx: Any, saved: Sequence[Tensor | None]) -> Sequence[bool]:
    """Which gradients this backward pass will use: `autograd.grad` may ask for fewer than require one."""
    needs, count = ctx.needs_input_grad[1:], len(saved)
    if (
        is_dynamo_compiling()
        or torch.autograd._is_checkpoint_valid()  # torch's name for a pass that runs the whole graph
        or sum(needs[:count]) < 2
        or not is_plain(saved)
        or sum(each.numel() for each in saved if each is not None) < _WORTH_ASKING
    ):
        return needs
    edges = iter(ctx.next_functions)  # one for each tensor, and none for an absent one
    nodes = [None if each is None else next(edges)[0] for each in saved]
    return *[node is not None and _will_run(node) for node in nodes], *needs[count:]


def _will_run(node: Any) -> bool:
    try:
        return _C._will_engine_execute_node(node)
    except RuntimeError:  # its answer for a leaf that was asked for
        return True
