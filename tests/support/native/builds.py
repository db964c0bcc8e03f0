"""Builds the native libraries for tests, incrementally, into a folder per toolchain under build/tests."""

import atexit
import dataclasses
import fcntl
import functools
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from native.remote import RemoteLibrary

SOURCE = Path(__file__).parent
BUILDS = SOURCE.parents[2] / "build" / "tests"


@dataclasses.dataclass(frozen=True)
class Toolchain:
    name: str
    compiler: str
    flags: str
    options: tuple[str, ...] = ()
    emulator: tuple[str, ...] = ()


PLAIN = Toolchain("plain", "g++", "-O3")
# -O1 and line tables alone keep the build short; a report ends the process.
SANITIZED = Toolchain("sanitized", "g++", "-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all")
AARCH64 = Toolchain(
    "aarch64",
    "aarch64-linux-gnu-g++",
    "-O1",
    ("-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"),
    ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"),
)


def unavailable(reason):
    """Skip the test, except in CI, where a skip would hide that nothing was checked."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def require(*tools):
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        unavailable(f"not on the PATH: {', '.join(missing)}")


def build(toolchain, *targets):
    """Bring CMake targets up to date, and return the folder that holds them."""
    require("cmake", "ninja", toolchain.compiler, *toolchain.emulator[:1])
    folder = BUILDS / toolchain.name
    folder.mkdir(parents=True, exist_ok=True)
    configure = ["-S", SOURCE, "-B", folder, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Test", *toolchain.options]
    configure += [f"-DCMAKE_CXX_COMPILER={toolchain.compiler}", f"-DCMAKE_CXX_FLAGS={toolchain.flags}"]
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest-xdist's workers share the folder
        for arguments in (configure, ["--build", folder, "--target", *targets]):
            result = subprocess.run(["cmake", *arguments], capture_output=True, text=True)
            if result.returncode:
                pytest.fail(result.stdout + result.stderr, pytrace=False)
    return folder


@functools.cache
def remote_library(toolchain, target):
    """A library target such as `adderops_cpu_avx2`, served by one runner for all of this process's tests."""
    folder = build(toolchain, "runner", target)
    return served(toolchain, folder, folder / f"lib{target}.so")


def served(toolchain, folder, path):
    """The library at `path`, behind the runner that was built in `folder`."""
    library = RemoteLibrary([*toolchain.emulator, folder / "runner", path])
    atexit.register(library.close)
    return library
