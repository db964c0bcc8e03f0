"""Runs Triton kernels on the GPU if there is one, else in the interpreter, and compiles them in either case.

A test module imports the `device` fixture and sets `pytestmark = triton_support.marks`.
"""

import dataclasses
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

import placements

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"  # conftest.py sets it where there is no GPU

# NumPy, which does the interpreter's arithmetic, warns of the infinities that kernels rely on.
marks = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.*") if INTERPRETED else pytest.mark.gpu


def _narrowed(value, dtype):
    """The interpreter's cast, but to the nearest bfloat16 as on a GPU. Its own truncates."""
    from triton.runtime import interpreter

    if not dtype.scalar.is_bf16():
        return interpreter.interpreter_builder.cast_impl(value, dtype)
    bits = torch.tensor(value.data).bfloat16().view(torch.uint16)
    return interpreter.TensorHandle(bits.numpy(), dtype.scalar)


@pytest.fixture
def device(monkeypatch):
    if INTERPRETED:
        from triton.runtime import interpreter

        builder = interpreter.interpreter_builder
        # Half the interpreter's time would go to overflow assertions, which only its debug mode evaluates.
        monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
        # It also patches triton.language anew for each call of a kernel's helpers, after the launch has.
        monkeypatch.setattr(
            interpreter.InterpretedFunction,
            "__call__",
            lambda self, *args, **more: self.rewrite()(*args, **more),
        )
        monkeypatch.setattr(builder, "create_fp_trunc", _narrowed)
    with placements.placed("triton") as gpu:
        yield "cpu" if INTERPRETED else gpu


@pytest.fixture(scope="module")
def compiler():
    """`compiler(function, *arguments)` calls a module-level function in a process that does not interpret.

    There, `bench.triton_offline.compiling` builds kernels for any GPU.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:

        def call(function, *arguments):
            with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):  # the first call starts the process
                future = pool.submit(function, *arguments)
            return future.result()

        yield call
