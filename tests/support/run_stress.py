"""Runs seeded random geometries through the CPU kernels, against float64 formulas. See docs/testing.md."""

import argparse
import collections
import sys
import traceback

from native.variants import IN_PROCESS
from stress import runs

MAX_FAILURES = 20


def parse():
    families = [family.__name__ for family in runs.FAMILIES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, help="how many seeds to run")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--shard", type=int, nargs=2, default=(0, 1), metavar=("INDEX", "SHARDS"))
    parser.add_argument("--fast", action="store_true", help="use adderops/lib, without sanitizers")
    parser.add_argument("--starve", action="store_true", help="also fail each allocation of a call in turn")
    parser.add_argument("--sets", nargs="+", choices=IN_PROCESS, default=IN_PROCESS, help="instruction sets")
    parser.add_argument("--only", nargs="+", choices=families, default=families, help="skip other families")
    return parser.parse_args()


def main():
    options = parse()
    index, shards = options.shard
    counts, libraries, failures = collections.Counter(), set(), 0
    with runs.poisoned_outputs():
        for seed in range(options.seed + index, options.seed + options.count, shards):
            trial = runs.Trial(seed, options.sets)
            if trial.family not in options.only:
                continue
            library = runs.library(trial.instruction_set, not options.fast)
            libraries.add(library)
            counts[trial.family] += 1
            try:
                trial.run(library, options.starve)
            except Exception as error:
                again = f"1 --seed {seed} --sets {trial.instruction_set}"
                again += " --fast" * options.fast + " --starve" * options.starve
                report = str(error) if isinstance(error, AssertionError) else traceback.format_exc()
                print(f"FAILED {trial}\n{report}\nAlone: python {sys.argv[0]} {again}\n", flush=True)
                if (failures := failures + 1) == MAX_FAILURES:
                    break
    for library in libraries:
        library.close()  # which reports leaks
    families = ", ".join(f"{count} {family}" for family, count in counts.most_common())
    calls = sum(library.calls for library in libraries)
    starved = (
        f", {sum(library.failed_allocations for library in libraries)} allocations refused" * options.starve
    )
    print(f"{counts.total()} geometries ({families}), {calls} kernel calls{starved}, {failures} failures")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
