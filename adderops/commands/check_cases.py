"""What `adderops check` compares: public layers on a device, and their formulas in float64 on the CPU.

The formulas share no code with the backends. The cases are few, since each may make Triton compile kernels,
and their sizes fill no tile or vector exactly.
"""

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import adderops

# The bounds of docs/precision.md.
_OUTPUT_BOUND = 5e-6
_GRADIENT_BOUND = 2e-5
_TF32_BOUND = 2e-3

_BATCH, _SIZE = 3, (13, 14)


class Comparison(NamedTuple):
    quantity: str
    error: float
    bound: float

    @property
    def holds(self) -> bool:
        return self.error <= self.bound  # false for NaN


Case = Callable[[torch.device], list[Comparison]]


def cases(device: torch.device) -> dict[str, Case]:
    adder = functools.partial(functools.partial, _adder)
    on_gpu = {"adder 3x3, TF32": adder(tf32=True)} if device.type == "cuda" else {}
    return {
        "adder 3x3": adder(),
        **on_gpu,
        "adder 3x3, bfloat16 input": adder(dtype=torch.bfloat16),
        "adder 3x3, sign gradients": adder(sign=True),
        "adder 1x1, strided, channels-last": adder(kernel=1, stride=2, layout=torch.channels_last),
        "adder 3x3, depthwise": adder(channels=(24, 24), groups=24),
        "adder, norm and ReLU, fused": _fused_adder,
        "adder, norm and ReLU, quantized": _quantized_adder,
        "Ghost module, training": _ghost,
        "Ghost module, fused": _fused_ghost,
    }


def run(case: Case, device: torch.device) -> list[Comparison]:
    """On the same numbers each time, and without TF32, whose rounding would hide small faults."""
    with torch.random.fork_rng([]), _convolutions(tf32=False):
        torch.default_generator.manual_seed(0)
        return case(device)


def _convolutions(tf32: bool) -> Any:
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=tf32)


def _exact(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.float64)


def _compare(
    quantity: str, found: Any, expected: Tensor, bound: float, relative_to: Tensor | None = None
) -> Comparison:
    if found.shape != expected.shape:
        return Comparison(quantity, torch.inf, bound)
    size = (expected if relative_to is None else relative_to).norm()
    return Comparison(quantity, ((_exact(found) - expected).norm() / size).item(), bound)


def _differences(input: Tensor, weight: Tensor, stride: int = 1, groups: int = 1) -> Tensor:
    """Every `x - w` of a layer padded by half its kernel: (sample, group, filter, tap, row, column)."""
    kernel = weight.shape[-1]
    windows = F.unfold(_exact(input), kernel, padding=kernel // 2, stride=stride)
    windows = windows.unflatten(2, ((input.shape[2] - 1) // stride + 1, -1)).unflatten(1, (groups, 1, -1))
    return windows - _exact(weight).flatten(1).unflatten(0, (groups, -1))[..., None, None]


def _distances(differences: Tensor) -> Tensor:
    return differences.abs().sum(3).flatten(1, 2)


def _per_channel(vector: Any) -> Tensor:
    return _exact(vector)[:, None, None]


def _adder(
    device: torch.device,
    channels: tuple[int, int] = (24, 40),
    kernel: int = 3,
    stride: int = 1,
    groups: int = 1,
    dtype: torch.dtype = torch.float32,
    layout: torch.memory_format = torch.contiguous_format,
    sign: bool = False,
    tf32: bool = False,
) -> list[Comparison]:
    input = torch.randn(_BATCH, channels[0], *_SIZE).to(dtype, memory_format=layout)
    weight = torch.randn(channels[1], channels[0] // groups, kernel, kernel)
    differences = _differences(input, weight, stride, groups)
    output = -_distances(differences)
    grad = torch.randn(output.shape)
    g = _exact(grad).unflatten(1, (groups, -1, 1))
    window_grads = -(g * (differences.sign() if sign else differences.clamp(-1, 1))).sum(2)
    input_grad = F.fold(window_grads.flatten(3).flatten(1, 2), _SIZE, kernel, 1, kernel // 2, stride)
    weight_grad = (g * (differences.sign() if sign else differences)).sum((0, 4, 5)).view(weight.shape)

    input, weight = input.to(device).requires_grad_(), weight.to(device).requires_grad_()
    slopes: dict[str, Any] = {"input_grad": "sign", "weight_grad": "sign"} if sign else {}
    with _convolutions(tf32):
        found = adderops.functional.adder_conv2d(
            input, weight, None, stride, kernel // 2, 1, groups, **slopes
        )
        found.backward(grad.to(device))
    rounding = 0 if dtype == torch.float32 else torch.finfo(dtype).eps / 2  # of a 16-bit input's gradient
    return [
        _compare("output", found, output, _OUTPUT_BOUND),
        _compare("input gradient", input.grad, input_grad, _GRADIENT_BOUND + rounding),
        _compare("weight gradient", weight.grad, weight_grad, _TF32_BOUND if tf32 else _GRADIENT_BOUND),
    ]


def _with_random_norms(model: nn.Module) -> Any:
    """A new norm changes almost nothing, so a kernel could ignore it unnoticed."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            for each in (norm.weight, norm.bias, *norm.buffers()):
                if each.is_floating_point():
                    nn.init.uniform_(each, 0.5, 1.5)
    return model


def _adder_block() -> tuple[Any, Tensor, Tensor]:
    """An adder layer, a norm that fits its outputs and a ReLU, with an input and the layer's output."""
    layer, norm = adderops.AdderConv2d(24, 40, 3, padding=1, bias=False), nn.BatchNorm2d(40)
    block = _with_random_norms(nn.Sequential(layer, norm, nn.ReLU())).eval().requires_grad_(False)
    input = torch.randn(_BATCH, 24, *_SIZE)
    raw = -_distances(_differences(input, layer.weight))
    norm.running_var, norm.running_mean = torch.var_mean(raw.float(), (0, 2, 3))
    return block, input, raw


@torch.no_grad()
def _fused_adder(device: torch.device) -> list[Comparison]:
    block, input, raw = _adder_block()
    norm = copy.deepcopy(block[1]).double()
    scale = _per_channel(norm.weight / (norm.running_var + norm.eps).sqrt())
    found = adderops.fuse(block.to(device), report=None)(input.to(device))
    # The bound is that of the sums, which the norm scales.
    return [_compare("output", found, norm(raw).relu(), _OUTPUT_BOUND, relative_to=raw * scale)]


def _quantized_adder(device: torch.device) -> list[Comparison]:
    """Against the integer definition of docs/quantization.md."""
    block, input, _ = _adder_block()
    model: Any = adderops.quantize(block.to(device), input.to(device), report=None)
    layer = model[0].fused0
    gain, zero_point, top = layer.grid.cpu()
    # Levels count from the zero point here, so that padding with zeros is right.
    levels = (input * gain).round().clamp(-zero_point, top - zero_point)
    sums = _distances(_differences(levels, layer.weight_levels.cpu() - zero_point))
    bias, scale, shift = map(_per_channel, (layer.bias, layer.scale, layer.shift))
    output = ((bias - sums / gain) * scale + shift).relu()
    return [
        _compare("sums", layer.sums(input.to(device)), sums, 0),
        _compare("output", model(input.to(device)), output, _OUTPUT_BOUND, relative_to=sums / gain * scale),
    ]


def _ghost_module(training: bool) -> tuple[Any, Any, Tensor]:
    """A module, its float64 twin and an input."""
    module = _with_random_norms(adderops.GhostModule(20, 44)).train(training)
    return module, copy.deepcopy(module).double(), torch.randn(_BATCH, 20, *_SIZE)


def _ghost_formula(module: Any, input: Tensor) -> Tensor:
    """Called one by one, the module's children are torch's own layers."""
    primary = module.primary_conv(input)
    return torch.cat([primary, module.cheap_operation(primary)], 1)


def _joined(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([each.flatten() for each in tensors])


def _ghost(device: torch.device) -> list[Comparison]:
    module, twin, input = _ghost_module(training=True)
    exact, input = _exact(input).requires_grad_(), input.to(device).requires_grad_()
    found, output = module.to(device)(input), _ghost_formula(twin, exact)
    grad = torch.randn(output.shape)
    found_grads = torch.autograd.grad(found, (input, *module.parameters()), grad.to(device))
    grads = torch.autograd.grad(output, (exact, *twin.parameters()), _exact(grad))
    return [
        _compare("output", found, output, _OUTPUT_BOUND),
        _compare("input gradient", found_grads[0], grads[0], _GRADIENT_BOUND),
        _compare("weight gradients", _joined(found_grads[1:]), _joined(grads[1:]), _GRADIENT_BOUND),
        _compare("statistics", _joined(module.buffers()), _joined(twin.buffers()), _OUTPUT_BOUND),
    ]


@torch.no_grad()
def _fused_ghost(device: torch.device) -> list[Comparison]:
    module, twin, input = _ghost_module(training=False)
    found = adderops.fuse(module.to(device), report=None)(input.to(device))
    return [_compare("output", found, _ghost_formula(twin, _exact(input)), _OUTPUT_BOUND)]
