"""Interleaved timing: contenders take turns, so that drifting clocks and busy neighbours touch all alike."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch

Call = Callable[[], object]
Context = Callable[[], contextlib.AbstractContextManager[object]]

# Far above the resolution of the clock and of CUDA events, and below a scheduler's time slice.
_SAMPLE_SECONDS = 0.002
_MIN_ROUNDS = 3


@dataclasses.dataclass(frozen=True)
class Timing:
    """Seconds a call."""

    median: float
    p10: float
    p90: float
    samples: int


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


def sample(call: Call, repeats: int, device: torch.device) -> float:
    """Mean seconds of back-to-back calls. On a GPU, gaps that the host leaves between launches count."""
    if device.type == "cuda":
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize()
        start.record()
        for _ in range(repeats):
            call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / repeats
    begin = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - begin) / repeats


def interleave(
    calls: Mapping[str, tuple[Call, Context]], device: torch.device, rounds: int, seconds: float
) -> dict[str, Timing]:
    """Time calls that have run once already. One too slow for `rounds` in `seconds` sits out some rounds."""
    plans, samples = {}, {name: list[float]() for name in calls}
    for name, (call, context) in calls.items():
        with context():
            estimate = sample(call, 1, device)
        if estimate > seconds:  # nothing that the first round would warm up matters beside this
            samples[name].append(estimate)
        turns = min(rounds, max(_MIN_ROUNDS, int(seconds / estimate))) - len(samples[name])
        plans[name] = math.ceil(_SAMPLE_SECONDS / estimate), {i * rounds // turns for i in range(turns)}
    names = list(calls)
    for index in range(rounds if names else 0):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            (call, context), (repeats, turns_taken) = calls[name], plans[name]
            if index in turns_taken:
                with context():
                    if repeats > 1:  # a short call would pay for the caches and threads another left cold
                        call()
                    samples[name].append(sample(call, repeats, device))
    return {name: _summary(values) for name, values in samples.items()}


def _summary(samples: list[float]) -> Timing:
    median, p10, p90 = np.percentile(samples, (50, 10, 90)).tolist()
    return Timing(median, p10, p90, len(samples))
