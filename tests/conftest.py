import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import placements

pytest.register_assert_rewrite("backend_suite", "ghost_suite", "ghost_program_suite")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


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
