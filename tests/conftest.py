import os
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

# Triton reads this as it is imported. Tests that compile kernels do so in another process, without it.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import placements
from adderops.ops import prepared

pytest.register_assert_rewrite(
    "backend_suite", "fused_suite", "ghost_suite", "fused_ghost_suite", "running_suite"
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_prepared_calls():
    """Tests swap backends' parts, which a prepared call would not notice."""
    prepared.clear()


@pytest.fixture(scope="session")
def data():
    """The folder of the authors' checkpoint, CIFAR-10's test images and the expected values."""
    if "ADDEROPS_TEST_DATA" not in os.environ:
        pytest.skip("ADDEROPS_TEST_DATA is not set")
    return Path(os.environ["ADDEROPS_TEST_DATA"])


@pytest.fixture
def device(request):
    """For the marks of placements.py. A backend's own test module defines this fixture anew."""
    with placements.placed(request.param) as device:
        yield device


@pytest.fixture(scope="session")
def cifar10(data):
    """`cifar10(count)` gives the first test images, normalised as for the authors' checkpoint, and labels."""
    with np.load(data / "cifar10_test.npz") as file:
        images, labels = torch.tensor(file["images"]), torch.tensor(file["labels"]).long()

    def first(count, dtype=torch.float32):
        mean = torch.tensor([0.4914, 0.4822, 0.4465], dtype=dtype)
        std = torch.tensor([0.2023, 0.1994, 0.2010], dtype=dtype)
        return ((images[:count].to(dtype) / 255 - mean) / std).permute(0, 3, 1, 2), labels[:count]

    return first


@pytest.fixture(scope="session")
def mnist(data):
    """MNIST's 10,000 test images, normalised and at 14x14, and their labels."""
    with np.load(data / "mnist_test.npz") as file:
        images, labels = torch.tensor(file["images"]), torch.tensor(file["labels"]).long()
    return torch.nn.functional.avg_pool2d((images[:, None] / 255 - 0.13) / 0.31, 2), labels


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Many tests of every backend are in float64, which the `cuda` backend refuses."""
    try:
        return (yield)
    except RuntimeError as error:
        if "the 'cuda' backend cannot run torch.float64" in str(error):
            pytest.skip("the cuda backend has no float64 kernels")
        raise


def pytest_runtest_logfinish():
    """After a kernel's fault, every CUDA call of the process fails. xdist replaces a worker that ends."""
    if "PYTEST_XDIST_WORKER" in os.environ and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
