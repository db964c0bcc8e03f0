"""What users stored with a release opens with its old results. released.py wrote the files."""

import pickle
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import adderops
from released import FORMS, INPUT, called_twice, narrowed, network

FOLDER = Path(__file__).parents[1] / "fixtures" / "0.2.0"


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
    model = load(form)
    for gradients in (False, True):  # through plans, and through the modules
        with torch.set_grad_enabled(gradients):
            assert_close(model(INPUT), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("form", ["fused", "quantized"])
@torch.no_grad()
def test_16_bit_models(form):
    stored, fresh = torch.load(FOLDER / f"{form}_bfloat16.pt", weights_only=False), narrowed(form, seed=1)
    fresh.load_state_dict(stored["state"])
    for model in (fresh, stored["model"], adderops.fuse(stored["model"])):
        assert_close(model(INPUT.bfloat16()), stored["output"], atol=0.06, rtol=0.02)


@pytest.mark.parametrize("form", ["fused", "quantized"])
@torch.no_grad()
def test_an_old_pickle_takes_old_states_and_is_stored_again(form):
    model, state = LOADERS["pickle"](form), torch.load(FOLDER / f"{form}_state.pt")["state"]
    expected = model(INPUT)
    model = pickle.loads(pickle.dumps(model))
    model.load_state_dict(state)
    fresh = FORMS[form](network(seed=1))
    fresh.load_state_dict(model.state_dict())
    for each in (model, fresh):
        assert_close(each(INPUT), expected, atol=1e-3, rtol=0)


@torch.no_grad()
def test_a_quantized_layer_keeps_the_range_of_each_call():
    stored, fresh, again = (
        torch.load(FOLDER / "twice.pt", weights_only=False),
        called_twice(1),
        called_twice(2),
    )
    fresh.load_state_dict(stored["state"])
    again.load_state_dict(fresh.state_dict())
    for model in (fresh, again, stored["model"]) * 2:
        assert_close(model(INPUT), stored["output"], atol=1e-3, rtol=0)


def test_a_quantized_layer_keeps_its_numbers():
    state = torch.load(FOLDER / "quantized_state.pt")["state"]
    for model in (from_state("quantized"), LOADERS["pickle"]("quantized")):
        for name in ("2.0.conv1.fused0", "4.fused0"):
            for member in ("weight_levels", "grid", "bias", "scale", "shift"):
                assert_close(getattr(model.get_submodule(name), member), state[f"{name}.{member}"])


def test_a_ghost_program_of_another_size_is_refused():
    state = {
        key[2:]: value
        for key, value in torch.load(FOLDER / "fused_state.pt")["state"].items()
        if key[:2] == "0."
    }
    with pytest.raises(RuntimeError, match="another architecture"):
        adderops.fuse(adderops.GhostModule(3, 8, 3).eval()).load_state_dict(state)


def test_a_pickled_model_trains_as_one_that_is_built_today():
    models = LOADERS["pickle"]("plain").train(), from_state("plain").train()
    for model in models:
        model(INPUT).sin().sum().backward()
        torch.optim.AdamW(model.parameters()).step()
    assert_close(*(model.state_dict() for model in models))
