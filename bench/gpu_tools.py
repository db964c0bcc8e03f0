"""What only a GPU offers a benchmark: replaying a call without its Python, and timing each of its kernels."""

import re

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from bench.timing import Call

# Kernels are compiled and chosen, and an optimizer's state is made, before the capture.
_WARMING_CALLS = 3


def replayed(call: Call) -> Call:
    """The call as a CUDA graph. `torch.cuda.graph` would spend longer on garbage than a timing takes."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(_WARMING_CALLS):
            call()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # a capture can free nothing
        graph.capture_begin()
        try:
            call()
        finally:
            graph.capture_end()
    torch.cuda.synchronize()

    # The graph holds bare addresses, so the closure that owns the tensors must live on.
    def replay(owner: Call = call) -> None:
        graph.replay()

    return replay


def launches(call: Call) -> list[tuple[str, float]]:
    """The name and the seconds of each kernel, copy and fill of one call, in order."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        call()
        torch.cuda.synchronize()
    events = [each for each in profiler.events() if each.device_type == DeviceType.CUDA]
    events.sort(key=lambda each: each.time_range.start)
    return [(_short(each.name), each.time_range.elapsed_us() / 1e6) for each in events]


def _short(name: str) -> str:
    return re.sub(r"void |\(anonymous namespace\)|\w*::|\([\w:]+\)(?=\d)", "", name).split("(")[0][:100]
