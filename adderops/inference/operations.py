"""Which rule covers a function, a method or an aten operator, and a module of a known class."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from adderops.inference import rules
from adderops.inference.lowering import Lowering, Weight, require
from adderops.layers import fusible
from adderops.layers.adder import AdderConv1d, AdderConv2d, AdderLinear
from adderops.layers.quantized import QuantizedLayer
from adderops.plan.steps import ACTIVATIONS, GATES


class Operation(NamedTuple):
    rule: rules.Rule
    in_place: bool = False
    weighted: bool = False  # all its tensors but the first are weights


_WEIGHTED: dict[str, rules.Rule] = {
    "linear": rules.convolution(0),
    "conv1d": rules.convolution(1),
    "conv2d": rules.convolution(2),
    "batch_norm": rules.native_batch_norm,
    "adder_layer": rules.adder_layer,
    "quantized_layer": rules.quantized_layer,
}
_OTHERS: dict[str, rules.Rule] = {
    **{name: rules.activation(name) for name in (*ACTIVATIONS[1:], *GATES)},
    **{
        name: getattr(rules, name)
        for name in (
            *("hardtanh", "add", "mul", "max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "mean", "cat"),
            *(
                "split",
                "chunk",
                "interpolate",
                "reshape",
                "view",
                "view_as",
                "flatten",
                "size",
                "dropout",
                "to",
            ),
        )
    },
    "concat": rules.cat,
    "split_with_sizes": rules.split,
    "upsample_nearest2d": lambda plan, input, size, factors: rules.interpolate(plan, input, size, factors),
    "dropout2d": rules.dropout,
    "feature_dropout": rules.dropout,
    "slice": rules.slice_along,
    "alias": rules.identity,
}


@functools.cache
def _table() -> dict[Any, Operation]:
    """By the target of a graph's node, which for a method is its name."""
    table: dict[Any, Operation] = {}
    for name, rule in (_WEIGHTED | _OTHERS).items():
        for spelling in (name, f"{name}_"):
            packets = [getattr(each, spelling, None) for each in (torch.ops.aten, torch.ops.adderops)]
            overloads = [getattr(each, overload) for each in packets if each for overload in each.overloads()]
            functions = [each for owner in (torch, F) if (each := getattr(owner, spelling, None))]
            operation = Operation(rule, spelling != name and "dropout" not in name, name in _WEIGHTED)
            table |= dict.fromkeys([spelling, *functions, *overloads], operation)
    return table | {
        F.batch_norm: Operation(rules.batch_norm, weighted=True),
        operator.add: table["add"],
        operator.iadd: table["add_"],
        operator.mul: table["mul"],
        operator.imul: table["mul_"],
        operator.getitem: Operation(rules.getitem),
        getattr: Operation(rules.attribute),
    }


class LayerCall:
    """A node's target for a module of a known class, on which no hook waits."""

    def __init__(self, name: str, module: nn.Module) -> None:
        self.__name__, self.name, self.module = type(module).__name__, name, module

    def __call__(self, input: Any) -> Any:
        return type(self.module).forward(self.module, input)


def operation_of(target: Any) -> Operation | None:
    if isinstance(target, LayerCall):
        rule = LAYERS[fusible.standard_type(type(target.module))]
        return Operation(lambda plan, input: rule(plan, input, target.module))
    return _table().get(target)


def _weights(values: Any) -> list[Any]:
    return [Weight(each, each) if isinstance(each, torch.Tensor) else each for each in values]


def _with_attributes(rule: rules.Rule, *names: str) -> Callable[..., Any]:
    """For a module that passes these attributes to a function."""

    def layer(plan: Lowering, input: Any, module: Any) -> Any:
        require(getattr(module, "padding_mode", "zeros") == "zeros", "it does not pad with zeros")
        return rule(plan, input, *_weights(getattr(module, name) for name in names))

    return layer


def _norm(*ranks: int) -> Callable[..., Any]:
    state = "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps"
    layer = _with_attributes(rules.batch_norm, *state)
    return lambda plan, input, module: layer(plan, plan.maps(input, ranks), module)


def _adder(rule: rules.Rule) -> Callable[..., Any]:
    def layer(plan: Lowering, input: Any, module: Any) -> Any:
        require(getattr(module, "padding_mode", "zeros") == "zeros", "it does not pad with zeros")
        require(len(module._modules) == 1, "it has a range for each call")
        return rule(plan, input, *_weights(module.fused0.arguments()))

    return layer


_CONV = "weight", "bias", "stride", "padding", "dilation", "groups"
_POOL = "kernel_size", "stride", "padding"
_ACTIVATIONS = nn.ReLU, nn.SiLU, nn.Hardswish, nn.Hardsigmoid

# By the exact class, since a subclass may compute something else.
LAYERS: dict[type, Callable[..., Any]] = {
    **dict.fromkeys((AdderConv2d, AdderConv1d, AdderLinear), _adder(rules.adder_layer)),
    QuantizedLayer: _adder(rules.quantized_layer),
    nn.Linear: _with_attributes(_WEIGHTED["linear"], "weight", "bias"),
    nn.Conv1d: _with_attributes(_WEIGHTED["conv1d"], *_CONV),
    nn.Conv2d: _with_attributes(_WEIGHTED["conv2d"], *_CONV),
    nn.BatchNorm1d: _norm(2, 3),
    nn.BatchNorm2d: _norm(4),
    nn.SyncBatchNorm: _norm(2, 3, 4),
    **{kind: _with_attributes(_OTHERS[kind.__name__.lower()], "inplace") for kind in _ACTIVATIONS},
    nn.Sigmoid: _with_attributes(_OTHERS["sigmoid"]),
    nn.ReLU6: _with_attributes(rules.hardtanh, "min_val", "max_val", "inplace"),
    nn.MaxPool2d: _with_attributes(rules.max_pool2d, *_POOL, "dilation", "ceil_mode", "return_indices"),
    nn.AvgPool2d: _with_attributes(
        rules.avg_pool2d, *_POOL, "ceil_mode", "count_include_pad", "divisor_override"
    ),
    nn.AdaptiveAvgPool2d: _with_attributes(rules.adaptive_avg_pool2d, "output_size"),
    nn.Upsample: _with_attributes(rules.interpolate, "size", "scale_factor", "mode", "align_corners"),
    nn.Flatten: _with_attributes(rules.flatten, "start_dim", "end_dim"),
    **dict.fromkeys((nn.Dropout, nn.Dropout2d), _with_attributes(rules.dropout, "p", "training")),
    nn.Identity: _with_attributes(rules.identity),
}
