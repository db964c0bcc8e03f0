"""What users stored with a release opens with its old results. released.py wrote the files."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from released import FORMS, INPUT, network

FOLDER = Path(__file__).parent / "fixtures" / "0.2.0"


def from_state(form):
    model = FORMS[form](network(seed=1))
    model.load_state_dict(torch.load(FOLDER / f"{form}_state.pt")["state"])
    return model


LOADERS = {
    "state": from_state,
    "pickle": lambda form: torch.load(FOLDER / f"{form}_model.pt", weights_only=False),  # our own file
    "program": lambda form: torch.export.load(FOLDER / f"{form}_program.pt2").module(),
}


@pytest.mark.parametrize("load", LOADERS.values(), ids=LOADERS)
@pytest.mark.parametrize("form", FORMS)
def test_it_gives_its_old_results(form, load):
    """On another processor a quantized input may round to the next level."""
    expected, tolerance = (
        torch.load(FOLDER / f"{form}_state.pt")["output"],
        0.1 if form == "quantized" else 2e-3,
    )
    assert_close(load(form)(INPUT), expected, atol=tolerance, rtol=0)


def test_a_pickled_model_trains_as_one_that_is_built_today():
    models = LOADERS["pickle"]("plain").train(), from_state("plain").train()
    for model in models:
        model(INPUT).sin().sum().backward()
        torch.optim.AdamW(model.parameters()).step()
    assert_close(*(model.state_dict() for model in models))
