import pytest

import adderops
from adderops.backends.reference import adder_terms
from backend_suite import CASES, AdderConvSuite, check
from formula import Case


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


@pytest.mark.parametrize("sign", [False, True])
def test_padding_that_is_gathered(sign):
    case = Case(2, 4, 6, (9, 8), (3, 2), (2, 30), (41, 61), (40, 3), groups=2)
    with adderops.use_backend("reference"):
        check(case, "cpu", *case.tensors(), sign=sign)
