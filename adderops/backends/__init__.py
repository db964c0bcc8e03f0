"""The backends, and the choice among them. `interface` says what each must provide."""

import contextlib
import functools
import importlib.util
import os
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from adderops.backends.batch_norm_on_ghost import BatchNormOnGhost
from adderops.backends.fused_composition import FusedComposition
from adderops.backends.interface import Backend

NAMES = ("reference", "cpu", "triton", "cuda")

# Asked in this order, before the reference backend, when the user names none.
_PREFERRED = {"cpu": ("cpu",), "cuda": ("cuda", "triton")}
# For each optional module, what stands in for it, and the module that the stand-in runs on.
_STAND_INS = {"fused_adder_conv": (FusedComposition, "adder_conv"), "batch_norm": (BatchNormOnGhost, "ghost")}


class _Choice(threading.local):
    def __init__(self) -> None:
        # Not a class attribute, which torch.compile 2.11 would take for a constant.
        self.name: str | None = None


_choice = _Choice()

# What os.environ keeps its values in. Its own `get` raises and catches twice, for half a microsecond a call.
_environment: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's calls, and their backward passes, on one backend. A call it cannot run raises.

    What activation checkpointing recomputes is a new call, so it follows the block around `backward`.
    """
    _check_name(name)
    previous, _choice.name = _choice.name, name
    try:
        if torch.compiler.is_dynamo_compiling():  # a graph holds the name, and cannot hold the switch below
            yield
        else:
            # Autograd would recompute a GPU's layers on a thread of its own, which all callers share and to
            # which no public state of Python's travels. This keeps the block's backward passes on its thread.
            with torch.autograd.set_multithreading_enabled(False):
                yield
    finally:
        _choice.name = previous


def chosen() -> str | None:
    """The name given to the innermost `use_backend`."""
    return _choice.name


def requested() -> str | None:
    """The name given to `use_backend` or, failing that, to ADDEROPS_BACKEND."""
    variable = _environment.get(b"ADDEROPS_BACKEND")
    return _choice.name or (os.fsdecode(variable) if variable else None)


def load(name: str) -> Backend:
    return importlib.import_module(f"{__name__}.{name}")


def select(name: str | None, device: torch.device, dtype: torch.dtype) -> str:
    """The backend that runs a call: `name`, the user's current choice, or the first that can."""
    return _resolve(name or requested(), device, dtype)


@functools.cache
def kernels(name: str, operator: str) -> Any:
    """One backend's module for one operator, or what stands in for an optional module that it lacks."""
    module = f"{__name__}.{name}.{operator}"
    if operator in _STAND_INS and not importlib.util.find_spec(module):
        stand_in, basis = _STAND_INS[operator]
        return stand_in(kernels(name, basis))
    return importlib.import_module(module)


@functools.cache
def _resolve(name: str | None, device: torch.device, dtype: torch.dtype) -> str:
    if not name:
        return _default(device, dtype)
    _check_name(name)
    if reason := load(name).refusal(device, dtype):
        raise RuntimeError(f"the {name!r} backend cannot run {dtype} tensors on {device}: {reason}")
    return name


def _default(device: torch.device, dtype: torch.dtype) -> str:
    refusals = []
    for name in _PREFERRED.get(device.type, ()):
        if not (reason := load(name).refusal(device, dtype)):
            return name
        refusals.append(f"{name}: {reason}")
    if device.type not in ("cpu", "meta"):
        _warn_of_reference(device.type, tuple(refusals))
    return "reference"


@functools.cache  # one warning serves all the cards and dtypes that share its reasons
def _warn_of_reference(device_type: str, refusals: tuple[str, ...]) -> None:
    lines = (
        f"adderops runs these {device_type} tensors on its slow reference backend, as no other takes them.",
        *refusals,
        "ADDEROPS_BACKEND=reference accepts this without a warning.",
    )
    warnings.warn("\n  ".join(lines), stacklevel=2)


def _check_name(name: str) -> None:
    if name not in NAMES:
        raise ValueError(f"unknown backend {name!r}: use_backend and ADDEROPS_BACKEND take one of {NAMES}")
