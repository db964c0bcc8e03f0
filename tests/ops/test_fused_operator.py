import pytest
import torch

import adderops
from adderops.ops.adder import fused_adder_conv
from formula import Case
from fused_suite import ACTIVATIONS, FusedAdderConvSuite, operands, options

TINY = Case(2, 2, 3, (3, 4))


@pytest.fixture
def device():
    with adderops.use_backend("reference"):
        yield "cpu"


class TestComposition(FusedAdderConvSuite):
    pass


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_derivatives(activation):
    tensors = [each.requires_grad_() for each in operands(TINY, torch.float64)]
    assert torch.autograd.gradcheck(
        lambda *each: fused_adder_conv.forward(each, options(TINY, activation, sign=True)),
        tensors,
        check_forward_ad=True,
        fast_mode=True,
    )


def test_vmap():
    input, *rest = operands(TINY)
    inputs = torch.stack([input, -input, 2 * input])

    def call(input):
        return fused_adder_conv.forward((input, *rest), options(TINY, "relu"))

    expected = torch.stack([call(each) for each in inputs])
    torch.testing.assert_close(torch.vmap(call)(inputs), expected, atol=1e-4, rtol=0)


def test_registration():
    tensors = [each.requires_grad_() for each in operands(TINY)]
    checks = "test_schema", "test_autograd_registration", "test_faketensor"
    arguments = (*tensors, *options(TINY, "silu"))
    results = torch.library.opcheck(fused_adder_conv.forward.overload, arguments, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(("index", "name"), [(2, "bias"), (3, "scale"), (4, "shift"), (5, "residual")])
@pytest.mark.parametrize("spoil", [lambda t: t[:1], torch.Tensor.double, lambda t: t.to("meta")])
def test_operands_that_do_not_fit_are_refused(index, name, spoil):
    tensors = operands(TINY)
    tensors[index] = spoil(tensors[index])
    with pytest.raises(RuntimeError, match=name):
        fused_adder_conv.forward(tuple(tensors), options(TINY, "relu"))


def test_unknown_activation_is_refused():
    with pytest.raises(ValueError, match="activation must be one of"):
        fused_adder_conv.forward(tuple(operands(TINY)), options(TINY, "tanh"))
