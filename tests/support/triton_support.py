"""Runs Triton kernels on the GPU if there is one, else in the interpreter, and compiles them in either case.

With TRITON_INTERPRET=0 and no GPU, ptx.py runs the compiled kernels on the host. A test module imports the
`device` fixture and sets `pytestmark = triton_support.marks`.
"""

import contextlib
import dataclasses
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

import placements
from adderops import backends

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"  # conftest.py sets it where there is no GPU
ON_GPU = torch.cuda.is_available() and not INTERPRETED

# NumPy, which does the interpreter's arithmetic, warns of the infinities that kernels rely on.
marks = pytest.mark.gpu if ON_GPU else pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.*")


def _narrowed(value, dtype):
    """The interpreter's cast, but to the nearest bfloat16 as on a GPU. Its own truncates."""
    from triton.runtime import interpreter

    if not dtype.scalar.is_bf16():
        return interpreter.interpreter_builder.cast_impl(value, dtype)
    bits = torch.tensor(value.data).bfloat16().view(torch.uint16)
    return interpreter.TensorHandle(bits.numpy(), dtype.scalar)


@contextlib.contextmanager
def simulating(capability=90):
    """The backend takes CPU tensors and runs its PTX on them. What torch allocates starts as NaN."""
    import ptx
    from bench import triton_offline

    with (
        mock.patch.object(backends.load("triton"), "refusal", return_value=None),
        triton_offline.compiling(capability, ptx.run),
        contextlib.ExitStack() as undo,
    ):
        undo.callback(backends._resolve.cache_clear)
        undo.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        torch.set_deterministic_debug_mode("warn")
        yield


@pytest.fixture
def device(monkeypatch):
    from adderops.kernels import launch

    launch.bind.cache_clear()  # tests change the constants that plans follow from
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
    host = contextlib.nullcontext() if INTERPRETED or ON_GPU else simulating()
    with placements.placed("triton") as gpu, host:
        yield gpu if ON_GPU else "cpu"
    launch.bind.cache_clear()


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
