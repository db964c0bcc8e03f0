"""The Ghost kernels and the adder epilogue as a GPU would get them. Helpers run in `compiler`."""

import itertools

import pytest
import torch

import triton_support
from backend_suite import over

pytest.importorskip("triton")
from adderops.kernels import ghost
from bench import disassembly, triton_offline
from bench.triton_ghost_offline import ghost_rows, launch_ghost

compiler = triton_support.compiler

INFERENCE = {"norm": "bias", "backward": False}
# Between them, every branch on a constant, every dtype and both architectures.
VARIANTS = {
    "module": (90, {}),
    "strided": (80, {"keep": False, "stride": 2, "kernel": (5, 5), "activation": "identity"}),
    "ratio-3": (80, {"multiplier": 2, "kernel": (1, 3), "activation": "silu", "dtype": torch.float64}),
    "primary": (90, {"multiplier": 0, "activation": "hardswish", "dtype": torch.float16, "norm": "tracked"}),
    "7x7": (80, {**INFERENCE, "kernel": (7, 7), "activation": "relu6", "dtype": torch.float32}),
    "64-bit-indices": (90, {**INFERENCE, "size": 2000, "residual": True}),
}


def launches(capability, **layer):
    with triton_offline.compiling(capability) as launched:
        launch_ghost(**layer)
    return launched


def facts(kernels):
    """Each kernel's architecture, and whether it has atomics."""
    return {(each.metadata.target.arch, "atom." in each.asm["ptx"]) for each in kernels}


def ghost_facts(capability, layer):
    return facts(launches(capability, **layer))


def gate_and_epilogue_facts(capability, dtype, activation):
    maps = torch.empty(2, 8, 5, 5, dtype=dtype, device="meta")
    with triton_offline.compiling(capability) as launched:
        ghost.gate(maps, maps, {"silu": "sigmoid", "hardswish": "hardsigmoid"}[activation], False, maps)
        for groups in (1, 64):
            triton_offline.launch_adder(
                "fused", batch=1, size=7, groups=groups, dtype=dtype, activation=activation
            )
    return {each.name for each in launched}, facts(launched)


def binaries(layers):
    return len({each.hash for layer in layers for each in launches(90, **layer)})


def launch_count(layer):
    return len(launches(90, **layer))


@over("variant", VARIANTS)
def test_compiles(compiler, variant):
    assert compiler(ghost_facts, *variant) == {(variant[0], False)}


@pytest.mark.parametrize("variant", [(80, torch.float64, "silu"), (90, torch.bfloat16, "hardswish")], ids=str)
def test_gate_and_adder_epilogue_compile(compiler, variant):
    names, found = compiler(gate_and_epilogue_facts, *variant)
    assert ("_gather" in names) == (variant[1] != torch.float64)
    assert found == {(variant[0], False)}


def test_no_size_layout_or_kind_of_norm_compiles_again(compiler):
    axes = {
        "batch": (1, 3, 256),
        "size": (1, 7, 32, 225),
        "channels": (1, 16, 19),
        "channels_last": (False, True),
        "norm": ("batch", "frozen", "bias"),
    }
    layers = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    assert compiler(binaries, layers) == 7


def test_launches(compiler):
    layers = INFERENCE, {"norm": "frozen", "backward": False}, {"backward": False}, {}
    assert [compiler(launch_count, layer) for layer in layers] == [1, 1, 3, 7]
    assert compiler(launch_count, VARIANTS["primary"][1]) == 4


def test_main_loops_are_tight_and_nothing_spills(compiler):
    report = compiler(ghost_rows)
    assert all(row.passes and row.loads_per_term >= 1 for row in report), disassembly.table(report)
