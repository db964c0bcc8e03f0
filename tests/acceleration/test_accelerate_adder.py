import pytest
import torch
from torch import nn
from torch.testing import assert_close

import adderops
from adderops import AdderConv2d
from authors import adder2d


@pytest.mark.filterwarnings("error")
def test_keeps_weights_results_and_steps():
    theirs = nn.Sequential(
        adder2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(), adder2d(4, 5, 1, bias=True), nn.BatchNorm2d(5)
    ).double()
    random_state = torch.get_rng_state()
    with torch.no_grad():
        ours = adderops.accelerate(theirs)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert [type(model[i]) for model in (ours, theirs) for i in (0, 3)] == [AdderConv2d] * 2 + [adder2d] * 2
    assert all(parameter.grad is None for parameter in (*ours.parameters(), *theirs.parameters()))
    input, target = torch.randn(4, 3, 8, 8).double(), torch.randn(4, 5, 4, 4).double()
    for model in (ours, theirs):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
        for _ in range(3):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(input), target).backward()
            optimizer.step()
    assert_close(list(ours.parameters()), list(theirs.parameters()))


def test_keeps_sharing_freezing_and_mode():
    theirs = nn.Sequential(adder2d(2, 2, 1), adder2d(2, 2, 1), adder2d(2, 2, 1).requires_grad_(False)).eval()
    theirs[1].adder = theirs[0].adder
    ours = adderops.accelerate(theirs)
    assert ours[0].weight is ours[1].weight is not theirs[0].adder
    assert [layer.weight.requires_grad for layer in ours] == [True, True, False]
    assert not any(layer.training for layer in ours)


def fork(forward):
    """A layer with the authors' class name, whose forward is `forward(self, original, input)`."""
    methods = {"forward": lambda self, input: forward(self, lambda x: adder2d.forward(self, x), input)}
    return type("adder2d", (adder2d,), methods)(2, 3, 3, padding=1)


def rounded(x):
    return x + (x.float().double() - x).detach()


def with_(layer, change):
    change(layer)
    return layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: fork(lambda _, f, x: f(rounded(x))), "output differs.*train"),
        (lambda: fork(lambda _, f, x: f(x.clamp(-20, 20))), "output differs"),
        (lambda: fork(lambda self, f, x: f(x if self.training else x.round())), "output differs.*eval"),
        (lambda: fork(lambda _, f, x: f(2 * x - x.detach())), "input gradient differs"),
        (lambda: with_(adder2d(2, 3, 3), lambda m: setattr(m, "eta", 0.1)), "weight gradient differs"),
        (lambda: fork(lambda _, f, x: f(x)[:, :2]), "output differs"),
        (lambda: fork(lambda _, f, x: f(x[:, :1, 0])), "the probe raised"),
        (lambda: with_(adder2d(2, 3, 3), lambda m: m.register_buffer("scale", torch.ones(1))), "'scale'"),
        (lambda: with_(adder2d(2, 3, 3), lambda m: m.register_forward_hook(print)), "it has hooks"),
        (lambda: adder2d(2, 3, 3).half(), "float16"),
    ],
)
def test_forks_are_left_and_reported(make, reason):
    model = nn.ModuleDict({"forked": make(), "faithful": adder2d(2, 3, 3)})
    with pytest.warns(UserWarning, match=f"left forked as it is.*{reason}"):
        result = adderops.accelerate(model)
    assert type(result["forked"]) is type(model["forked"])
    assert type(result["faithful"]) is AdderConv2d
