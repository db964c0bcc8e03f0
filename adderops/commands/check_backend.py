"""One backend's part of the report of `adderops check`, which runs this module as a process of its own."""

import faulthandler
import sys
import traceback

import torch

from adderops import backends
from adderops.commands import check_cases, check_timings

# The exit status for a backend that does not run here. Python's own are 1 and 2.
MISSING = 3
# A kernel that hangs ends the process with a traceback. Cold compilations take a tenth of this.
_PATIENCE_SECONDS = 600


def report(name: str, timed: bool) -> int:
    """Prints what it finds, and returns the exit status."""
    backend = backends.load(name)
    print(backend.describe())
    kinds = ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",)
    devices = [each for each in map(torch.device, kinds) if not backend.refusal(each, torch.float32)]
    passed = True
    for device in devices:
        print(f"on {device}: relative errors against float64, and their bounds")
        with backends.use_backend(name):
            outcomes = [_compare(label, case, device) for label, case in check_cases.cases(device).items()]
            passed &= all(outcomes)
            # The speed of the reference backend, or of Triton's interpreter, tells nothing.
            if timed and passed and name != "reference" and (name == "cpu" or device.type == "cuda"):
                for line in check_timings.lines(device):
                    print(line)
    return int(not passed) if devices else MISSING


def _compare(label: str, case: check_cases.Case, device: torch.device) -> bool:
    print(f"  {label:<35}", end="")  # first, so that a crash shows where it was
    try:
        comparisons = check_cases.run(case, device)
    except Exception:
        print("FAILED", traceback.format_exc(limit=-3).rstrip(), sep="\n")
        return False
    passed = all(each.holds for each in comparisons)
    cells = (
        f"{each.quantity} {each.error:.1e} {'<=' if each.holds else 'EXCEEDS'} {each.bound:.0e}"
        for each in comparisons
    )
    print(f"{'ok' if passed else 'FAILED':<7}{', '.join(cells)}")
    return passed


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.dump_traceback_later(_PATIENCE_SECONDS, exit=True)
    sys.exit(report(sys.argv[1], timed=sys.argv[2] == "timed"))
