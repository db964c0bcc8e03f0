"""Print what a ResNet-20 training step costs the host on the Triton backend: its launches, and its time.

    python -m bench.triton_host [CHECKOUT ...]

Needs a machine without a GPU, and runs against a stand-in driver. Other checkouts take turns with this one.
"""

import collections
import contextlib
import multiprocessing
import runpy
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.stand_in_driver import Driver

LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}
BATCH = 256

# The step's ordinary layers and its loss. Autograd's `add` joins the gradients of a residual connection.
_OTHER_LAYERS = """
    aten::conv2d aten::relu_ aten::adaptive_avg_pool2d aten::cross_entropy_loss aten::ones_like
    ConvolutionBackward0 ReluBackward0 MeanBackward1 AsStridedBackward1 LogSoftmaxBackward0 NllLossBackward0
""".split()  # noqa: SIM905
_LAUNCH_NOTHING = """
    empty empty_like empty_strided new_empty new_empty_strided
    alias as_strided detach flatten narrow reshape select slice unflatten view
""".split()  # noqa: SIM905


class Step:
    def __init__(self, batch: int, size: int, layout: str) -> None:
        import adderops  # not before a worker has chosen its checkout

        self.model = adderops.models.resnet20().to(memory_format=LAYOUTS[layout])
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1, 0.9, weight_decay=5e-4, fused=True)
        self.images = torch.zeros(batch, 3, size, size).contiguous(memory_format=LAYOUTS[layout])
        self.labels = torch.zeros(batch, dtype=torch.int64)
        for _ in range(3):  # after which every call has been prepared
            self.passes()

    def passes(self) -> None:
        self.optimizer.zero_grad()
        F.cross_entropy(self.model(self.images), self.labels).backward()


@contextlib.contextmanager
def _idle_convolutions() -> Iterator[None]:
    """Torch's convolutions only allocate, since a GPU would do their arithmetic."""

    def like(maps: Tensor, *shape: int) -> Tensor:
        layout = torch.contiguous_format if maps.is_contiguous() else torch.channels_last
        return torch.empty(shape, memory_format=layout)

    def forward(input: Tensor, weight: Tensor, *_: Any) -> Tensor:  # ResNet-20's keep the size
        return like(input, len(input), len(weight), *input.shape[2:])

    def backward(_grad: Tensor, input: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
        of_input, _, of_bias = rest[-1]
        bias = weight.new_empty(len(weight)) if of_bias else None
        return torch.empty_like(input) if of_input else None, torch.empty_like(weight), bias

    library = torch.library.Library("aten", "IMPL")
    library.impl("convolution", forward, "CPU")
    library.impl("convolution_backward", backward, "CPU")
    yield  # torch unregisters them as the library is freed


def launches(driver: Driver, layout: str, batch: int = BATCH) -> collections.Counter[str]:
    """Those of the adder layers and the norms: Triton's kernels, and torch's operators as one each."""
    found: collections.Counter[str] = collections.Counter()
    with _idle_convolutions():
        step = Step(batch, 32, layout)
        with (
            driver.observed(lambda kernel, *_: found.update([kernel.decode()])),
            torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler,
        ):
            step.passes()
    return found + collections.Counter(each.name for each in profiler.events() if _counts(each))


def _counts(event: Any) -> bool:
    family, _, name = event.name.partition("::")
    if family != "aten" or name in _LAUNCH_NOTHING or event.name in _OTHER_LAYERS:
        return False
    caller = event.cpu_parent
    if caller is not None and caller.name.startswith("autograd::engine"):
        return False
    while caller is not None:
        if caller.name.startswith("aten::") or caller.name in _OTHER_LAYERS:
            return False
        caller = caller.cpu_parent
    return True


_worker: dict[str, Any] = {}


def _start(checkout: Path, folder: Path) -> None:
    sys.path.insert(0, str(checkout))
    runpy.run_path(str(checkout / "bench/site/sitecustomize.py"))
    torch.set_num_threads(1)
    _worker["driver"] = Driver(folder)


def _launch_count(layout: str) -> int:
    return launches(_worker["driver"], layout).total()


@contextlib.contextmanager
def _one_multiprocessor() -> Iterator[None]:
    """Tiny maps fill it as the full batch does an H100, and so take the same launches."""
    from adderops.kernels import launch

    with mock.patch.object(launch, "NOMINAL_MULTIPROCESSORS", 1):
        launch.multiprocessors.cache_clear()
        yield
    launch.multiprocessors.cache_clear()


def _seconds(layout: str) -> list[tuple[float, float]]:
    """Of the passes and of the optimizer, in a few steps. Tiny maps leave the passes no arithmetic."""
    times = []
    with _idle_convolutions(), _one_multiprocessor():
        if layout not in _worker:
            _worker[layout] = Step(2, 8, layout)
        step = _worker[layout]
        for _ in range(10):
            start = time.thread_time()
            step.passes()
            middle = time.thread_time()
            step.optimizer.step()
            times.append((middle - start, time.thread_time() - middle))
    return times[2:]


def main() -> None:
    checkouts = [Path(__file__).parents[1], *(Path(each).resolve() for each in sys.argv[1:])]
    print("| Checkout | Layout | Launches | Passes, ms | Optimizer, ms | Step, ms |\n" + "| --- " * 6 + "|")
    with contextlib.ExitStack() as stack:
        workers = []
        for checkout in checkouts:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (checkout, folder))
            workers.append(stack.enter_context(pool))
        for layout in LAYOUTS:
            rounds = [[each.submit(_seconds, layout).result() for each in workers] for _ in range(10)]
            for checkout, worker, own in zip(checkouts, workers, zip(*rounds, strict=True), strict=True):
                steps = [(*each, sum(each)) for times in own for each in times]
                medians = [f"{1e3 * statistics.median(each):.2f}" for each in zip(*steps, strict=True)]
                count = worker.submit(_launch_count, layout).result()
                print("|", " | ".join((str(checkout), layout, str(count), *medians)), "|")


if __name__ == "__main__":
    main()
