"""One call for each CPU kernel family, through the public layers, and large enough for several threads."""

import functools

import torch
from torch import nn

import adderops
from adder_models import trained
from adderops import AdderConv1d, AdderConv2d, AdderLinear, GhostBottleneck, GhostModule

MAPS = 8, 32, 28, 28


class _Distance(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Parameter(torch.randn(200, 100))

    def forward(self, x):
        return adderops.functional.l1_distance(x, self.rows)


def _units(count=2):
    layers = [(AdderConv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for _ in range(count)]
    return trained(nn.Sequential(*sum(layers, ())), MAPS)


def _bottleneck():
    # Without kinks, which rounding could cross.
    return trained(GhostBottleneck(32, 72, 40, 5, 2, nn.SiLU), MAPS)


# A layer and its input's shape. Those in training mode are differentiated.
_LAYERS = {
    "dense": lambda: (AdderConv2d(32, 32, 3, padding=1), MAPS),
    "strided-sign": lambda: (AdderConv2d(32, 11, 3, 2, input_grad="sign", weight_grad="sign"), MAPS),
    "depthwise": lambda: (AdderConv2d(32, 32, 5, padding=2, groups=32), MAPS),
    "narrow-groups": lambda: (AdderConv2d(32, 64, 3, groups=8), MAPS),
    "signal": lambda: (AdderConv1d(4, 8, 9), (2, 4, 20_000)),
    "linear": lambda: (AdderLinear(1000, 700), (3, 1000)),
    "distance": lambda: (_Distance(), (300, 100)),
    "norm": lambda: (adderops.StableBatchNorm2d(32), MAPS),
    "ghost-training": lambda: (_bottleneck().train(), MAPS),
    "ghost-inference": lambda: (trained(GhostModule(32, 72), MAPS), MAPS),
    "ghost-fused": lambda: (adderops.fuse(_bottleneck(), report=None), MAPS),
    "fused": lambda: (adderops.fuse(_units(), report=None), MAPS),
    "quantized": lambda: (adderops.quantize(_units(), [torch.randn(MAPS)], report=None), MAPS),
}
NAMES = tuple(_LAYERS)


class Workload:
    def __init__(self, name):
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.layer, shape = _LAYERS[name]()
            self.input = torch.randn(shape)

    def __call__(self, input=None):
        """The output and any gradients, for contiguous and for channels-last input."""
        input = self.input if input is None else input
        layouts = (torch.contiguous_format, torch.channels_last)[: 1 + (input.dim() == 4)]
        return [result for layout in layouts for result in self._run(input.contiguous(memory_format=layout))]

    def _run(self, x):
        if not self.layer.training:
            with torch.no_grad():
                return [self.layer(x)]
        x = x.detach().requires_grad_()
        y = self.layer(x)
        grad = torch.arange(y.numel(), dtype=y.dtype).remainder_(7.3).sub_(3.4).view(y.shape)
        input_grad, *others = torch.autograd.grad(y, (x, *self.layer.parameters()), grad)
        return [y.detach(), input_grad, torch.cat([each.flatten() for each in others])]


workload = functools.cache(Workload)
