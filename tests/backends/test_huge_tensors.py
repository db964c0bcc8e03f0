"""Every CPU kernel family on tensors of more than 2^31 elements. Needs 14 GB, and ADDEROPS_TEST_HUGE=1.

Inputs and upstream gradients are untouched zero pages but for the end of one axis. So the end of each result,
and the parameters' gradients, are those of the same layer on that end alone, which the reference computes.
"""

import copy
import math
import mmap
import os

import pytest
import torch
from torch import nn

import adderops
from adder_models import trained
from adderops import AdderConv2d, GhostModule, functional
from adderops.ops.ghost import pointwise
from formula import relative_error

pytestmark = pytest.mark.skipif(
    "ADDEROPS_TEST_HUGE" not in os.environ, reason="ADDEROPS_TEST_HUGE is not set"
)

# Along the long axis: the entries that are compared, and the zeros before them that stand for all the others.
END, MARGIN = 8, 8
FORMATS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}


class Applied(nn.Module):
    def __init__(self, function, *shape):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(shape))

    def forward(self, x):
        return self.function(x, self.weight)


def zeros(shape, layout):
    """Takes no memory until it is written."""
    pages = mmap.mmap(-1, 4 * math.prod(shape), mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_HUGEPAGE)
    strides = torch.empty(shape, device="meta", memory_format=layout).stride()
    return torch.frombuffer(pages, dtype=torch.float32).as_strided(shape, strides)


def end(tensor, axis, length):
    return tensor.narrow(axis, -length, length)


def check(layer, shape, layout, tolerance=2e-5):
    """`shape` has -1 for the long axis, which grows until the last channel's end lies past 2^31 elements."""
    axis = shape.index(-1)
    small = torch.randn([END + MARGIN if size == -1 else size for size in shape])
    small.narrow(axis, 0, MARGIN).zero_()
    dtype = torch.float64 if layer.training else torch.float32
    twin, leaf = copy.deepcopy(layer).to(dtype), small.to(dtype).requires_grad_(layer.training)
    with adderops.use_backend("reference"), torch.set_grad_enabled(layer.training):
        wanted = twin(leaf)
    steps = 2 * math.ceil(2**30 / max(small.numel(), wanted.numel()) * (END + MARGIN)) + 2 * (END + MARGIN)
    x = zeros([steps if size == -1 else size for size in shape], FORMATS[layout]).detach()
    end(x, axis, END + MARGIN).copy_(small)

    with adderops.use_backend("cpu"), torch.set_grad_enabled(layer.training):
        y = layer(x.requires_grad_(layer.training))
    assert max(x.numel(), y.numel()) > 2**31
    compared = wanted.shape[axis] * 3 // 4  # the rest sees the small tensor's own edge
    assert relative_error(end(y, axis, compared), end(wanted, axis, compared).detach().double()) <= tolerance
    if not layer.training:
        return
    grad, root = zeros(y.shape, FORMATS[layout]), torch.autograd.graph.get_gradient_edge(y)
    del y
    small_grad = torch.randn(wanted.shape)
    small_grad.narrow(axis, 0, wanted.shape[axis] // 2).zero_()
    end(grad, axis, wanted.shape[axis]).copy_(small_grad)
    found = torch.autograd.grad(root, (x, *layer.parameters()), grad)
    wanted = torch.autograd.grad(wanted, (leaf, *twin.parameters()), small_grad.double())
    assert not found[0].narrow(axis, 0, END).any()
    for ours, theirs in zip((end(found[0], axis, END + MARGIN), *found[1:]), wanted, strict=True):
        assert relative_error(ours, theirs) <= tolerance


def adder(*arguments, **keywords):
    return AdderConv2d(*arguments, bias=False, **keywords)


def unit(*arguments, **keywords):
    conv = adder(*arguments, **keywords)
    model = nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels), nn.ReLU())
    return trained(model, (2, conv.in_channels, 8, 8))


def quantized(*arguments, **keywords):
    model = unit(*arguments, **keywords)
    return adderops.quantize(model, [torch.randn(2, model[0].in_channels, 8, 8)])


def ghost(channels, stride, keep):
    no_norm = None, None, None, None, 0.0, False
    form = channels * (1 + keep), stride, keep, "identity"

    def run(x, weight):
        return torch.ops.adderops.ghost(
            x, weight, None, *no_norm, *no_norm, *form, adderops.backends.chosen()
        )[0]

    return Applied(run, channels, 1, 3, 3)


def product(inputs, outputs):
    def run(x, weight):
        return pointwise.pointwise((x, weight), (False, adderops.backends.chosen()))

    return Applied(run, outputs, inputs, 1, 1)


def image(channels):
    return 1, channels, -1, 1024


SIGN = {"input_grad": "sign", "weight_grad": "sign"}
# A layer, its input's shape and the layouts to try.
CASES = {
    "input": (lambda: adder(16, 1, (3, 1), padding=(1, 0)), image(16), "nchw", "nhwc"),
    "output": (lambda: adder(1, 16, (3, 1), padding=(1, 0), **SIGN), image(1), "nchw"),
    "wide": (lambda: adder(32, 32, 1), image(32), "nhwc"),
    "wide-strided": (lambda: adder(32, 32, 2, 2), (-1, 32, 14, 14), "nchw", "nhwc"),
    "depthwise": (lambda: adder(32, 32, (3, 1), padding=(1, 0), groups=32), image(32), "nchw", "nhwc"),
    "narrow-groups": (lambda: adder(32, 16, 3, 2, 1, groups=16), image(32), "nhwc"),
    "signal": (lambda: adder(1, 1, (1, 3), padding=(0, 1)), (1, 1, 1, -1), "nchw"),
    "distance": (lambda: Applied(functional.l1_distance, 32, 2), (-1, 2), "nchw"),
    "fused": (lambda: adderops.fuse(unit(2, 32, 1)), image(2), "nchw", "nhwc"),
    "quantized": (lambda: quantized(32, 32, 3, padding=1), image(32), "nchw", "nhwc"),
    "ghost": (lambda: ghost(16, 1, True), image(16), "nchw", "nhwc"),
    "ghost-depthwise": (lambda: ghost(32, 2, False), image(32), "nchw", "nhwc"),
    "ghost-module": (lambda: trained(GhostModule(32, 32), (2, 32, 8, 8)), image(32), "nhwc"),
    "ghost-fused": (lambda: adderops.fuse(trained(GhostModule(32, 32), (2, 32, 8, 8))), image(32), "nhwc"),
    "pointwise": (lambda: product(16, 16), image(16), "nchw", "nhwc"),
}


@pytest.mark.parametrize(
    ("name", "layout"), [(name, layout) for name, (_, _, *layouts) in CASES.items() for layout in layouts]
)
def test_maps(name, layout):
    build, shape, *_ = CASES[name]
    check(build(), shape, layout)


@pytest.mark.parametrize("layout", FORMATS)
def test_batch_statistics(layout):
    x = zeros((1, 16, 2**17 + END, 1024), FORMATS[layout])
    values = end(x, 2, END).normal_(1).double()
    y = adderops.StableBatchNorm2d(16, eps=1e-12, affine=False)(x)
    count = x.numel() // 16
    mean = values.sum((0, 2, 3), keepdim=True) / count
    var = values.square().sum((0, 2, 3), keepdim=True) / count - mean**2
    assert relative_error(end(y, 2, END), (values - mean) / (var + 1e-12).sqrt()) <= 2e-5


def test_weight():
    """A linear layer of more than 2^31 weights, all zero but for the last filters."""
    weight = zeros((2**17 + END, 2**14), torch.contiguous_format).detach()
    filters = end(weight, 0, END).normal_().double().requires_grad_()
    x = torch.randn(2, 2**14, requires_grad=True)
    y = functional.adder_linear(x, weight.requires_grad_())
    grad = torch.zeros_like(y)
    end(grad, 1, END).normal_()
    input_grad, weight_grad = torch.autograd.grad(y, (x, weight), grad)
    rows = x.detach().double().requires_grad_()
    with adderops.use_backend("reference"):
        wanted = functional.adder_linear(rows, filters)
    gradients = torch.autograd.grad(wanted, (rows, filters), end(grad, 1, END).double())
    found = end(y, 1, END), input_grad, end(weight_grad, 0, END)
    for ours, theirs in zip(found, (wanted.detach(), *gradients), strict=True):
        assert relative_error(ours, theirs) <= 2e-5
