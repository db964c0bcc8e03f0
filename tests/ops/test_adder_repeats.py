"""A call that repeats an earlier one is prepared already. It must give the same bits, and miss no change."""

import contextlib
import weakref

import pytest
import torch
from torch import func, nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import adderops
import plain
from adderops.backends.reference import adder_conv as reference
from adderops.functional import adder_conv1d, adder_conv2d, adder_linear, l1_distance
from adderops.ops import prepared
from adderops.ops.adder import adder_conv
from placements import on_every_backend, on_fast_backends


def same(tensor):
    return tensor


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


def transposed(tensor):
    return tensor.mT.contiguous().mT


# The function, its tensors' shapes, and what is done to the input.
CALLS = {
    "conv2d": (adder_conv2d, [(2, 3, 5, 6), (4, 3, 2, 3), (4,)], same),
    "channels-last": (adder_conv2d, [(2, 3, 5, 6), (4, 3, 2, 3)], channels_last),
    "unbatched": (adder_conv2d, [(3, 5, 6), (4, 3, 2, 3), (4,)], lambda x: channels_last(x[None])[0]),
    "16-bit": (adder_conv2d, [(2, 3, 5, 6), (4, 3, 2, 3)], torch.Tensor.bfloat16),
    "sliced": (adder_conv2d, [(2, 3, 5, 12), (4, 3, 2, 3)], lambda x: x[..., ::2]),
    "conv1d": (adder_conv1d, [(3, 3, 9), (4, 3, 2), (4,)], lambda x: x[1:]),
    "conv1d, transposed": (adder_conv1d, [(2, 3, 9), (4, 3, 2), (4,)], transposed),
    "linear": (adder_linear, [(2, 3, 5), (4, 5), (4,)], same),
    "linear, transposed": (adder_linear, [(3, 5), (4, 5), (4,)], transposed),
    "linear, shaped like its image": (adder_linear, [(1, 4, 1, 4), (4, 4), (4,)], same),
    "linear, 16-bit": (adder_linear, [(3, 5), (4, 5), (4,)], torch.Tensor.half),
    "distance": (l1_distance, [(2, 3, 5), (4, 5)], same),
    "batched distance": (l1_distance, [(2, 3, 5), (2, 4, 5)], same),
    "broadcast distance": (l1_distance, [(2, 3, 4, 5), (2, 1, 6, 5)], same),
}
GRADS = same, transposed, lambda g: g[..., :1].expand(g.shape), lambda g: torch.cat([g, g], -1)[..., ::2]


def leaves(name, device="cpu"):
    _, shapes, change = CALLS[name]
    input, *rest = (torch.randn(shape, device=device) for shape in shapes)
    return [each.detach().requires_grad_() for each in (change(input), *rest)]


@on_every_backend
@pytest.mark.parametrize("name", CALLS)
def test_a_repeat_gives_the_bits_and_strides_of_a_first_call(device, name):
    function, tensors = CALLS[name][0], leaves(name, device)

    def results(arrange, second_order):
        output = function(*tensors)
        grad = arrange(output.detach().sin()).requires_grad_(second_order)
        grads = torch.autograd.grad(output, tensors, grad, create_graph=second_order)
        if second_order:
            return torch.autograd.grad(sum(each.square().sum() for each in grads), [grad, *tensors[:2]])
        with torch.no_grad():
            return output, function(*tensors), *grads

    for case in [*((arrange, False) for arrange in GRADS), (same, True)]:
        prepared.clear()
        first = results(*case)
        prepared.clear()
        function(*leaves(name, device))  # from other tensors
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            again = results(*case)
        assert_close(again, first, **({"rtol": 0, "atol": 0} if device == "cpu" else {}))
        assert again[0].stride() == first[0].stride()


@pytest.mark.parametrize("name", CALLS)
def test_a_repeat_is_not_checked_again(monkeypatch, name):
    function, tensors = CALLS[name][0], leaves(name)
    function(*tensors).sum().backward()
    monkeypatch.delattr(prepared, "PreparedCall")
    assert all(each.any() for each in torch.autograd.grad(function(*tensors).sum(), tensors))


def test_changes_to_a_layer_take_effect():
    layer, input = adderops.AdderConv2d(2, 2, 3), torch.randn(2, 2, 6, 6)
    for change in (
        lambda: None,
        lambda: layer.weight.data.mul_(2),
        lambda: setattr(layer.weight, "data", channels_last(torch.randn(2, 2, 3, 3))),
        lambda: setattr(layer.weight, "data", torch.randn(2, 2, 2, 2)),
        lambda: setattr(layer, "stride", (2, 1)),
        lambda: setattr(layer, "bias", nn.Parameter(torch.randn(4)[::2])),
        lambda: input.transpose_(2, 3),
        lambda: setattr(layer, "bias", nn.Parameter(layer.bias.detach().clone())),
    ):
        change()
        for _ in range(3):
            assert_close(layer(input), plain.adder_conv2d(input, layer.weight, layer.bias, layer.stride))


def test_bad_calls_still_raise_after_good_ones():
    input, weight, bias = leaves("conv2d")
    for stride in (1, (1, 1)):
        adder_conv2d(input, weight, bias, stride)
    for arguments, message in (
        ((input, weight, bias, 1.0), "stride must be an integer"),
        ((input, weight, bias, (1.0, 1)), "stride must be an integer"),
        ((input, weight, bias[:3]), "bias of shape"),
        ((input.double(), weight, bias), "input is torch.float64"),
        ((input.to("meta"), weight, bias), "input is on meta"),
        ((input.to_sparse(), weight, bias), "dense tensors"),
        ((input.detach().numpy(), weight, bias), "input must be a tensor"),
    ):
        with pytest.raises((TypeError, RuntimeError), match=message):
            adder_conv2d(*arguments)


def test_16_bit_weights_are_refused_once_autocast_ends():
    input, weight = torch.randn(3, 5), torch.randn(4, 5).bfloat16()
    with torch.autocast("cpu"):
        assert torch.equal(adder_linear(input, weight), adder_linear(input, weight))
    with pytest.raises(RuntimeError, match="16 bits erase them"):
        adder_linear(input, weight)


def test_modes_and_transforms_see_a_call_that_was_made_before():
    input, weight = torch.randn(3, 5), torch.randn(4, 5)
    expected, seen = adder_linear(input, weight), []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    with Watching():
        adder_linear(input, weight)
    assert adder_conv.forward.overload in seen
    with FlopCounterMode(display=False) as counter:
        adder_linear(input, weight)
    assert counter.get_total_flops() == 2 * 3 * 4 * 5
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(adder_linear(forward_ad.make_dual(input, input), weight)).tangent.any()
    assert_close(func.vmap(adder_linear, (0, None))(torch.stack([input] * 2), weight)[1], expected)
    assert_close(adder_linear(torch._neg_view(-input), weight), expected)
    assert adder_linear(input.requires_grad_(), weight).requires_grad


@pytest.mark.parametrize(
    ("kind", "name"), [(adderops.AdderConv2d, "adder_conv2d"), (adderops.GhostModule, "ghost")]
)
def test_dispatch_modes_see_a_repeat(kind, name):
    layer, input, seen = kind(4, 8, 1).eval(), torch.randn(2, 4, 5, 5), []

    def policy(_, operator, *args, **kwargs):
        seen.append(operator.name())
        return True

    def contexts():
        return create_selective_checkpoint_contexts(policy)

    layer(input)
    checkpoint(layer, input, use_reentrant=False, context_fn=contexts)
    assert f"adderops::{name}" in seen
    with torch.no_grad():
        layer(input)
        with FakeTensorMode(allow_non_fake_inputs=True):
            assert isinstance(layer(input), FakeTensor)


def test_a_repeat_follows_the_choice_of_backend(monkeypatch):
    calls, kernel, tensors = [], reference.weight_grad, leaves("linear")
    monkeypatch.setattr(reference, "weight_grad", lambda *arguments: calls.append(kernel(*arguments)))
    for variable, name, count in [
        ("", None, 0),
        ("reference", None, 1),
        ("", "reference", 1),
        ("", "cpu", 0),
    ] * 3:
        monkeypatch.setenv("ADDEROPS_BACKEND", variable)
        with adderops.use_backend(name) if name else contextlib.nullcontext():
            loss = adder_linear(*tensors).sum()
        calls.clear()
        loss.backward()
        assert len(calls) == count


@on_fast_backends
@pytest.mark.parametrize("name", ["conv2d", "conv1d", "linear"])
def test_checkpointing_may_recompute_a_first_call_as_a_repeat(device, name):
    function, tensors = CALLS[name][0], leaves(name, device)
    function(*tensors)
    actual = torch.autograd.grad(checkpoint(function, *tensors, use_reentrant=False).sum(), tensors)
    assert_close(actual, torch.autograd.grad(function(*tensors).sum(), tensors))


def test_saved_tensors_may_come_back_in_another_layout():
    tensors = leaves("conv2d")
    expected = torch.autograd.grad(adder_conv2d(*tensors).sum(), tensors)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, channels_last):
        assert_close(torch.autograd.grad(adder_conv2d(*tensors).sum(), tensors), expected)


@pytest.mark.parametrize("name", ["conv2d", "linear"])
def test_batched_and_compiled_backward_passes_of_a_repeat(name):
    function, tensors = CALLS[name][0], leaves(name)
    grad = torch.randn_like(output := function(*tensors))
    expected = torch.autograd.grad(output, tensors, grad)
    batched = torch.autograd.grad(function(*tensors), tensors, grad[None], is_grads_batched=True)
    assert_close([each[0] for each in batched], list(expected))
    output = function(*tensors)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        output.backward(grad)
    torch.compiler.reset()
    assert_close([each.grad for each in tensors], list(expected))


@pytest.mark.parametrize(
    "build",
    [
        lambda: adderops.AdderConv2d(4, 4, 3, centred=True),
        lambda: adderops.StableBatchNorm2d(4),
        lambda: adderops.GhostModuleV2(4, 8),
    ],
    ids=["adder", "norm", "ghost"],
)
def test_prepared_calls_keep_no_tensor(build):
    layer, input = build(), torch.randn(2, 4, 6, 6, requires_grad=True)
    layer(input).sum().backward()
    with torch.no_grad():
        output = layer.eval()(input)
    storages = [weakref.ref(each.untyped_storage()) for each in (input, output, *layer.state_dict().values())]
    del layer, input, output
    assert prepared._calls
    assert not any(each() is not None for each in storages)


def test_ever_new_shapes_take_bounded_memory(monkeypatch):
    monkeypatch.setattr(prepared, "_MAX_CALLS", 5)
    for rows in range(1, 12):
        adder_linear(torch.ones(rows, 2), torch.ones(2, 2))
        assert len(prepared._calls) <= 5
