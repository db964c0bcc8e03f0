"""Whether a fused model's forward pass is being recorded for its plans.

Layers then call torch's plain functions, or one operator each, and leave all merging to the plan.
"""

import threading
from typing import Any

import torch


class _State(threading.local):
    def __init__(self) -> None:
        # Not class attributes, which torch.compile 2.11 would take for constants.
        self.active = False
        self.owner: Any = None  # the `Captured` that is running
        self.listener: Any = None  # is told how each node of a graph runs


state = _State()


def is_active() -> bool:
    return torch.compiler.is_compiling() and state.active
