"""Runs Triton's real launcher on CPU tensors, against stand_in_driver.c. No kernel runs.

It changes the process for good, which must have no NVIDIA driver loaded and must not interpret Triton.
"""

import ast
import contextlib
import ctypes
import os
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton

STREAM = 0x5EA  # the current stream's handle

_Observer = ctypes.CFUNCTYPE(
    None, ctypes.c_char_p, ctypes.c_uint, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)
)


class Driver:
    """Builds in `folder`, and makes the `triton` backend the default for CPU tensors."""

    def __init__(self, folder: Path) -> None:
        from triton.backends.nvidia.driver import CudaDriver

        from adderops import backends

        torch.cuda.is_available()  # torch remembers that it found no driver
        library, source = folder / "libcuda.so.1", Path(__file__).with_suffix(".c")
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library], check=True
        )
        (folder / "libcuda.so").symlink_to(library)
        self._library = ctypes.CDLL(str(library))
        # A cache of its own, since Triton would take the hollow kernels for the real ones.
        os.environ.update(TRITON_LIBCUDA_PATH=str(folder), TRITON_CACHE_DIR=str(folder / "cache"))
        parse = triton.JITFunction.parse
        mock.patch.object(triton.JITFunction, "parse", lambda function: _hollow(parse(function))).start()
        mock.patch.object(backends.load("triton"), "refusal", return_value=None).start()
        mock.patch.dict(backends._PREFERRED, cpu=("triton",)).start()

        driver = CudaDriver()
        driver.get_current_device = lambda: -1  # a CPU tensor's index
        driver.get_current_stream = lambda _: STREAM
        driver.get_device_capability = lambda _: (9, 0)
        triton.runtime.driver.set_active(driver)

    @contextlib.contextmanager
    def observed(self, observer: Callable[[bytes, int, int, Any], None]) -> Iterator[None]:
        """`observer` gets each launch's kernel, programs, stream, and the addresses of its arguments."""
        slot, callback = ctypes.c_void_p.in_dll(self._library, "observer"), _Observer(observer)
        slot.value = ctypes.cast(callback, ctypes.c_void_p).value
        try:
            yield
        finally:
            slot.value = None


def _hollow(module: Any) -> Any:
    """A launch depends only on the signature, and a kernel without its body compiles at once."""
    module.body[0].body = [ast.copy_location(ast.Pass(), module.body[0].body[0])]
    return module
