"""The CPU kernels on torch's own threads: any count, several callers, forked workers and flushing modes."""

import concurrent.futures

import pytest
import torch

from formula import relative_error
from stress.workloads import NAMES, workload
from test_cpu_backend import threads  # noqa: F401

each_family = pytest.mark.parametrize("name", NAMES)


def assert_close(found, wanted, tolerance=2e-5):
    for ours, theirs in zip(found, wanted, strict=True):
        assert relative_error(ours, theirs.double()) <= tolerance


def assert_equal(found, wanted):
    assert all(torch.equal(*pair) for pair in zip(found, wanted, strict=True))


def test_every_thread_count_from_1_to_16(threads):  # noqa: F811
    threads(1)
    wanted = {name: workload(name)() for name in NAMES}
    for count in range(2, 17):
        threads(count)
        for name in NAMES[count % 3 :: 3]:
            assert_close(workload(name)(), wanted[name], 1e-4)


@pytest.mark.parametrize("count", [1, 2])
def test_python_threads_share_layers(threads, count):  # noqa: F811
    """Batch sizes differ, so that callers plan and pack at the same time as others compute."""
    threads(count)
    calls = [(workload(name), size) for name in NAMES for size in (1, 2, 3, 3)]

    def run(call):
        work, size = call
        return work(work.input[:size])

    with concurrent.futures.ThreadPoolExecutor(4, initializer=threads, initargs=(count,)) as pool:
        found = list(pool.map(run, calls))
    for results, call in zip(found, calls, strict=True):
        assert_equal(results, run(call))


def test_forked_loader_workers_after_the_parent_has_computed(threads):  # noqa: F811
    threads(2)
    wanted = [workload(name)() for name in NAMES]
    loader = torch.utils.data.DataLoader(
        NAMES, None, num_workers=2, collate_fn=lambda name: workload(name)(), multiprocessing_context="fork"
    )
    for found, results in zip(loader, wanted, strict=True):
        assert_close(found, results, 1e-4)
    assert_equal(workload(NAMES[0])(), wanted[0])


@pytest.mark.parametrize("flush", [False, True])
@each_family
def test_subnormal_inputs_count_as_nearly_zero(threads, name, flush):  # noqa: F811
    threads(1)  # the mode belongs to one thread
    work = workload(name)
    input = work.input[:2].relu()
    wanted = work(input)
    input = input.where(input > 0, work.input[:2] * 1e-39)
    assert ((input < 0) & (input > -torch.finfo().tiny)).any()
    torch.set_flush_denormal(flush)
    try:
        found = work(input)
    finally:
        torch.set_flush_denormal(False)
    assert_close(found, wanted, 1e-4)
