"""A module's `forward` as a torch.fx graph that does exactly the same, or no graph at all."""

import functools
import warnings
from collections.abc import Callable, Container
from types import FunctionType
from typing import Any

from torch import fx, nn
from torch.fx.graph import _format_target
from torch.fx.graph_module import _format_import_block
from torch.fx.proxy import Attribute
from torch.overrides import TorchFunctionMode
from torch.package import sys_importer
from torch.utils._pytree import tree_leaves

from adderops.conversion import FeatureBatchNorm
from adderops.fusion import inspection
from adderops.fusion.program_builder import Unfusible, require
from adderops.layers.adder import AdderLayer
from adderops.layers.rewired import in_place, required_arguments


class _Proxy(fx.Proxy):
    """Torch's own records `a += b` as `a + b`, which hides the write from every alias of `a`."""

    def __getattr__(self, name: str) -> Any:
        return _Attribute(self, name)

    def _update(self, name: str, other: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", in_place, (name, self, other), {})


class _Attribute(_Proxy, Attribute):
    pass


for _name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split():  # noqa: SIM905
    setattr(_Proxy, f"__i{_name}__", functools.partialmethod(_Proxy._update, f"i{_name}"))


class _OnlyProxies(TorchFunctionMode):
    """Whatever is computed without a proxy would become a constant."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        require(any(isinstance(each, fx.Proxy) for each in tree_leaves((args, kwargs))))
        return func(*args, **(kwargs or {}))


class _Tracer(fx.Tracer):
    """Each node's `meta["inside"]` lists the inlined calls that it came from, as (serial number, module)."""

    proxy_buffer_attributes = True

    def __init__(self, inlined: Container[nn.Module]) -> None:
        super().__init__()
        self._inlined = inlined
        self._inside: tuple[tuple[int, nn.Module], ...] = ()

    def proxy(self, node: fx.Node) -> fx.Proxy:
        node.meta["inside"] = self._inside
        return _Proxy(node, self)

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        def guarded(*args: Any) -> Any:
            with _OnlyProxies():
                return root_fn(*args)

        names = required_arguments(root_fn)
        return guarded, [self.root, *(self.create_proxy("placeholder", name, (), {}) for name in names)]

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        require(type(m).__call__ is nn.Module.__call__)
        if m not in self._inlined:
            return self.create_proxy("call_module", self.path_of_module(m), args, kwargs)
        outside = self._inside
        self._inside = *outside, (len(self.graph.nodes), m)
        result = forward(*args, **kwargs)
        self._inside = outside
        return result

    def get_fresh_qualname(self, prefix: str) -> str:
        raise Unfusible  # a constant from outside the module


def is_traceable(module: nn.Module) -> bool:
    """Whether the module has a `forward` that is worth looking into, and that can be replaced."""
    kind = type(module)
    if (
        "forward" in vars(module)
        or hasattr(kind, "__deepcopy__")
        or not isinstance(kind.forward, FunctionType)
    ):
        return False
    if kind.__reduce_ex__ is not object.__reduce_ex__ or kind.__reduce__ is not object.__reduce__:
        return False
    if inspection.is_trusted(kind.forward):
        return kind.forward is nn.Sequential.forward
    return kind is not FeatureBatchNorm and inspection.is_transparent(module)


def trace(module: nn.Module, inlined: Container[nn.Module]) -> fx.Graph | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            graph = _Tracer(inlined).trace(module)
        for node in graph.nodes:
            node.type = None
            if node.op in ("get_attr", "call_module"):
                require(not _is_private_to_an_adder(module, node.target))
        source(graph)  # a function that cannot be imported by name is refused here
    except Exception:  # the user's forward, given proxies, may raise anything
        return None
    return graph


def source(graph: fx.Graph) -> str:
    """Python that defines `forward`, as fx.GraphModule pickles it."""
    code = graph.python_code("self")
    text = code.src
    for node in graph.find_nodes(op="call_module"):  # a module's own attribute lookup is ten times slower
        path = "".join(f"._modules[{name!r}]" for name in node.target.split("."))
        text = text.replace(f" = {_format_target('self', node.target)}(", f" = self{path}(")
    return _format_import_block(code.globals, sys_importer) + text


def _is_private_to_an_adder(module: Any, path: str) -> bool:
    """Of a merged layer's state only the weight and the bias remain, not what pruning made them from."""
    for name in path.split("."):
        if isinstance(module, AdderLayer) and name not in ("weight", "bias"):
            return True
        module = getattr(module, name)
    return False
