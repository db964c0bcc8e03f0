"""A model's code as torch.export saw it for one kind of call, which then needs none of Dynamo's guards."""

import pickle
import random
import sys
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.export.graph_signature import InputKind

from adderops.inference import tracing
from adderops.inference.program import Plans, Program
from adderops.ops import capture
from adderops.rewriting import copy_model


def signature(args: Sequence[Any]) -> tuple[Any, ...] | None:
    """All that the code may have asked of its arguments. None unless they are tensors and plain values."""
    if not all(isinstance(each, Tensor | int | float | str | None) for each in args):
        return None
    autocast = [torch.get_autocast_dtype(each) for each in ("cpu", "cuda") if torch.is_autocast_enabled(each)]
    described = [
        (each.shape, each.stride(), each.dtype, each.device) if isinstance(each, Tensor) else repr(each)
        for each in args
    ]
    return *described, *autocast


class Exported:
    """Runs the exported graph through plans, or the model itself if `refusal` says why there is none."""

    def __init__(self, model: nn.Module, args: Sequence[Any], is_exposed: bool) -> None:
        self._model, self.refusal = model, _refusal(model, args)
        if self.refusal:
            return
        state = capture.state
        was_active, state.active = state.active, True
        try:
            with torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings(action="ignore"):
                exported = torch.export.export(model, _copies(args))
        except Exception as error:  # the model's code, given fake tensors, may raise anything
            self.refusal = f"torch.export cannot capture the model ({type(error).__name__})"
            return
        finally:
            state.active = was_active
        for node in list(exported.graph.nodes):  # the signature implies these, and each would end a plan
            if "assert_tensor_metadata" in str(node.target):
                exported.graph.erase_node(node)
        tensors = exported.constants | dict(model.named_parameters(remove_duplicate=False))
        tensors |= dict(model.named_buffers(remove_duplicate=False))
        specs = exported.graph_signature.input_specs
        self._weights = [tensors[str(each.target)] for each in specs if each.kind != InputKind.USER_INPUT]
        self._program, self._outputs = (
            Program(exported.graph, exported.graph_module),
            exported.call_spec.out_spec,
        )
        self._plans = Plans(() if is_exposed else set(map(id, self._weights)))

    def __call__(self, *args: Any) -> Any:
        if self.refusal:
            return self._model(*args)
        results = self._program.run([*self._weights, *args], self._plans)
        return self._outputs.unflatten(list(results))


def _copies(args: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(each.clone() if isinstance(each, Tensor) else each for each in args)


def _refusal(model: nn.Module, args: Sequence[Any]) -> str | None:
    """A graph keeps no effect that the code has in Python."""
    if not all(map(tracing.is_quiet, model.modules())):
        return "the model has hooks"
    trial = tracing.without_plans(copy_model(model))
    before, generators = [*_contents(trial, set())], _generators()
    with torch.no_grad(), torch.random.fork_rng([]):
        trial(*_copies(args))
    if before != [*_contents(trial, set())]:
        return "the forward pass changes the model"
    return None if _generators() == generators else "the model draws Python's or NumPy's random numbers"


def _generators() -> list[Any]:
    numpy = sys.modules.get("numpy")
    return [random.getstate(), numpy and pickle.dumps(numpy.random.get_state())]


def _contents(value: Any, seen: set[int]) -> Iterator[Any]:
    """Every number and string that can be reached from a value, and a digest of each tensor."""
    if isinstance(value, int | float | str | None):
        yield repr(value)
    elif isinstance(value, Tensor):
        yield repr((value.shape, value.detach().double().sum().item()))
    elif id(value) not in seen and not isinstance(value, type | ModuleType):
        seen.add(id(value))
        is_container = isinstance(value, list | tuple | set | deque)
        members = value.values() if isinstance(value, dict) else value if is_container else ()
        for member in (*members, *getattr(value, "__dict__", {}).values()):
            yield from _contents(member, seen)
