"""One case for each seed: its family, instruction set and thread count."""

import contextlib
import functools

import pytest
import torch

import adderops
from adderops.backends import cpu, native
from native.builds import PLAIN, SANITIZED, remote_library, served
from stress import adder, exact, ghost, plans
from stress.draws import MOST_WORK, Draw

# Each family's share of the seeds.
FAMILIES = {
    adder.plain: 41.6,
    adder.fused: 16,
    adder.distance: 5,
    adder.quantized: 12,
    ghost.operator: 12,
    ghost.module: 3,
    ghost.product: 5,
    ghost.stable_norm: 1,
    plans.plan: 4.4,
}
# AVX-512 has the most kernels of its own.
SETS = ("avx512", "avx512", "avx2", "baseline")


@functools.cache
def library(instruction_set, sanitized):
    """Always in another process, for its guard zones and so that a crash fails only one case."""
    target = f"adderops_cpu_{instruction_set}"
    if sanitized:
        return remote_library(SANITIZED, target)
    return served(PLAIN, exact.tools(), native.DIRECTORY / f"lib{target}.so")


@contextlib.contextmanager
def poisoned_outputs():
    """In deterministic mode torch fills what `empty` returns with NaN. The public switch imports Inductor."""
    before, threads = torch.are_deterministic_algorithms_enabled(), torch.get_num_threads()
    torch._C._set_deterministic_algorithms(True)
    torch.set_num_threads(1)  # for the formulas; a case sets the kernels' own count
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before)
        torch.set_num_threads(threads)


class Trial:
    """The case of one seed. `sets` are those on offer, and the last stands in for any other."""

    def __init__(self, seed, sets, most_work=MOST_WORK):
        self._draw = draw = Draw(seed, most_work)
        (self._run,) = draw.choices(list(FAMILIES), list(FAMILIES.values()))
        self.seed, self.family = seed, self._run.__name__
        drawn = draw.choice(SETS)
        self.instruction_set = drawn if drawn in sets else sets[-1]
        self.threads = draw.choice((1, 2, draw.randint(1, 16), draw.randint(1, 16)))
        draw.layouts()

    def run(self, library, starve=False):
        with pytest.MonkeyPatch.context() as patch, adderops.use_backend("cpu"):
            patch.setattr(cpu, "library", lambda: library)
            patch.setattr(library, "threads", self.threads)
            patch.setattr(library, "starves", starve)
            self._run(self._draw)
        self._draw.check_operands_unchanged()

    def __str__(self):
        notes = ", ".join(f"{name}={value}" for name, value in self._draw.notes.items())
        return f"seed {self.seed}: {self.family} on {self.instruction_set}, {self.threads} threads, {notes}"
