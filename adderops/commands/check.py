"""`adderops check`: whether each backend is right on this machine, as a report to paste into a bug report.

Each backend gets a process of its own. A fault in native code ends its process, and one on a GPU fails every
later call there, and neither may cost the rest of the report.
"""

import argparse
import contextlib
import getpass
import os
import platform
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from adderops import __version__, backends
from adderops.commands import check_backend, shared

# An absolute path, or one from the home folder. The group is its last part.
_PATH = re.compile(r"""(?:(?<![\w./])|(?<=-[IL]))~?/(?:[^\s/'"]+/)*([^\s/'"]+)""")


def register(commands: Any) -> None:
    parser = commands.add_parser("check", help="compare each backend with the formulas, and time it")
    parser.set_defaults(run=_run)
    parser.add_argument(
        "--backend",
        action="append",
        choices=backends.NAMES,
        help="check only this one, and fail if it is missing; may be repeated",
    )
    parser.add_argument("--no-timings", action="store_true", help="only compare")


@shared.reporting_errors
def _run(options: argparse.Namespace) -> None:
    for line in _machine():
        _show(line)
    outcomes = {}
    for name in dict.fromkeys(options.backend or backends.NAMES):
        _show(f"\nBackend {name}")
        outcomes[name] = _check(name, timed=not options.no_timings)
    _show("\n" + ", ".join(f"{name} {outcome}" for name, outcome in outcomes.items()))
    if set(outcomes.values()) - ({"ok"} if options.backend else {"ok", "missing"}):
        raise SystemExit(1)


def _check(name: str, timed: bool) -> str:
    # With -P and this process's path, the child imports the same adderops, whatever the working directory.
    command = [
        sys.executable,
        "-P",
        "-u",
        "-m",
        check_backend.__name__,
        name,
        "timed" if timed else "untimed",
    ]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    ) as child:
        for line in child.stdout or ():
            _show(f"  {line}".rstrip())
    if child.returncode < 0:
        return f"CRASHED ({signal.strsignal(-child.returncode)})"
    return {0: "ok", check_backend.MISSING: "missing"}.get(child.returncode, "FAILED")


def _show(text: str) -> None:
    print(anonymous(text), flush=True)


def anonymous(text: str) -> str:
    """With each path cut to its last part, and the user's name taken out of that."""
    user = ""
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        user = getpass.getuser()
    if home := os.path.expanduser("~").rstrip("/"):  # it may hold spaces, where the pattern would stop
        text = re.sub(rf"{re.escape(home)}(?![\w.-])", "~", text)
    return _PATH.sub(lambda path: f".../{path[1].replace(user, 'USER') if user else path[1]}", text)


def _machine() -> Iterator[str]:
    yield f"adderops {__version__}, torch {torch.__version__}, Python {platform.python_version()}"
    yield f"{platform.system()} {platform.machine()}, {' '.join(platform.libc_ver())}"
    yield f"Processor: {processor()}, {torch.get_num_threads()} threads"
    if not torch.cuda.is_available():
        yield f"GPU: none that torch can use (its CUDA version: {torch.version.cuda})"
        return
    try:
        card = torch.cuda.get_device_properties(0)
        yield f"GPU: {card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"
        yield f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}, driver {_driver()}"
    except RuntimeError as error:  # a broken installation needs the report most
        yield f"GPU: {error}"


def processor() -> str:
    """Virtual machines often hide the model's name, so the numbers that identify the core follow it."""
    lines = _read("/proc/cpuinfo").split("\n\n")[0].splitlines()
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    numbers = [f"{key} {fields[key]}" for key in ("cpu family", "model", "CPU part") if key in fields]
    return f"{fields.get('model name', platform.machine())} ({', '.join(numbers)})"


def _driver() -> str:
    version = re.search(r"\b\d{3,}\.[\d.]+", _read("/proc/driver/nvidia/version"))
    return version[0] if version else "unknown"


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""
