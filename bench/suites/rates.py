"""Every adder layer of ResNet-50, VGG-small and ResNet-20, pass by pass, in terms a second.

On a GPU each call is replayed from a CUDA graph, so that small layers do not measure Python.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch

import adderops
from bench.adder import contenders
from bench.adder.shapes import LAYOUTS, Layer
from bench.ghost_baselines import graphed
from bench.session import Contender, Session, geometric_mean

# Each network's image size, and its batch on a CPU and on a GPU.
_NETWORKS = {"resnet50": (224, 4, 64), "vgg_small": (32, 4, 64), "resnet20": (32, 32, 256)}
_GOALS = {"ours": 11, "triton": 9}  # 1e12 terms a second, on an H100


def run(session: Session) -> None:
    measured = []
    try:
        for layer, which in itertools.product(_layers(session), contenders.PASSES):
            if session.wants(f"{which} {layer}"):
                everyone = _contenders(layer, which, session.device)
                row = session.measure(which.capitalize(), str(layer), everyone, seconds=0.01)
                row.facts["1e12 terms/s"] = layer.terms / row.time("ours nhwc") / 1e12
                measured.append((layer, which, row))
    finally:
        for which, (name, goal), layout in itertools.product(contenders.PASSES[:2], _GOALS.items(), LAYOUTS):
            rate = geometric_mean(
                layer.terms / row.time(f"{name} {layout}") / 1e12
                for layer, its_pass, row in measured
                if its_pass == which and layer.network != "resnet20"
            )
            title = f"{which.capitalize()}, ResNet-50 and VGG-small: 1e12 terms/s, {name} {layout}"
            session.target(title, rate, at_least=goal if session.device.type == "cuda" else None)


def _layers(session: Session) -> Iterator[Layer]:
    for name, (size, *batches) in _NETWORKS.items():
        yield from _distinct_layers(name, size, batches[session.device.type == "cuda"])


def _distinct_layers(network: str, size: int, batch: int) -> list[Layer]:
    found = []

    def note(layer: adderops.AdderConv2d, inputs: tuple[torch.Tensor, ...]) -> None:
        pairs: Any = inputs[0].shape[2:], layer.kernel_size, layer.stride, layer.padding, layer.dilation
        size, kernel, stride, padding, dilation = (tuple(pair) for pair in pairs)
        channels = layer.in_channels, layer.out_channels
        found.append(Layer(network, *channels, size, kernel, stride, padding, dilation, layer.groups, batch))

    with torch.device("meta"):
        model = getattr(adderops.models, network)().eval()
        for module in model.modules():
            if isinstance(module, adderops.AdderConv2d):
                module.register_forward_pre_hook(note)
        model(torch.empty(1, 3, size, size))
    return list(dict.fromkeys(found))


def _contenders(layer: Layer, which: str, device: torch.device) -> dict[str, Contender]:
    operands = layer.tensors(device)
    everyone = {
        f"{name} {layout}": Contender(
            functools.partial(contenders.ours, layer, which, operands, layout), backend
        )
        for (name, backend), layout in itertools.product(contenders.our_backends(device).items(), LAYOUTS)
    }
    convolution = functools.partial(contenders.convolution, layer, which, operands, "nhwc", torch.float32)
    everyone["conv nhwc"] = Contender(convolution)
    return {name: graphed(each) for name, each in everyone.items()} if device.type == "cuda" else everyone
