"""The `forward` of each container in a fused model, which runs the container's own code through plans.

Our containers and Sequential are traced once, and watched for changes. Any other code is captured by Dynamo,
whose guards do the watching. A call that plans cannot serve runs the container's code as it is.
"""

import inspect
import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.modules import module as torch_module
from torch.utils.hooks import RemovableHandle

from adderops.inference import tracing
from adderops.inference.program import Plans, Program
from adderops.inference.watch import ModuleWatch
from adderops.ops import adder_output, capture
from adderops.ops.dispatch import is_plain

# From this many known modules on, Dynamo's guards on them would cost more than a plan of their own does.
_WORTH_A_BREAK = 100

_serial = itertools.count()


class Traced:
    """Runs a known module through plans."""

    def __init__(self, module: nn.Module, inputs: int) -> None:
        graph, modules, sealed = tracing.trace(module, inputs)
        self._program, self._plans = Program(graph), Plans(sealed)
        self.holds = ModuleWatch(modules).holds

    def __call__(self, *args: Tensor) -> Any:
        return self._program.run(args, self._plans, capture.state.listener)


class PlannedForward(tracing.OwnForward):
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.is_large = tracing.is_known(module) and tracing.size(module) >= _WORTH_A_BREAK
        self._reset()

    def _reset(self) -> None:
        self._traced: dict[int, Traced] = {}  # by the number of arguments
        self._compiled: Callable[..., Any] | None = None
        self._plans: dict[Any, Plans] = {}  # for Dynamo's graphs, which may serve other models too
        self._hooks_checked = -1
        self._graphs_run = 0

    def __getstate__(self) -> dict[str, Any]:
        return {"module": self.module, "is_large": self.is_large}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    @property
    def __wrapped__(self) -> Any:
        """For tools that read the signature of `forward`."""
        return types.MethodType(type(self.module).forward, self.module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        check_eval(module)
        if torch.compiler.is_dynamo_compiling():
            if self.is_large and capture.is_active():
                return outside_the_graph(self, *args, **kwargs)
        elif suits_plans(module, [*args, *kwargs.values()]):
            is_positional = not kwargs and all(isinstance(each, Tensor) for each in args)
            traced = self._traced.get(len(args)) if is_positional else None
            if traced and traced.holds():
                return traced(*args)
            if type(module) in tracing.CONTAINERS and (tracing.is_known(module) or self._has_hooks()):
                if is_positional and takes(module, args):
                    traced = self._traced[len(args)] = Traced(module, len(args))
                    return traced(*args)
            elif not self._has_hooks():
                return self._through_dynamo(args, kwargs)
        return type(module).forward(module, *args, **kwargs)

    def _has_hooks(self) -> bool:
        """Dynamo does not guard against new hooks. Registering one takes an id, so few calls need to look."""
        latest = RemovableHandle.next_id
        if self._hooks_checked != latest:
            inner = (each for child in self.module.children() for each in child.modules())
            if any(each._forward_hooks or each._forward_pre_hooks for each in inner):
                return True
            self._hooks_checked = latest
        return False

    def _through_dynamo(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._compiled is None:
            self._compiled = torch.compile(_own_copy(_forward), backend=_backend)
        state, before = capture.state, self._graphs_run
        outer, state.owner, state.active = state.owner, self, True
        try:
            return self._compiled(self.module, *args, **kwargs)
        except Exception as error:
            # Dynamo wraps the errors of bad input, and has limits of its own. Either way the code knows best.
            if not type(error).__module__.startswith("torch._dynamo") or self._graphs_run != before:
                raise
        finally:
            state.owner, state.active = outer, outer is not None
        result = _forward(self.module, *args, **kwargs)
        self._compiled = _forward  # since the input was good
        return result

    def run_graph(self, program: Program, args: Sequence[Any]) -> Any:
        self._graphs_run += 1
        # Code after a graph break can serve several blocks, each with its own weights.
        key = program, program.first_weight is not None and id(args[program.first_weight])
        if (plans := self._plans.get(key)) is None:
            if len(self._plans) > sum(1 for _ in self.module.modules()):  # weights have been replaced
                self._plans.clear()
            plans = self._plans[key] = Plans()
        return program.run(args, plans, capture.state.listener)


def check_eval(module: nn.Module) -> None:
    if module.training:
        raise RuntimeError(f"this {type(module).__name__} was fused for inference: call eval() on it")


def takes(module: nn.Module, args: Sequence[Any]) -> bool:
    """Whether a known `forward` takes so many arguments. If not, it says so itself."""
    parameters = list(inspect.signature(type(module).forward).parameters)
    return 0 < len(args) < len(parameters)


def suits_plans(module: nn.Module, args: Sequence[Any]) -> bool:
    """Not so a call that is being recorded, transformed or hooked, or that needs gradients."""
    tensors = [adder_output.plain(each) for each in args if isinstance(each, Tensor)]
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks or not is_plain(tensors):
        return False
    if torch.is_grad_enabled():  # a plan checks each of its tensors, and this spares most calls the attempt
        tensors += itertools.islice(module.parameters(), 1)
        if any(each.requires_grad for each in tensors):
            return False
    return not any(isinstance(each, fx.Proxy) for each in args)


def _forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def _own_copy(function: Any) -> Callable[..., Any]:
    """Dynamo allows a few graphs for each code object, and remembers by its name which sizes have varied."""
    return types.FunctionType(
        function.__code__.replace(co_name=f"fused_{next(_serial)}"), function.__globals__
    )


def _backend(module: fx.GraphModule, _: Any) -> Callable[..., Any]:
    program = Program(module.graph, module)
    return lambda *args: capture.state.owner.run_graph(program, args)


@torch._disable_dynamo
def outside_the_graph(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)
