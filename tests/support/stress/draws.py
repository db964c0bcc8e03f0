"""Everything that a seed decides: sizes, values, and how tensors lie in memory."""

import functools
import math
import random

import torch

from formula import Case

# A case's work, in terms, has a Pareto tail: most are tiny, and a few outgrow the caches.
LEAST_WORK, MOST_WORK, TAIL = 3e4, 2e8, 0.75
# Drawing, carrying and comparing an element takes about as long as this many terms.
ELEMENT_WORK = 20

# The largest stride, dilation and padding of a form.
FARTHEST = {"free": 5, "far": 3000, "vast": 2**31 - 1}
NON_FINITE = (math.nan, math.inf, -math.inf)


@functools.cache
def _normal_pool():
    return torch.randn(1_000_003, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


class Draw(random.Random):
    def __init__(self, seed, most_work=MOST_WORK):
        super().__init__(seed)
        self.work = min(LEAST_WORK * self.paretovariate(TAIL), most_work)
        self.may_be_large = most_work >= MOST_WORK
        self.notes = {}  # what a failure reports
        self._placed = []

    def note(self, **values):
        self.notes.update(values)

    def pick(self, name, *choices):
        self.notes[name] = choice = self.choice(choices)
        return choice

    def chance(self, probability):
        return self.random() < probability

    def size(self, most, least=1):
        """Log-uniform, and often on or beside a multiple of a vector's lanes."""
        size = int(least * ((most + 1) / least) ** self.random())
        if size > 6 and self.chance(0.4):
            unit = self.choice((4, 8, 16, 16, 32))
            size = -(-size // unit) * unit + self.choice((0, 0, 0, 0, 1, -1))
        return max(least, min(most, size))

    def fitted(self, sizes, cost, free=None):
        """`sizes`, with the `free` ones shrunk or grown at random until `cost(*sizes)` is near the work."""
        sizes, free = list(sizes), free or range(len(sizes))
        while cost(*sizes) * 8 < self.work > 1e6:
            index = self.choice(free)
            sizes[index] = self.size(3 * sizes[index], sizes[index] + 1)
        while cost(*sizes) > self.work and any(sizes[i] > 1 for i in free):
            (index,) = self.choices(free, [math.log(sizes[i]) ** 2 for i in free])
            sizes[index] = self.size(sizes[index] - 1, -(-sizes[index] // 3))
        return sizes

    def dtype(self, half=True):
        narrow = (torch.float16, torch.bfloat16) if half else ()
        return self.pick("dtype", *[torch.float32] * 14, *[torch.float64] * 4, *narrow)

    def normal(self, *shape):
        """Standard-normal float64 values. A stretch of one pool costs far less than fresh ones."""
        pool, count = _normal_pool(), math.prod(shape)
        if count > len(pool):
            pool = pool.repeat(count // len(pool) + 2)
        start = self.randint(0, len(pool) - count)
        return pool[start : start + count].view(shape).clone()

    def spoil(self, tensor, values=NON_FINITE):
        """Overwrites one element, often at an edge, and returns its index."""
        index = tuple(self.choice((0, size - 1, *[self.randrange(size)] * 2)) for size in tensor.shape)
        tensor[index] = value = self.choice(values)
        self.note(spoiled=(index, value))
        return index

    def layouts(self):
        """Sets how likely each 4-D tensor of this case is to be channels-last."""
        self._channels_last = self.pick("channels_last", 0, 0, 1, 1, 0.5)

    def place(self, values, dtype=None, channels_last=None):
        """A copy at any offset into its storage, and now and then with gaps between its rows."""
        if values is None:
            return None
        order = list(range(values.dim()))
        if len(order) == 4 and (self.chance(self._channels_last) if channels_last is None else channels_last):
            order = [0, 2, 3, 1]
        strides, count, gap = [0] * len(order), 1, self.chance(0.03)
        for axis in reversed(order):
            strides[axis] = count
            count *= values.shape[axis] + (gap and axis == order[-1])
        offset = self.choice((0, self.randrange(16)))
        storage = torch.empty(offset + count, dtype=dtype or values.dtype)
        tensor = storage.as_strided(values.shape, strides, offset).copy_(values)
        self._placed.append((storage, _bytes(storage)))
        return tensor

    def check_operands_unchanged(self):
        assert all(_bytes(storage) == before for storage, before in self._placed), "an operand was written"


def _bytes(storage):
    return storage.view(torch.uint8).numpy().tobytes()


def convolution(draw):
    """A `Case` of any kind that a kernel might treat apart."""
    channels = draw.pick("channels", *["dense"] * 3, *["wide"] * 2, *["depthwise"] * 2, "narrow", "grouped")
    groups, inputs, outputs = {
        "dense": lambda: (1, draw.size(100), draw.size(100)),
        "wide": lambda: (1, *[draw.size(draw.choice((130, 130, 3000)), 28) for _ in range(2)]),
        "depthwise": lambda: (draw.size(300, 2), 1, 1),
        "narrow": lambda: (draw.size(100, 2), draw.size(8), draw.size(8)),
        "grouped": lambda: (draw.size(6, 2), draw.size(70, 4), draw.size(70, 4)),
    }[channels]()
    form = draw.pick("form", *["usual"] * 5, "pointwise", "free", "free", "far", "vast", "signal", "whole")
    if large := draw.may_be_large and draw.chance(0.001):  # maps beyond the caches, with few terms each
        form = draw.pick("form", "usual" if channels in ("depthwise", "narrow") else "pointwise")
    size = [draw.size(80, 2), draw.size(200, 2)]
    if form in ("usual", "pointwise"):
        side = 1 if form == "pointwise" else draw.choice((3, 3, 3, 3, 5, 5, 7, 2))
        step, apart = draw.choice((1, 1, 1, 2)), draw.choice((1,) * 9 + (2,))
        axes = [(side, step, draw.choice((apart * (side // 2),) * 4 + (0,)), apart)] * 2
    elif form == "whole":
        size = [draw.size(9), draw.size(9)]
        axes = [(side, 1, 0, 1) for side in size]
        size = [side + draw.choice((0, 0, 0, 1, 2)) for side in size]
    elif form == "signal":
        size, axes = [1, draw.size(100_000, 20)], [(1, 1, 0, 1), _axis(draw, draw.choice((9, 9, 600)), 40)]
        if draw.chance(0.2):
            size.reverse(), axes.reverse()
    else:
        axes = [_axis(draw, draw.choice((4, 7, 18)), FARTHEST[form]) for _ in range(2)]
        size = [draw.size(60), draw.size(60)]

    def case(batch, height, width, groups, inputs, outputs):
        sides = [
            max(n, d * (k - 1) + 1 - 2 * p) for n, (k, _, p, d) in zip((height, width), axes, strict=True)
        ]
        return Case(batch, groups * inputs, groups * outputs, tuple(sides), *zip(*axes, strict=True), groups)

    def cost(*sizes):
        drawn = case(*sizes)
        results, window = math.prod(drawn.output_shape), sizes[4] * math.prod(drawn.kernel)
        elements = (
            results + drawn.batch * drawn.in_channels * math.prod(drawn.size) + drawn.out_channels * window
        )
        return results * window * (1 + 3 / sizes[4]) + ELEMENT_WORK * elements

    if large:
        draw.work = 2 * MOST_WORK
    elif channels == "wide":
        draw.work *= 4  # or too few would stay wide
    free = [0, *(1 + i for i in (0, 1) if form != "whole" and (form != "signal" or size[i] > 1))]
    sizes = draw.fitted((draw.size(20), *size, groups, inputs, outputs), cost, free)
    if cost(*sizes) > 2 * draw.work:
        sizes = draw.fitted(sizes, cost, (3, 4, 5))
    if cost(*sizes) > 2 * draw.work:
        return convolution(draw)
    draw.note(case=case(*sizes))
    return draw.notes["case"]


def _axis(draw, kernel, far):
    """A kernel size, stride, padding and dilation."""
    kernel, stride, dilation = draw.size(kernel), *(draw.size(draw.choice((1, 3, far))) for _ in range(2))
    same = dilation * (kernel - 1) // 2
    padding = draw.choice((0, same, same, same + draw.size(3 * stride), draw.size(4)))
    return kernel, stride, min(padding, FARTHEST["vast"]), dilation


def operands(draw, input_shape, weight_shape, dtype):
    """Adder inputs and weights in float64, of one of the kinds that kernels tell apart."""
    x, w = draw.normal(*input_shape), draw.normal(*weight_shape)
    kinds = "offset", "scaled", "ties", "alike", "sparse", "subnormal", "uneven"
    kind = draw.pick("values", *["normal"] * 4, *["relu"] * 4, *kinds)
    if kind == "relu":
        x, w = x.relu_() * draw.choice((0.1, 0.5, 1, 3)), w * draw.choice((1, 4, 8))
        if draw.chance(0.2):
            draw.spoil(x, (-0.0, -1e-3, -7.0, 25.0, 1e4))
    elif kind == "offset":
        offset = draw.choice((1000, -1000, 30, 3))
        x, w = x + offset, w + offset
    elif kind == "scaled":
        most = 3 if dtype == torch.float16 else 4
        x, w = x * 10 ** draw.uniform(-4, most), w * 10 ** draw.uniform(-4, 4)
    elif kind == "ties":
        x, w = x.round_(), w.round_()
    elif kind == "alike":  # filters close to each other, which the expanded forms must leave alone
        w = w[:1] + w / 100
    elif kind == "sparse":
        x, w = (x - 1.5).relu_(), 4 * w
    elif kind == "subnormal":
        tiny = torch.finfo(torch.promote_types(dtype, torch.float32)).tiny
        x, w = x * tiny / draw.choice((1, 100)), w * draw.choice((tiny / 100, tiny, 1))
    elif kind == "uneven":
        shape = [1] * x.dim()
        axis = draw.randrange(2)
        shape[axis] = x.shape[axis]
        x = x.relu_() * 10 ** draw.normal(*shape).clamp_(-2, 2)
    return x, w
