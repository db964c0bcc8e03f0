"""The least time that a pass of a layer can take: by the rates of inner_loops.cpp, or by memory traffic."""

import ctypes
import functools
import itertools
import math
import os
import shlex
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from adderops.backends import cpu
from bench import machine
from bench.adder.shapes import Layer
from bench.session import Session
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
    """Compiled for the instruction set that torch and the kernels use."""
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


class Floor(NamedTuple):
    """In seconds. The arithmetic of a GPU is not measured, and is NaN."""

    moving: float  # through the cache that the tensors fit
    from_memory: float
    arithmetic: float

    @property
    def seconds(self) -> float:
        return max(self.arithmetic, self.moving)  # in this order, NaN passes


class Ceiling:
    """Measures the machine, and notes what it finds in the session."""

    def __init__(self, session: Session) -> None:
        self._device, rounds = session.device, 1 if session.rehearse else 7
        self._rates = inner_rates(torch.get_num_threads(), rounds) if session.device.type == "cpu" else {}
        for which, forms in self._rates.items():
            listed = "; ".join(f"{name}: {rate / 1e9:.0f}" for name, rate in forms.items())
            session.note(f"Inner operations of the {which}, in 1e9 terms a second on all threads. {listed}.")
        session.note(f"Copy bandwidth from memory: {machine.copy_bandwidth(session.device) / 1e9:.0f} GB/s.")

    def floor(self, layer: Layer, which: str, sign: bool = False) -> Floor:
        traffic = layer.least_bytes(which)
        rate = max(self._rates["sign gradient" if sign else which].values()) if self._rates else math.nan
        cached, uncached = machine.copy_bandwidth(self._device, traffic), machine.copy_bandwidth(self._device)
        return Floor(traffic / cached, traffic / uncached, layer.terms / rate)
