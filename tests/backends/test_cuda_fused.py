"""The CUDA adder kernels' epilogue, on the host under the sanitizers and on a GPU if there is one."""

# ruff: noqa: F811 (imported fixtures)

import pytest
import torch

from backend_suite import LAYOUTS, over
from formula import Case
from fused_suite import FusedAdderConvSuite, check, laid_out, operands, run
from native.emulated_cuda import device, emulated_cuda, emulator  # noqa: F401
from test_cuda_backend import BY_KERNEL, SPLIT


class TestCuda(FusedAdderConvSuite):
    examples = 15
    layers = {"16-wide": Case(2, 16, 16, (8, 8)), "halving": Case(3, 16, 32, (8, 8), stride=(2, 2))}  # noqa: RUF012

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
    @over("layout", LAYOUTS)
    @over("case", {**BY_KERNEL, "split": SPLIT["32"]})
    def test_dtypes(self, device, case, layout, dtype):
        """Through every kernel, and without float64."""
        check(case, device, laid_out(layout, operands(case, dtype)), "hardswish")


def test_residual_off_16_byte_boundaries(device):
    case = Case(2, 16, 16, (5, 5))
    *tensors, residual = laid_out(torch.channels_last, operands(case))
    shifted = torch.empty(residual.numel() + 1, device=device)[1:].as_strided(
        residual.shape, residual.stride()
    )
    wanted = run(case, device, [*tensors, residual], "relu")
    assert torch.equal(run(case, device, [*tensors, shifted.copy_(residual)], "relu"), wanted)


def test_takes_one_launch(emulator, monkeypatch):
    monkeypatch.delattr("adderops.backends.cuda.adder_conv.forward")
    case = Case(3, 8, 28, (7, 7))
    check(case, "cpu", operands(case), "relu")
    assert emulator.launches == [1]
