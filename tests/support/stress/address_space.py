"""Runs every kernel family with ever more room to allocate. A script, since a fault would end the process."""

import concurrent.futures
import contextlib
import ctypes
import gc
import mmap
import resource
from pathlib import Path

import torch

from adderops.backends import cpu
from stress.workloads import NAMES, Workload, workload

M_MMAP_THRESHOLD, M_ARENA_MAX = -3, -8
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p


@contextlib.contextmanager
def room_for(size):
    """Lets the address space grow by `size` bytes."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
    resource.setrlimit(resource.RLIMIT_AS, (used + size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def starve(work):
    """The errors that calls raise until there is room for one, whose results must be the usual ones."""
    torch.set_num_threads(2)
    # libgomp ends the process if it cannot start a thread, and autograd imports modules at its first call.
    x = torch.ones(1 << 20, requires_grad=True)
    torch.autograd.grad(x.exp(), x, x)
    # glibc ends it too if it cannot allocate a library's thread-local variables, at a thread's first call.
    workload("norm")()
    # What capturing a plan leaves behind, garbage and holes in the heap, would serve whole calls.
    gc.collect()
    with room_for(0):
        while libc.malloc(1 << 18):
            pass
    errors, found = [], None
    while found is None:
        try:
            with room_for(int(8192 * (1.15 ** len(errors) - 1))):
                found = work()
        except (RuntimeError, MemoryError) as error:
            errors.append(str(error))
            assert len(errors) < 100, errors[-1]
    assert all(map(torch.equal, found, work()))
    return errors


def main():
    # Or freed memory would stay on the heap, and serve every call.
    libc.mallopt(M_MMAP_THRESHOLD, mmap.PAGESIZE)
    libc.mallopt(M_ARENA_MAX, 1)
    cpu.library()
    print("family, failed calls, of which inside the kernels")
    for name in NAMES:
        with concurrent.futures.ThreadPoolExecutor(1) as pool:  # a new thread has no scratch memory yet
            errors = pool.submit(starve, Workload(name)).result()
        print(name, len(errors), sum("out of memory" in each for each in errors), flush=True)


if __name__ == "__main__":
    main()
