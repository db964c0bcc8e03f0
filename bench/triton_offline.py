"""Compiles Triton kernels for a GPU that is not there, through the code that would launch them.

TRITON_INTERPRET must not have been set when Triton was imported.
"""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from adderops.backends.interface import ConvGeometry
from adderops.backends.triton import adder_conv, fused_adder_conv
from bench import sass


@contextlib.contextmanager
def compiling(
    capability: int, execute: Callable[[CompiledKernel, range, tuple[Any, ...]], None] | None = None
) -> Iterator[list[CompiledKernel]]:
    """Launches compile for sm_`capability` and add their kernel to the list, but do not run.

    Tensors can be on the meta device. Launches that share a binary add the same object. `execute` stands
    in for the GPU: it gets each launch's kernel, programs and arguments.
    """
    launched: list[CompiledKernel] = []
    run = triton.JITFunction.run

    def compile_only(function: Any, *arguments: Any, warmup: bool, **keywords: Any) -> None:
        launched.append(run(function, *arguments, warmup=True, **keywords))
        if execute:
            execute(launched[-1], range(*keywords["grid"]), arguments)

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: f"sm_{capability}",  # keys Triton's cache of binaries
        get_current_stream=lambda device: 0,
    )
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", compile_only),
    ):
        yield launched


def disassemble(kernel: CompiledKernel) -> sass.Kernel:
    with tempfile.TemporaryDirectory() as directory:
        cubin = Path(directory, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        (listing,) = sass.kernels(cubin, f"sm_{kernel.metadata.target.arch}")
    return listing


def launch_adder(
    name: str,
    *,
    batch: int = 64,
    channels: int = 64,
    size: int = 56,
    groups: int = 1,
    stride: int = 1,
    dtype: torch.dtype = torch.float32,
    layout: torch.memory_format = torch.contiguous_format,
    sign: bool = False,
    bias: bool = False,
    activation: str = "relu",
) -> None:
    """Runs one pass of a padded 3x3 layer on meta tensors: forward, fused, input_grad or weight_grad."""
    wide = torch.promote_types(dtype, torch.float32)

    def empty(*shape: int, dtype: torch.dtype = wide) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta", memory_format=layout)

    input, weight = empty(batch, channels, size, size, dtype=dtype), empty(channels, channels // groups, 3, 3)
    output = empty(batch, channels, *[(size - 1) // stride + 1] * 2)
    geometry = ConvGeometry((stride, stride), (1, 1, 1, 1), (1, 1), groups)
    if name == "forward":
        adder_conv.forward(input, weight, weight.new_empty(channels) if bias else None, geometry, output)
    elif name == "fused":
        vector, output = weight.new_empty(channels), output.to(dtype)
        fused_adder_conv.forward(input, weight, vector, vector, vector, output, activation, geometry, output)
    else:
        result = input if name == "input_grad" else weight
        getattr(adder_conv, name)(output, input, weight, geometry, sign, result)


def adder_rows() -> list[sass.Row]:
    """The main kernels. Sign gradients have limits of their own: a term takes three or four instructions."""
    rows = []
    for label, name, sign, term, limit in (
        ("forward", "forward", False, sass.ABSOLUTE, sass.LIMIT),
        ("fused forward", "fused", False, sass.ABSOLUTE, sass.LIMIT),
        ("input gradient", "input_grad", False, sass.SATURATE, sass.LIMIT),
        ("sign input gradient", "input_grad", True, sass.SATURATE, sass.LIMIT + 1),
        ("sign weight gradient", "weight_grad", True, sass.MULTIPLY_ADD, 5.5),
    ):
        with compiling(90) as launched:
            launch_adder(name, sign=sign)
        main = [each for each in launched if each.name != "_gather"][-1]
        rows.append(disassemble(main).row(f"triton {label}", term, limit))
    return rows
