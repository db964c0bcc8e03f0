"""What Python assumes about csrc/adderops.h, as assertions that a C compiler checks against the header."""

import ctypes
import importlib
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from adderops.backends import native
from adderops.backends.batch_norm_interface import Norm, Running
from adderops.backends.ghost_interface import ACTIVATIONS, GhostGradients
from adderops.backends.native_ghost import ghost_tensors

ROOT = Path(__file__).parents[2]
COMPILER = shutil.which("cc") or shutil.which("gcc") or shutil.which("clang")

pytestmark = pytest.mark.skipif(not COMPILER, reason="needs a C compiler")


def mirrors():
    for path in (ROOT / "adderops").rglob("*.py"):
        if "Structure)" in path.read_text():
            name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
            importlib.import_module(name.removesuffix(".__init__"))
    return [each for each in ctypes.Structure.__subclasses__() if each.__module__.startswith("adderops.")]


def c_type(kind):
    """`GhostModule` is `adderops_ghost_module`. A pointer may be of any type, and is None."""
    if issubclass(kind, ctypes.Array):
        return c_type(kind._type_)
    if issubclass(kind, ctypes.Structure):
        return "adderops" + re.sub("([A-Z])", r"_\1", kind.__name__.lstrip("_")).lower()
    scalars = {ctypes.c_int64: "int64_t", ctypes.c_double: "double", ctypes.c_float: "float"}
    return None if kind is ctypes.c_void_p else scalars[kind]


def conditions(mirror):
    struct = c_type(mirror)
    yield f"sizeof({struct}) == {ctypes.sizeof(mirror)}"
    for name, kind in mirror._fields_:
        field = f"(({struct} *)0)->{name}"
        yield f"offsetof({struct}, {name}) == {getattr(mirror, name).offset}"
        yield f"sizeof({field}) == {ctypes.sizeof(kind)}"
        if element := c_type(kind):
            index = "[0]" * kind.__name__.count("_Array_")
            yield f"_Generic({field}{index}, {element}: 1, default: 0)"


def errors(conditions):
    lines = [
        "#include <stddef.h>",
        '#include "adderops.h"',
        *[f'_Static_assert({each}, "{each}");' for each in conditions],
    ]
    header = next((ROOT / "csrc").rglob("adderops.h"))
    command = [COMPILER, "-std=c11", "-fsyntax-only", "-I", header.parent, "-x", "c", "-"]
    result = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    return result.stderr if result.returncode else ""


@pytest.mark.parametrize("mirror", mirrors(), ids=c_type)
def test_a_struct_has_the_headers_fields(mirror):
    assert not errors(conditions(mirror))


def test_enumerations_have_the_headers_order():
    dtypes = [str(each).removeprefix("torch.") for each in native.DTYPES]
    pairs = [*enumerate(dtypes), *enumerate(ACTIVATIONS)]
    assert not errors(f"ADDEROPS_{name.upper()} == {index}" for index, name in pairs)


def test_ghost_addresses_have_the_headers_order():
    norms = [Norm(*[f"norm[{i}].{name}" for name in ("weight", "bias", "mean", "var")]) for i in (0, 1)]
    running = [Running(*[f"running[{i}].{name}" for name in ("mean", "var", "count")]) for i in (0, 1)]
    of_norms = [f"norm_grad[{i}].{name}" for i in (0, 1) for name in ("weight", "bias")]
    gradients = GhostGradients("input_grad", "weight_grad", *of_norms)
    names = ghost_tensors("input", "weight", "residual", "output", *norms, gradients, "workspace", running)
    offsets = [f"offsetof(adderops_ghost_tensors, {name}) == {8 * i}" for i, name in enumerate(names)]
    assert not errors([*offsets, f"sizeof(adderops_ghost_tensors) == {8 * len(names)}"])


SIZES, STRIDES = native.Layout._fields_


@pytest.mark.parametrize(
    "fields",
    [[STRIDES, SIZES], [SIZES], [SIZES, ("steps", STRIDES[1])], [SIZES, ("strides", ctypes.c_double * 4)]],
    ids=["swapped", "missing", "renamed", "retyped"],
)
def test_a_drift_is_found(fields):
    assert errors(conditions(type("Layout", (ctypes.Structure,), {"_fields_": fields})))
