"""Lets an older torch.compile take an adder layer's output through all of torch.nn.functional.

Dynamo 2.11 records most of those functions whole. It steps into the few that its list forgets, and there it
cannot trace the check for a tensor subclass. So they are added to the list, once the compiler is loaded.
"""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F

_FORGOTTEN = F.pad, F.rms_norm, F.threshold, F.lp_pool3d
IS_OLDER = bool(torch.__version__ < "2.14")  # torch's string compares as a version
_COMPILER = "torch._dynamo"


def _allow() -> None:
    for function in _FORGOTTEN:
        torch.compiler.allow_in_graph(function)


class _AfterImport:
    """Waits for the compiler, whose import takes seconds that inference has no need of."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name != _COMPILER:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            _allow()

        spec.loader.exec_module = exec_module
        return spec


def register() -> None:
    if not IS_OLDER:
        return
    if _COMPILER in sys.modules:
        _allow()
    else:
        sys.meta_path.insert(0, _AfterImport())
