"""The `forward` of each container in a fused model, which runs the container's own code through plans.

Our containers and Sequential are traced once, and watched for changes. Any other code is captured by Dynamo,
whose guards do the watching. A call that plans cannot serve runs the container's code as it is.
"""

import inspect
import itertools
import sys
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from adderops import torch_private
from adderops.inference import tracing
from adderops.inference.dynamo import Captured
from adderops.inference.program import Plans, Program
from adderops.inference.watch import HookWatch, ModuleWatch
from adderops.ops import capture
from adderops.ops.dispatch import is_plain
from adderops.ops.norm import adder_output


class Traced:
    """Runs a known module through plans."""

    def __init__(self, module: nn.Module, inputs: int) -> None:
        graph, modules, sealed = tracing.trace(module, inputs)
        self._program, self._plans = Program(graph), Plans(sealed)
        self.holds = ModuleWatch(modules).holds

    def __call__(self, *args: Tensor) -> Any:
        return self._program.run(args, self._plans)


class PlannedForward(tracing.OwnForward):
    def __init__(self, module: nn.Module) -> None:
        self.__setstate__({"module": module})

    def __getstate__(self) -> dict[str, Any]:
        return {"module": self.module}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.module: nn.Module = state["module"]
        self._traced: dict[int, Traced] = {}  # by the number of arguments
        self._captured = Captured(self.module, PlannedForward.__call__)
        self._has_hooks = HookWatch(self.module).finds_any

    @property
    def __wrapped__(self) -> Any:
        """For tools that read the signature of `forward`."""
        return types.MethodType(type(self.module).forward, self.module)

    @property
    def __code__(self) -> Any:
        """For torch.export."""
        return type(self.module).forward.__code__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        check_eval(self.module)
        if torch.compiler.is_dynamo_compiling():
            return type(self.module).forward(self.module, *args, **kwargs)
        # A shallow copy of the module, as DataParallel makes, shares this object. Only the caller shows that.
        caller: Any = sys._getframe(1).f_locals.get("self")
        if caller is not self.module and getattr(caller, "__dict__", {}).get("forward") is self:
            return type(caller).forward(caller, *args, **kwargs)
        # After a graph break Dynamo would compile every frame below, ours too.
        return (torch.compiler.disable(self._call) if capture.state.active else self._call)(args, kwargs)

    def _call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        module, kind = self.module, type(self.module)
        if suits_plans(module, [*args, *kwargs.values()]):
            is_positional = not kwargs and all(isinstance(each, Tensor) for each in args)
            traced = self._traced.get(len(args)) if is_positional else None
            if traced and traced.holds():
                return traced(*args)
            # Dynamo also takes our containers if others' code is inside, so that one plan spans both. But it
            # cannot take hooks, and a trace then just calls that code.
            is_own = kind in tracing.CONTAINERS or tracing.is_layer(module)
            if is_own and (tracing.is_known(module) or self._has_hooks()):
                if is_positional and takes(module, args):
                    traced = self._traced[len(args)] = Traced(module, len(args))
                    return traced(*args)
            elif not self._has_hooks():
                return self._captured(args, kwargs)
        return kind.forward(module, *args, **kwargs)


def check_eval(module: nn.Module) -> None:
    if module.training:
        raise RuntimeError(f"this {type(module).__name__} was fused for inference: call eval() on it")


def takes(module: nn.Module, args: Sequence[Any]) -> bool:
    """Whether a known `forward` takes so many arguments. If not, it says so itself."""
    return 0 < len(args) < len(inspect.signature(type(module).forward).parameters)


def suits_plans(module: nn.Module, args: Sequence[Any]) -> bool:
    """Not so a call that is being recorded, transformed or hooked, or that needs gradients."""
    tensors = [adder_output.plain(each) for each in args if isinstance(each, Tensor)]
    if torch_private.has_global_forward_hooks() or not is_plain(tensors):
        return False
    if torch.is_grad_enabled():  # a plan checks each of its tensors, and this spares most calls the attempt
        tensors += itertools.islice(module.parameters(), 1)
        if any(each.requires_grad for each in tensors):
            return False
    return not any(isinstance(each, fx.Proxy) for each in args)
