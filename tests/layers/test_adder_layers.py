"""The adder layers and functions against their torch.nn counterparts: arguments, shapes and layouts."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import adderops
import formula
import plain
from adderops import AdderConv1d, AdderConv2d, AdderLinear
from adderops.backends.reference import adder_conv as reference
from adderops.functional import adder_conv1d, adder_conv2d, adder_linear, l1_distance
from placements import on_every_backend

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")

MODES = ("zeros", "reflect", "replicate", "circular")
SIGNS = {"input_grad": "sign", "weight_grad": "sign"}


def through_torch(layer, twin, input):
    """The layer's output, with the windows that its torch.nn twin reads: one-hot filters pick them out."""
    weight, groups = layer.weight, getattr(layer, "groups", 1)
    window = weight[0].numel()
    one_hot = torch.eye(window).to(weight).reshape(window, *weight.shape[1:])
    picked = torch.func.functional_call(twin, {"weight": torch.cat([one_hot] * groups), "bias": None}, input)
    x = picked.flatten(2).unflatten(1, (groups, 1, window))
    distance = (x - weight.reshape(groups, -1, window, 1)).abs().sum(3).flatten(1, 2)
    return (layer.bias[:, None] - distance).unflatten(2, picked.shape[2:])


def assert_same_function(actual, expected, leaves):
    assert_close(actual, expected)
    grad = torch.randn_like(expected)
    assert_close(torch.autograd.grad(actual, leaves, grad), torch.autograd.grad(expected, leaves, grad))


def random_leaf(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)


@on_every_backend
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "arguments",
    [
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": (2, 4), "padding": "same", "dilation": (3, 1)},
        {"kernel_size": [3, 1], "padding": "valid", "stride": (2, 3), "groups": 2},
        {"kernel_size": 3, "padding": (2, 0), "stride": 2, "dilation": 2, "groups": 4},
    ],
    ids=["plain", "same", "valid", "depthwise"],
)
@pytest.mark.parametrize("axes", [1, 2])
def test_reads_the_windows_that_torch_does(device, axes, arguments, mode):
    ours, theirs = (AdderConv2d, nn.Conv2d) if axes == 2 else (AdderConv1d, nn.Conv1d)
    if axes == 1:
        arguments = {k: v[:1] if isinstance(v, tuple | list) else v for k, v in arguments.items()}
    arguments = {**arguments, "padding_mode": mode, "device": device, "dtype": torch.float64}
    layer, twin = ours(4, 8, **arguments, **SIGNS), theirs(4, 8, **arguments)
    nn.init.normal_(layer.bias)
    for name in (*twin.__constants__[:4], "padding_mode", "in_channels", "out_channels", "kernel_size"):
        assert getattr(layer, name) == getattr(twin, name)
    input = random_leaf(2, 4, *(7, 9)[:axes], device=device)
    assert_same_function(layer(input), through_torch(layer, twin, input), [input, *layer.parameters()])
    assert_close(layer(input[1]), layer(input)[1])


@on_every_backend
def test_layers_default_to_the_papers_gradients(device):
    factory = {"device": device, "dtype": torch.float64}
    conv, line, linear = (
        AdderConv2d(3, 4, 3, **factory),
        AdderConv1d(3, 4, 3, **factory),
        AdderLinear(3, 4, **factory),
    )
    x = random_leaf(2, 3, 5, 6, device=device)
    expected = plain.adder_conv2d(x, conv.weight, conv.bias)
    assert_same_function(conv(x), expected, [x, *conv.parameters()])
    expected = plain.adder_conv2d(x[:, :, :1], line.weight[:, :, None], line.bias)[:, :, 0]
    assert_same_function(line(x[:, :, 0]), expected, [x, *line.parameters()])
    expected = plain.adder_conv2d(x, linear.weight[..., None, None], linear.bias).movedim(1, -1)
    assert_same_function(linear(x.movedim(1, -1)), expected, [x, *linear.parameters()])


@on_every_backend
@pytest.mark.parametrize("leading", [(), (1,), (37,), (2, 3, 5), (0,), (2, 0)], ids=str)
@pytest.mark.parametrize(("features", "outputs"), [(19, 7), (1, 3), (5, 1)])
def test_linear_takes_any_leading_dimensions(device, leading, features, outputs):
    shapes = (*leading, features), (outputs, features), (outputs,)
    x, w, b = leaves = [random_leaf(*shape, device=device) for shape in shapes]
    output = adder_linear(x, w, b, **SIGNS)
    assert output.is_contiguous()
    assert_same_function(output, b - (x.unsqueeze(-2) - w).abs().sum(-1), leaves)


@on_every_backend
@pytest.mark.parametrize(
    "shapes",
    [
        ((5, 7), (33, 7)),
        ((3, 18, 4), (3, 6, 4)),
        ((2, 1, 5, 3), (4, 6, 3)),
        ((2, 5, 3), (6, 3)),
        ((5, 3), (2, 6, 3)),
        ((2, 1, 3, 1, 4, 2), (1, 5, 3, 2, 6, 2)),
        ((3, 1, 2, 4, 2), (3, 2, 1, 6, 2)),
        ((2, 5, 3), (1, 1, 6, 3)),
        ((3, 1, 2, 20), (2, 9, 20)),
        ((3, 2, 20), (3, 9, 20)),
        ((2, 1, 3, 2), (2, 3, 11, 2)),
        ((2, 3, 2), (2, 40, 2)),
        ((9, 1, 1), (9, 1, 1)),
        ((9, 1, 1), (9, 4, 1)),
        ((0, 3), (4, 3)),
        ((2, 3), (0, 3)),
        ((2, 0), (4, 0)),
        ((0, 2, 3), (4, 3)),
    ],
    ids=str,
)
def test_l1_distance_is_cdist(device, shapes):
    a, b = (random_leaf(*shape, device=device) for shape in shapes)
    distance = l1_distance(a, b)
    assert distance.is_contiguous()
    assert_close(distance, torch.cdist(a, b, p=1))
    assert_same_function(distance, (a.unsqueeze(-2) - b.unsqueeze(-3)).abs().sum(-1), [a, b])


@on_every_backend
@pytest.mark.parametrize("shape", [(3, 70), (70, 70), (2, 40, 33)], ids=str)
def test_l1_distance_is_exactly_zero_for_equal_rows_and_never_negative(device, shape):
    a = torch.randn(shape, device=device) * 100 + 1000
    distance = l1_distance(a, a.clone())
    assert not distance.diagonal(dim1=-2, dim2=-1).any()
    assert not distance.signbit().any()
    expected = torch.cdist(a.double(), a.double(), p=1).cpu()
    assert formula.relative_error(distance, expected) <= formula.OUTPUT_TOLERANCE


def test_l1_distance_widens_16_bit_operands():
    a, b = torch.randn(4, 6).bfloat16(), torch.randn(5, 6).half()
    assert_close(l1_distance(a, b), torch.cdist(a.float(), b.float(), p=1))


def test_initial_values():
    layer = AdderConv2d(32, 32, 3)
    assert layer.weight.mean().abs() < 0.05
    assert (layer.weight.std() - 1).abs() < 0.05
    assert not layer.bias.any()
    assert list(layer.state_dict()) == ["weight", "bias"]
    assert not isinstance(layer, nn.Conv2d)
    assert AdderLinear(2, 3, bias=False).bias is None


def test_repr_shows_what_differs_from_the_defaults():
    assert repr(AdderConv2d(2, 4, 3)) == "AdderConv2d(2, 4, kernel_size=(3, 3), stride=(1, 1))"
    assert repr(AdderConv1d(2, 4, 3, padding="same", groups=2, bias=False, eta=None)) == (
        "AdderConv1d(2, 4, kernel_size=(3,), stride=(1,), padding='same', groups=2, eta=None, bias=False)"
    )
    assert repr(AdderLinear(2, 4, input_grad="sign")) == (
        "AdderLinear(in_features=2, out_features=4, input_grad='sign')"
    )


def test_numpy_integers_and_later_changes_of_attributes_are_taken():
    layer = AdderConv2d(np.int64(2), np.int32(4), np.array([3, 1]), np.int64(1), groups=np.int64(2))
    layer.stride, layer.padding = 2, [1, 0]
    assert layer(torch.randn(1, 2, 8, 8)).shape == (1, 4, 4, 4)


@on_every_backend
@pytest.mark.parametrize("mode", MODES)
def test_empty_batch(device, mode):
    layer = AdderConv2d(2, 3, 3, padding=1, padding_mode=mode, device=device)
    input = torch.randn(0, 2, 5, 5, device=device, requires_grad=True)
    output = layer(input)
    output.sum().backward()
    assert output.shape == (0, 3, 5, 5)
    assert input.grad.shape == input.shape
    assert not layer.weight.grad.any()
    assert not layer.bias.grad.any()


@pytest.mark.parametrize(
    ("make", "shape", "expected"),
    [
        (lambda: AdderConv2d(2, 3, 3, 2), (4, 2, 9, 9), (4, 3, 4, 4)),
        (lambda: AdderConv1d(2, 3, 3), (2, 9), (3, 7)),
        (lambda: AdderLinear(2, 3), (5, 2), (5, 3)),
    ],
)
def test_meta_device(make, shape, expected):
    with torch.device("meta"), adderops.use_backend("cpu"):
        layer = make()
        output = layer(torch.empty(shape))
    output.sum().backward()
    assert (output.shape, output.device.type) == (expected, "meta")
    assert layer.weight.grad.shape == layer.weight.shape
    layer.to_empty(device="cpu").reset_parameters()
    assert layer(torch.zeros(shape)).isfinite().all()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("channels", "size", "kernel"), [(4, 5, 3), (1, 5, 3), (4, 5, 1), (4, 1, 1)])
def test_output_has_the_memory_format_that_conv2d_gives(channels, size, kernel, mode):
    formats = torch.contiguous_format, torch.channels_last
    for of_input, of_weight in itertools.product(formats, formats):
        arguments = {"padding": kernel // 2, "padding_mode": mode}
        layer = AdderConv2d(channels, 6, kernel, **arguments).to(memory_format=of_weight)
        twin = nn.Conv2d(channels, 6, kernel, padding=kernel // 2).to(memory_format=of_weight)
        input = torch.randn(2, channels, size, size).to(memory_format=of_input)
        for format in formats:
            assert layer(input).is_contiguous(memory_format=format) == (
                twin(input).is_contiguous(memory_format=format)
            )


def test_conv1d_output_is_contiguous_like_torchs():
    assert AdderConv1d(4, 6, 3)(torch.randn(2, 9, 4).mT).is_contiguous()


@st.composite
def arrangements(draw):
    """Functions that give a tensor's values other strides: permuted, with gaps and an offset, or expanded."""
    order, gaps = draw(st.permutations(range(4))), draw(st.sampled_from([None, None, 0, 1, 2, 3]))
    expanded, odd_ones = draw(st.sampled_from([None, None, None, 0, 1, 3])), draw(st.booleans())

    def arrange(tensor):
        stored = tensor.permute(order).contiguous()
        if gaps is not None:
            stored = stored.repeat_interleave(2, gaps)[(slice(None),) * gaps + (slice(1, None, 2),)]
        view = stored.permute([order.index(i) for i in range(4)])
        if odd_ones:  # the stride of a dimension of size 1 means nothing
            strides = [1 if n == 1 else s for n, s in zip(view.shape, view.stride(), strict=True)]
            view = view.as_strided(view.shape, strides)
        return view if expanded is None else view.narrow(expanded, 0, 1).expand(view.shape)

    return arrange


@on_every_backend
def test_any_strides(device):
    @settings(max_examples=80)
    @given(formula.cases(max_size=3, max_channels=4), st.tuples(*[arrangements()] * 3))
    def matches(case, arrange):
        input, weight, bias, grad = (t.to(device) for t in case.tensors(torch.float64))
        input, weight, grad = (f(t) for f, t in zip(arrange, (input, weight, grad), strict=True))
        leaves = input.detach().requires_grad_(), weight.detach().requires_grad_()
        output = adder_conv2d(*leaves, bias.repeat_interleave(2)[::2], *case.arguments)
        actual = output, *torch.autograd.grad(output, leaves, grad)
        assert_close(actual, formula.adder_conv2d(case, input, weight, bias, grad), check_device=False)

    matches()


@on_every_backend
def test_input_gradient_of_a_channels_last_column(device):
    input = random_leaf(2, 5, 3, device=device)
    column, weight = input.mT.unsqueeze(3), random_leaf(4, 3, 2, 1, device=device)
    assert_same_function(adder_conv2d(column, weight), plain.adder_conv2d(column, weight), [input, weight])


def test_lazily_negated_input_is_resolved():
    values, weight = torch.randn(1, 2, 4, 4), torch.randn(3, 2, 3, 3)
    assert_close(adder_conv2d(torch._neg_view(values), weight), adder_conv2d(-values, weight))


@pytest.fixture
def reference_calls(monkeypatch):
    calls = []

    def logged(name, kernel):
        return lambda *arguments: (calls.append(name), kernel(*arguments))[1]

    for name in ("forward", "input_grad", "weight_grad"):
        monkeypatch.setattr(reference, name, logged(name, getattr(reference, name)))
    return calls


@pytest.mark.parametrize("wanted", ["input", "weight", "bias"])
def test_only_the_needed_gradient_is_computed(reference_calls, wanted):
    tensors = {"input": torch.randn(1, 2, 32, 32), "weight": torch.randn(3, 2, 3, 3), "bias": torch.randn(3)}
    for name, tensor in tensors.items():
        tensor.requires_grad_(name == wanted)
    with adderops.use_backend("reference"):
        loss = adder_conv2d(**tensors).sum()
    loss.backward()
    assert reference_calls == ["forward", *([] if wanted == "bias" else [f"{wanted}_grad"])]


def test_backward_saves_only_the_operands():
    layer, input, saved = AdderConv2d(2, 3, 3), torch.randn(1, 2, 6, 6, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        F.relu_(layer(input).add_(100)).sum().backward()
    assert [t.data_ptr() for t in saved[:2]] == [input.data_ptr(), layer.weight.data_ptr()]
    assert len(saved) == 3  # the last is the ReLU's


def test_changing_the_input_before_backward_is_noticed():
    input = torch.randn(1, 2, 4, 4)
    output = AdderConv2d(2, 3, 3)(input)
    input += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


class TestBackendChoice:
    @pytest.fixture(autouse=True)
    def _no_variable(self, monkeypatch):
        monkeypatch.delenv("ADDEROPS_BACKEND", raising=False)

    def loss(self):
        return AdderConv2d(2, 3, 3)(torch.randn(1, 2, 4, 4, requires_grad=True)).sum()

    def test_default_is_native(self, reference_calls):
        self.loss().backward()
        assert reference_calls == []

    def test_use_backend_covers_a_later_backward_pass(self, reference_calls):
        with adderops.use_backend("reference"):
            loss = self.loss()
        with adderops.use_backend("cpu"):
            loss.backward()
        self.loss().backward()
        assert reference_calls == ["forward", "input_grad", "weight_grad"]

    def test_variable_yields_to_use_backend(self, reference_calls, monkeypatch):
        monkeypatch.setenv("ADDEROPS_BACKEND", "reference")
        self.loss().backward()
        with adderops.use_backend("cpu"):
            loss = self.loss()
        loss.backward()
        assert reference_calls == ["forward", "input_grad", "weight_grad"]

    def test_unknown_name(self, monkeypatch):
        with pytest.raises(ValueError, match="unknown backend 'fast'"), adderops.use_backend("fast"):
            pass
        monkeypatch.setenv("ADDEROPS_BACKEND", "fast")
        with pytest.raises(ValueError, match="ADDEROPS_BACKEND"):
            self.loss()

    def test_backend_that_cannot_run_the_call_raises(self, monkeypatch):
        monkeypatch.setattr(adderops.backends.load("cpu"), "refusal", lambda *_: "it is switched off")
        adderops.backends._resolve.cache_clear()
        with adderops.use_backend("cpu"), pytest.raises(RuntimeError, match=r"'cpu' backend.*switched off"):
            self.loss()


def empty(*shape, **factory):
    return torch.zeros(shape, **factory)


X, W = empty(1, 4, 5, 5), empty(6, 4, 3, 3)
BAD_CALLS = [
    (lambda: adder_conv2d(X.numpy(), W), TypeError, "input must be a tensor, got ndarray"),
    (lambda: adder_conv2d(X, None), TypeError, "weight must be a tensor"),
    (lambda: adder_conv2d(X, W, True), TypeError, "bias must be a tensor or None, got bool"),
    (lambda: adder_conv2d(X[0, 0], W), RuntimeError, r"3-D \(unbatched\) or 4-D input, got shape \(5, 5\)"),
    (lambda: adder_conv2d(X, W[0]), RuntimeError, "expected a 4-D weight"),
    (lambda: adder_conv2d(X, W[:0]), RuntimeError, "no empty dimension"),
    (lambda: adder_conv2d(X[:, :3], W), RuntimeError, "expects 4 input channels.*has 3"),
    (lambda: adder_conv2d(X, W[:5, :2], groups=2), RuntimeError, "5 output channels do not divide into 2"),
    (lambda: adder_conv2d(X[:, :, :0], W, padding=2), RuntimeError, "only the batch dimension may be empty"),
    (lambda: adder_conv2d(X, W, dilation=3), RuntimeError, r"kernel, \(7, 7\).*padded input, \(5, 5\)"),
    (lambda: adder_conv2d(X, W, empty(5)), RuntimeError, r"bias of shape \(6,\), got \(5,\)"),
    (lambda: adder_conv2d(X, W, empty(6).double()), RuntimeError, "the bias is torch.float64"),
    (lambda: adder_conv2d(X, W, empty(6, device="meta")), RuntimeError, "the bias is .* on meta"),
    (lambda: adder_conv2d(X.double(), W), RuntimeError, "input is torch.float64 but the weight is"),
    (lambda: adder_conv2d(X.byte(), W), RuntimeError, "input is torch.uint8"),
    (lambda: adder_conv2d(X.long(), W.long()), RuntimeError, "must be float32 or float64"),
    (lambda: adder_conv2d(X.half(), W.half()), RuntimeError, "16 bits erase them.*torch.autocast"),
    (lambda: adder_conv2d(X, W.to("meta")), RuntimeError, "input is on cpu but the weight is on meta"),
    (lambda: adder_conv2d(X.to_sparse(), W), RuntimeError, "dense tensors, got .*sparse"),
    (lambda: adder_conv2d(X, W, stride=0), ValueError, "stride must lie between 1"),
    (lambda: adder_conv2d(X, W, stride=1.0), TypeError, "stride must be an integer"),
    (lambda: adder_conv2d(X, W, stride=(1, 1, 1)), ValueError, "stride must be one integer, or one for each"),
    (lambda: adder_conv2d(X, W, padding=-1), ValueError, "padding must lie between 0"),
    (lambda: adder_conv2d(X, W, padding=2**40), ValueError, "padding must lie between 0"),
    (lambda: adder_conv2d(X, W, padding="full"), ValueError, "'same' or 'valid', got 'full'"),
    (lambda: adder_conv2d(X, W, None, 2, "same"), ValueError, "padding='same' needs a stride of 1"),
    (lambda: adder_conv2d(X, W, dilation=(1, 0)), ValueError, "dilation must lie between 1"),
    (lambda: adder_conv2d(X, W, groups=0), ValueError, "groups must lie between 1"),
    (lambda: adder_conv2d(X, W, groups=1.0), TypeError, "groups must be an integer"),
    (lambda: adder_conv2d(X, W, input_grad="full"), ValueError, "input_grad must be 'hardtanh' or 'sign'"),
    (lambda: adder_conv2d(X, W, weight_grad="l2"), ValueError, "weight_grad must be 'full' or 'sign'"),
    (lambda: adder_conv1d(X, W[0]), RuntimeError, r"2-D \(unbatched\) or 3-D input"),
    (lambda: adder_conv1d(X[0], W), RuntimeError, "expected a 3-D weight"),
    (lambda: adder_conv1d(X[0], W[0], stride=(1, 1)), ValueError, "stride must be one integer"),
    (lambda: adder_linear(X, W), RuntimeError, "expected a 2-D weight"),
    (lambda: adder_linear(X, empty(2, 4)), RuntimeError, r"expects 4 features.*\(1, 4, 5, 5\)"),
    (lambda: adder_linear(empty(), empty(2, 1)), RuntimeError, "expects 1 features"),
    (lambda: l1_distance(empty(3), empty(2, 3)), RuntimeError, r"expected shapes \(..., M, K\)"),
    (lambda: l1_distance(empty(2, 3), empty(2, 4)), RuntimeError, r"got \(2, 3\) and \(2, 4\)"),
    (lambda: l1_distance(empty(2, 1, 3), empty(3, 1, 3)), RuntimeError, "broadcast"),
    (lambda: l1_distance(X, X.double()), RuntimeError, "floating-point tensors of one dtype"),
    (lambda: l1_distance(X.long(), X.long()), RuntimeError, "floating-point tensors of one dtype"),
    (lambda: AdderConv2d(0, 4, 3), ValueError, "in_channels must be positive"),
    (lambda: AdderConv2d(4, 4.5, 3), TypeError, "out_channels must be an integer"),
    (lambda: AdderConv2d(4, 6, 3, groups=4), ValueError, "out_channels must be a multiple of groups=4"),
    (lambda: AdderConv2d(4, 4, (3, 0)), ValueError, "kernel_size must be positive"),
    (lambda: AdderConv2d(4, 4, 3, groups=0), ValueError, "groups must lie between 1"),
    (lambda: AdderConv2d(4, 4, 3, 2, "same"), ValueError, "needs a stride of 1"),
    (lambda: AdderConv2d(4, 4, 3, padding_mode="edge"), ValueError, "padding_mode must be one of"),
    (lambda: AdderConv2d(4, 4, 3, eta=0), ValueError, "eta must be a positive number or None"),
    (lambda: AdderConv1d(4, 4, 3, stride=-1), ValueError, "stride must lie between 1"),
    (lambda: AdderLinear(4, 0), ValueError, "out_features must be positive"),
    (lambda: AdderLinear(4, 4, input_grad="ste"), ValueError, "input_grad must be"),
    (lambda: AdderConv2d(4, 4, 3).bfloat16()(X.bfloat16()), RuntimeError, "cannot be torch.bfloat16"),
    (
        lambda: torch.ops.adderops.adder_conv2d_input_grad(X, X, W, [1, 1], [0] * 4, [1, 1], 1, False, None),
        RuntimeError,
        r"gradient of shape \(1, 6, 3, 3\), got \(1, 4, 5, 5\)",
    ),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[each[2] for each in BAD_CALLS])
def test_bad_arguments_are_named_before_any_kernel_runs(reference_calls, call, error, message):
    with adderops.use_backend("reference"), pytest.raises(error, match=message):
        call()
    assert reference_calls == []
