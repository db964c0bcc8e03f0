"""The Ghost operator through adderops.kernels, on the input's device."""

from typing import Any

import torch
from torch import Tensor

from adderops.kernels import ghost

TRACKED = ()


def forward(input: Tensor, *arguments: Any) -> None:
    with torch.cuda.device_of(input):
        ghost.forward(input, *arguments[:6])


def backward(grad: Tensor, *arguments: Any) -> None:
    with torch.cuda.device_of(grad):
        ghost.backward(grad, *arguments)
