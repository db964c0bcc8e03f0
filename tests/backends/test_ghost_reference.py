import pytest

import adderops
from fused_ghost_suite import FusedGhostSuite
from ghost_suite import GhostSuite


@pytest.fixture
def device():
    with adderops.use_backend("reference"):
        yield "cpu"


class TestReference(GhostSuite):
    pass


class TestPrograms(FusedGhostSuite):
    pass
