"""Whether the installed Triton compiles for a card that it no longer promises to support."""

import contextlib
import functools
import io

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def _clear(out: tl.tensor) -> None:
    tl.store(out, 0.0)


@functools.cache
def compiler_error(major: int, minor: int) -> str | None:
    """Our kernels need nothing newer than Volta, but an assembler may: CUDA 13's starts at Turing."""
    architecture = 10 * major + minor
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # where Triton prints the code that failed
            triton.compile(ASTSource(_clear, {"out": "*fp32"}), GPUTarget("cuda", architecture, 32))
    except Exception as error:
        lines = str(error).splitlines() or [""]
        cause = next((line for line in lines if "fatal" in line), lines[0])
        return (
            f"Triton {triton.__version__} cannot compile for sm_{architecture} "
            f"({type(error).__name__}: {cause})"
        )
    return None
