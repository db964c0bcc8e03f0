"""Random Ghost operators and modules, their products, and the stable norms."""

import math

import torch
import torch.nn.functional as F
from torch import nn

import adderops
import ghost_formula
import ghost_suite
from adderops.ops.ghost import pointwise as products
from stress.exact import compare, norm

# In terms of an adder layer: an element's trip through a formula of torch's operators, and a multiply-add.
ELEMENT_WORK, PRODUCT_WORK = 25, 0.2
STREAMED_BYTES = 16 << 20
KINKS = {"relu": (0,), "relu6": (0, 6), "hardswish": (-3, 3)}
LAYERS = {"identity": None, "relu": nn.ReLU, "relu6": nn.ReLU6, "silu": nn.SiLU, "hardswish": nn.Hardswish}


def _tolerance(dtype, gradient=False):
    return ghost_suite.TOLERANCES[torch.promote_types(dtype, torch.float32)][gradient]


def _maps(draw, cost, channels=300):
    """A shape, where `cost(channels)` is the work of a pixel."""
    sides = draw.choice(((60, 60), (60, 60), (16, 16), (3, 3000), (500, 4)))
    sizes = draw.size(12), draw.size(channels), *map(draw.size, sides)
    shape = tuple(draw.fitted(sizes, lambda n, c, h, w: n * h * w * cost(c)))
    draw.note(shape=shape)
    return shape


def _copies(draw, output, dtype, chance=0.03):
    """Mostly 1, but now and then enough copies of a batch that its result is streamed past the caches."""
    size = math.prod(output) * max(4, dtype.itemsize)
    streams = draw.chance(chance) and size > 16 << 10 and draw.may_be_large
    return draw.pick("copies", STREAMED_BYTES // size + 1 if streams else 1)


def _placed(draw, maps, copies, dtype=None):
    return None if maps is None else draw.place(maps.repeat(copies, 1, 1, 1), dtype)


def _worst_copy(maps, wanted):
    """For each element, the copy that lies farthest from the formula."""
    if len(maps) == len(wanted):
        return maps
    copies = maps.unflatten(0, (-1, len(wanted)))
    low, high = copies.amin(0), copies.amax(0)
    return low.where(wanted - low > high - wanted, high)


def _kernel(draw):
    side = draw.choice((3, 3, 3, 5, 5, 1, 7))
    return (side, side) if draw.chance(0.7) else (side, draw.choice((1, 3, 5, 7)))


def _activation(draw):
    return draw.pick("activation", "relu", "identity", *ghost_formula.ACTIVATIONS)


def operator(draw):
    keep = draw.chance(0.7)
    multiplier, kernel = draw.choice((1, 1, 1, 0, 2, 3)) if keep else 1, _kernel(draw)
    shape = _maps(
        draw, lambda channels: channels * ELEMENT_WORK * (1 + multiplier * (1 + math.prod(kernel) / 9))
    )
    stride = 1 if keep else draw.choice((1, 2))
    values = shape[0] * ((shape[2] - 1) // stride + 1) * ((shape[3] - 1) // stride + 1)
    # The statistics of fewer values are ill-conditioned.
    kinds = [name for name, fields in ghost_suite.NORMS.items() if values >= 8 or not fields[3]]
    norms = draw.choice(kinds), draw.choice(kinds)
    case = ghost_suite.Case(
        shape,
        multiplier,
        cut=draw.choice((0, draw.randint(0, multiplier), draw.randint(0, multiplier * shape[1]))) * keep,
        kernel=kernel,
        stride=stride,
        keep=keep,
        activation=_activation(draw),
        norms=(kinds[0],) * 2 if draw.chance(0.4) else norms,
        residual=draw.chance(0.4),
        dtype=draw.dtype(),
    )
    draw.note(case=case)
    tensors = list(case.tensors())
    kind = draw.pick("values", *["normal"] * 6, "relu", "offset", "scaled", "subnormal", "nan")
    if kind == "relu":
        tensors[0].relu_()
    elif kind == "offset":
        tensors[0] += 30
    elif kind == "scaled":
        tensors[0] *= 10 ** draw.uniform(-4, 2)
    elif kind == "subnormal":
        tensors[0].view(-1)[::2] *= torch.finfo(case.dtype).tiny / 8
    elif kind == "nan":
        draw.spoil(tensors[0], (math.nan,))
    copies, placed = _copies(draw, case.output_shape, case.dtype), list(tensors)
    for index, each in enumerate(tensors):
        if isinstance(each, torch.Tensor):
            placed[index] = _placed(draw, each, copies) if index in (0, 2, 15) else draw.place(each)
    found, wanted = ghost_suite.run(case, "cpu", placed), ghost_suite.expected(case, tensors)
    for name, value in wanted.items():
        if name in ("output", "input grad", "residual grad"):
            found[name] = _worst_copy(found[name], value)
        elif name.endswith("grad"):
            found[name] = found[name] / copies
    if kind == "nan":
        wanted = {name: value for name, value in wanted.items() if not name.endswith("grad")}
    try:
        _compare_operator(case, tensors, found, wanted, {})
    except AssertionError:
        rounded = _sensitivities(case, tensors)
        if _is_on_a_kink(case, tensors):
            wanted = {name: value for name, value in wanted.items() if not name.endswith("grad")}
            assert kind == "nan" or all(each.isfinite().all() for each in found.values())
        _compare_operator(case, tensors, found, wanted, rounded)


def _compare_operator(case, tensors, found, wanted, rounded):
    for name, value in wanted.items():
        # As in ghost_suite.check, sums that cancel are measured against the size of their terms.
        gradient, terms = name.endswith("grad"), 0
        if name.endswith("mean"):
            terms = norm(wanted[name.replace("mean", "var")].sqrt().nan_to_num())
        elif gradient:
            factor = {"input grad": 0.05, "weight grad": 1 + abs(tensors[0].double().mean().item())}
            terms = norm(tensors[-1]) * factor.get(name, 1)
        tolerance = _tolerance(case.dtype, gradient)
        if name.endswith("var"):  # of a few values, summed about the first, which may be an outlier
            tolerance *= 4
        floor = tolerance * terms + rounded.get(name, 0) + 1e-37
        compare(name, found[name], value, tolerance, floor=floor)


def _sensitivities(case, tensors):
    """How far each result moves when the operands do by a few roundings: its condition."""
    wanted, eps = ghost_suite.expected(case, tensors), _tolerance(case.dtype) / 5
    moves = {}
    for seed in range(3):
        generator = torch.Generator().manual_seed(seed)
        moved = [
            each.double() * (1 + eps * torch.randn(each.shape, generator=generator, dtype=torch.float64))
            if isinstance(each, torch.Tensor)
            else each
            for each in tensors
        ]
        for name, value in ghost_suite.expected(case, moved).items():
            moves[name] = moves.get(name, 0) + norm((value - wanted[name]).nan_to_num())
    return moves


def _is_on_a_kink(case, tensors):
    """Whether rounding could carry a value across a jump in the activation's derivative."""
    wide = [each.double() if isinstance(each, torch.Tensor) else each for each in tensors]
    maps, inputs = wide[0], []
    if case.keep:
        inputs.append(ghost_formula.normalise(maps, *wide[3:9])[0])
        maps = ghost_formula.ACTIVATIONS[case.activation](inputs[0])
    if case.multiplier:
        inputs.append(
            ghost_formula.normalise(ghost_formula.depthwise(maps, wide[1], case.stride), *wide[9:15])[0]
        )
    reach = _tolerance(case.dtype) * (10 if wide[0].mean() > 20 else 1)
    gaps = [(each - kink).abs() for each in inputs for kink in KINKS.get(case.activation, ())]
    return any(((gap > 0) & (gap < reach)).any() for gap in gaps)


def stable_norm(draw):
    shape = _maps(draw, lambda channels: channels * ELEMENT_WORK)
    shape = (max(shape[0], -(-8 // math.prod(shape[2:]))), *shape[1:])
    dims, dtype, offset = draw.pick("dims", 2, 3, 4, 4), draw.dtype(False), draw.pick("offset", 0, -2240)
    values = shape[0] * shape[2] * shape[3]
    shape = {2: (values, shape[1]), 3: (*shape[:2], shape[2] * shape[3]), 4: shape}[dims]
    layer = (adderops.StableBatchNorm2d if dims == 4 else adderops.StableBatchNorm1d)(shape[1], dtype=dtype)
    x, grad = draw.place(4 * draw.normal(*shape) + offset, dtype), draw.place(draw.normal(*shape), dtype)
    output = layer(x.requires_grad_())
    wide = x.detach().double().requires_grad_()
    maps = wide.reshape(*shape[:2], 1, -1)
    wanted = ghost_formula.normalise(maps, None, None, None, None, layer.eps, True)[0].view(shape)
    slack = 40 if offset else 1  # rounding the mean to float32 alone costs 3e-5 of the spread
    compare("output", output, wanted.detach(), slack * _tolerance(dtype))
    gradients = [torch.autograd.grad(*pair, grad)[0] for pair in ((output, x), (wanted, wide))]
    compare("input grad", *gradients, slack * _tolerance(dtype, True), size=grad / 4)


def product(draw):
    """A 1x1 convolution or a gate, with both gradients."""
    gate, outputs = (
        draw.pick("gate", False, False, True),
        draw.pick("outputs", draw.size(draw.choice((60, 1000)))),
    )
    outputs = 0 if gate else outputs
    shape = _maps(draw, lambda c: ELEMENT_WORK * (c + outputs) / 2 + PRODUCT_WORK * c * outputs, 1000)
    dtype = draw.dtype(False)
    gates = draw.pick("gates", (1, 1), tuple(max(1, side // 2) for side in shape[2:]))
    other = draw.normal(*((*shape[:2], *gates) if gate else (outputs, shape[1], 1, 1)))
    grad = draw.place(draw.normal(shape[0], outputs or shape[1], *shape[2:]), dtype)
    leaves = [draw.place(each, dtype).requires_grad_() for each in (draw.normal(*shape), other)]
    output = (
        products.channel_scale(tuple(leaves), ("cpu",))
        if gate
        else products.pointwise(tuple(leaves), (False, "cpu"))
    )
    found = output, *torch.autograd.grad(output, leaves, grad)
    x, w, g = (each.detach().double() for each in (*leaves, grad))
    if gate:
        resized = F.interpolate(w.requires_grad_(), shape[2:])
        wanted = x * resized.detach(), g * resized.detach(), *torch.autograd.grad(resized, w, x * g)
        terms = 1, 1, math.prod(shape[2:]) / math.prod(gates)
    else:
        x, g, w = x.permute(0, 2, 3, 1), g.permute(0, 2, 3, 1), w.flatten(1)
        of_weight = g.flatten(0, 2).T @ x.flatten(0, 2)
        wanted = (x @ w.T).permute(0, 3, 1, 2), (g @ w).permute(0, 3, 1, 2), of_weight[:, :, None, None]
        terms = shape[1], outputs, math.prod(shape) // shape[1]
    for name, ours, value, count in zip(
        ("output", "input grad", "other grad"), found, wanted, terms, strict=True
    ):
        tolerance = _tolerance(dtype)
        compare(name, ours, value, tolerance, floor=tolerance * math.sqrt(count * value.numel()) / 4)


def _convolve(x, weight, stride):
    if weight.shape[2:] == (1, 1):
        return torch.einsum("nihw,oi->nohw", x[:, :, ::stride, ::stride], weight.flatten(1))
    return F.conv2d(x, weight, None, stride, (weight.shape[2] // 2, weight.shape[3] // 2))


def _compare_network(output, wanted, dtype):
    """Activations and residuals can leave a result far smaller than the values on its way, near 1."""
    compare("output", output, wanted, _tolerance(dtype), size=wanted.abs() + 1)


def module(draw):
    """`GhostModule` in inference."""
    channels, ratio, side = draw.size(400), draw.choice((2, 2, 2, 3, 4)), _kernel(draw)[0]
    activation, dtype = _activation(draw), draw.dtype(False)
    shape = _maps(draw, lambda c: ELEMENT_WORK * (c + channels) / 2 + PRODUCT_WORK * c * channels)
    draw.note(channels=channels, ratio=ratio, dw_size=side)
    layer = adderops.GhostModule(
        shape[1], channels, 1, ratio, side, 1, LAYERS[activation], dtype=dtype
    ).eval()
    output_shape = shape[0], channels, *shape[2:]
    residual = draw.normal(*output_shape).to(dtype) if draw.chance(0.4) else None
    x, copies = (
        draw.normal(*shape).to(dtype),
        _copies(draw, output_shape, dtype, 0.2) if shape[1] <= channels else 1,
    )
    with torch.no_grad():
        weights, norms = [], []
        for conv, batch_norm, *_ in (layer.primary_conv, layer.cheap_operation):
            conv.weight.copy_(draw.normal(*conv.weight.shape) / math.sqrt(conv.weight[0].numel()))
            fields = batch_norm.weight, batch_norm.bias, batch_norm.running_mean, batch_norm.running_var
            for each in fields:
                each.copy_(draw.normal(len(each)))
            fields[3].abs_().add_(0.5)
            weights.append(conv.weight.double())
            norms.append((*(each.double() for each in fields), batch_norm.eps, False))
        primary = _convolve(x.double(), weights[0], 1)
        wanted = ghost_formula.ghost(primary, weights[1], residual, *norms, channels, 1, True, activation)[0]
        output = layer(_placed(draw, x, copies), _placed(draw, residual, copies))
        _compare_network(_worst_copy(output, wanted), wanted, dtype)
