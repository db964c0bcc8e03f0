"""Parameters and arithmetic, counted as the papers do: norms, activations and biases cost no arithmetic."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from adderops.layers.adder import AdderLayer


class LayerCount(NamedTuple):
    name: str
    kind: str
    output: tuple[int, ...]  # for one image
    parameters: int
    terms: int
    is_adder: bool

    @property
    def multiplications(self) -> int:
        return 0 if self.is_adder else self.terms

    @property
    def additions(self) -> int:
        """An adder term subtracts and accumulates."""
        return 2 * self.terms if self.is_adder else self.terms


def weighted_layers(model: nn.Module) -> dict[str, Any]:
    kinds = AdderLayer, nn.Conv1d, nn.Conv2d, nn.Linear
    return {name: module for name, module in model.named_modules() if isinstance(module, kinds)}


def count_layers(model: nn.Module, image: Tensor) -> list[LayerCount]:
    """Each call of a convolution, linear or adder layer. The model and image may be on the meta device."""
    names = {module: name for name, module in weighted_layers(model).items()}
    counts = []

    def record(layer: Any, inputs: Any, output: Tensor) -> None:
        parameters = sum(parameter.numel() for parameter in layer.parameters())
        terms = output[0].numel() * layer.weight[0].numel()
        description = names[layer], type(layer).__name__, tuple(output.shape[1:])
        counts.append(LayerCount(*description, parameters, terms, isinstance(layer, AdderLayer)))

    hooks = [layer.register_forward_hook(record) for layer in names]
    try:
        with torch.no_grad():
            model(image[None])
    finally:
        for hook in hooks:
            hook.remove()
    return counts
