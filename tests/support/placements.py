"""Each backend with a device it runs on. `on_every_backend` gives a test the `device` argument."""

import contextlib

import pytest
import torch

_GPU = (pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))
_ON_GPU = [pytest.param(name, marks=_GPU) for name in ("triton", "cuda")]

on_every_backend = pytest.mark.parametrize("device", ["reference", "cpu", *_ON_GPU], indirect=True)
on_fast_backends = pytest.mark.parametrize("device", ["cpu", *_ON_GPU], indirect=True)
on_gpu_backends = pytest.mark.parametrize("device", _ON_GPU, indirect=True)


@contextlib.contextmanager
def placed(backend):
    """Selects the backend, makes cuDNN repeatable and precise, and yields the device."""
    import adderops  # which imports Triton, so not before conftest.py has set the environment

    with (
        adderops.use_backend(backend),
        torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False),
    ):
        yield "cuda" if backend in ("triton", "cuda") else "cpu"
