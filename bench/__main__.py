"""Run one benchmark suite and write its results as a table, JSON and a plot."""

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from bench import report, suites
from bench.session import Session


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("suite", choices=[module.name for module in pkgutil.iter_modules(suites.__path__)])
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--filter", default="", metavar="REGEX", help="keep the cases whose names contain a match")
    add("--only", default="", metavar="A,B", help="keep these contenders; each may be a regular expression")
    add("--out", type=Path, default=Path("results"), metavar="DIR", help="default: %(default)s")
    add("--quick", action="store_true", help="take the suite's short list of cases")
    add("--rehearse", action="store_true", help="run everything once, which fills the compile caches")
    add("--rounds", type=int, default=Session.rounds, help="default: %(default)s")
    add("--seed", type=int, default=Session.seed, help="of the values, and of any shapes that are drawn")
    add("--checkpoint", type=Path, action="append", default=[], help="a further trained network to time")
    options = vars(parser.parse_args(arguments))
    if options["device"] == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")
    if options["rounds"] < 1:
        parser.error("--rounds must be positive")
    options["device"] = torch.device(options["device"])
    options["only"] = tuple(filter(None, options["only"].split(",")))

    session = Session(**options)
    torch.manual_seed(session.seed)
    torch.backends.cudnn.benchmark = True
    try:
        importlib.import_module(f"{suites.__name__}.{session.suite}").run(session)
        session.take_profiles()
    finally:  # an interrupted run keeps what it has measured
        session.record.save(session.path.with_suffix(".json"))
        text = report.markdown(session.record)
        session.path.with_suffix(".md").write_text(text)
        print(text)
        report.plot([session.record], session.path.with_suffix(".png"))
    if not any(row.results or row.errors for row in session.rows):
        parser.error("--filter and --only left nothing to measure")
    return int(any(row.errors for row in session.rows))


if __name__ == "__main__":
    sys.exit(main())
