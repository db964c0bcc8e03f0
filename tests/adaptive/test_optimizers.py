"""What each kind of optimizer does to adder weights: those that normalise, and those that step copies."""

import copy
import io
import weakref

import pytest
import torch
from timm import optim as timm
from torch import nn, optim
from torch.testing import assert_close

import adderops
import plain
from adderops import AdderConv2d, AdderLinear
from adderops.adaptive import marks
from learning import cnn, top1, train


def network(**options):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6, bias=False), AdderLinear(6, 5, bias=False, **options)).double()


def backward(model, step=0):
    x = torch.randn(8, 4, generator=torch.Generator().manual_seed(step)).to(model[0].weight)
    model.zero_grad()
    model(x).sin().sum().backward()


def run(model, optimizer, steps=range(6), schedule=None):
    for step in steps:
        backward(model, step)
        optimizer.step()
        if schedule is not None:
            schedule.step()
    return list(model.parameters())


def by_hand(make, rate, gain, decay=0.0, decoupled=False, schedule=None):
    """The same steps, from a layer without the adaptive rate and an optimizer with two groups."""
    model = network(eta=None)
    model[1].weight.register_hook(plain.rescaled)
    own = {"params": [model[1].weight], "lr": rate * gain, "weight_decay": decay / (gain if decoupled else 1)}
    optimizer = make([{"params": [model[0].weight]}, own], lr=rate, weight_decay=decay)
    return run(model, optimizer, schedule=schedule and schedule(optimizer))


# Each optimizer, its usual rate, the factor of the adder weights' rate, and whether its decay is decoupled.
OPTIMIZERS = {
    "Adam": (optim.Adam, 1e-3, 300, False),
    "AdamW": (optim.AdamW, 1e-3, 300, True),
    "fused AdamW": (lambda *a, **k: optim.AdamW(*a, **k, fused=True), 1e-3, 300, True),
    "decoupled NAdam": (lambda *a, **k: optim.NAdam(*a, **k, decoupled_weight_decay=True), 1e-3, 300, True),
    "RAdam": (optim.RAdam, 1e-3, 300, False),
    "Adamax": (optim.Adamax, 1e-3, 300, False),
    "RMSprop": (optim.RMSprop, 1e-3, 300, False),
    "Adagrad": (optim.Adagrad, 1e-3, 300, False),
    "Muon": (optim.Muon, 1e-3, 300, True),
    "Lion": (timm.Lion, 1e-4, 300, True),
    "Adan, which counts steps in its groups": (timm.Adan, 1e-3, 300, True),
    "Adam at a higher rate": (optim.Adam, 1e-2, 30, False),
    "Adam at a rate for adder weights": (optim.Adam, 0.3, 1, False),
    "SGD": (optim.SGD, 1e-3, 1, False),
    "ASGD": (optim.ASGD, 1e-3, 1, False),
    "SGDP, which has an eps": (timm.SGDP, 1e-3, 1, False),
    "Adafactor, which follows the weights' size": (optim.Adafactor, 1e-3, 1, False),
    "LAMB, which does too": (timm.Lamb, 1e-3, 1, False),
}


@pytest.mark.parametrize(("make", "rate", "gain", "decoupled"), OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_adder_weights_get_the_rate_that_suits_the_optimizer(make, rate, gain, decoupled):
    model = network()
    found = run(model, make(model.parameters(), lr=rate, weight_decay=0.1))
    assert_close(found, by_hand(make, rate, gain, 0.1, decoupled), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    "make", [optim.AdamW, lambda *a, **k: timm.AdamWLegacy(*a, **k, corrected_weight_decay=True)]
)
def test_decoupled_decay_keeps_its_meaning(make):
    """The second decays by the square of the rate."""
    weight = (layer := AdderLinear(4, 4)).weight
    expected, weight.grad = weight.detach() * (1 - 1e-3 * 0.5), torch.zeros(4, 4)
    make(layer.parameters(), 1e-3, weight_decay=0.5).step()
    assert_close(weight.detach(), expected)


@pytest.mark.parametrize(("eta", "step"), [(None, 1e-3), (0.1, 0.15), (4, 0.3)])
def test_eta_sets_the_factor(eta, step):
    model = network(eta=eta)
    before = model[1].weight.detach().clone()
    _, after = run(model, optim.Adam(model.parameters()), [0])
    assert (after - before).abs().max().item() == pytest.approx(step, rel=1e-3)


def test_a_16_bit_weight_moves():
    """The unboosted step is far below its resolution."""
    layer = AdderLinear(4, 4, centred=True, dtype=torch.bfloat16)
    nn.init.constant_(layer.weight, 4).grad = torch.ones_like(layer.weight)
    optim.Adam(layer.parameters()).step()
    assert_close(layer.weight.detach(), torch.full_like(layer.weight, 3.7))


@pytest.mark.parametrize("rate", [1e-3, 1e-2])
def test_a_schedule_keeps_its_shape_and_resumes(rate):
    def schedule(optimizer):
        return optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step + 1, 6 - step) / 3)

    model = network()
    optimizer = optim.Adam(model.parameters(), rate)
    run(model, optimizer, range(4), first := schedule(optimizer))
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    optimizer = optim.Adam(model.parameters(), rate)
    second = schedule(optimizer)
    optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    second.load_state_dict(first.state_dict())
    expected = by_hand(optim.Adam, rate, 0.3 / rate, schedule=schedule)
    assert_close(run(model, optimizer, range(4, 6), second), expected)


def test_a_schedule_that_returns_the_rate_itself():
    model = network()
    optimizer = optim.Adam(model.parameters(), 1)
    optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1e-3)
    assert_close(run(model, optimizer), by_hand(optim.Adam, 1e-3, 300))


def test_a_rate_lowered_by_hand_is_lower():
    model = network()
    optimizer = optim.Adam(model.parameters(), 0.1, betas=(0.0, 0.0))
    before = run(model, optimizer, [0])[1].detach().clone()
    optimizer.param_groups[0]["lr"] = 1e-3
    assert (run(model, optimizer, [1])[1] - before).abs().max().item() == pytest.approx(3e-3, rel=1e-3)


def test_the_users_groups_are_untouched_even_by_an_interrupted_step():
    def interrupt():
        raise KeyboardInterrupt

    model = network()
    optimizer = optim.AdamW(model.parameters())
    groups = copy.deepcopy(optimizer.state_dict()["param_groups"])
    with pytest.raises(KeyboardInterrupt):
        optimizer.step(interrupt)
    assert optimizer.state_dict()["param_groups"] == groups
    assert_close(run(model, optimizer), by_hand(optim.AdamW, 1e-3, 300, 0.01, True))
    assert optimizer.state_dict()["param_groups"] == groups


class Counting(optim.Adam):
    def __init__(self, model):
        super().__init__(model.parameters())
        self.steps = 0

    def step(self, *args, **kwargs):
        self.steps += 1
        return super().step(*args, **kwargs)


def test_a_subclass_is_boosted_once_and_keeps_its_attributes():
    expected, model = by_hand(optim.Adam, 1e-3, 300), network()
    optimizer = Counting(model)
    for step in range(6):
        optimizer.step(lambda step=step: backward(model, step))
    assert_close(list(model.parameters()), expected)
    assert optimizer.steps == 6


def test_an_optimizer_with_other_arguments_is_boosted_too():
    class Own(timm.Lion):
        def __init__(self, model):
            super().__init__(model.parameters(), 1e-4)

    model = network()
    assert_close(run(model, Own(model)), by_hand(timm.Lion, 1e-4, 300))


def decayed(step):
    return 1e-3 * 0.5 ** (step + 1)


# What an optimizer does to a group at the start of a step, and the rate that it was made with.
WRITES = {
    "set": (lambda group, step: group.__setitem__("lr", decayed(step)), 1e-3),
    "set over a placeholder": (lambda group, step: group.update(lr=decayed(step)), 1.0),
    "set from zero": (lambda group, step: group.update(lr=decayed(step)), 0.0),
    "multiplied": (lambda group, _: group.update(lr=group["lr"] * 0.5), 1e-3),
}


@pytest.mark.parametrize(("write", "rate"), WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("base", [optim.AdamW, timm.AdamWLegacy])
@pytest.mark.parametrize("apart", [False, True])
def test_a_rate_that_is_set_inside_the_step_is_multiplied(write, rate, base, apart):
    class Scheduled(base):
        steps = 0

        def step(self):
            for group in self.param_groups:
                write(group, self.steps)
            self.steps += 1
            super().step()

    model, twin = network(), network()
    groups = [{"params": [each]} for each in model.parameters()] if apart else model.parameters()
    optimizer, scheduled = (
        Scheduled(groups, lr=rate, weight_decay=0.1),
        base(twin.parameters(), weight_decay=0.1),
    )
    for step in range(6):
        scheduled.param_groups[0]["lr"] = decayed(step)
        twin.load_state_dict(model.state_dict())
        found, expected = run(model, optimizer, [step]), run(twin, scheduled, [step])
        if step == 3:  # resumes
            state, optimizer = (
                optimizer.state_dict(),
                Scheduled([{"params": each["params"]} for each in optimizer.param_groups]),
            )
            optimizer.load_state_dict(state)
            optimizer.steps = 4
        if step:  # the first shows that it sets the rate
            assert_close(found, expected)
    for group in optimizer.param_groups:
        assert (group["lr"], group["weight_decay"]) == pytest.approx((decayed(5), 0.1))


@pytest.mark.parametrize(("follows_size", "step"), [(False, 0.3), (True, 0.04)])
def test_adafactor_with_a_rate_of_its_own(follows_size, step):
    layer = AdderLinear(4, 4, bias=False)
    optimizer = timm.Adafactor(layer.parameters(), scale_parameter=follows_size)
    for _ in range(3):
        nn.init.constant_(layer.weight, 4).grad = torch.ones(4, 4)
        optimizer.step()
    assert_close(layer.weight.detach(), torch.full((4, 4), 4 - step))


class Estimating(optim.Optimizer):
    """Like D-Adaptation and Prodigy, it has one rate, whose factor `d` grows with all the gradients."""

    def __init__(self, parameters, lr=1.0):
        super().__init__(parameters, {"lr": lr, "d": 1e-6, "weight_decay": 0.1})

    @torch.no_grad()
    def step(self):
        if len({group["lr"] for group in self.param_groups}) > 1:
            raise RuntimeError("different rates")
        rate = self.param_groups[0]["lr"] * self.param_groups[0]["d"]
        count = sum(len(group["params"]) for group in self.param_groups)
        for group in self.param_groups:
            group["d"] *= 10 * count
            for each in group["params"]:
                each -= rate * (each.grad.sign() + group["weight_decay"] * each)


@pytest.mark.parametrize("apart", [False, True])
def test_an_estimated_rate_comes_from_the_ordinary_parameters(apart):
    model = network()
    optimizer = Estimating(
        [{"params": [each]} for each in model.parameters()] if apart else model.parameters()
    )
    for step, rate in enumerate([1e-6, 1e-5, 1e-4, 1e-3, 1e-2]):
        backward(model, step)
        rates = zip(model.parameters(), (rate, min(300 * rate, 0.3)), strict=True)
        expected = [each * (1 - 0.1 * rate) - own * each.grad.sign() for each, own in rates]
        optimizer.step()
        assert_close(list(model.parameters()), expected)
    with pytest.raises(RuntimeError, match="other parameters too"):
        Estimating(model[1].parameters()).step()


def test_an_optimizer_frees_its_state_at_once():
    model = network()
    run(model, optimizer := optim.Adam(model.parameters()))
    moment = weakref.ref(optimizer.state[model[1].weight]["exp_avg"])
    del optimizer
    assert moment() is None


@pytest.mark.parametrize("kind", [optim.Adam, type("Own", (optim.Adam,), {})])
def test_a_compiled_step_is_boosted_and_not_compiled_again(kind):
    torch.compiler.reset()
    model = network()
    optimizer = kind(model.parameters())
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    run(model, optimizer, range(3))
    with torch.compiler.set_stance("fail_on_recompile"):
        found = run(model, optimizer, range(3, 6))
    assert_close(found, by_hand(optim.Adam, 1e-3, 300), atol=1e-4, rtol=1e-4)


def test_a_callable_that_is_no_closure_is_handed_on_as_it_is():
    class WithModel(optim.SGD):
        def step(self, model):
            self.given = model
            super().step()

    for given in (model := network(), lambda: None):
        backward(model)
        expected = model[1].weight.detach() - plain.rescaled(model[1].weight.grad)
        (optimizer := WithModel(model.parameters(), 1)).step(given)
        assert optimizer.given is given
        assert_close(model[1].weight.detach(), expected)


def test_a_closure_under_another_name():
    class Own(optim.Optimizer):
        def step(self, loss_fn):
            loss_fn()
            for each in self.param_groups[0]["params"]:
                each.data -= 1e-3 * each.grad

    model = network()
    optimizer = Own(model.parameters(), {})
    for step in range(6):
        optimizer.step(lambda step=step: backward(model, step))
    assert_close(list(model.parameters()), by_hand(optim.SGD, 1e-3, 1))


def test_an_optimizer_for_each_parameter_does_not_visit_every_layer_at_each_step(monkeypatch):
    model = network()
    optimizers = [optim.SGD([each], 0.1) for each in model.parameters()]
    backward(model)
    for each in optimizers:
        each.step()
    monkeypatch.delattr(marks, "_layers")
    backward(model)
    for each in optimizers:
        each.step()
    assert model[1].weight.grad.norm().item() == pytest.approx(0.2 * 30**0.5)


def with_copies(make, hand_over, mark=False):
    model = network()
    masters = [each.detach().clone() for each in model.parameters()]
    if mark:
        adderops.adaptive_rate(masters[1], 0.2)
    optimizer = make(masters, lr=1e-3, weight_decay=0)
    for step in range(6):
        backward(model, step)
        for master, own in zip(masters, model.parameters(), strict=True):
            master.grad = hand_over(own)
        optimizer.step()
        for master, own in zip(masters, model.parameters(), strict=True):
            own.data.copy_(master)
    return masters


@pytest.mark.parametrize(("make", "gain"), [(optim.SGD, 1), (optim.AdamW, 300)])
@pytest.mark.parametrize("hand_over", [lambda own: own.grad, lambda own: own.grad.clone()])
def test_master_weights_take_their_originals_rate(make, gain, hand_over):
    assert_close(with_copies(make, hand_over), by_hand(make, 1e-3, gain))


def test_a_copy_that_cannot_be_proved_in_time_is_named_with_its_remedy():
    def taken(own):
        grad, own.grad = own.grad, None
        return grad

    with pytest.raises(RuntimeError, match=r"copy of an adder weight of shape \(5, 6\).*adaptive_rate"):
        with_copies(optim.SGD, taken)
    assert_close(with_copies(optim.Adam, taken, mark=True), by_hand(optim.Adam, 1e-3, 300))


def with_a_flat_copy(before_copying, steps, make=optim.SGD):
    model = network()
    flat = nn.utils.parameters_to_vector(model.parameters()).detach().requires_grad_()
    optimizer = make([flat], 1e-3)
    for step in range(steps):
        backward(model, step)
        before_copying(model)
        flat.grad = torch.cat([each.grad.flatten() for each in model.parameters()])
        optimizer.step()
        nn.utils.vector_to_parameters(flat.detach().clone(), model.parameters())
    return list(model.parameters())


def test_a_flat_copy_raises_at_its_second_step_until_the_gradients_are_rescaled():
    with pytest.raises(RuntimeError, match="rescale_gradients"):
        with_a_flat_copy(lambda _: None, 2)
    with pytest.raises(RuntimeError, match="one copy for each parameter"):  # Adam would divide that away
        with_a_flat_copy(adderops.rescale_gradients, 2, optim.Adam)
    assert_close(with_a_flat_copy(adderops.rescale_gradients, 6), by_hand(optim.SGD, 1e-3, 1))


def test_a_twin_with_equal_weights_is_no_copy():
    model, twin = network(), nn.Sequential(nn.Linear(4, 6, False), nn.Linear(6, 5, False)).double()
    twin.load_state_dict(model.state_dict())
    optimizers = optim.SGD(twin.parameters(), 1), optim.SGD(model.parameters(), 1)
    for step in range(3):
        backward(model, step)
        backward(twin, step)
        raw = twin[1].weight.grad.clone()
        for each in optimizers:
            each.step()
        assert torch.equal(twin[1].weight.grad, raw)


NETWORKS = {"raw": lambda: cnn(AdderConv2d), "converted": lambda: adderops.convert(cnn(), report=None)}


@pytest.mark.parametrize("make", NETWORKS.values(), ids=NETWORKS)
def test_adamw_at_its_usual_rate_learns_as_it_does_the_conv_twin(mnist, make):
    scores = []
    for model in (make(), cnn()):
        optimizer = optim.AdamW(model.parameters(), 1e-3)
        train(model, optimizer, mnist, 200, schedule=optim.lr_scheduler.CosineAnnealingLR(optimizer, 200))
        scores.append(top1(model, mnist))
    assert scores[0] > scores[1] - 5 > 70
