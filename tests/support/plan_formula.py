"""Plans by their formulas in float64, and seeded random plans. For the tests of every backend."""

import contextlib
import itertools
import math
import random

import torch
import torch.nn.functional as F

from adderops.plan import steps
from adderops.plan.plan import Misfit, Plan
from adderops.plan.steps import Window

FUNCTIONS = {
    "identity": lambda x: x,
    "relu": F.relu,
    "relu6": F.relu6,
    "silu": F.silu,
    "hardswish": F.hardswish,
    "sigmoid": F.sigmoid,
    "hardsigmoid": F.hardsigmoid,
}
KINDS = (
    *("conv", "depthwise", "adder", "quantized", "ghost", "elementwise"),
    *("gate", "pool", "concat", "slice", "resize", "flatten"),
)


def evaluate(plan, inputs):
    """The outputs as float64 images, `(N, C, H, W)`. The inputs may also be vectors or signals."""
    values = {
        value: x.detach().cpu().double().reshape(*x.shape[:2], *(1, 1, *x.shape[2:])[-2:])
        for value, x in zip(plan.inputs, inputs, strict=True)
    }
    for step in plan.steps:
        values[step.target] = evaluate_step(step, values)
    return [values[value] for value in plan.outputs]


def evaluate_step(step, values):
    x = values[step.source]
    match step:
        case steps.Conv():
            y = _convolve(x, step.weight, step.window, step.groups) + _channels(step.bias)
            return FUNCTIONS[step.activation](_with_residual(y, step, values))
        case steps.Adder():
            y = (_channels(step.bias) - _distances(x, step)) * _channels(step.scale) + _channels(step.shift)
            return FUNCTIONS[step.activation](_with_residual(y, step, values))
        case steps.Ghost():
            activation = FUNCTIONS[step.activation]
            y = activation(_convolve(x, step.weight, step.window, 1) + _channels(step.bias))
            if len(step.cheap_weight):
                z = _convolve(y, step.cheap_weight, centred(*step.cheap_weight.shape[2:]), y.shape[1])
                y = torch.cat([y, activation(z + _channels(step.cheap_bias))], 1)
            return _with_residual(y[:, : step.channels], step, values)
        case steps.Elementwise():
            if step.scale is not None:
                x = (x + _channels(step.bias)) * _channels(step.scale) + _channels(step.shift)
            return FUNCTIONS[step.activation](_with_residual(x, step, values))
        case steps.Gate():
            return x * _resized(FUNCTIONS[step.function](values[step.gates]), x.shape[2:])
        case steps.Pool():
            window = step.window or Window(tuple(x.shape[2:]))
            options = window.kernel, window.stride, window.padding[:2]
            if step.reduction == "max":
                return F.max_pool2d(x, *options, ceil_mode=step.ceil_mode)
            return F.avg_pool2d(x, *options, step.ceil_mode, step.count_include_pad)
        case steps.Concat():
            return torch.cat([values[value] for value in step.operands], 1)
        case steps.Slice():
            return x[:, step.start : step.stop]
        case steps.Resize(factor=(down, across)):
            return _resized(x, (x.shape[2] * down, x.shape[3] * across))
        case steps.Resize():
            return _resized(x, step.size or values[step.like].shape[2:])
        case steps.Flatten():
            return x.reshape(len(x), -1, 1, 1)
    raise TypeError(step)


def centred(height, width, stride=1):
    return Window((height, width), (stride, stride), (height // 2, width // 2) * 2)


def _channels(vector):
    return vector.cpu().double()[:, None, None]


def _with_residual(y, step, values):
    return y if step.residual is None else y + values[step.residual]


def _padded(x, window):
    top, left, bottom, right = window.padding
    return F.pad(x, (left, right, top, bottom))


def _convolve(x, weight, window, groups):
    return F.conv2d(
        _padded(x, window), weight.cpu().double(), None, window.stride, 0, window.dilation, groups
    )


def _distances(x, step):
    window, gain, x = step.window, 1, _padded(x, step.window)
    if step.grid is not None:
        gain, zero_point, top = step.grid.tolist()
        x = ((x.float() * gain).round() + zero_point).clamp(0, top).nan_to_num(0).double()
    size = [
        (x.shape[2 + i] - (window.kernel[i] - 1) * window.dilation[i] - 1) // window.stride[i] + 1
        for i in (0, 1)
    ]
    windows = F.unfold(x, window.kernel, window.dilation, 0, window.stride).unflatten(1, (step.groups, -1))
    filters = step.weight.cpu().double().flatten(1).unflatten(0, (step.groups, -1))
    return torch.cdist(filters[None], windows.mT, p=1).reshape(len(x), -1, *size) / gain


def _resized(x, size):
    """Picks the pixels that torch picks in float32."""
    places = torch.arange(x.shape[2] * x.shape[3], dtype=torch.float32).view(1, 1, *x.shape[2:])
    return x.flatten(2)[:, :, F.interpolate(places, tuple(size))[0, 0].long()]


class Builder:
    """Grows a plan by random steps, whose values stay near unit size. Keywords fix a step's options."""

    def __init__(self, seed, shapes, dtype=torch.float32):
        self.random, self.dtype = random.Random(seed), dtype
        self._generator = torch.Generator().manual_seed(seed)
        self.input_shapes = list(shapes)
        self.shapes = dict(enumerate(shapes))
        self.steps = []

    def plan(self, *outputs):
        return Plan(
            tuple(range(len(self.input_shapes))), tuple(self.steps), outputs or (self.steps[-1].target,)
        )

    def inputs(self, batch):
        return [self.normal(batch, *shape) for shape in self.input_shapes]

    def normal(self, *shape, scale=1.0):
        return torch.randn(shape, generator=self._generator, dtype=self.dtype) * scale

    def add(self, kind, source, **options):
        """Returns the new value. Raises `Misfit`, and adds nothing, if the step does not fit its source."""
        target = len(self.shapes)
        step = kind(source=source, target=target, **options)
        plan = Plan(tuple(self.shapes), (step,), (target,))
        self.shapes = plan.shapes(list(self.shapes.values()))
        self.steps.append(step)
        return target

    def conv(self, source, filters=None, window=None, groups=None, **epilogue):
        weight, options = self._layer(source, filters, window, groups)
        weight /= math.sqrt(weight[0].numel())
        return self._finished(
            steps.Conv, source, epilogue, weight=weight, bias=self.normal(len(weight)), **options
        )

    def depthwise(self, source, multiplier=None, window=None, **epilogue):
        channels = self.shapes[source][0]
        filters = channels * (multiplier or self.random.choice([1, 1, 1, 2, 3]))
        return self.conv(source, filters, window, channels, **epilogue)

    def adder(self, source, filters=None, window=None, groups=None, quantized=False, **epilogue):
        weight, options = self._layer(source, filters, window, groups)
        terms, count = weight[0].numel(), len(weight)
        options |= {
            "bias": self.normal(count) + 1.1 * terms,
            "scale": self.normal(count, scale=0.3 / terms**0.75) + 1 / terms**0.75,
            "shift": self.normal(count),
        }
        if quantized:
            top = self.random.choice([255, 15])
            gain, zero_point = top / 6, self.random.choice([0, top // 2])
            weight = (weight * gain + zero_point).round().clamp(0, top).to(torch.uint8)
            options["grid"] = torch.tensor([gain, zero_point, top])
        return self._finished(steps.Adder, source, epilogue, weight=weight, **options)

    def quantized(self, source, *options, **keywords):
        return self.adder(source, *options, quantized=True, **keywords)

    def ghost(
        self, source, primary=None, window=None, multiplier=None, cheap=None, channels=None, **epilogue
    ):
        choice = self.random.choice
        window = window or centred(*choice([(1, 1), (1, 1), (1, 1), (3, 3), (1, 5)]), choice([1, 1, 1, 2, 3]))
        weight, _ = self._layer(source, primary, window, 1)
        weight /= math.sqrt(weight[0].numel())
        primary, multiplier = len(weight), multiplier or choice([1, 1, 1, 2, 3])
        cheap, most = (
            cheap or choice([(3, 3), (3, 3), (1, 1), (5, 5), (1, 7), (3, 1)]),
            primary * (1 + multiplier),
        )
        return self._finished(
            steps.Ghost,
            source,
            epilogue,
            weight=weight,
            bias=self.normal(primary),
            cheap_weight=self.normal(primary * multiplier, 1, *cheap, scale=math.prod(cheap) ** -0.5),
            cheap_bias=self.normal(primary * multiplier),
            channels=channels or choice([most, self.random.randint(primary, most)]),
            window=window,
        )

    def elementwise(self, source, affine=None, **epilogue):
        affine = self.random.random() < 0.5 if affine is None else affine
        vectors = {name: self.normal(self.shapes[source][0]) for name in ("bias", "scale", "shift") if affine}
        epilogue.setdefault("activation", self.random.choice(steps.ACTIVATIONS + steps.GATES))
        return self._finished(steps.Elementwise, source, epilogue, **vectors)

    def gate(self, source):
        form = self.random.choice(["pixel", "same", "resized"])
        if form == "pixel":
            gates = self.add(steps.Pool, source, reduction="mean")
        else:
            gates = self.resize(source) if form == "resized" else self._alike(self.shapes[source])
        function = self.random.choice(("identity", *steps.GATES))
        return self.add(steps.Gate, source, gates=gates, function=function, resize=form == "resized")

    def pool(self, source):
        pick, window = self.random.randint, None
        if pick(0, 4):
            kernel = pick(1, 4), pick(1, 4)
            window = Window(
                kernel, (pick(1, 3), pick(1, 3)), tuple(pick(0, side // 2) for side in kernel) * 2
            )
        return self.add(
            steps.Pool,
            source,
            reduction=self.random.choice(["max", "mean"]),
            window=window,
            ceil_mode=bool(pick(0, 1)),
            count_include_pad=bool(pick(0, 1)),
        )

    def concat(self, source):
        alike = [value for value, shape in self.shapes.items() if shape[1:] == self.shapes[source][1:]]
        others = self.random.choices(alike, k=self.random.randint(1, 3))
        return self.add(steps.Concat, source, others=tuple(others))

    def slice(self, source):
        start, stop = sorted(self.random.sample(range(self.shapes[source][0] + 1), 2))
        return self.add(steps.Slice, source, start=start, stop=stop)

    def resize(self, source):
        pick = self.random.randint
        sizes = {
            "size": (pick(1, 13), pick(1, 13)),
            "factor": (pick(1, 3), pick(1, 2)),
            "like": pick(0, source),
        }
        name = self.random.choice(list(sizes))
        return self.add(steps.Resize, source, **{name: sizes[name]})

    def flatten(self, source):
        return self.add(steps.Flatten, source)

    def _layer(self, source, filters, window, groups):
        choice, pick, channels = self.random.choice, self.random.randint, self.shapes[source][0]
        if groups is None:
            divisors = [count for count in range(1, 9) if channels % count == 0]
            groups = 1 if filters or pick(0, 2) else choice(divisors)
        filters = filters or groups * choice([1, 3, 8, 16, 23, 32, 50] if groups == 1 else [1, 2, 8, 19])
        if window is None and pick(0, 2):
            window = centred(*choice([(1, 1), (1, 1), (3, 3), (3, 3), (5, 5), (1, 7)]), choice([1, 1, 2]))
        elif window is None:
            kernel, stride, dilation = [(pick(1, most), pick(1, most)) for most in (4, 3, 3)]
            window = Window(kernel, stride, tuple(pick(0, 4) for _ in range(4)), dilation)
        weight = self.normal(filters, channels // groups, *window.kernel)
        if pick(0, 1):
            weight = weight.contiguous(memory_format=torch.channels_last)
        return weight, {"window": window, "groups": groups}

    def _alike(self, shape):
        alike = [value for value, each in self.shapes.items() if each == shape]
        return self.random.choice(alike) if alike else None

    def _finished(self, kind, source, epilogue, **options):
        """Most steps get a residual, where an earlier value has the shape."""
        epilogue.setdefault("activation", self.random.choice(steps.ACTIVATIONS))
        if "residual" not in epilogue and self.random.random() < 0.7:
            trial = Plan(tuple(self.shapes), (kind(source=source, target=-1, **options),), ())
            epilogue["residual"] = self._alike(trial.shapes(list(self.shapes.values()))[-1])
        return self.add(kind, source, **options, **epilogue)


def random_plan(seed, dtype=torch.float32, kinds=KINDS, length=8):
    """A `Builder`, for its inputs and shapes, and a plan of about `length` steps with up to three outputs.

    Quantized steps read only inputs: a last bit's difference in an inner value could change its level.
    """
    chance = random.Random(seed)
    size = chance.choice([(1, 1), (1, 37), (4, 4), (7, 9), (12, 10), (17, 16)])
    shapes = [(chance.choice([1, 3, 8, 16, 19, 32]), *size) for _ in range(chance.randint(1, 2))]
    builder = Builder(seed, shapes, dtype)
    kinds = [kind for kind in kinds if kind != "quantized" or dtype == torch.float32]
    for attempt in itertools.count():
        if len(builder.steps) >= length or (builder.steps and attempt > 10 * length):
            break
        kind = chance.choice(kinds)
        small = [
            value for value, shape in builder.shapes.items() if math.prod(shape) <= 20_000 and shape[0] <= 300
        ]
        source = chance.choice(range(len(shapes)) if kind == "quantized" else small[-3:])
        with contextlib.suppress(Misfit):
            getattr(builder, kind)(source)
    *earlier, last = [step.target for step in builder.steps]
    return builder, builder.plan(last, *chance.sample(earlier, min(len(earlier), chance.randint(0, 2))))
