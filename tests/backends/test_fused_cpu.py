import pytest

import adderops
from fused_suite import FusedAdderConvSuite
from native.variants import cpu_variant  # noqa: F401


@pytest.fixture
def device(cpu_variant):  # noqa: F811
    with adderops.use_backend("cpu"):
        yield "cpu"


class TestCpu(FusedAdderConvSuite):
    pass
