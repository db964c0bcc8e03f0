"""`quantize`: the copy of a model whose adder layers work on integers of 4 to 8 bits."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from adderops import inference
from adderops.inference import preparation
from adderops.inference import report as reports
from adderops.layers.adder import AdderLayer
from adderops.layers.quantized import QuantizedAdder, QuantizedLayer
from adderops.ops.arguments import integer
from adderops.quantization import calibration, grids
from adderops.quantization.golden import integer_sums
from adderops.rewriting import rewrite

__all__ = ["QuantizedAdder", "integer_sums", "quantize"]


def quantize(
    model: nn.Module, batches: Iterable[Any], bits: int = 8, *, report: Callable[[str], object] | None = print
) -> nn.Module:
    """A fused copy of a model in eval mode, in which adder layers round their inputs and weights to integers.

    Args:
        batches: typical inputs, from which each layer's range is taken; a few hundred samples are enough.
            Each is a tensor, or a tuple, list or dict of the model's arguments, with or without labels.
        bits: of inputs and weights, from 4 to 8.
        report: takes the table that says what was done.
    """
    if not 4 <= (bits := integer("bits", bits)) <= 8:
        raise ValueError(f"bits must lie between 4 and 8, got {bits}")
    with torch.inference_mode(False), torch.no_grad():
        model = inference.copy_for_inference("quantize", model).requires_grad_(False)
        layers = {name: each for name, each in model.named_modules() if preparation.is_fused_layer(each)}
        if not layers:
            raise ValueError(
                "the model has no adder layer to quantize. Others' layers count if accelerate knows them"
            )
        observations = calibration.observe(model, layers, batches)
        _warn(model, observations)
        quantized = {each.layer: _quantized(each, bits) for each in observations if each.reached}
        model = preparation.with_plans(rewrite(model, [lambda _, module: quantized.get(module)]))
    if report:
        report(reports.of_modules("quantize", model))
    return model


def _quantized(seen: calibration.Observation, bits: int) -> nn.Module:
    layer, norm = seen.layer, seen.norm
    if norm is not None:
        fold_variance(norm)
    ones = layer.weight.new_ones(len(layer.weight))
    weight_levels, grid, remainder = grids.fit(seen, ones if norm is None else norm.weight, bits)
    bias = -remainder.double() + (0 if layer.bias is None else layer.bias)
    if layer.centred:
        bias += layer.weight.abs().flatten(1).sum(1, dtype=torch.float64)
    holder = QuantizedLayer(layer)
    holder.fused0 = QuantizedAdder(holder, weight_levels, grid, bias, norm)
    for name in sorted(seen.read & {"weight", "bias"}):
        holder.register_parameter(name, getattr(layer, name))
    return holder


def fold_variance(norm: Any) -> None:
    """Makes the norm's weight its whole scale."""
    scale: Tensor = norm.weight / (norm.running_var.double() + norm.eps).sqrt()
    norm.weight = nn.Parameter(scale.to(norm.weight), requires_grad=False)
    norm.running_var = torch.full_like(norm.running_var, 1 - norm.eps)


def _warn(model: nn.Module, observations: Sequence[calibration.Observation]) -> None:
    missed = [seen.name for seen in observations if not seen.reached]
    constant = [seen.name for seen in observations if seen.low == seen.high]
    adders = {name: each for name, each in model.named_modules() if isinstance(each, AdderLayer)}
    unknown = [name for name, each in adders.items() if not preparation.is_fused_layer(each)]
    findings = {
        "never reached, so left in floating point": missed,
        "with a constant input, so given the range of their weights": constant,
        "with a forward of their own, so left in floating point": unknown,
    }
    text = "; ".join(f"layers {what}: {', '.join(names)}" for what, names in findings.items() if names)
    if len(missed) + len(constant) == len(observations):
        raise ValueError(
            "the batches calibrated no adder layer: each was never reached or had a constant input"
        )
    if text:
        warnings.warn(f"quantize found adder {text}", stacklevel=3)
