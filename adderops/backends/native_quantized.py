"""The arguments of the native quantized entry points. The struct mirrors csrc/adderops.h."""

import ctypes

from torch import Tensor

from adderops.backends.ghost_interface import ACTIVATIONS
from adderops.backends.interface import ConvGeometry
from adderops.backends.native import Conv, conv_params


class Quantized(ctypes.Structure):
    _fields_ = (("conv", Conv), ("activation", ctypes.c_int64))


def quantized_params(
    input: Tensor, weight: Tensor, output: Tensor, geometry: ConvGeometry, activation: str
) -> Quantized:
    return Quantized(conv_params(input, weight, output, geometry), ACTIVATIONS.index(activation))
