"""Max-pooling through csrc/cpu/max_pool.cpp."""

from torch import Tensor

from adderops.backends import cpu
from adderops.backends.interface import ConvGeometry
from adderops.backends.native import conv_params


def forward(input: Tensor, window: Tensor, geometry: ConvGeometry, out: Tensor) -> None:
    """Both maps are float32 and share a layout. Of `window`, which stands for a weight, only sizes count."""
    cpu.call("adderops_max_pool", conv_params(input, window, out, geometry), (input, None, None, out))
