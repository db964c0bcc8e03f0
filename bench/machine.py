"""What a result was measured on, and how fast that machine moves memory."""

import functools
import importlib.metadata
import math
import platform
import subprocess
from pathlib import Path

import torch

from adderops.commands.check import processor
from bench.timing import sample

_PACKAGES = ("adderops", "torch", "triton", "timm", "onnxruntime", "openvino")
_UNCACHED_BYTES = 1 << 29  # beyond the last-level cache of any one socket's cores
_SIZES_PER_OCTAVE = 8  # a copy of half the size may fit a cache that the tensors do not


def describe(device: torch.device) -> dict[str, str]:
    facts = {
        "cpu": processor(),
        "instruction set": torch.backends.cpu.get_cpu_capability(),
        "threads": str(torch.get_num_threads()),
    }
    if device.type == "cuda":
        facts["gpu"] = torch.cuda.get_device_name()
        facts["CUDA"], facts["cuDNN"] = str(torch.version.cuda), str(torch.backends.cudnn.version())
    facts["python"] = platform.python_version()
    for name in _PACKAGES:
        for distribution in importlib.metadata.distributions(name=name):
            facts.setdefault(name, distribution.version)
    git = subprocess.run(
        "git describe --always --dirty", shell=True, cwd=Path(__file__).parent, capture_output=True, text=True
    )
    return facts | ({"commit": git.stdout.strip()} if git.returncode == 0 else {})


def copy_bandwidth(device: torch.device, footprint: int = _UNCACHED_BYTES) -> float:
    """Bytes read plus bytes written a second, by the best of several copies that touch `footprint` bytes.

    Data that fits a cache stays there between calls, so a limit for small tensors needs a small copy. No
    copy counts as slower than a larger one, which keeps the cost of the call itself out of the limit.
    """
    largest = _SIZES_PER_OCTAVE * int(math.log2(_UNCACHED_BYTES))
    smallest = min(largest, int(_SIZES_PER_OCTAVE * math.log2(max(footprint, 1024))))
    steps = {smallest, *range(largest, smallest, -_SIZES_PER_OCTAVE)}
    return max(_copy_rate(device, int(2 ** (step / _SIZES_PER_OCTAVE))) for step in steps)


@functools.cache
def _copy_rate(device: torch.device, footprint: int) -> float:
    source = torch.ones(footprint // 8, device=device)
    target = source.clone()
    repeats = min(64, max(1, (1 << 26) // footprint))
    return footprint / min(sample(lambda: target.copy_(source), repeats, device) for _ in range(5))
