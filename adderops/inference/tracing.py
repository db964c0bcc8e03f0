"""The graph of a module whose code is known to depend on nothing but its attributes: ours, and Sequential.

Its `forward` runs on torch.fx's proxies. Torch's own tracer would patch every module of every thread while
it runs, so a shallow copy runs instead, in which each layer records its call.
"""

import inspect
import operator
from typing import Any, NamedTuple

from torch import Tensor, fx, nn
from torch.fx.proxy import GraphAppendingTracer

from adderops import torch_private
from adderops.conversion.norms import FeatureBatchNorm
from adderops.inference.operations import LAYERS, LayerCall
from adderops.inference.precision import NORMS, Narrowing
from adderops.layers import fusible, ghost
from adderops.layers.fused_adder import FusedAdder
from adderops.models import ghost as ghost_models
from adderops.models import plain, regnet_x, resnet
from adderops.rewriting import rewrite

GHOSTS = (
    *(ghost.GhostModule, ghost.GhostModuleV2, ghost.GhostBottleneck),
    *(ghost_models.ConvNormAct, ghost_models.GhostNet),
)
CONTAINERS: set[type] = {
    *(
        nn.Sequential,
        FeatureBatchNorm,
        ghost.SqueezeExcite,
        *GHOSTS,
        plain.PlainNet,
        regnet_x.XBlock,
        regnet_x.RegNet,
    ),
    *(resnet.BasicBlock, resnet.Bottleneck, resnet.CifarResNet, resnet.ImageNetResNet),
}


class OwnForward:
    """A module's `forward` that gives the result of its class's, so that a trace may pass over it."""


class Sealed(nn.Module):
    """Stands for a module that nothing else can reach, so that a trace need not watch what is inside."""

    source: Any
    is_exposed: bool  # whether its weights have been handed out


class Trace(NamedTuple):
    graph: fx.Graph
    modules: list[nn.Module]  # on whose state the graph rests
    sealed: set[int]  # the ids of the weights that cannot change


def without_plans(model: nn.Module) -> nn.Module:
    """In place. Every module runs its own code again, and those that were sealed come back."""
    model = rewrite(model, [lambda _, module: module.source if isinstance(module, Sealed) else None])
    for module in model.modules():
        if isinstance(vars(module).get("forward"), OwnForward):
            del module.forward
    return model


def is_quiet(module: nn.Module) -> bool:
    """Whether calling it without gradients does no more than its class's `forward` does."""
    forward = vars(module).get("forward")
    is_own = forward is None or isinstance(forward, OwnForward | Narrowing)
    return is_own and not any(torch_private.forward_hooks(module))


def is_layer(module: nn.Module) -> bool:
    return fusible.standard_type(type(module)) in LAYERS


def is_known(module: nn.Module) -> bool:
    """Whether a trace leaves no other code that holds layers. Other layers are just called."""
    if isinstance(module, Sealed):
        return True  # or is called whole
    if type(module) in CONTAINERS:
        return all(map(is_known, module.children()))
    return is_layer(module) or not (module._modules or isinstance(module, NORMS))


def size(module: nn.Module) -> int:
    inner = [module.source] if isinstance(module, Sealed) else module.children()
    return 1 + sum(map(size, inner))


def trace(module: nn.Module, inputs: int) -> Trace:
    tracer = _Tracer(graph := fx.Graph())
    twin: Any = tracer.twin("", module, is_root=True)
    names = list(inspect.signature(twin.forward).parameters)[:inputs]
    graph.output(
        tracer.create_arg(twin.forward(*[tracer.proxy(graph.placeholder(f"{name}_")) for name in names]))
    )
    return Trace(graph, tracer.modules, tracer.sealed)


class _Proxy(fx.Proxy):
    def __iadd__(self, other: Any) -> Any:
        """Torch's own records `a += b` as `a + b`."""
        return self.tracer.create_proxy("call_function", operator.iadd, (self, other), {})


class _Tracer(GraphAppendingTracer):
    def __init__(self, graph: fx.Graph) -> None:
        super().__init__(graph)
        self.modules: list[nn.Module] = []
        self.sealed: set[int] = set()

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def create_arg(self, a: Any) -> Any:
        return a if isinstance(a, Tensor) else super().create_arg(a)

    def twin(self, name: str, module: Any, is_root: bool = False, is_watched: bool = True) -> nn.Module:
        """The root's hooks have run already."""
        parts = list(module.modules()) if is_layer(module) else [module]
        # A FusedAdder has no state, and is not called.
        self.modules += [each for each in parts if is_watched and type(each) is not FusedAdder]
        if module.training or not all(is_quiet(each) or (is_root and each is module) for each in parts):
            return _Recorder(self, _ModuleCall(name, module))
        if is_layer(module):
            return _Recorder(self, LayerCall(name, module), vars(module).get("forward"))
        if isinstance(module, Sealed) and type(module.source) in CONTAINERS and is_known(module.source):
            if not module.is_exposed:
                self.sealed.update(map(id, (*module.source.parameters(), *module.source.buffers())))
            return self.twin(name, module.source, is_watched=False)
        if type(module) not in CONTAINERS:
            return _Recorder(self, _ModuleCall(name, module))
        twin = object.__new__(type(module))
        children = {
            key: child
            if child is None
            else self.twin(f"{name}.{key}".lstrip("."), child, is_watched=is_watched)
            for key, child in module._modules.items()
        }
        vars(twin).update(vars(module), _modules=children)
        vars(twin).pop("forward", None)
        return twin


class _ModuleCall:
    """A node's target for any other module."""

    def __init__(self, name: str, module: nn.Module) -> None:
        self.__name__, self.name, self.module = type(module).__name__, name, module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


class _Recorder(nn.Module):
    def __init__(self, tracer: _Tracer, target: Any, forward: Any = None) -> None:
        super().__init__()
        self._tracer, self._target, self._forward = tracer, target, forward

    def forward(self, input: Any, *args: Any, **kwargs: Any) -> Any:
        output = self._tracer.create_proxy("call_function", self._target, (input, *args), kwargs)
        return output.to(self._forward.dtype) if isinstance(self._forward, Narrowing) else output
