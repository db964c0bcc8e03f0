"""How an operator is registered with torch, and how it is called.

A plain call goes straight to the operator's implementation, since the dispatcher would convert each option
twice and add nothing. All other calls take the dispatcher to the same implementation and the same rules.

The autograd kernel is our own. `torch.library.register_autograd` would refuse `torch.func.grad` and silently
drop forward-mode tangents. This one serves one transform at a time, as those of torch's own operators do.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils.flop_counter import register_flop_formula

from adderops import torch_private
from adderops.ops.dispatch import is_exporting_onnx, is_plain, library
from adderops.ops.prepared import Implementation, PreparedCall, Tensors, prepare

Gradients = Sequence[Any]  # with None for one that is not needed
Run = Callable[[Tensors], Tensors]  # from the operands to the results


def define(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any] | None = None,
    tags: Sequence[torch.Tag] = (),
) -> Any:
    """Registers `torch.ops.adderops.<name>` and returns it. Without `fake`, tracers run the kernel."""
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags) if fake else tags)
    overload = getattr(torch.ops.adderops, name).default
    library.impl(overload, kernel, "CompositeExplicitAutograd" if fake else "CompositeImplicitAutograd")
    if fake:
        torch.library.register_fake(overload, fake, lib=library)
    return overload


def needs_grad(tensors: Tensors) -> bool:
    if torch.is_grad_enabled():
        for each in tensors:  # a generator would take three times as long
            if each is not None and each.requires_grad:
                return True
    return False


def _no_derivative(*_: Any) -> NoReturn:
    raise RuntimeError("this operator of adderops has no derivative")


class Operator:
    """An operator with kernels and derivatives. `operator(tensors, options)` calls it.

    It returns a tensor or, if its schema says so, a tuple in which only the first is differentiable. A result
    that a call lacks is None, or an empty tensor if the call took the dispatcher, which cannot return None.

    Args:
        schema: what `torch.ops` and exported programs see.
        implementation: its `options` name the schema's arguments that are not tensors.
        save: `(tensors, results, options)` gives the tensors that `backward` takes. By default, the operands.
        backward: `(grad, saved, options, needs)` gives a gradient or None for each tensor.
        tangent: `(tensors, tangents, options)` gives the result's tangent. A missing tangent is None.
        vmap: `(size, dims, tensors, options)` gives the batched result, with the batch first.
        flops: `(shapes, result_shape)` counts operations for `FlopCounterMode`.
        portable: `(tensors, options)` is the operator in torch's own. It serves ONNX, and stands in for
            `tangent` and `vmap` where those are not given.
    """

    def __init__(
        self,
        schema: str,
        implementation: Implementation,
        *,
        save: Callable[..., Tensors] = lambda tensors, *_: tensors,
        backward: Callable[..., Gradients] = _no_derivative,
        tangent: Callable[..., Tensor] | None = None,
        vmap: Callable[..., Any] | None = None,
        flops: Callable[..., int] | None = None,
        portable: Callable[..., Any] | None = None,
    ) -> None:
        signature, returns = schema.split(" -> ")
        self.name, _, parameters = signature.removesuffix(")").partition("(")
        declared = [each.split() for each in parameters.split(",")]
        names = [name for _, name in declared]
        self._tensor_places = [place for place, (kind, _) in enumerate(declared) if kind.startswith("Tensor")]
        self._option_places = [names.index(name) for name in implementation.options._fields]
        places = self._tensor_places + self._option_places
        self._schema_order = tuple(places.index(place) for place in range(len(declared)))
        self._returns_tuple = returns != "Tensor"
        self.implementation = implementation
        self._tangent = tangent
        self._vmap: Any = vmap
        self._portable: Any = portable
        self._function = _function("".join(map(str.capitalize, self.name.split("_"))), save, backward)

        self.overload = define(schema, self._kernel, self._fake_kernel)
        library.impl(self.overload, self._autograd_kernel, "Autograd", with_keyset=True)
        if vmap:
            torch.library.register_vmap(self.overload, self._vmap_kernel, lib=library)
        elif portable:
            library.impl(self.overload, self._decomposed, "FuncTorchBatchedDecomposition")
        if flops:
            register = register_flop_formula(self.overload.overloadpacket)
            register(lambda *arguments, out_shape: flops(self._split(arguments)[0], out_shape))

    def __call__(self, tensors: Tensors, options: Any) -> Any:
        """The options may also be a plain tuple."""
        if is_plain(tensors):
            return self.run_prepared(prepare(self.implementation, tensors, options), tensors)
        # TorchScript's tracer records an operator before its autograd kernel runs.
        if not is_dynamo_compiling() and self._portable and torch.jit.is_tracing() and is_exporting_onnx():
            return self._portable(tensors, self.implementation.options(*options))
        return self._dispatch(tensors, options)

    def run(self, tensors: Tensors, options: Any) -> Any:
        """A call that is known to be plain."""
        return self.run_prepared(prepare(self.implementation, tensors, options), tensors)

    def run_prepared(self, call: PreparedCall, tensors: Tensors, **launch_options: Any) -> Any:
        if needs_grad(tensors):
            run = functools.partial(call.run, **launch_options) if launch_options else call.run
            return self._record(self._function.apply, run, tensors, call.options)
        results = call.run(tensors, **launch_options)
        return results if self._returns_tuple else results[0]

    def _record(self, apply: Callable[..., Tensor], run: Run, tensors: Tensors, options: Any) -> Any:
        others: list[Tensor | None] = []
        output = apply((run, options, others), *tensors)
        return (output, *others) if self._returns_tuple else output

    def _dispatch(self, tensors: Tensors, options: Any) -> Any:
        values = *tensors, *options
        return self.overload(*[values[index] for index in self._schema_order])

    def _split(self, arguments: Sequence[Any]) -> tuple[Tensors, Any]:
        """The tensors and the options, whose lists become tuples so that they can be hashed."""
        values = [tuple(each) if isinstance(each, list) else each for each in arguments]
        options = self.implementation.options(*[values[place] for place in self._option_places])
        return [arguments[place] for place in self._tensor_places], options

    def _for_dispatcher(self, results: Any) -> Any:
        if isinstance(results, Tensor):
            return results
        if not self._returns_tuple:
            return results[0]
        dtype = torch.promote_types(results[0].dtype, torch.float32)
        return tuple(results[0].new_empty(0, dtype=dtype) if each is None else each for each in results)

    def _kernel(self, *arguments: Any) -> Any:
        tensors, options = self._split(arguments)
        _check_strided(tensors)
        return self._for_dispatcher(prepare(self.implementation, tensors, options).run(tensors))

    def _fake_kernel(self, *arguments: Any) -> Any:
        tensors, options = self._split(arguments)
        _check_strided(tensors)
        return self._for_dispatcher(self.implementation.allocate(tensors, options))

    def _vmap_kernel(self, info: Any, dims: Sequence[int | None], *arguments: Any) -> tuple[Tensor, int]:
        dims = [dims[place] for place in self._tensor_places]
        return self._vmap(info.batch_size, dims, *self._split(arguments)), 0

    def _decomposed(self, *arguments: Any) -> Any:
        return self._for_dispatcher(self._portable(*self._split(arguments)))

    def _autograd_kernel(self, keyset: Any, *arguments: Any) -> Any:
        tensors, options = self._split(arguments)
        if is_plain(tensors):  # as in a compiled graph
            return self._for_dispatcher(self.run(tensors, options))
        if self._portable and is_exporting_onnx():
            return self._decomposed(*arguments)
        transformed = torch_private.is_transforming()
        if transformed or torch_private.is_in_dual_level():
            if self._portable and not self._tangent:
                return self._decomposed(*arguments)
            # Torch has one level of dual tensors; nested transforms come here once each.
            duals = [
                (None, None) if each is None else forward_ad.unpack_dual(each, level=0) for each in tensors
            ]
            primals, tangents = zip(*duals, strict=True)
            if any(each is not None for each in tangents):
                result = self._dispatch(primals, options)
                tangent = (self._tangent or _no_derivative)(primals, tangents, options)
                return forward_ad.make_dual(result, tangent, level=0)

        def redispatch(_: Tensors) -> Tensors:
            results = torch_private.below_autograd(self.overload, keyset, arguments)
            return results if self._returns_tuple else (results,)

        if not needs_grad(tensors):
            return self._for_dispatcher(redispatch(tensors))
        apply = self._single_level_apply if transformed else self._function.apply
        return self._record(apply, redispatch, tensors, options)

    @functools.cached_property
    def _single_level_apply(self) -> Callable[..., Any]:
        return torch_private.single_level_apply(self._function)


def _function(name: str, save: Callable[..., Tensors], rule: Callable[..., Gradients]) -> Any:
    """The autograd Function. Autograd spends time on each argument and result, so it sees only the tensors
    and the first result. The other results are appended to a list."""

    def forward(ctx: Any, call: tuple[Run, Any, list[Any]], *tensors: Tensor | None) -> Tensor:
        run, ctx.options, others = call
        results = run(tensors)
        others += results[1:]
        ctx.save_for_backward(*save(tensors, results, ctx.options))
        return results[0]

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *rule(grad, ctx.saved_tensors, ctx.options, ctx.needs_input_grad[1:])

    return type(name, (Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)})


def _check_strided(tensors: Tensors) -> None:
    for tensor in tensors:
        if tensor is not None and tensor.layout != torch.strided:
            raise RuntimeError(f"adderops takes dense tensors, got one with layout {tensor.layout}")
