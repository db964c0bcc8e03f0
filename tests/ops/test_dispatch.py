"""`is_plain` lets a call go around the dispatcher, so it must notice all that the dispatcher would serve."""

import contextlib

import pytest
import torch
from torch import func, nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from adderops.ops.dispatch import is_plain, operators_allowed
from ghost_models import operators

X = torch.ones(2)


class Tagged(torch.Tensor):
    pass


def escaped_from_grad():
    kept = []
    func.grad(lambda x: kept.append(x) or x.sum())(X)
    return kept[0]


@pytest.mark.parametrize(
    "context", [contextlib.nullcontext, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_ordinary_tensors_are_plain(context):
    with context():
        assert is_plain((X, None, nn.Parameter(X), X[::2], X + 1))
        assert is_plain(())
        assert operators_allowed()


@pytest.mark.parametrize(
    "make",
    [
        lambda: X.as_subclass(Tagged),
        lambda: X.to("meta"),
        X.to_sparse,
        X.to_mkldnn,
        lambda: X.cfloat().conj().imag,
        lambda: torch._efficientzerotensor(2),
        lambda: FakeTensorMode().from_tensor(X),
        escaped_from_grad,
    ],
    ids=["subclass", "meta", "sparse", "mkldnn", "negative", "zero", "fake", "escaped"],
)
def test_other_tensors_are_not(make):
    assert not is_plain((X, None, make()))


def under(context):
    def run(function):
        with context():
            function(X)

    return run


def batched_backward(function):
    leaf = X.clone().requires_grad_()
    output = leaf * 2
    output.register_hook(lambda grad: function(grad) * 0 + grad)
    torch.autograd.grad(output, leaf, torch.eye(2), is_grads_batched=True)


# How to run a function while something watches, and whether our operators are then allowed.
WATCHERS = {
    "function mode": (under(lambda: torch.device("cpu")), True),
    "dispatch mode": (under(lambda: FlopCounterMode(display=False)), True),
    "fake mode": (under(FakeTensorMode), True),
    "make_fx": (lambda f: make_fx(f)(X), True),
    "pre-dispatch": (lambda f: make_fx(f, pre_dispatch=True)(X), True),
    "batched backward": (batched_backward, True),
    "forward mode": (under(forward_ad.dual_level), False),
    "grad": (lambda f: func.grad(f)(X), False),
    "vmap": (lambda f: func.vmap(f)(X), False),
    "functionalize": (lambda f: func.functionalize(f)(X), False),
    "jit.trace": (lambda f: torch.jit.trace(f, X, check_trace=False), False),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize("name", WATCHERS)
def test_a_watcher_is_noticed_whatever_the_tensors(name):
    (run, allowed), answers = WATCHERS[name], []

    def ask(x):
        answers.append((is_plain((x,)), is_plain((X,)), is_plain(()), operators_allowed()))
        return x if name == "fake mode" else x.sum()

    run(ask)
    assert answers == [(False, False, False, allowed)]


def test_a_mode_does_not_see_the_question():
    assert operators(is_plain, (X,)) == []
