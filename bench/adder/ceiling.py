"""The rates of inner_loops.cpp, compiled for the instruction set that torch and the kernels use."""

import ctypes
import functools
import itertools
import os
import shlex
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from adderops.backends import cpu
from bench.timing import sample

_FLAGS = {"baseline": "", "avx2": "-mavx2 -mfma", "avx512": "-mavx512f -mavx512dq -mfma"}
_STEPS = 4_000_000  # some 15 ms, which dwarfs waking the threads


class _Form(ctypes.Structure):
    _fields_ = (
        ("which", ctypes.c_char_p),
        ("name", ctypes.c_char_p),
        ("run", ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)),
    )


@functools.cache
def _forms() -> list[_Form]:
    source = Path(__file__).with_name("inner_loops.cpp")
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    flags = f"-std=c++20 -O2 -ffp-contract=fast -shared -fPIC {_FLAGS[cpu.instruction_set()]}".split()
    with tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/inner_loops.so"
        subprocess.run([*compiler, *flags, f"-I{source.parents[2]}/csrc", source, "-o", path], check=True)
        first = ctypes.pointer(_Form.in_dll(ctypes.CDLL(path), "forms"))
    return list(itertools.takewhile(lambda form: form.name, (first[i] for i in itertools.count())))


def inner_rates(threads: int, rounds: int = 7) -> dict[str, dict[str, float]]:
    """For each pass, the terms a second of each form on all the threads together: the best of some rounds."""
    rates: dict[str, dict[str, float]] = {}
    with ThreadPoolExecutor(threads) as pool:

        def on_every_thread(form: _Form) -> None:
            list(pool.map(form.run, [_STEPS] * threads))

        for _, form in itertools.product(range(rounds), _forms()):
            seconds = sample(functools.partial(on_every_thread, form), 1, torch.device("cpu"))
            best, name = rates.setdefault(form.which.decode(), {}), form.name.decode()
            best[name] = max(best.get(name, 0), form.run(1) * _STEPS * threads / seconds)
    return rates
