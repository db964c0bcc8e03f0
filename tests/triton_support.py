"""Runs Triton kernels on the GPU if there is one, else in the interpreter, and compiles them in either case.

A test module imports the `device` fixture and sets `pytestmark = triton_support.marks`.
"""

import dataclasses
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest

import placements

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"  # conftest.py sets it where there is no GPU

# NumPy, which does the interpreter's arithmetic, warns of the infinities that kernels rely on.
marks = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.*") if INTERPRETED else pytest.mark.gpu


@pytest.fixture
def device(monkeypatch):
    if INTERPRETED:
        from triton.runtime.interpreter import interpreter_builder as builder

        # Half the interpreter's time would go to overflow assertions, which only its debug mode evaluates.
        monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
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
