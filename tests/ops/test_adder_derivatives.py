"""Derivatives of every order and mode, and torch.func."""

import functools

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close

import plain
from adderops import AdderConv1d, AdderConv2d, AdderLinear
from adderops.backends.reference import adder_terms
from adderops.functional import adder_conv2d, l1_distance
from formula import Case
from placements import on_every_backend, on_fast_backends

CASE = Case(2, 4, 4, (4, 3), (2, 3), (2, 1), (1, 2), (1, 2), 2)
ALL = (0, 1, 2)


def operands(device, case=CASE):
    return [t.to(device).requires_grad_() for t in case.tensors(torch.float64)]


def ours(input, weight, bias, **modes):
    return adder_conv2d(input, weight, bias, *CASE.arguments, **modes)


def theirs(input, weight, bias):
    return plain.adder_conv2d(input, weight, bias, *CASE.arguments)


@on_every_backend
def test_sign_gradients_are_the_true_ones(device):
    true = functools.partial(ours, input_grad="sign", weight_grad="sign")
    inputs = operands(device)[:3]
    assert gradcheck(true, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(true, inputs, check_fwd_over_rev=True, fast_mode=True)
    assert gradcheck(l1_distance, [inputs[0][0], inputs[1][:, 0]], fast_mode=True)


@on_fast_backends
@pytest.mark.parametrize("chunk", [1, adder_terms.CHUNK_TERMS])
def test_higher_derivatives_are_those_of_the_gradient_formulas(device, monkeypatch, chunk):
    monkeypatch.setattr(adder_terms, "CHUNK_TERMS", chunk)

    def gradients(input, weight, bias, grad):
        return torch.autograd.grad(ours(input, weight, bias), (input, weight, bias), grad, create_graph=True)

    assert gradcheck(gradients, operands(device), fast_mode=True)
    assert gradgradcheck(gradients, operands(device), fast_mode=True)


@on_every_backend
def test_gradient_penalty_on_a_network(device):
    model = nn.Sequential(
        AdderConv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Flatten(2), AdderConv1d(3, 2, 2), AdderLinear(3, 2)
    ).to(device, torch.float64)
    input = torch.randn(3, 2, 3, 3, dtype=torch.float64, device=device, requires_grad=True)

    def penalty(weight):
        output = func.functional_call(model, {"4.weight": weight}, input)
        return torch.autograd.grad(output.sum(), input, create_graph=True)[0].square().sum()

    weight = (model[4].weight.detach() + model[:4](input).detach().mean()).requires_grad_()
    assert torch.autograd.grad(penalty(weight), weight)[0].any()
    assert gradcheck(penalty, weight, fast_mode=True)


@on_every_backend
@pytest.mark.parametrize("transform", [func.jacrev, func.jacfwd])
def test_jacobians(device, transform):
    inputs = operands(device)[:3]
    assert_close(transform(ours, ALL)(*inputs), func.jacrev(theirs, ALL)(*inputs))


@on_fast_backends
def test_hessians_agree_in_every_order_of_modes(device):
    *inputs, grad = operands(device, Case(1, 2, 2, (2, 2), groups=2))

    def loss(input, weight, bias):
        return (adder_conv2d(input, weight, bias, padding=1, groups=2).square() * grad).sum()

    def gradients(*inputs):
        return torch.autograd.grad(loss(*inputs), inputs, create_graph=True)

    expected = torch.autograd.functional.jacobian(gradients, tuple(inputs))
    for outer in (func.jacrev, func.jacfwd):
        for inner in (func.jacrev, func.jacfwd):
            assert_close(outer(inner(loss, ALL), ALL)(*inputs), expected)


@on_every_backend
def test_dual_tensors_that_need_no_gradient_keep_their_tangents(device):
    inputs = tuple(t.detach() for t in operands(device)[:3])
    tangents = tuple(map(torch.randn_like, inputs))
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(ours(*map(forward_ad.make_dual, inputs, tangents))).tangent
    assert_close(tangent, func.jvp(theirs, inputs, tangents)[1])


@on_every_backend
@pytest.mark.parametrize("dims", [(0, None, None), (None, 1, None), (None, None, 0), (4, 0, 1)], ids=str)
def test_vmap_of_values_and_gradients(device, dims):
    *inputs, grad = operands(device)
    inputs = [
        t if dim is None else torch.stack([t, t * 2, -t], dim) for t, dim in zip(inputs, dims, strict=True)
    ]

    def results(layer):
        output, pullback = func.vjp(func.vmap(layer, dims), *inputs)
        each = func.vmap(func.grad(lambda *t: (layer(*t).sin() * grad).sum(), ALL), dims)(*inputs)
        return output, pullback(output.cos()), each

    assert_close(results(ours), results(theirs))


@on_fast_backends
def test_per_sample_gradients_of_layers(device):
    model = nn.Sequential(
        AdderConv2d(2, 3, 3, padding=1, padding_mode="circular"),
        nn.Flatten(2),
        AdderConv1d(3, 2, 2),
        AdderLinear(15, 2),
    ).to(device, torch.float64)
    model[0].to(memory_format=torch.channels_last)
    samples = torch.randn(3, 1, 2, 4, 4, dtype=torch.float64, device=device)

    def loss(parameters, sample):
        return func.functional_call(model, parameters, sample).square().sum()

    parameters = dict(model.named_parameters())
    batched = func.vmap(func.grad(loss), (None, 0))(parameters, samples)
    for index, sample in enumerate(samples):
        expected = torch.autograd.grad(loss(parameters, sample), list(parameters.values()))
        assert_close([each[index] for each in batched.values()], list(expected))


@on_fast_backends
def test_vmap_of_l1_distance(device):
    a, b = torch.randn(3, 2, 4, 5, device=device), torch.randn(3, 2, 6, 5, device=device)
    assert_close(func.vmap(l1_distance)(a, b), torch.cdist(a, b, p=1))


@on_fast_backends
def test_vectorized_jacobian_of_torch_autograd(device):
    inputs = tuple(operands(device)[:3])
    jacobian = functools.partial(torch.autograd.functional.jacobian, inputs=inputs, vectorize=True)
    assert_close(jacobian(ours), jacobian(theirs))


def test_derivatives_that_are_differentiated_again_keep_no_terms():
    input, weight, bias, grad = operands("cpu")
    sizes = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t)
    with hooks, forward_ad.dual_level():
        output = ours(
            forward_ad.make_dual(input, input.cos()), forward_ad.make_dual(weight, weight.cos()), bias
        )
        first = torch.autograd.grad(output, (input, weight), grad, create_graph=True)
        torch.autograd.grad(sum(each.square().sum() for each in first), (input, weight), create_graph=True)
    assert max(sizes) <= max(each.numel() for each in (input, weight, grad))
