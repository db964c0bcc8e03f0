"""Builds the native libraries with CMake. They hold no Python or torch symbols, so one wheel serves all."""

import os
import shlex
import subprocess
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

NATIVE = os.environ.get("ADDEROPS_NATIVE") != "0"


class CMakeBuild(build_ext):
    def run(self) -> None:
        destination = Path(self.get_ext_fullpath(self.extensions[0].name)).parent.resolve()
        options = shlex.split(os.environ.get("CMAKE_ARGS", ""))
        # --fresh: an isolated build's CMake and Ninja live at a new path every time.
        for arguments in (
            ["--fresh", "-S", "csrc", "-B", self.build_temp, "-G", "Ninja", *options],
            ["--build", self.build_temp],
            ["--install", self.build_temp, "--prefix", str(destination), "--strip"],
        ):
            if subprocess.run(["cmake", *arguments]).returncode:
                raise CompileError(
                    "the native libraries did not build, for the reason above. "
                    "ADDEROPS_NATIVE=0 installs adderops without them"
                )


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    packages=[
        *find_packages(include=["adderops*"]),
        *(f"adderops.{name}" for name in find_packages(include=["kernels*"])),
    ],
    package_dir={"adderops.kernels": "kernels"},
    ext_modules=[Extension("adderops.lib.native", sources=[])] if NATIVE else [],
    cmdclass={"build_ext": CMakeBuild, "bdist_wheel": AnyPythonWheel},
)
