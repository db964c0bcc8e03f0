"""Small models with adder layers for the tests of `fuse`, written as users write theirs."""

import copy

import torch
from torch import nn

import adderops
from adderops import AdderConv2d
from adderops.ops import capture
from adderops.plan import steps

MAPS = (2, 4, 5, 6)


def adder(**options):
    return AdderConv2d(4, 4, 3, padding=1, **options)


class Block(nn.Module):
    """Subclasses write `forward`."""

    def __init__(self, **more):
        super().__init__()
        self.a, self.b = adder(), adder(bias=False)
        self.m, self.n = nn.BatchNorm2d(4), nn.BatchNorm2d(4)
        self.relu, self.skip = nn.ReLU(inplace=True), nn.Identity()
        for name, value in more.items():
            setattr(self, name, value)

    def first(self, x):
        return self.m(self.a(x))


class Residual(Block):
    def forward(self, x, gain=None):
        y = self.n(self.b(self.relu(self.first(x))))
        y += self.skip(x)
        return self.relu(y) if gain is None else gain * y


def block(forward, **more):
    return type("Custom", (Block,), {"forward": forward})(**more)


def trained(model, *shapes):
    """With random biases and affine maps, and the running statistics of one batch, in eval mode."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1:
                parameter.normal_(0 if name.endswith("bias") else 1, 0.5)
        for norm in model.modules():
            if isinstance(norm, nn.modules.batchnorm._BatchNorm):
                norm.momentum = 1.0
        dtype = next(model.parameters()).dtype
        model.train()(*[torch.randn(shape, dtype=dtype) for shape in shapes or [MAPS]])
    return model.eval()


@torch.no_grad()
def how_it_runs(fused, *inputs, **keywords):
    """The result, the plans that ran, and why each other operation ran in torch."""
    notes = []
    capture.state.listener = lambda _, how: notes.append(how)
    try:
        result = fused(*inputs, **keywords)
    finally:
        capture.state.listener = None
    plans = [each.packed.plan for each in notes if not isinstance(each, str)]
    return result, plans, [each for each in notes if isinstance(each, str)]


def calls(fused, *inputs, **keywords):
    """The result, and for each adder step that took in a norm, its activation and a + for a residual."""
    result, plans, _ = how_it_runs(fused, *inputs, **keywords)
    adders = [step for plan in plans for step in plan.steps if isinstance(step, steps.Adder)]
    merged = [step for step in adders if (step.scale != 1).any()]
    return result, [step.activation + "+" * (step.residual is not None) for step in merged]


def runs_as_one_plan(fused, *inputs):
    _, plans, left = how_it_runs(fused, *inputs)
    return (len(plans), left) == (1, [])


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


def merges(model, *shapes):
    """What `fuse` merged, after checking that the results, and what becomes of the inputs, are the same."""
    fused = adderops.fuse(trained(model, *shapes))
    ours = [torch.randn(shape) for shape in shapes or [MAPS]]
    theirs = copy.deepcopy(ours)
    with torch.no_grad():
        fused(*copy.deepcopy(ours))  # so that the call below is a repeat
        found, seen = calls(fused, *ours)
        assert_same(found, model(*theirs))
    assert_same(ours, theirs)
    return seen
