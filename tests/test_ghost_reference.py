import pytest

import adderops
from ghost_program_suite import GhostProgramSuite
from ghost_suite import GhostSuite


@pytest.fixture
def device():
    with adderops.use_backend("reference"):
        yield "cpu"


class TestReference(GhostSuite):
    pass


class TestPrograms(GhostProgramSuite):
    pass
