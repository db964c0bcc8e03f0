"""States and models that adderops 0.2.0 saved from `convert`. convert_models.py wrote the fixtures."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import adderops

pytest.importorskip("timm")
safetensors = pytest.importorskip("safetensors.torch")

from convert_models import INPUT, MODELS, STAGES  # noqa: E402

FIXTURES = Path(__file__).parents[1] / "fixtures"
SAVED = torch.load(FIXTURES / "converted_0.2.0_states.pt")
CHANGED = [name for name in MODELS if name != "unchanged"]

every_model = pytest.mark.parametrize("name", MODELS)
every_stage = pytest.mark.parametrize("stage", STAGES)


def fresh(name, stage="converted", **options):
    model = adderops.convert(MODELS[name](), report=None, zero_init_residual=False, **options)
    return STAGES[stage](model.eval())


def assert_old_results(model, name, stage="converted"):
    """Instruction sets round raw sums differently, which may also move a quantized input by a level."""
    assert_close(model(INPUT), SAVED[name, stage][1], atol=0.1 if stage == "quantized" else 1e-2, rtol=0)


@every_model
@every_stage
def test_old_states_load_and_are_saved_again(name, stage):
    state, model = SAVED[name, stage][0], fresh(name, stage)
    keys = list(state)
    model.load_state_dict(state)
    assert list(state) == keys
    assert stage in ("fused", "quantized") or model.state_dict().keys() == state.keys()
    again = fresh(name, stage)
    again.load_state_dict(model.state_dict())
    for each in (model, again, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_old_results(each, name, stage)


@every_model
@every_stage
@pytest.mark.parametrize("centred", [True, False])
def test_a_migrated_model_takes_a_new_state(name, stage, centred):
    new, model = fresh(name, stage, centred=centred), pickle.loads(pickle.dumps(fresh(name, stage)))
    model.load_state_dict(SAVED[name, stage][0])
    model.load_state_dict(new.state_dict())
    assert_close(model(INPUT), new(INPUT))


@every_model
@every_stage
def test_files_load(name, stage, tmp_path):
    state = SAVED[name, stage][0]
    torch.save(state, tmp_path / "torch")
    # As `safetensors.torch.save_model` does, a shared tensor is stored once.
    safetensors.save_file(
        {key: each.contiguous() for key, each in state.items() if not key.startswith("alias")},
        tmp_path / "safe",
    )
    for file in ("torch", "safe"):
        adderops.load_checkpoint(model := fresh(name, stage), tmp_path / file)
        assert_old_results(model, name, stage)


@every_model
def test_a_fused_model_loads_an_old_unfused_state(name):
    model = fresh(name, "fused")
    model.load_state_dict(SAVED[name, "converted"][0])
    assert_old_results(model, name)


@every_model
def test_a_migrated_model_fuses_and_trains(name):
    model = fresh(name).double()
    before = list(model.parameters())
    model.load_state_dict(SAVED[name, "converted"][0])
    assert {each for each in before if each.dim() > 1} <= set(model.parameters())
    assert {each.dtype for each in model.parameters()} == {torch.float64}
    assert_old_results(adderops.fuse(model.float()), name)
    model.train()(INPUT).square().sum().backward()
    assert all(each.grad is not None for each in model.parameters())


@every_model
def test_a_wrapped_or_meta_model_migrates(name):
    with torch.device("meta"):
        model = nn.Sequential(fresh(name))
    state = copy.deepcopy(SAVED[name, "converted"][0])
    model.load_state_dict({f"0.{key}": each for key, each in state.items()}, assign=True)
    assert_old_results(model, name)


@every_model
@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile])
def test_a_model_that_was_converted_inside_a_wrapper_migrates(name, wrap, tmp_path):
    model = adderops.convert(wrap(MODELS[name]()), report=None).eval()
    [(prefix, inner)] = model.named_children()
    torch.save(model.state_dict(), tmp_path / "new")
    adderops.load_checkpoint(fresh(name), tmp_path / "new")
    torch.save({f"{prefix}.{k}": each for k, each in SAVED[name, "converted"][0].items()}, tmp_path / "old")
    adderops.load_checkpoint(model, tmp_path / "old")
    assert_old_results(inner, name)


@pytest.mark.parametrize("name", ["Detector", "LinearHeads", "decoder"])
@every_stage
@pytest.mark.parametrize("fault", ["missing", "unexpected", "shape"])
def test_a_failed_load_changes_nothing(name, stage, fault):
    state, model = dict(SAVED[name, stage][0]), fresh(name, stage)
    first = next(iter(state))
    if fault == "missing":
        del state[first]
    else:
        state["extra" if fault == "unexpected" else first] = torch.zeros(7)
    modules, before = list(model.modules()), copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=r"convert builds in 0\.2\.0.*Nothing was loaded"):
        model.load_state_dict(state)
    assert list(model.modules()) == modules
    assert_close(model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("name", CHANGED)
def test_a_partial_state_of_today_migrates_nothing(name):
    model = fresh(name)
    modules, keys = list(model.modules()), list(model.state_dict())
    for part in (keys[1:3], keys[:-1]):
        model.load_state_dict({key: fresh(name).state_dict()[key] for key in part}, strict=False)
        assert list(model.modules()) == modules


def test_a_model_with_a_new_head_loads_its_own_state():
    model = fresh("LinearHeads")
    model.heads[0] = nn.Sequential(nn.Dropout(), nn.Linear(3, 5))
    model.load_state_dict(model.state_dict())
    assert isinstance(model.heads[0][0], nn.Dropout)


@every_stage
def test_a_whole_pickled_model_opens(stage):
    model = torch.load(FIXTURES / "converted_0.2.0_model.pt", weights_only=False)
    assert_old_results(STAGES[stage](model), "unchanged", stage)


@every_model
@pytest.mark.parametrize("copied", [False, True])
def test_an_old_state_may_be_merged_into_the_models_own(name, copied):
    model = fresh(name)
    own = copy.deepcopy(model.state_dict()) if copied else model.state_dict()
    own.update(SAVED[name, "converted"][0])
    model.load_state_dict(own)
    assert_old_results(model, name)


def grouped(model):
    named = list(model.named_parameters())
    parts = [[each for each in named if (each[1].dim() > 1) == wide] for wide in (True, False)]
    return torch.optim.AdamW([{"params": parts[0]}, {"params": parts[1], "weight_decay": 0}])


def members(optimizer):
    return [(list(map(id, each["params"])), each.get("param_names")) for each in optimizer.param_groups]


@pytest.mark.parametrize("name", ["Detector", "LinearHeads", "decoder"])
@pytest.mark.parametrize("make", [lambda model: torch.optim.Adam(model.parameters()), grouped])
def test_an_optimizer_follows_a_migration_there_and_back(name, make):
    model = fresh(name).train()
    optimizer, first = make(model), torch.optim.SGD([next(model.parameters())])
    for state in (SAVED[name, "converted"][0], fresh(name).state_dict()):
        model(INPUT).sum().backward()
        optimizer.step()
        model.load_state_dict(state)
        assert members(optimizer) == members(make(model))
        make(model).load_state_dict(optimizer.state_dict())
    assert len(first.param_groups[0]["params"]) == 1


def test_a_refused_file_leaves_the_optimizer(tmp_path):
    model = fresh("Detector")
    optimizer, state = grouped(model), dict(SAVED["Detector", "converted"][0])
    before, state["stem.centred_form"] = members(optimizer), torch.ones(())
    torch.save(state, tmp_path / "file")
    with pytest.raises(RuntimeError, match="does not match"):
        adderops.load_checkpoint(model, tmp_path / "file")
    assert members(optimizer) == before == members(grouped(model))


def test_data_parallel_refuses_to_train_parameters_that_it_was_not_given():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(fresh("LinearHeads"))
        model.module.load_state_dict(SAVED["LinearHeads", "converted"][0])
        assert_old_results(model.eval(), "LinearHeads")
        with pytest.raises(RuntimeError, match="Load the state before wrapping"):
            model.train()(INPUT)
    finally:
        torch.distributed.destroy_process_group()


def test_a_part_that_cannot_migrate_refuses_an_adder_layers_weights():
    def parts(layer):
        return nn.Sequential(nn.Conv2d(3, 8, 1), nn.Sequential(layer(8, 8, 1), nn.BatchNorm2d(8)))

    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = parts(nn.Conv2d), nn.Conv2d(3, 8, 1)

        def forward(self, x):
            return self.first(x), self.second(x)

    model, old = adderops.convert(Heads(), report=None), parts(adderops.AdderConv2d)
    nn.init.normal_(old[1][0].weight, std=4)
    torch.optim.swa_utils.update_bn([INPUT], old)
    model.first.load_state_dict(parts(nn.Conv2d).state_dict())
    for module, prefix in ((model.first, ""), (model, "first.")):
        with pytest.raises(RuntimeError, match="whole state is loaded into the whole model"):
            module.load_state_dict(old.state_dict(prefix=prefix), strict=False)
