"""The batch norm operator's registration and derivatives. ghost_suite.py tests each backend's kernels."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import adderops
from adderops.ops.norm import batch_norm
from ghost_models import operators

modes = pytest.mark.parametrize("batch", [True, False], ids=["batch", "frozen"])


def operands(batch):
    """The input, the residual, the weight and the bias, and then the mean and the variance."""
    leaves = [torch.randn(size).double().requires_grad_() for size in ((3, 2, 2, 3), (3, 2, 2, 3), 2, 2)]
    return leaves, (None, None) if batch else (torch.randn(2).double(), torch.rand(2).double() + 0.5)


def options(batch):
    return batch_norm.Options(eps=1e-3, batch=batch, activation="silu", backend=None)


@modes
def test_opcheck(batch):
    leaves, statistics = operands(batch)
    torch.library.opcheck(batch_norm.forward.overload, (*leaves, *statistics, *options(batch)))
    _, *measured = batch_norm.forward((*leaves, *statistics), options(batch))
    tensors = *[each.detach() for each in leaves], *(measured if batch else statistics)
    torch.library.opcheck(batch_norm.gradient.overload, (*tensors, *options(batch)))


@modes
def test_derivatives_of_every_mode(batch):
    leaves, statistics = operands(batch)

    def ours(*leaves):
        return batch_norm.forward((*leaves, *statistics), options(batch))[0]

    def torchs(input, residual, weight, bias):
        return F.silu(F.batch_norm(input, *statistics, weight, bias, batch, eps=1e-3)) + residual

    assert gradcheck(ours, leaves, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(ours, leaves, fast_mode=True)
    stacked = [torch.stack([each, each.cos()]) for each in leaves]
    assert_close(
        torch.vmap(ours)(*stacked), torch.stack([torchs(*each) for each in zip(*stacked, strict=True)])
    )


@pytest.mark.parametrize("norm", [adderops.StableBatchNorm2d, torch.nn.BatchNorm2d])
def test_the_norm_after_an_adder_layer_runs_on_it(norm):
    model = torch.nn.Sequential(adderops.AdderConv2d(2, 3, 1), norm(3))
    names = operators(lambda: model(torch.randn(2, 2, 3, 3)).sum().backward())
    assert {"adderops::batch_norm", "adderops::batch_norm_grad"} <= set(names)
    assert "adderops::ghost" not in names


@pytest.mark.parametrize(("index", "name"), [(1, "residual"), (2, "weight"), (3, "bias"), (4, "mean")])
@pytest.mark.parametrize("spoil", [lambda t: t[:1], torch.Tensor.float, lambda t: t.to("meta")])
def test_operands_that_do_not_fit_are_refused(index, name, spoil):
    leaves, statistics = operands(False)
    tensors = [*leaves, *statistics]
    tensors[index] = spoil(tensors[index])
    with pytest.raises(RuntimeError, match=name):
        batch_norm.forward(tensors, options(False))


def test_an_empty_batch_has_zero_gradients():
    norm = adderops.StableBatchNorm2d(2)
    norm(torch.ones(0, 2, 3, 3)).sum().backward()
    assert not norm.weight.grad.any()
    assert_close(norm.running_var, torch.ones(2))
