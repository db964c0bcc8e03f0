"""`quantize`: the copy of a model whose adder layers work on integers of 4 to 8 bits."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from adderops.fusion import fuse
from adderops.layers.adder import AdderLayer
from adderops.layers.fused_adder import FusedAdder
from adderops.layers.quantized import QuantizedAdder
from adderops.ops.arguments import integer
from adderops.quantization import calibration, grids, structure
from adderops.quantization.golden import integer_sums

__all__ = ["QuantizedAdder", "integer_sums", "quantize"]


def quantize(model: nn.Module, batches: Iterable[Any], bits: int = 8) -> nn.Module:
    """A fused copy of a model in eval mode, in which adder layers round their inputs and weights to integers.

    Args:
        batches: typical inputs, from which each layer's range is taken; a few hundred samples are enough.
            Each is a tensor, or a tuple, list or dict of the model's arguments, with or without labels.
        bits: of inputs and weights, from 4 to 8.
    """
    if not 4 <= (bits := integer("bits", bits)) <= 8:
        raise ValueError(f"bits must lie between 4 and 8, got {bits}")
    # Tensors made in inference mode count no changes, so their packed forms could not be kept.
    with torch.inference_mode(False), torch.no_grad():
        model = structure.with_every_adder_fused(fuse(model))
        layers = {name: each for name, each in model.named_modules() if type(each) is FusedAdder}
        if not layers:
            raise ValueError(
                "the model has no adder layer to quantize. Others' layers count if accelerate knows them"
            )
        observations = calibration.observe(model, layers, batches)
        _report(model, observations)
        for name, seen in observations.items():
            if seen.reached:
                QuantizedAdder.adopt(layers[name], *grids.fit(name, layers[name], seen, bits))
                if not seen.weight_was_read:
                    del layers[name].weight
        structure.chain_sequences(model)
    return model


def _report(model: nn.Module, observations: dict[str, calibration.Observation]) -> None:
    missed = [name for name, seen in observations.items() if not seen.reached]
    constant = [name for name, seen in observations.items() if seen.low == seen.high]
    unknown = [name for name, each in model.named_modules() if isinstance(each, AdderLayer)]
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
