import pytest

import adderops
from adderops.backends.reference import adder_terms
from backend_suite import CASES, AdderConvSuite, check


@pytest.fixture
def device():
    with adderops.use_backend("reference"):
        yield "cpu"


class TestReference(AdderConvSuite):
    pass


@pytest.mark.parametrize("terms", [100, 1000, 10000])
def test_chunks_cover_every_term(device, monkeypatch, terms):
    monkeypatch.setattr(adder_terms, "CHUNK_TERMS", terms)
    check(CASES["grouped"], device, *CASES["grouped"].tensors())
