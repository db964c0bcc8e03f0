"""A module whose `forward` has a faster form, and which is otherwise what it was.

An fx.GraphModule would lose the module's class, methods and optional arguments, on which the code around it
may rely. So the module's class becomes a subclass that runs the generated code, and that leaves to the
original `forward` any call which the trace does not stand for.
"""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx, nn
from torch.fx.graph_module import _forward_from_src

_TENSORS = (Tensor, fx.Proxy)


def in_place(name: str, target: Any, other: Any) -> Any:
    """`target += other` and the like, for generated code. Torch's own form would rebind a shared integer."""
    return getattr(operator, name)(target, other)


def required_arguments(forward: Callable[..., Any]) -> list[str]:
    """Those that a trace takes as tensors. All others keep their defaults."""
    _, *parameters = inspect.signature(forward).parameters.values()
    positional = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return [each.name for each in positional if each.default is each.empty]


def rewire(module: nn.Module, source: str) -> None:
    """`source` defines a `forward` that takes the required arguments."""
    base: Any = type(module)
    module.__class__ = _subclass(base, source, len(module._modules))


def _blank(*recipe: Any) -> nn.Module:
    kind = _subclass(*recipe)
    return kind.__new__(kind)


@functools.cache
def _subclass(base: Any, source: str, children: int) -> type[nn.Module]:
    generated, original = _forward_from_src(source, {}), base.forward
    required = required_arguments(original)
    _, *parameters = inspect.signature(original).parameters.values()
    positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}

    def traced_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | None:
        given = {**dict(zip(positional, args, strict=False)), **kwargs}
        if len(given) != len(args) + len(kwargs):
            return None
        tensors = [given.pop(name, None) for name in required]
        if all(name in defaults and value is defaults[name] for name, value in given.items()):
            return tensors if all(isinstance(each, _TENSORS) for each in tensors) else None
        return None

    class Rewired(base):
        @functools.wraps(original)
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            if self.training:
                raise RuntimeError(f"this {base.__name__} was fused for inference: call eval() on it")
            if len(self._modules) == children:
                if not kwargs and len(args) == len(required) == 1 and isinstance(args[0], Tensor):
                    return generated(self, args[0])
                if (tensors := traced_arguments(args, kwargs)) is not None:
                    return generated(self, *tensors)
            return original(self, *args, **kwargs)

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            # Slicing a Sequential makes a new module of its class.
            self.__class__ = base
            base.__init__(self, *args, **kwargs)

        def __setattr__(self, name: str, value: Any) -> None:
            traced = name not in ("training", "forward") and not name.startswith("_") and hasattr(self, name)
            if traced and not isinstance(value, Tensor) and getattr(self, name) is not value:
                self.__class__ = base  # the generated code rests on the old value
            base.__setattr__(self, name, value)

        def __reduce_ex__(self, protocol: Any) -> Any:
            return _blank, (base, source, children), self.__getstate__()

    Rewired.__name__ = Rewired.__qualname__ = f"Fused{base.__name__}"
    return Rewired
