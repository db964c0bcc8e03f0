"""The quantized GPU kernels: Triton's interpreted, CUDA's on the host, and both on a GPU if there is one."""

import pytest
import torch

import formula
import test_cuda_backend
import triton_support
from backend_suite import LAYOUTS, over
from formula import Case
from native.emulated_cuda import emulated_cuda  # noqa: F401
from quantized_suite import QuantizedSuite, check, check_finished, operands

pytest.importorskip("triton")
from adderops.kernels.adder import plan

from bench import quantized_offline, triton_offline

compiler = triton_support.compiler
cuda_device, emulator, triton_device = (
    test_cuda_backend.device,
    test_cuda_backend.emulator,
    triton_support.device,
)


class TestCuda(QuantizedSuite):
    examples = 15

    @pytest.fixture
    def device(self, cuda_device):
        return cuda_device

    @over("layout", LAYOUTS)
    @pytest.mark.parametrize(("channels", "kernel"), [(60, "tiled<8>"), (83, "tiled<4>"), (15, "tiled<2>")])
    def test_every_tile_width(self, emulator, channels, kernel, layout):
        emulator.configure(multiprocessors=2, max_blocks=3)
        case = Case(3, 40, 2 * channels, (7, 7), (2, 1), padding=(1, 0), groups=2)
        check(case, "cpu", *operands(case, layout))
        check_finished(case, "cpu", *operands(case, layout))
        assert kernel in emulator.launched[-1]


@triton_support.marks
class TestTriton(QuantizedSuite):
    if triton_support.INTERPRETED:
        cases = ("odd-channels", "strided-1x1", "depthwise-multiplier", "grouped", "one-row")
        examples, layers = 5, formula.cases(max_size=3, max_channels=3)
        test_largest_differences_overflow_nothing = None  # slow, and here every sum has 32 bits

    @pytest.fixture
    def device(self, triton_device):
        return triton_device

    @over("layout", LAYOUTS)
    def test_split_sums_in_several_passes(self, device, monkeypatch, layout):
        monkeypatch.setattr(plan, "MAX_PACKED", 400)
        monkeypatch.setattr(plan, "MAX_RUN", 8)
        case = Case(3, 74, 18, (3, 2), (2, 1), padding=(1, 0), groups=2)
        check(case, device, *operands(case, layout))
        check_finished(case, device, *operands(case, layout))


def spills_and_shared_memory(capability, layer):
    """Spills inside loops: with 64-bit indices there are a few after the last."""
    facts = {}
    for kernel in quantized_offline.compiled(capability, **layer):
        looped = [text for loop in triton_offline.disassemble(kernel).loops() for text in loop]
        facts[kernel.name] = sum("LDL" in text or "STL" in text for text in looped), kernel.metadata.shared
    return facts


@pytest.mark.parametrize(
    ("capability", "layer", "kernel"),
    [
        (80, {"batch": 1, "size": 8, "dtype": torch.bfloat16, "activation": "silu"}, "_add_parts"),
        (80, {"groups": 64, "activation": None}, "_direct"),
        (90, {"groups": 64}, "_direct"),
        (90, {"batch": 1, "size": 6000, "activation": None}, "_tiled"),
    ],
)
def test_triton_compiles(compiler, capability, layer, kernel):
    facts = compiler(spills_and_shared_memory, capability, layer)
    assert kernel in facts
    assert set(facts.values()) == {(0, 0)}, facts


def test_tritons_main_loop_is_tight(compiler):
    (row,) = compiler(quantized_offline.triton_rows)
    assert row.passes, row
