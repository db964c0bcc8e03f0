"""Build, test, sanitize and benchmark on a GPU, offline and within eight minutes.

Each stage runs in processes of its own, so that a crash or a hang costs that stage alone. Nothing is
installed into the Python environment.
"""

import argparse
import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from bench import report
from bench.records import Record

ROOT = Path(__file__).parents[1]
# Holds the editable install that makes `adderops.kernels` importable from the checkout.
SITE = ROOT / "build" / "site"

_GRACE_SECONDS = 6  # for an interrupted process to write its results


class Stage(NamedTuple):
    seconds: float  # its share of the time limit
    log: str
    commands: list[list[str]]  # run side by side


def stages(device: str, results: Path) -> dict[str, Stage]:
    python = [sys.executable, "-m"]

    def suite(name: str, *options: str, out: Path = results) -> list[str]:
        return [*python, "bench", name, "--device", device, "--quick", "--out", str(out), *options]

    def warm(name: str, only: str) -> list[str]:
        return suite(name, "--rehearse", "--only", only, out=Path(tempfile.mkdtemp(dir=results)))

    sanitized = [[*python, "bench.gpu_workload", "cpu"]]
    if device == "cuda":
        options = ["--error-exitcode", "1", "--target-processes", "application-only"]
        for library in ("2at6native", "gemm", "gemv", "nvjet"):  # parts of torch's and cuBLAS's kernel names
            options += ["--kernel-name-exclude", f"kns={library}"]
        # With the caching allocator, an overrun would land in memory that the process owns.
        sanitizer = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", *options]
        sanitized = [
            [*sanitizer, "--tool", tool, *python, "bench.gpu_workload", backend]
            for tool in ("memcheck", "racecheck")
            for backend in ("triton", "cuda")
        ]
    forms = [warm("layers", only) for only in ("compiled unfold", "compiled taps nchw", "compiled taps nhwc")]
    trained = "ADDEROPS_TEST_DATA" in os.environ  # the fused suite times the authors' network
    if trained:
        forms.append(warm("fused", "(fused|unfused|ours).*"))
    tests = [
        *python,
        "pytest",
        "-m",
        "gpu",
        "-n",
        "auto",
        "--maxprocesses",
        "6",
        "--tb=short",
        "--durations=10",
    ]
    eager = "--only", "(?!.*compile).*"  # compiling a whole GhostNet takes minutes
    return {
        "build": Stage(70, "build", [[sys.executable, "setup.py", "build_ext", "--inplace"]]),
        "tests": Stage(110, "tests", [tests]),
        "sanitizer": Stage(50, "sanitizer", sanitized),
        # Compiling side by side beforehand leaves the timed stages their time for timing.
        "compile": Stage(
            45, "bench", [*forms, warm("layers", "(ours|triton).*"), warm("models", "(ours|triton).*")]
        ),
        "layers": Stage(80, "bench", [suite("layers")]),
        "models": Stage(50, "bench", [suite("models")]),
        **({"fused": Stage(20, "bench", [suite("fused", *eager)])} if trained else {}),
        "ghost_modules": Stage(15, "bench", [suite("ghost_modules", *eager)]),
        "ghostnet": Stage(20, "bench", [suite("ghostnet", *eager)]),
    }


def execute(commands: Sequence[Sequence[str]], log: Path, seconds: float, env: Mapping[str, str]) -> str:
    """Run commands side by side, and say how they ended."""
    deadline, processes = time.monotonic() + seconds - _GRACE_SECONDS, list[subprocess.Popen[bytes]]()
    # Children would inherit an ignored SIGINT, as a shell gives background jobs, but not a handler.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with log.open("a") as file:
        try:
            for command in commands:
                print(f"$ {shlex.join(command)}", file=file, flush=True)
                processes.append(
                    subprocess.Popen(command, stdout=file, stderr=file, cwd=ROOT, env=env, process_group=0)
                )
            codes = [process.wait(max(0, deadline - time.monotonic())) for process in processes]
        except subprocess.TimeoutExpired:
            return "ran out of time"
        except OSError as error:
            return f"failed: {error}"
        finally:
            _stop(processes)
    return f"failed with status {', '.join(map(str, codes))}" if any(codes) else "passed"


def _stop(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    for how in (signal.SIGINT, signal.SIGKILL):
        deadline = time.monotonic() + _GRACE_SECONDS
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, how)
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))


def run(plan: Mapping[str, Stage], seconds: float, results: Path, out: Path, env: Mapping[str, str]) -> bool:
    """Run the stages in turn. Each may use the time that those before it left over."""
    end, remaining, passed = time.monotonic() + seconds, sum(stage.seconds for stage in plan.values()), True
    for name, stage in plan.items():
        start, log = time.monotonic(), out / f"{stage.log}.log"
        # A limit below the shares' sum shrinks them all alike.
        allowed = max(end - start - (remaining - stage.seconds), (end - start) * stage.seconds / remaining)
        remaining -= stage.seconds
        print(f"{name}: up to {allowed:.0f} s, writing to {log}", flush=True)
        outcome = execute(stage.commands, log, allowed, env)
        passed &= outcome == "passed"
        print(f"{name}: {outcome}", flush=True)
        if outcome != "passed":
            print(*log.read_text(errors="replace").splitlines()[-12:], sep="\n", flush=True)
        _publish(name, [outcome, f"{time.monotonic() - start:.0f}"], results, out)
    return passed


def _publish(stage: str, outcome: list[str], results: Path, out: Path) -> None:
    """Add a stage's outcome and records to those in `out`, which may be an earlier command's."""
    path = out / "gpu.json"
    state: dict[str, Any] = json.loads(path.read_text()) if path.exists() else {"stages": {}, "suites": {}}
    state["stages"][stage] = outcome
    state["suites"].pop(stage, None)
    for fresh in results.glob(f"{stage}-*.json"):
        state["suites"][stage] = json.loads(fresh.read_text())
    path.write_text(json.dumps(state, indent=1))
    records = [Record.from_json(record) for record in state["suites"].values()]
    outcomes = report.table(
        ["Stage", "", "Seconds"], [[name, *rest] for name, rest in state["stages"].items()]
    )
    (out / "gpu.md").write_text("\n\n".join([outcomes, *map(report.markdown, records)]))
    if stage in state["suites"]:
        report.plot(records, out / "gpu.png")


def _environment(device: str) -> dict[str, str]:
    if not (SITE / "sitecustomize.py").exists():
        offline = ["--no-index", "--no-deps", "--no-build-isolation"]
        install = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "-q",
            *offline,
            "-U",
            "-t",
            str(SITE),
            "-e",
            str(ROOT),
        ]
        subprocess.run(install, env=os.environ | {"ADDEROPS_NATIVE": "0"}, check=True)
        # Python reads no .pth file from PYTHONPATH unless asked to.
        (SITE / "sitecustomize.py").write_text(
            "import os, site\nsite.addsitedir(os.path.dirname(__file__))\n"
        )
    env = os.environ | {"PYTHONUNBUFFERED": "1"}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, (str(SITE), env.get("PYTHONPATH"))))
    env["PATH"] = os.pathsep.join((str(Path(sys.executable).parent), env["PATH"]))  # for cmake and ninja
    if device == "cuda":
        env.setdefault("TORCH_CUDA_ARCH_LIST", "{}.{}".format(*torch.cuda.get_device_capability()))
    return env


def main(arguments: Sequence[str] | None = None) -> int:
    with tempfile.TemporaryDirectory() as directory:
        results = Path(directory)
        parser = argparse.ArgumentParser(prog="python -m bench.gpu_check", description=__doc__)
        add = parser.add_argument
        add("--stage", nargs="+", choices=list(stages("cpu", results)), help="default: all")
        add("--out", type=Path, default=Path("results/gpu"), metavar="DIR", help="default: %(default)s")
        add("--seconds", type=float, default=460, help="the time limit; default: %(default)s")
        add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses the command")
        options = parser.parse_args(arguments)
        if options.device == "cuda" and not torch.cuda.is_available():
            parser.error("torch sees no CUDA device; --device cpu rehearses the command without one")
        options.out.mkdir(parents=True, exist_ok=True)
        plan = {
            name: stage
            for name, stage in stages(options.device, results).items()
            if not options.stage or name in options.stage
        }
        passed = run(plan, options.seconds, results, options.out, _environment(options.device))
    print(f"The results are in {options.out / 'gpu.md'}")
    return int(not passed)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running stage is stopped too
    sys.exit(main())
