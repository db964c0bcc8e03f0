"""Random adder layers: plain, fused and quantized, alone and chained, and distances."""

import math

import torch

import formula
import fused_suite
import quantized_suite
from adderops import functional
from formula import Case
from stress import exact
from stress.draws import ELEMENT_WORK, convolution, operands
from stress.exact import compare, norm


def _tolerance(dtype, of_float32):
    return formula.FLOAT64_TOLERANCE if dtype == torch.float64 else of_float32


def _underflow(result, terms):
    """What rounding each of so many terms to a subnormal number can add up to."""
    info = torch.finfo(torch.promote_types(result.dtype, torch.float32))
    return info.tiny * (info.eps * terms * math.sqrt(result.numel()))


def _layer(draw, case, dtype):
    """The input and the weight in float64, and the dtype of all but the input."""
    weight_shape = case.out_channels, case.in_channels // case.groups, *case.kernel
    x, w = operands(draw, (case.batch, case.in_channels, *case.size), weight_shape, dtype)
    return x, w, torch.promote_types(dtype, torch.float32)


def _spoil(draw, **tensors):
    """Now and then one tensor gets a non-finite value. Returns its name and the first index."""
    name = draw.choice(list(tensors)) if draw.chance(0.08) else None
    draw.note(non_finite=name)
    return name, name and draw.spoil(tensors[name])[0]


def _check_gradients(draw, case, found, input, weight, grad, signs, spoiled=None, index=None):
    input_grad, weight_grad, reaching = exact.gradients(case, input, weight, grad, signs)
    tolerance = _tolerance(weight.dtype, formula.GRADIENT_TOLERANCE)
    if spoiled == "grad":
        for name, ours, wanted in zip(("input", "weight"), found, (input_grad, weight_grad), strict=True):
            assert wanted.isfinite().all() or not ours.isfinite().all(), f"the {name}'s gradient is finite"
    if spoiled != "weight":
        kept = slice(None) if spoiled is None else torch.arange(case.batch) != index
        slack = tolerance / 20 * reaching[kept]
        compare("input grad", found[0][kept], input_grad[kept], tolerance, slack=slack)
    if spoiled is None:
        # A gradient with few elements may cancel, so it is also measured against the size of its terms.
        input, weight = input.detach(), weight.detach()
        term = 1 if signs[1] else max(input.abs().max().item(), weight.abs().max().item())
        floor = tolerance / 20 * term * norm(grad) * math.sqrt(weight[0].numel())
        floor += _underflow(weight_grad.to(weight.dtype), grad.numel() / case.out_channels)
        compare("weight grad", found[1], weight_grad, tolerance, floor=floor)


def plain(draw):
    case, dtype = convolution(draw), draw.dtype()
    x, w, precision = _layer(draw, case, dtype)
    g = draw.normal(*case.output_shape)
    if draw.pick("upstream", *["normal"] * 5, "sparse") == "sparse":
        g.relu_()
    spoiled = _spoil(draw, input=x, weight=w, grad=g)
    input, weight, grad = draw.place(x, dtype), draw.place(w, precision), draw.place(g, precision)
    bias = draw.place(draw.normal(case.out_channels), precision) if draw.chance(0.5) else None
    modes = (
        draw.pick("input_grad", "hardtanh", "hardtanh", "sign"),
        draw.pick("weight_grad", "full", "full", "sign"),
    )
    leaves = input.requires_grad_(), weight.requires_grad_()
    output = functional.adder_conv2d(
        *leaves, bias, *case.arguments, input_grad=modes[0], weight_grad=modes[1]
    )
    found = torch.autograd.grad(output, leaves, grad)

    sums = exact.distance(case, input, weight)
    offset = torch.zeros(1, 1, 1) if bias is None else bias[:, None, None]
    tolerance = _tolerance(dtype, formula.OUTPUT_TOLERANCE)
    size = _size_of_sums(sums, weight) + offset.abs()
    compare("output", output, offset - sums, tolerance, size=size, floor=_underflow(output, w[0].numel()))
    _check_gradients(draw, case, found, input, weight, grad, [mode == "sign" for mode in modes], *spoiled)


def _size_of_sums(sums, weight):
    """One short window may happen to lie close to its filter, which says nothing of a tensor's error."""
    return sums + weight.detach().abs().nan_to_num(0, 0, 0).mean().item() if sums.numel() < 8 else sums


def distance(draw):
    """`l1_distance`, as a grouped 1x1 layer: the rows of `a` are its pixels and those of `b` its filters."""
    batched = draw.pick("batched", False, True)
    groups, m, n, k = draw.fitted(
        (draw.size(40) if batched else 1, draw.size(300), draw.size(300), draw.size(3000)),
        lambda groups, m, n, k: groups * (m * n * (k + 3) + ELEMENT_WORK * (m * n + m * k + n * k)),
        (0, 1, 2, 3) if batched else (1, 2, 3),
    )
    case, dtype = (
        Case(1, groups * k, groups * n, (1, m), (1, 1), padding=(0, 0), groups=groups),
        draw.dtype(False),
    )
    draw.note(case=case)
    a, b = operands(draw, (groups, m, k), (groups, n, k), dtype)
    equal = draw.randrange(groups), draw.randrange(m), draw.randrange(n)
    a[equal[:2]] = b[equal[::2]]
    a, b, grad = (draw.place(each, dtype) for each in (a, b, draw.normal(groups, m, n)))
    leaves = a.requires_grad_(), b.requires_grad_()
    output = functional.l1_distance(a, b if batched else b[0])
    found = torch.autograd.grad(output, leaves, grad)
    assert output[equal] == 0, "equal rows are apart"

    def pixels(rows):
        return rows.mT.reshape(1, -1, 1, m)

    def filters(rows):
        return rows.reshape(-1, k, 1, 1)

    wanted = exact.distance(case, pixels(a), filters(b))
    compare("distance", pixels(output), wanted, _tolerance(dtype, formula.OUTPUT_TOLERANCE))
    found = pixels(found[0]), filters(found[1])
    _check_gradients(draw, case, found, pixels(a), filters(b), -pixels(grad), (True, True))


def _epilogue(draw, sums, dtype):
    """A bias, scale, shift and residual that spread the sums over the activations' kinks."""
    finite = sums.nan_to_num(0, 0, 0)
    mean = finite.mean((0, 2, 3))
    spread = (finite - mean[:, None, None]).abs_().mean((0, 2, 3)) + 1e-3 * mean + 1e-20
    vectors = mean, 2 * draw.normal(len(mean)) / spread, draw.normal(len(mean))
    residual = draw.place(draw.normal(*sums.shape), dtype) if draw.pick("residual", False, True) else None
    return vectors, residual, draw.pick("activation", "relu", *fused_suite.ACTIVATIONS)


def _check_epilogue(output, sums, size, vectors, residual, activation, tolerance):
    bias, scale, shift = (each.double()[:, None, None] for each in vectors)
    total = (bias - sums) * scale + shift
    if residual is not None:
        total += residual
    size = (size * scale).abs_() + total.abs() + shift.abs()
    compare("output", output, fused_suite.ACTIVATIONS[activation](total), tolerance, size=size)


def fused(draw):
    case, dtype = convolution(draw), draw.dtype()
    x, w, precision = _layer(draw, case, dtype)
    spoiled, _ = _spoil(draw, input=x, weight=w)
    input, weight = draw.place(x, dtype), draw.place(w, precision)
    sums = exact.distance(case, input, weight)
    vectors, residual, activation = _epilogue(draw, sums, dtype)
    if spoiled and not math.isnan(draw.notes["spoiled"][1]):
        activation = "identity"  # a kernel may turn infinity into NaN, which the others would tell apart
    vectors = [draw.place(each, precision) for each in vectors]
    output = fused_suite.run(case, "cpu", (input, weight, *vectors, residual), activation)
    tolerance = _tolerance(dtype, formula.OUTPUT_TOLERANCE)
    _check_epilogue(output, sums, _size_of_sums(sums, weight), vectors, residual, activation, tolerance)


def quantized(draw):
    case, dtype = convolution(draw), draw.dtype()
    x, w, _ = _layer(draw, case, dtype)
    _spoil(draw, input=x)
    top = 2 ** draw.choice((8, 8, 8, 7, 4, 2)) - 1
    gain = torch.tensor(top / draw.uniform(1, 8)).item()
    grid = draw.pick("grid", (gain, 0, top), (gain, draw.randint(-9, top + 9), top))
    input = draw.place(x, dtype)
    weight = draw.place((draw.normal(*w.shape) * top / 3 + top / 2).clamp_(0, top), torch.uint8)
    padding = min(max(grid[1], 0), top)  # the level of a padded tap, which the formula takes as 0
    levels = torch.from_numpy(quantized_suite.levels(input, grid))
    sums = exact.distance(case, levels - padding, weight.double() - padding)
    if draw.pick("raw", False, True):
        compare("sums", quantized_suite.run(case, "cpu", input, weight, grid).double(), sums, 0)
        return
    sums = sums / gain
    vectors, residual, activation = _epilogue(draw, sums + 1e-3, dtype)
    vectors = [draw.place(each, torch.float32) for each in vectors]
    output = quantized_suite.run(case, "cpu", input, weight, grid, vectors, residual, activation)
    _check_epilogue(output, sums, sums, vectors, residual, activation, 1e-6)
