"""Build, test, sanitize and benchmark on a GPU, offline.

Each stage runs in processes of its own, so that a crash or a hang costs that stage alone. Nothing is
installed into the Python environment. `--stage check` and `--stage time` each take under ten minutes.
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
from typing import Any

import torch

from bench import report
from bench.gpu_stages import GROUPS, Stage, stages
from bench.records import Record

ROOT = Path(__file__).parents[1]

_GRACE_SECONDS = 6  # for an interrupted process to write its results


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
    (out / "gpu.md").write_text("\n\n".join([_outcomes(state), *map(report.markdown, records)]))
    if stage in state["suites"]:
        report.plot(records, out / "gpu.png")


def _outcomes(state: Mapping[str, Any]) -> str:
    return report.table(["Stage", "", "Seconds"], [[name, *rest] for name, rest in state["stages"].items()])


def _environment(device: str) -> dict[str, str]:
    env = os.environ | {"PYTHONUNBUFFERED": "1"}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, (str(ROOT / "bench" / "site"), env.get("PYTHONPATH"))))
    # For cmake and ninja, and for compute-sanitizer.
    toolkit = Path(env.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    env["PATH"] = os.pathsep.join((str(Path(sys.executable).parent), env["PATH"], str(toolkit)))
    if device == "cuda":
        env.setdefault("TORCH_CUDA_ARCH_LIST", "{}.{}".format(*torch.cuda.get_device_capability()))
    return env


def main(arguments: Sequence[str] | None = None) -> int:
    with tempfile.TemporaryDirectory() as directory:
        results = Path(directory)
        parser = argparse.ArgumentParser(prog="python -m bench.gpu_check", description=__doc__)
        add = parser.add_argument
        add("--stage", nargs="+", choices=[*GROUPS, *stages("cpu", results)], help="default: all")
        add("--skip", nargs="+", choices=list(stages("cpu", results)), default=(), help="stages to leave out")
        add("--out", type=Path, default=Path("results/gpu"), metavar="DIR", help="default: %(default)s")
        add("--seconds", type=float, help="the time limit; default: the sum of the stages' own")
        add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses the command")
        options = parser.parse_args(arguments)
        if options.device == "cuda" and not torch.cuda.is_available():
            parser.error("torch sees no CUDA device; --device cpu rehearses the command without one")
        options.out.mkdir(parents=True, exist_ok=True)
        every = stages(options.device, results)
        wanted = {name for each in options.stage or every for name in GROUPS.get(each, [each])}
        plan = {name: stage for name, stage in every.items() if name in wanted - {*options.skip}}
        seconds = options.seconds or sum(stage.seconds for stage in plan.values())
        passed = run(plan, seconds, results, options.out, _environment(options.device))
    print(_outcomes(json.loads((options.out / "gpu.json").read_text())))
    print(f"The results are in {options.out / 'gpu.md'}")
    return int(not passed)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running stage is stopped too
    sys.exit(main())
