"""A seeded slice of run_stress.py, and proof that its formula and its checks can be trusted."""

import itertools

import pytest
import torch

import formula
from backend_suite import CASES, over
from native.variants import IN_PROCESS
from stress import exact, runs

# Leaves out the rare cases that take seconds.
MOST_WORK = 5e6


def run_slice(seeds, sanitized, starve=False):
    sets = IN_PROCESS[-1:] if sanitized else IN_PROCESS  # the other tests build that one
    with runs.poisoned_outputs():
        for seed in seeds:
            trial = runs.Trial(seed, sets, MOST_WORK)
            try:
                trial.run(runs.library(trial.instruction_set, sanitized), starve)
            except Exception as error:
                error.add_note(str(trial))
                raise


def test_random_geometries_on_every_instruction_set():
    run_slice(range(1000), sanitized=False)


def test_random_geometries_under_the_sanitizers():
    run_slice(range(1000, 1600), sanitized=True)


def test_every_failed_allocation_is_reported_and_survived():
    run_slice(range(2000, 2150), sanitized=False, starve=True)
    assert all(runs.library(name, False).failed_allocations > 100 for name in IN_PROCESS)


@pytest.mark.parametrize("sign", [False, True])
@over("case", CASES)
def test_native_formula_equals_the_plain_one(case, sign):
    input, weight, _, grad = case.tensors(torch.float64)
    input, weight = (input.round(), weight.round()) if sign else (input, weight)
    *found, reaching = (
        -exact.distance(case, input, weight),
        *exact.gradients(case, input, weight, grad, (sign, sign)),
    )
    torch.testing.assert_close(found, formula.adder_conv2d(case, input, weight, None, grad, sign))
    squares = torch.nn.grad.conv2d_input(input.shape, torch.ones_like(weight), grad**2, *case.arguments)
    torch.testing.assert_close(reaching, squares.sqrt())


class Faulty:
    """A library whose entry points leave the last element of each result as it was."""

    threads = starves = None

    def __init__(self, library):
        self.library = library

    def call(self, entry, params, tensors, *rest):
        present = [each.data for each in tensors if each is not None and each.numel()]
        before = [each[(-1,) * each.dim()].clone() for each in present]
        self.library.call(entry, params, tensors, *rest)
        if not entry.endswith("pack"):
            for each, value in zip(present, before, strict=True):
                each[(-1,) * each.dim()] = value


@pytest.mark.parametrize("family", [family.__name__ for family in runs.FAMILIES])
def test_one_unwritten_element_is_noticed(family):
    """Not in every case: the element may be one that should be NaN."""
    trials = (runs.Trial(seed, IN_PROCESS, MOST_WORK) for seed in itertools.count())
    noticed = 0
    for trial in itertools.islice((each for each in trials if each.family == family), 6):
        try:
            with runs.poisoned_outputs():
                trial.run(Faulty(runs.library(trial.instruction_set, False)))
        except AssertionError:
            noticed += 1
    assert noticed >= 4
