"""The running statistics after an adder layer, through csrc/cpu/running_statistics.cpp."""

import ctypes

from torch import Tensor

from adderops.backends import cpu


class CatchUp(ctypes.Structure):
    _fields_ = (
        *[(name, ctypes.c_int64) for name in ("samples", "channels", "pixels", "channels_last")],
        *[
            (name, ctypes.c_double)
            for name in ("noise_per_scatter", "drift_per_variance", "momentum", "unbias")
        ],
    )


def catch_up(params: CatchUp, input: Tensor, *statistics: Tensor) -> None:
    """All is float32 and dense. `statistics` are the batch's mean and variance, and then the running ones."""
    cpu.call("adderops_catch_up_statistics", params, (input, *statistics))
