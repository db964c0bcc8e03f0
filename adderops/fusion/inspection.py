"""Whether a trace would capture all that a `forward` does.

torch.fx silently drops side effects and context managers, fixes random numbers, and lets a test of a value's
type take the wrong branch. So before any code is traced, its bytecode is read, with everything that its
names can reach. Whatever is not known to be harmless is refused, which only costs speed.
"""

import builtins
import dis
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

# Packages whose functions hand a proxy to the tracer, or are pure.
_TRUSTED = ("torch.", "math.", "operator.", "_operator.", "adderops.functional.", "adderops.layers.")
# Torch's functions that read the state of the process, or call back into other code.
_STATEFUL = ("is_", "_is_", "get_", "set_", "checkpoint", "train", "eval")
_BUILTINS = (
    *(abs, all, any, bool, dict, enumerate, float, getattr, int, len, list, max, min, range, reversed),
    *(round, slice, sorted, str, sum, super, tuple, zip, dict.get, dict.items, dict.keys, dict.values),
)
# Writes that outlive the call, and the start of any `except`, `finally` or `with` handler.
_EFFECTS = {
    *(f"{verb}_{what}" for verb in ("STORE", "DELETE") for what in ("ATTR", "GLOBAL", "SUBSCR", "SLICE")),
    *("IMPORT_NAME", "PUSH_EXC_INFO", "MATCH_CLASS", "MATCH_SEQUENCE", "MATCH_MAPPING"),
}


def is_trusted(value: Any) -> bool:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return f"{name}.".startswith(_TRUSTED) or name == "adderops"


def is_transparent(module: nn.Module) -> bool:
    """Whether the module's own `forward` may be traced. The modules that it calls are judged apart."""
    return _Reader(module).accepts(type(module).forward, frozenset())


class _Reader:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._seen: dict[tuple[int, frozenset[str]], Any] = {}

    def accepts(self, value: Any, names: frozenset[str]) -> bool:
        """Whether code that uses the attributes `names` can do no harm with the value."""
        key = id(value), frozenset() if isinstance(value, FunctionType) else names
        if key in self._seen or isinstance(value, Tensor | str) or any(value is each for each in _BUILTINS):
            return True
        self._seen[key] = value
        if isinstance(value, property):
            return self.accepts(value.fget, names)
        if isinstance(value, MethodType | staticmethod | classmethod):
            return self.accepts(value.__func__, names)
        if isinstance(value, type):
            return issubclass(value, nn.Module | tuple | Exception) or is_trusted(value)
        if callable(value) and not isinstance(value, nn.Module):
            if is_trusted(value):
                return not getattr(value, "__name__", "").startswith(_STATEFUL)
            return isinstance(value, FunctionType) and self._accepts_code(value)
        if isinstance(value, ModuleType) and not is_trusted(value):
            return False
        return all(self.accepts(each, names) for each in _reachable(value, names))

    def _accepts_code(self, function: FunctionType) -> bool:
        code = function.__code__
        values = [self._module, *inspect.getclosurevars(function).nonlocals.values()]
        values += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        steps = list(_instructions(code, self._switched_off(function)))
        names, local, faithful = set[str](), None, {*arguments, *_settings(steps, arguments[:1])}
        if "getattr" in code.co_names:
            names |= {each for each in code.co_consts if isinstance(each, str)}
        for step in steps:
            if step.opname in _EFFECTS or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars):
                return False
            # What a child returns is a proxy, and so never None.
            if step.opname.endswith("_NONE") and local is not None and local not in faithful:
                return False
            if step.opname == "LOAD_GLOBAL":
                values.append(function.__globals__.get(step.argval, getattr(builtins, step.argval, None)))
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
                names.add(step.argval)
            local = step.argval if step.opname.startswith(("LOAD_FAST", "CALL")) else None
        return all(self.accepts(each, frozenset(names)) for each in values)

    def _switched_off(self, function: FunctionType) -> set[str]:
        """The attributes that are False in every module of which the function is a method."""
        owners = [
            each
            for each in self._module.modules()
            if any(member is function for kind in type(each).__mro__ for member in vars(kind).values())
        ]
        flags = [{name for name, value in vars(each).items() if value is False} for each in owners]
        return set.intersection(*flags) if flags else set()


def _instructions(code: CodeType, switched_off: set[str]) -> Iterator[dis.Instruction]:
    """All but those under an `if self.flag`, such as `training`, that is switched off."""
    live, targets = True, set()
    recent: list[Any] = [None, None]
    for step in dis.get_instructions(code):
        if step.is_jump_target:
            recent = [None, None]
        live = live or step.offset in targets or step.opname == "PUSH_EXC_INFO"
        if not live or step.opname == "TO_BOOL":
            continue
        yield step
        if isinstance(step.argval, CodeType):
            yield from _instructions(step.argval, set())
        if step.opcode in dis.hasjrel:
            targets.add(step.argval)
            tests_a_flag = step.opname.endswith("_IF_FALSE") and recent[0] == (
                "LOAD_FAST",
                *code.co_varnames[:1],
            )
            live = not (tests_a_flag and recent[1] in [("LOAD_ATTR", name) for name in switched_off])
        recent = [recent[1], (step.opname.removesuffix("_BORROW"), step.argval)]


def _settings(steps: list[dis.Instruction], self: tuple[str, ...]) -> set[str]:
    """The locals that only ever get `getattr(self, "name", None)`, which is how timm reads optional parts."""
    steps = [each for each in steps if each.opname not in ("PRECALL", "PUSH_NULL")]
    read, other = set[str](), set[str]()
    for index, step in enumerate(steps):
        if step.opname.startswith("STORE_FAST"):
            before = [each.argval for each in steps[max(0, index - 5) : index]]
            is_read = before[:2] + before[3:] == ["getattr", *self, None, 3] and not step.is_jump_target
            if is_read and step.opname == "STORE_FAST":
                read.add(step.argval)
            else:  # Python 3.13 joins some instructions, and their names in a tuple
                other.update([step.argval] if isinstance(step.argval, str) else step.argval)
    return read - other


def _reachable(value: Any, names: frozenset[str]) -> Iterator[Any]:
    """A container's members, and every definition of the names, since `super()` may reach any."""
    if isinstance(value, nn.Module):
        yield from value.children()
    elif isinstance(value, dict | list | tuple | set):
        yield from value.values() if isinstance(value, dict) else value
    for owner in (value, *type(value).__mro__):
        members = getattr(owner, "__dict__", {})
        yield from (members[name] for name in names if name in members)
