"""Sketches any `forward` as a graph, with no example input and no arithmetic.

torch.fx gives up at the first branch or loop on a tensor, which every detector has. Here an unknown value
answers such questions with a guess, and a module whose `forward` then raises is run again with other guesses.
If none suits, its result is marked as lost and its caller goes on. So a sketch shows where values can flow,
and proves nothing.
"""

import dataclasses
import dis
import functools
import inspect
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from adderops import torch_private

# Of one call of a module. Enough for a few assertions and lengths, each with a few wrong guesses.
_ATTEMPTS = 24
# A question that one call asks this often is a `while` loop's, and gets the other answer.
_PATIENCE = 64
# Lengths are mostly those of lists, where one member shows all, or of shapes.
_LENGTHS = (1, 4, 3, 2, 5)
_FIXED = {"dtype": torch.float32, "device": torch.device("cpu"), "is_cuda": False, "is_nested": False}
# A result that is filled in later, or that decides a branch at random, must be unknown too.
_FACTORIES = re.compile(r"(new_)?(zeros|ones|empty|full|rand|randn|randint)(_like)?")
# No value, or no gradient, passes through these.
_BLIND = re.compile(r"shape|size|n?dim|numel|stride|detach|data|arg(max|min|sort)|new_\w+|\w+_like")
_WRITING = re.compile(r"[a-z]\w*_|__(set|setitem|iadd|isub|imul|itruediv)__")
_FIRST_ONLY = ("to", "type_as", "view_as", "reshape_as", "expand_as")
# Values below this count as 0. LayerScale starts at 1e-4 or less.
_FAINT = 1e-3
_PRODUCTS = re.compile(r"(bi)?linear|conv\w*|\w*mm|matmul|einsum|deform_conv2d")


@dataclasses.dataclass(eq=False)
class Node:
    """`op` is a torch function's name, or one of these:

    - "input" of the sketch, "module" for a call of a leaf, and "result" of any other module;
    - "weighted" for a linear map or convolution that uses a parameter directly;
    - "silenced" for a product with a known tensor that is 0, or nearly;
    - "lost" for the result of a module that raised whatever was guessed.
    """

    op: str
    inputs: list["Node"]
    module: nn.Module | None = None  # the leaf that was called, or the module whose result this is


class _Unknown(Tensor):
    """Stands for a tensor, a size, or any container or object of those."""

    node: Node
    sketcher: "Sketcher"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self.sketcher.value("getattr", [self.node])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.sketcher.value("call", _nodes((self, args, kwargs)))

    def __bool__(self) -> bool:
        return self.sketcher.guess(self.sketcher.answers)

    def __len__(self) -> int:
        return self.sketcher.guess(_LENGTHS)

    def __iter__(self) -> Iterator[Any]:
        caller = sys._getframe(1)
        opcode, count = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
        count = count if dis.opname[opcode] == "UNPACK_SEQUENCE" else self.sketcher.guess(_LENGTHS)
        return iter([self.sketcher.value("getitem", [self.node]) for _ in range(count)])

    def __contains__(self, item: Any) -> bool:
        return self.sketcher.guess(self.sketcher.answers)

    def __index__(self) -> int:
        return 1

    def __int__(self) -> int:
        return 1

    def __float__(self) -> float:
        return 1.0

    def __format__(self, spec: str) -> str:
        return "?"

    def __repr__(self) -> str:  # type: ignore[override]
        return "?"

    def _combine(self, op: str, other: Any) -> Any:
        return self.sketcher.value(op, _nodes((self, other)))


# Torch's own refuse a tuple, as in `x.shape[:2] + (1, 1)`.
for _name in ("add", "radd", "eq", "ne"):
    setattr(_Unknown, f"__{_name}__", functools.partialmethod(_Unknown._combine, _name.removeprefix("r")))


class _Watched(dict[str, Any]):
    """A module's parameters. `module.weight` goes through here, and `module.parameters()` does not."""

    def __init__(self, parameters: Mapping[str, Any], notify: Callable[[], None]) -> None:
        super().__init__(parameters)
        self._notify = notify

    def __getitem__(self, name: str) -> Any:
        self._notify()
        return super().__getitem__(name)


def _tensors(value: Any, depth: int = 6) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth and not callable(value) and not inspect.ismodule(value):
        members = value if isinstance(value, list | tuple | set) else getattr(value, "__dict__", {}).values()
        for each in value.values() if isinstance(value, Mapping) else members:
            yield from _tensors(each, depth - 1)


def _nodes(value: Any) -> list[Node]:
    return [each.node for each in _tensors(value) if isinstance(each, _Unknown)]


def is_faint(tensor: Tensor) -> bool:
    has_values = not tensor.is_meta and not nn.parameter.is_lazy(tensor)
    return has_values and tensor.is_floating_point() and bool((tensor.abs() < _FAINT).all())


class Sketcher(TorchFunctionMode):
    """Sketches the modules that it has adopted. It does not look into leaves."""

    def __init__(self, is_leaf: Callable[[nn.Module], bool]) -> None:
        super().__init__()
        self.used: set[Tensor] = set()  # the parameters that code outside the leaves computed with
        self.inspected: set[nn.Module] = set()  # the leaves whose parameters were looked up by name
        self.answers = True, False
        self.has_guessed = False
        self._is_leaf = is_leaf
        self._graph: list[Node] = []
        self._choices: dict[Any, int] = {}  # by the place in the code that asks
        self._asked: list[tuple[Any, int]] = []  # in the innermost call: each place, and how many options
        self._hopeless: set[type] = set()
        self._blank = torch.zeros((), dtype=torch.int64, device="cpu")  # which torch also accepts as a size

    def adopt(self, module: nn.Module) -> nn.Module:
        """Changes the module for good, so it must be part of a scratch copy."""
        if isinstance(module, torch.jit.ScriptModule):  # which would really compute
            op = "weighted" if any(each.dim() > 1 for each in module.parameters()) else "call"
            vars(module)["forward"] = lambda *args, **kwargs: self.value(op, _nodes((args, kwargs)))
            return module
        torch_private.remove_hooks(module)  # the user's hooks must not see unknowns
        forward = module.forward
        if self._is_leaf(module):
            module._parameters = _Watched(module._parameters, lambda: self.inspected.add(module))
            module.forward = lambda *args, **kwargs: self.value("module", _nodes((args, kwargs)), module)
        else:
            module.forward = lambda *args, **kwargs: self._call(module, forward, args, kwargs)
        return module

    def sketch(self, module: nn.Module, answer: bool) -> list[Node]:
        """Each node after its inputs, ending with the module's result. Branches first try `answer`."""
        self._graph, self._choices, self._hopeless, self.answers = [], {}, set(), (answer, not answer)
        parameters = inspect.signature(type(module).forward).parameters.values()
        required = [each for each in parameters if each.default is each.empty][1:]
        args = [self.value("input", []) for each in required if each.kind <= each.VAR_POSITIONAL]
        kwargs = {each.name: self.value("input", []) for each in required if each.kind is each.KEYWORD_ONLY}
        with warnings.catch_warnings(action="ignore"), torch.compiler.set_stance("force_eager"), self:
            module.forward(*args, **kwargs)
        return self._graph

    def value(self, op: str, inputs: list[Node], module: nn.Module | None = None) -> Any:
        value: Any = self._blank.as_subclass(_Unknown)
        value.node, value.sketcher = Node(op, inputs, module), self
        self._graph.append(value.node)
        return value

    def guess(self, options: tuple[Any, ...]) -> Any:
        caller = sys._getframe(2)
        question = (caller.f_code, caller.f_lasti, type(options[0])), len(options)
        self._asked.append(question)
        self.has_guessed = True
        is_endless = self._asked.count(question) % _PATIENCE == 0
        return options[(self._choices.get(question[0], 0) + is_endless) % len(options)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        op = re.sub(r"^__[ir](?=(add|sub|mul|truediv|matmul)__)", "", name).strip("_")
        writes = _WRITING.fullmatch(name)
        tensors = list(_tensors((args, kwargs)))
        known = [each for each in tensors if not isinstance(each, _Unknown)]
        # The tensors whose values the result depends on.
        sources = (
            [] if _BLIND.fullmatch(op) or op in _FIXED else tensors[:1] if op in _FIRST_ONLY else tensors
        )
        self.used.update(each for each in sources if isinstance(each, nn.Parameter))
        if len(known) == len(tensors) and not _FACTORIES.fullmatch(op):
            # A closure may lead into the source model, which must not change.
            return args[0] if writes and tensors else func(*args, **(kwargs or {}))
        if op in _FIXED:
            return _FIXED[op]
        if _PRODUCTS.fullmatch(op) and any(isinstance(t, nn.Parameter) or t.requires_grad for t in known):
            op = "weighted"
        elif op == "mul" and any(map(is_faint, known)):
            op = "silenced"
        result = self.value(op, _nodes(sources))
        if writes and args and isinstance(args[0], _Unknown):
            args[0].node = result.node
        return result

    def _call(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        start, outside, choices = len(self._graph), self._asked, dict(self._choices)
        given = [(each, each.node) for each in _tensors((args, kwargs)) if isinstance(each, _Unknown)]
        furthest: list[Node] = []
        try:
            for _ in range(1 if type(module) in self._hopeless else _ATTEMPTS):
                self._asked = []
                try:
                    result = forward(*args, **kwargs)
                except Exception:  # the user's forward, given guesses, may raise anything
                    furthest = max(furthest, self._graph[start:], key=_progress)
                    del self._graph[start:]
                    for each, node in given:
                        each.node = node
                    if not self._guess_again():
                        break
                else:
                    self.value("result", _nodes(result), module)
                    return result
        finally:
            self._asked = outside
        self._hopeless.add(type(module))
        self._choices = choices
        self._graph += furthest
        lost = self.value("lost", [*(node for _, node in given), *furthest])
        self.value("result", [lost.node], module)
        return lost

    def _guess_again(self) -> bool:
        """Backtracks: changes the latest guess that has an option left."""
        for place, count in dict.fromkeys(reversed(self._asked)):
            self._choices[place] = (self._choices.get(place, 0) + 1) % count
            if self._choices[place]:
                return True
        return False


def _progress(nodes: list[Node]) -> int:
    return sum(each.op == "module" for each in nodes)
