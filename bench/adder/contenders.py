"""Who computes one pass of one layer."""

import contextlib
import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import adderops
from adderops.ops.adder import adder_conv
from bench.adder import formulas
from bench.adder.shapes import LAYOUTS, Layer
from bench.session import Contender
from bench.timing import Call, Context

PASSES = ("forward", "input gradient", "weight gradient")

# The terms of one call of an eager baseline. The unfold formula stores them all: 256 MiB and 8 GiB.
EAGER_TERMS = {"cpu": 1 << 26, "cuda": 1 << 31}

Operands = tuple[Tensor, Tensor, Tensor]  # the upstream gradient, the input and the weight


def our_backends(device: torch.device) -> dict[str, Context]:
    """On a CPU the backend is named, so that a missing library fails and the reference is never timed."""
    if device.type == "cpu":
        return {"ours": functools.partial(adderops.use_backend, "cpu")}
    return {"ours": contextlib.nullcontext, "triton": functools.partial(adderops.use_backend, "triton")}


def laid_out(operands: Operands, layout: str) -> Operands:
    grad, input, weight = (each.to(memory_format=LAYOUTS[layout]) for each in operands)
    return grad, input, weight


def ours(layer: Layer, which: str, operands: Operands, layout: str, sign: bool = False) -> Call:
    grad, input, weight = laid_out(operands, layout)
    stride, padding, dilation, groups = layer.geometry
    if which == "forward":
        forward = adderops.functional.adder_conv2d
        return lambda: forward(input, weight, None, stride, padding, dilation, groups)
    # As a backward pass calls them.
    gradient = adder_conv.input_grad if which == "input gradient" else adder_conv.weight_grad
    return lambda: gradient((grad, input, weight), (stride, padding * 2, dilation, groups, sign, None))


def step(
    layer: Layer,
    operands: Operands,
    activations: torch.dtype = torch.float32,
    parameters: torch.dtype = torch.float32,
    compiled: bool = False,
) -> Call:
    """Forward and backward through the public function."""
    grad, input, weight = operands
    grad = grad.to(parameters)
    leaves = input.to(activations).detach().requires_grad_(), weight.to(parameters).detach().requires_grad_()
    forward: Callable[..., Tensor] = adderops.functional.adder_conv2d
    if compiled:
        torch.compiler.reset()
        forward = torch.compile(forward, dynamic=False, fullgraph=True)
    return lambda: torch.autograd.grad(forward(*leaves, None, *layer.geometry), leaves, grad)


def convolution(layer: Layer, which: str, operands: Operands, layout: str, dtype: torch.dtype) -> Call:
    grad, input, weight = (each.to(dtype) for each in laid_out(operands, layout))
    geometry = layer.stride, layer.padding, layer.dilation
    if which == "forward":
        return lambda: F.conv2d(input, weight, None, *geometry, layer.groups)
    backward = torch.ops.aten.convolution_backward.default
    wanted = which == "input gradient", which == "weight gradient", False
    return lambda: backward(grad, input, weight, None, *geometry, False, (0, 0), layer.groups, wanted)


def by_formula(layer: Layer, which: str, operands: Operands, formula: formulas.Formula, batch: int) -> Call:
    grad, input, weight = laid_out(operands, formula.layout)
    grad, input = grad[:batch], input[:batch]
    geometry = layer.geometry
    if which == "forward":
        return lambda: formula.forward(input, weight, geometry)
    gradient = formula.input_grad if which == "input gradient" else formula.weight_grad
    return lambda: gradient(grad, input, weight, geometry)


def everyone(layer: Layer, which: str, operands: Operands) -> dict[str, Contender]:
    device, contenders = operands[0].device, dict[str, Contender]()

    def build(function: Callable[..., Call], *arguments: object) -> Callable[[], Call]:
        return functools.partial(function, layer, which, operands, *arguments)

    for name, backend in our_backends(device).items():
        contenders |= {f"{name} {layout}": Contender(build(ours, layout), backend) for layout in LAYOUTS}

    convolutions = {"conv": (torch.float32, False)}
    if device.type == "cuda":
        convolutions |= {"conv tf32": (torch.float32, True), "conv bf16": (torch.bfloat16, True)}
    for name, (dtype, tf32) in convolutions.items():
        flags = functools.partial(torch.backends.cudnn.flags, enabled=True, benchmark=True, allow_tf32=tf32)
        for layout in LAYOUTS:
            contenders[f"{name} {layout}"] = Contender(build(convolution, layout, dtype), flags)

    # The compiled forms share one weight gradient: the convolution's, and a correction.
    whole = {"via conv": formulas.CDIST} if which == "weight gradient" else formulas.COMPILED
    contenders |= {name: Contender(build(by_formula, each, layer.batch)) for name, each in whole.items()}
    batch = min(layer.batch, max(1, layer.batch * EAGER_TERMS[device.type] // layer.terms))
    eager = ({"cdist": formulas.CDIST} if which == "forward" else {}) | {"unfold": formulas.UNFOLD}
    for name, formula in eager.items():
        contenders[name] = Contender(build(by_formula, formula, batch), scale=layer.batch / batch)
    return contenders
