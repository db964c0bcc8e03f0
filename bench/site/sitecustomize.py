"""With this folder on PYTHONPATH, a checkout imports without an install: kernels/ is adderops.kernels."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path


class _Kernels:
    @staticmethod
    def find_spec(name: str, *_: object) -> ModuleSpec | None:
        if name != "adderops.kernels":
            return None
        return importlib.util.spec_from_file_location(name, Path(__file__).parents[2] / "kernels/__init__.py")


sys.meta_path.insert(0, _Kernels)
