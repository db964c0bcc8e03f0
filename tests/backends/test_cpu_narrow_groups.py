"""Depthwise and narrow-group layers on the CPU: a geometry for each path through csrc/cpu/adder/narrow."""

import pytest
import torch

import adderops
import formula
import fused_suite
from backend_suite import LAYOUTS, check, in_layout, over, run
from bench import timing
from formula import Case
from native.variants import cpu_variant  # noqa: F401


def layer(batch, groups, size, kernel=3, stride=1, dilation=1, padding=None, each=(1, 1)):
    """`each` has a group's input and output channels. The padding keeps the size unless it is given."""
    kernel, stride, dilation = (v if isinstance(v, tuple) else (v, v) for v in (kernel, stride, dilation))
    padding = padding or tuple(k // 2 * d for k, d in zip(kernel, dilation, strict=True))
    return Case(batch, groups * each[0], groups * each[1], size, kernel, stride, padding, dilation, groups)


# The names say what sets a case apart in at least one layout and instruction set.
SLIDING = {
    "3x3": layer(2, 35, (9, 13)),
    "5x5": layer(1, 17, (12, 13), 5),
    "dilated": layer(1, 10, (11, 9), dilation=(3, 2)),
    "columns-in-bands": layer(1, 2, (130, 141)),
    "padding-beyond-the-filter": layer(2, 9, (3, 18), padding=(4, 3)),
    "strided": layer(1, 19, (10, 61), stride=2),
    "strided-pairs-of-planes": layer(2, 9, (13, 14), stride=2, padding=(0, 2)),
    "strided-5x5": layer(1, 9, (9, 20), 5, 2, padding=(1, 2)),
    "channels-among-columns": layer(2, 3, (6, 12), dilation=(1, 2)),
    "groups": layer(2, 5, (7, 9), each=(2, 3)),
    "strided-multiplier": layer(1, 7, (7, 12), stride=2, each=(1, 2)),
}
STREAMED = {
    "signal": layer(2, 18, (1, 590), (1, 4), dilation=(1, 9)),
    "column-filter": layer(1, 9, (5, 150), (5, 1)),
    "strides-beyond-the-filter": layer(2, 21, (10, 37), 2, (3, 2)),
}
FRAMED = {
    "7x7": layer(3, 18, (7, 13), 7),
    "boxes": layer(1, 16, (45, 76), (4, 5), padding=(3, 0)),
    "slabs": layer(2, 276, (3, 4), (2, 5)),
    "slots-of-one-signal": layer(1, 1, (1, 1500), (1, 31)),
    "slots-of-several-channels": layer(3, 6, (11, 20), (3, 7), (1, 2)),
    "slots-and-blocks": layer(5, 20, (6, 6), (4, 4), dilation=(2, 1)),
    "rings": layer(2, 5, (6, 7), each=(8, 8)),
    "rings-of-long-sums": layer(1, 4, (5, 6), 9, each=(4, 4)),
    "rings-and-planes": layer(1, 3, (8, 14), (2, 3), (2, 1), each=(6, 2)),
    "planes-in-pieces": layer(1, 11, (5, 6), each=(1, 5)),
}
CASES = SLIDING | STREAMED | FRAMED
# Rows and planes of sliding windows, a stream, and frames with short runs of pixels.
METHODS = {name: CASES[name] for name in ("3x3", "strided", "signal", "7x7")}


@pytest.fixture
def device(cpu_variant):  # noqa: F811
    with timing.threads(3), adderops.use_backend("cpu"):
        yield "cpu"


@over("case", CASES)
def test_matches_formula(device, case):
    for layout, sign in zip(LAYOUTS.values(), (False, True), strict=True):
        check(case, device, *in_layout(layout, case.tensors()), sign=sign)
        tensors = fused_suite.operands(case, residual=not sign)
        fused_suite.check(case, device, fused_suite.laid_out(layout, tensors), "relu6" if sign else "silu")


@over("case", METHODS)
def test_other_slopes_and_a_shared_offset(device, case):
    input, weight, _, grad = case.tensors()
    for layout, sign in zip(LAYOUTS.values(), (True, False), strict=True):
        tensors = in_layout(layout, (input + 1000, weight + 1000, grad))
        check(case, device, *tensors[:2], None, tensors[2], sign=sign)


@over("case", METHODS)
def test_non_finite_values_stay_in_their_windows(device, case):
    """At the ends of rows and planes, whose neighbours in memory are not their neighbours in the map."""
    input, weight, bias, grad = case.tensors()
    input[0, 1, 0, -1] = input[0, 2, -1, 0] = grad[0, 4, 0, -1] = grad[0, 5, -1, 0] = float("nan")
    input[0, 3, -1, -1] = float("inf")
    expected = formula.adder_conv2d(case, input, weight, bias, grad)
    for layout in LAYOUTS.values():
        output, input_grad, weight_grad = run(case, device, *in_layout(layout, (input, weight, bias, grad)))
        assert torch.equal(output.isfinite(), expected[0].isfinite())
        assert torch.equal(input_grad[:, 4:].isfinite(), expected[1][:, 4:].isfinite())
        assert not weight_grad[4:6].isfinite().any()
        assert weight_grad[6:].isfinite().all()
