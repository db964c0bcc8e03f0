"""The kernels around cuDNN's weight gradient, as `convolution_weight_grad.Kernels` defines them."""

import ctypes
import functools

import torch
from torch import Tensor

from adderops.backends import cuda
from adderops.backends.interface import Strided
from adderops.backends.native import DTYPES, Layout


class _Centring(ctypes.Structure):
    _fields_ = (
        *[(name, Layout) for name in ("input", "grad", "centred")],
        ("padding", ctypes.c_int64 * 2),
        ("dtype", ctypes.c_int64),
    )


class _Correction(ctypes.Structure):
    _fields_ = (("centring", _Centring), ("products", Layout), ("weight", Layout))


_Call = tuple[Strided, Strided, Strided, tuple[int, ...], torch.dtype]


def centre(input: Tensor, grad: Tensor, padding: tuple[int, ...], centred: Tensor) -> tuple[_Call, Tensor]:
    call = _strided(input), _strided(grad), _strided(centred), padding, input.dtype
    params = _centring(call)
    summary = cuda.workspace("adderops_cuda_centre_workspace", params, 0, input)
    assert summary is not None
    cuda.call("adderops_cuda_centre", params, (input, grad, centred, summary))
    return call, summary


def correct(products: Tensor, weight: Tensor, summary: tuple[_Call, Tensor], out: Tensor) -> None:
    params = _correction(summary[0], _strided(products), _strided(weight))
    cuda.call("adderops_cuda_correct", params, (products, weight, summary[1], out))


def _strided(tensor: Tensor) -> Strided:
    return tensor.shape, tensor.stride()


@functools.lru_cache(maxsize=4096)
def _centring(call: _Call) -> _Centring:
    return _Centring(*call[:4], DTYPES.index(call[4]))


@functools.lru_cache(maxsize=4096)
def _correction(call: _Call, products: Strided, weight: Strided) -> _Correction:
    return _Correction(_centring(call), products, weight)
