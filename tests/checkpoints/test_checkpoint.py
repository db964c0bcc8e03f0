import argparse
import copy
import pickle
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn
from torch.testing import assert_close

from adderops import AdderConv2d, AdderLinear, GhostModule, load_checkpoint


def network():
    model = nn.Sequential(AdderConv2d(3, 4, 3), nn.BatchNorm2d(4), GhostModule(4, 6), AdderLinear(2, 2))
    model(torch.randn(2, 3, 4, 4))
    return model


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def in_authors_names(state):
    names = {"0.weight": "0.adder", "0.bias": "0.b"}
    return {names.get(key, key): value for key, value in state.items()}


def save_as_from_a_gpu(state, path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:7")
        torch.save(state, path)
    assert b"cuda:7" in path.read_bytes()


FORMS = {
    "bare": torch.save,
    "state_dict": lambda s, p: torch.save({"epoch": 3, "args": argparse.Namespace(lr=1), "state_dict": s}, p),
    "model": lambda s, p: torch.save({"model": s, "loss": torch.ones(()), "optimizer": {"state": {}}}, p),
    "numpy": lambda s, p: torch.save({"model": s, "best": np.float64(1), "losses": np.ones(2), "out": p}, p),
    "module": lambda s, p: torch.save(prefixed("module.", s), p),
    "compiled": lambda s, p: torch.save(prefixed("_orig_mod.", s), p),
    "both": lambda s, p: torch.save({"model": prefixed("_orig_mod.module.", s)}, p),
    "authors": lambda s, p: torch.save(prefixed("module.", in_authors_names(s)), p),
    "legacy": lambda s, p: torch.save(s, p, _use_new_zipfile_serialization=False),
    "gpu": save_as_from_a_gpu,
    "safetensors": lambda s, p: save_file(prefixed("module._orig_mod.", s), p),
}


@pytest.mark.parametrize("name", ["weights.pth", "weights.safetensors"])
@pytest.mark.parametrize("form", FORMS)
def test_forms(tmp_path, form, name):
    source, model = network(), network()
    FORMS[form](source.state_dict(), tmp_path / name)
    load_checkpoint(model, tmp_path / name)
    assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)


def partly_compiled(model):
    return nn.Sequential(model[0], torch.compile(model[1], backend="eager"), *model[2:])


WRAPPINGS = [lambda model: model, lambda model: nn.ModuleDict({"module": model}), partly_compiled]


@pytest.mark.parametrize("loaded", WRAPPINGS)
@pytest.mark.parametrize("saved", WRAPPINGS)
def test_either_side_may_be_wrapped(tmp_path, saved, loaded):
    source, model = network(), network()
    torch.save(saved(source).state_dict(), tmp_path / "file")
    load_checkpoint(loaded(model), str(tmp_path / "file"))
    assert_close(model.state_dict(), source.state_dict())


def test_a_child_that_is_really_called_module(tmp_path):
    source, model = (torch.optim.swa_utils.AveragedModel(network()) for _ in range(2))
    torch.save(source.state_dict(), tmp_path / "file")
    load_checkpoint(model, tmp_path / "file")
    assert_close(model.state_dict(), source.state_dict())


def test_shared_weights_through_safetensors(tmp_path):
    source, model = (nn.Sequential(*[AdderLinear(2, 2)] * 2) for _ in range(2))
    save_model(source, tmp_path / "file")
    load_checkpoint(model, tmp_path / "file")
    assert_close(model.state_dict(), source.state_dict())


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize("saved", [False, True])
def test_a_shared_layer_keeps_its_form_through_safetensors(tmp_path, saved, built):
    source, model = (nn.Sequential(*[AdderLinear(2, 2, centred=form)] * 2) for form in (saved, built))
    save_model(source, tmp_path / "file")
    load_checkpoint(model, tmp_path / "file")
    assert model[0].centred == saved
    assert_close(model(torch.ones(1, 2)), source(torch.ones(1, 2)))


@pytest.mark.parametrize("built", [False, True])
def test_a_failed_load_restores_the_forms(tmp_path, built):
    model = nn.Sequential(AdderLinear(2, 2, centred=built))
    before = copy.deepcopy(model.state_dict())
    source = nn.Sequential(AdderLinear(2, 2, centred=not built), nn.Linear(2, 2))
    torch.save(source.state_dict(), tmp_path / "file")
    with pytest.raises(RuntimeError, match="Unexpected key"):
        load_checkpoint(model, tmp_path / "file")
    assert model[0].centred == built
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def assert_fails_and_changes_nothing(path, error, message):
    model = network()
    before, parameters = copy.deepcopy(model.state_dict()), list(model.parameters())
    with pytest.raises(error, match=message):
        load_checkpoint(model, path)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert list(map(id, model.parameters())) == list(map(id, parameters))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("3.bias"), 'Missing key.*"3.bias"'),
        (lambda state: state.update({"head.weight": torch.ones(1)}), 'Unexpected key.*"head.weight"'),
        (lambda state: state.update({"3.weight": torch.ones(5, 2)}), r"size mismatch for 3.weight.*\[5, 2\]"),
        (lambda state: state.update({"3.weight": 1.5}), '"3.weight", expected torch.Tensor'),
        (lambda state: state.update({"0.adder": state["0.weight"]}), 'Unexpected key.*"0.adder"'),
        (lambda state: state.update({"_orig_mod.0.bias": torch.ones(4)}), "0.bias twice"),
        (lambda state: state.clear(), "Missing key"),
    ],
)
def test_a_mismatch_names_the_keys(tmp_path, change, message):
    state = network().state_dict()
    change(state)
    torch.save(state, tmp_path / "file")
    assert_fails_and_changes_nothing(tmp_path / "file", RuntimeError, message)


@pytest.mark.parametrize("fraction", [0, 0.001, 0.1, 0.6, 0.999])
@pytest.mark.parametrize("form", ["bare", "legacy", "safetensors"])
def test_truncated(tmp_path, form, fraction):
    path = tmp_path / "file"
    FORMS[form](network().state_dict(), path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
    assert_fails_and_changes_nothing(path, ValueError, "file is not a state dict.*truncated")


def save_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "weights")


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda path: path.write_text("<!DOCTYPE html>\n<title>404</title>"), "not a state dict"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "not a state dict"),
        (lambda path: np.savez(path, weight=np.ones(2)), "not a state dict"),
        (save_zip, "not a state dict"),
        (lambda path: torch.save(torch.ones(2), path), "holds a Tensor, not a state dict"),
        (lambda path: torch.save({"weights": {"a": torch.ones(1)}}, path), r"holds the keys \['weights'\]"),
        (lambda path: torch.save(network(), path), r"pickled .*Sequential.*Save model.state_dict\(\)"),
        (lambda path: torch.save({"model": network()}, path), "pickled .*Sequential"),
    ],
)
def test_foreign_files(tmp_path, save, message):
    save(tmp_path / "file.npz")
    assert_fails_and_changes_nothing(tmp_path / "file.npz", ValueError, message)


class Witness:
    built = 0

    def __reduce__(self):
        return witness, ()


def witness():
    Witness.built += 1


@pytest.mark.parametrize(
    "save", [torch.save, lambda content, path: path.write_bytes(pickle.dumps(content, 2))]
)
def test_objects_are_never_unpickled(tmp_path, save):
    save({"note": Witness(), "state_dict": network().state_dict()}, tmp_path / "file")
    assert_fails_and_changes_nothing(tmp_path / "file", ValueError, "pickled test_checkpoint.witness")
    assert Witness.built == 0


def test_missing_file_and_meta_model(tmp_path):
    assert_fails_and_changes_nothing(tmp_path / "absent", FileNotFoundError, "absent")
    torch.save(network().state_dict(), tmp_path / "file")
    with pytest.raises(ValueError, match="meta device"):
        load_checkpoint(network().to("meta"), tmp_path / "file")


@pytest.mark.parametrize(
    ("version", "layer", "error", "message"),
    [(99, "adder", ValueError, "format 99"), (1, "conv", RuntimeError, "weights of conv layers")],
)
def test_the_trainers_checkpoints_are_checked(tmp_path, version, layer, error, message):
    content = {"adderops_format": version, "layer": layer, "state_dict": network().state_dict()}
    torch.save(content, tmp_path / "file")
    assert_fails_and_changes_nothing(tmp_path / "file", error, message)
