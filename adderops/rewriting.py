"""Copying a model and replacing its modules, for `convert`, `accelerate` and `fuse`."""

import contextlib
import copy
import functools
from collections import deque
from collections.abc import Callable, Sequence
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

# Given a module and its qualified name, returns its replacement, or None to pass. It may change the module.
Rule = Callable[[str, nn.Module], nn.Module | None]

# Deep copies share these with their source, or they hold no modules.
_LEAVES = (type, ModuleType, Tensor, str, bytes, int, float, type(None))


def copy_model(model: nn.Module) -> nn.Module:
    """A deep copy. Pruning leaves computed weights on modules, which deepcopy alone refuses."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    computed = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    copied = copy.deepcopy(model, memo := computed)
    redirect(copied, lambda _, module: module, functools.cache(functools.partial(_rebound, memo)))
    return copied


def _rebound(memo: dict[int, Any], function: FunctionType) -> FunctionType:
    """A deep copy shares functions, so a hook that closes over its model would still write to the source."""

    def copied(value: Any) -> Any:
        if isinstance(value, MethodType) and id(value.__self__) in memo:
            return MethodType(value.__func__, memo[id(value.__self__)])
        if isinstance(value, FunctionType) and id(value) not in memo:
            memo[id(value)] = value  # for one that calls itself
            memo[id(value)] = _rebound(memo, value)
        return memo.get(id(value), value)

    def cell(old: CellType) -> CellType:
        with contextlib.suppress(ValueError):  # an empty cell
            if (new := copied(old.cell_contents)) is not old.cell_contents:
                return CellType(new)
        return old

    cells, defaults = function.__closure__ or (), function.__defaults__ or ()
    new_cells, new_defaults = tuple(map(cell, cells)), tuple(map(copied, defaults))
    if not (_differ(new_cells, cells) or _differ(new_defaults, defaults)):
        return function
    rebound = FunctionType(function.__code__, function.__globals__, None, new_defaults or None, new_cells)
    rebound.__kwdefaults__ = function.__kwdefaults__
    vars(rebound).update(vars(function))
    return rebound


def rewrite(model: nn.Module, rules: Sequence[Rule], *, wrapping: bool = False) -> nn.Module:
    """Offers each module to the rules in order, parents first. A shared module stays shared.

    Plain containers, helper objects, bound methods and partials that held a module get its replacement too.
    With `wrapping`, a replacement holds the module that it replaces, and keeps it.
    """
    done: dict[nn.Module, nn.Module] = {}

    def visit(name: str, module: nn.Module) -> nn.Module:
        if module not in done:
            found = (result for rule in rules if (result := rule(name, module)) is not None)
            done[module] = replacement = next(found, module)
            for key, child in list(replacement._modules.items()):
                if child is not None:
                    replacement._modules[key] = visit(f"{name}.{key}" if name else key, child)
        return done[module]

    model = visit("", model)
    if any(old is not new for old, new in done.items()):
        memo = {id(old): new for old, new in done.items()}
        rebound = functools.cache(functools.partial(_rebound, memo))
        wrappers = [new for old, new in done.items() if wrapping and old is not new]
        redirect(model, lambda _, module: done.get(module, module), rebound, wrappers)
    return model


def held_modules(model: nn.Module) -> dict[nn.Module, str]:
    """Every module that the model holds, with its name, which for an unregistered one is like `convs[0]`."""
    names = {module: name for name, module in model.named_modules()}

    def note(name: str, module: nn.Module) -> nn.Module:
        names.setdefault(module, name)
        return module

    redirect(model, note)
    return names


def redirect(
    model: nn.Module,
    target: Callable[[str, nn.Module], nn.Module],
    replace_function: Callable[[FunctionType], FunctionType] = lambda function: function,
    closed: Sequence[nn.Module] = (),
) -> None:
    """Points each reference to a module, anywhere inside the model, at `target(name, module)`.

    Functions are not entered, since a copy may share them with its source. Nor are the `closed` modules.
    """
    seen: dict[int, tuple[Any, Any]] = {}  # holds the originals too, so that no id is used twice
    skipped = set(map(id, closed))

    def visit(name: str, value: Any) -> Any:
        if isinstance(value, _LEAVES) or _is_plain_data(value):
            return value
        if isinstance(value, FunctionType):
            return replace_function(value)
        if id(value) not in seen:
            result = target(name, value) if isinstance(value, nn.Module) else value
            seen[id(value)] = value, result
            if id(result) in skipped:
                return result
            seen[id(value)] = value, with_contents(name, result)
            attributes(name, seen[id(value)][1])
        return seen[id(value)][1]

    def with_contents(name: str, value: Any) -> Any:
        if isinstance(value, MethodType):
            owner, method = visit(name, value.__self__), getattr(value, "__name__", "")
            is_inherited = getattr(type(value.__self__), method, None) is value.__func__
            if owner is not value.__self__ and isinstance(owner, nn.Module) and is_inherited:
                return getattr(owner, method, value)
            return value if owner is value.__self__ else MethodType(value.__func__, owner)
        if isinstance(value, functools.partial):
            function, args = visit(name, value.func), visit(name, value.args)
            visit(name, value.keywords)
            if function is not value.func or args is not value.args:
                value.__setstate__((function, args, value.keywords, vars(value)))  # type: ignore[attr-defined]
        elif isinstance(value, dict):
            items = [(visit(name, key), visit(f"{name}[{key!r}]", each)) for key, each in value.items()]
            if _differ([key for key, _ in items], value) or _differ([v for _, v in items], value.values()):
                value.clear()
                for key, each in items:
                    value[key] = each
        elif isinstance(value, list | deque | set | tuple | frozenset):
            members = [visit(f"{name}[{index}]", each) for index, each in enumerate(value)]
            if _differ(members, value):
                if isinstance(value, tuple | frozenset):
                    return getattr(value, "_make", type(value))(members)
                value.clear()
                (value.update if isinstance(value, set) else value.extend)(members)
        return value

    def attributes(name: str, value: Any) -> None:
        prefix = name and f"{name}."
        own = {} if isinstance(value, MethodType) else getattr(value, "__dict__", {})
        for namespace in (value._modules, own) if isinstance(value, nn.Module) else (own,):
            for key, each in list(namespace.items()):
                if (new := visit(f"{prefix}{key}", each)) is not each:
                    namespace[key] = new
        for kind in type(value).__mro__:
            for key, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
                each = getattr(value, key, None) if isinstance(slot, MemberDescriptorType) else None
                if (new := visit(prefix + key, each)) is not each:
                    slot.__set__(value, new)

    visit("", model)


def _is_plain_data(value: Any) -> bool:
    """A shortcut for a vocabulary or a label map, which can be far larger than the tree of modules."""
    if type(value) not in (list, tuple, set, dict):
        return False
    members = [*value, *value.values()] if isinstance(value, dict) else value
    return all(issubclass(kind, _LEAVES) for kind in set(map(type, members)))


def _differ(new: Sequence[Any], old: Any) -> bool:
    return any(a is not b for a, b in zip(new, old, strict=True))
