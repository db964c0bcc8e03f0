"""Trains a small network for many steps, with inference in between, and reports the process's memory.

With `--changing`, the batch and image sizes are drawn anew for each step. Exits with 1 if the resident memory
grows by more than 10 MB over the last half of the run, by when the caches of plans are full.
"""

import argparse
import mmap
import random
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import adderops
from adderops import AdderConv2d, AdderLinear, GhostBottleneck, StableBatchNorm1d, StableBatchNorm2d

REPORTS = 10
MOST_GROWTH = 10e6


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def network() -> nn.Module:
    def unit(conv: AdderConv2d) -> list[nn.Module]:
        return [conv, StableBatchNorm2d(conv.out_channels), nn.ReLU()]

    return nn.Sequential(
        nn.Sequential(*unit(AdderConv2d(3, 16, 3, 2, 1)), *unit(AdderConv2d(16, 16, 3, 2, 1, groups=16))),
        GhostBottleneck(16, 32, 16),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        AdderLinear(16, 10),
        StableBatchNorm1d(10),
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.endurance", description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000, help="default: %(default)s")
    parser.add_argument("--changing", action="store_true")
    options = parser.parse_args()
    if options.steps < REPORTS:
        parser.error(f"--steps must be at least {REPORTS}")
    torch.manual_seed(0)
    draw, model, sizes = random.Random(0), network(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def images() -> torch.Tensor:
        if not options.changing:
            return torch.randn(8, 3, 24, 24)
        layout = draw.choice((torch.contiguous_format, torch.channels_last))
        shape = draw.randint(2, 12), 3, draw.randint(8, 40), draw.randint(8, 40)
        return torch.randn(shape).contiguous(memory_format=layout)

    torch.optim.swa_utils.update_bn([images()], model)
    print("| Steps | Resident MB |\n| ---: | ---: |")
    for report in range(1, REPORTS + 1):
        copies = adderops.fuse(model.eval(), report=None), adderops.quantize(model, [images()], report=None)
        model.train()
        for step in range(options.steps // REPORTS):
            x = images()
            optimizer.zero_grad()
            F.cross_entropy(model(x), torch.randint(10, (len(x),))).backward()
            optimizer.step()
            with torch.no_grad():
                copies[step % 2](x)
        sizes.append(resident_bytes())
        print(f"| {report * (options.steps // REPORTS)} | {sizes[-1] / 1e6:.1f} |", flush=True)
    return int(sizes[-1] - sizes[REPORTS // 2 - 1] > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
