"""Runs the batches once, and keeps of each layer's input its range and a uniform sample of its windows."""

import inspect
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from adderops.layers.fused_adder import FusedAdder
from adderops.layers.rewired import required_arguments
from adderops.ops.adder_conv import HALF

# A layer's sample is about 2 MB. The fewest windows give a mean to a sixteenth of its spread.
_SAMPLE_VALUES, _FEWEST_WINDOWS, _MOST_WINDOWS = 1 << 19, 256, 8192


class Observation:
    def __init__(self, name: str) -> None:
        self.name = name
        self.low, self.high = math.inf, -math.inf
        self.weight_was_read = False  # by code outside the layer
        self.windows = torch.empty(0)  # float32, in the shape of a batch of images that one filter covers
        self._keys = torch.empty(0, device="cpu")  # random; the windows with the largest are kept
        self._generator = torch.Generator().manual_seed(0)

    @property
    def reached(self) -> bool:
        return self.low <= self.high

    def add(self, layer: FusedAdder, maps: Tensor, output_size: torch.Size) -> None:
        low, high = (each.item() for each in maps.float().aminmax())
        if not (math.isfinite(low) and math.isfinite(high)):
            raise ValueError(f"the input of {self.name} holds NaN or infinity, so it has no range")
        self.low, self.high = min(self.low, low), max(self.high, high)
        quota = _SAMPLE_VALUES // (maps.shape[1] * math.prod(layer.kernel_size))
        quota = min(max(quota, _FEWEST_WINDOWS), _MOST_WINDOWS)
        held, shape = len(self._keys), (len(maps), *output_size)
        fresh = torch.rand(math.prod(shape), generator=self._generator, dtype=torch.float32, device="cpu")
        keys = torch.cat([self._keys, fresh])
        chosen = keys.topk(min(quota, len(keys)), sorted=False).indices
        old, new = chosen[chosen < held], chosen[chosen >= held]
        windows = _windows(layer, maps, *torch.unravel_index((new - held).to(maps.device), shape))
        self.windows = torch.cat([self.windows[old], windows]) if held else windows
        self._keys = keys[torch.cat([old, new])]


def _windows(layer: FusedAdder, maps: Tensor, sample: Tensor, *place: Tensor) -> Tensor:
    taps, inside = [], []
    for axis, size in enumerate(maps.shape[2:]):
        offsets = torch.arange(layer.kernel_size[axis], device=maps.device) * layer.dilation[axis]
        index = (place[axis] * layer.stride[axis] - layer.padding[axis])[:, None] + offsets
        taps.append(index.clamp(0, size - 1))
        inside.append(taps[-1] == index)
    values = maps[sample[:, None, None], :, taps[0][:, :, None], taps[1][:, None, :]].float()
    return (values * (inside[0][:, :, None, None] & inside[1][:, None, :, None])).permute(0, 3, 1, 2)


class _Observed(FusedAdder):
    """The layer's own reads of its weight do not count."""

    observation: Observation

    def __getattr__(self, name: str) -> Any:
        self.observation.weight_was_read |= name == "weight"
        return super().__getattr__(name)

    def unmerged(self, input: Tensor) -> Tensor:
        return super().unmerged(input.to(self.scale.dtype) if input.dtype in HALF else input)

    def _operate(self, maps: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        read_before = self.observation.weight_was_read
        output = super()._operate(maps, *args, **kwargs)
        self.observation.weight_was_read = read_before
        if output.numel():
            self.observation.add(self, maps, output.shape[2:])
        return output


def observe(
    model: nn.Module, layers: Mapping[str, FusedAdder], batches: Iterable[Any]
) -> dict[str, Observation]:
    if isinstance(batches, Tensor | Mapping):
        batches = [batches]
    if not isinstance(batches, Iterable):
        raise TypeError(f"batches must be a tensor or an iterable of batches, got {type(batches).__name__}")
    device = next(model.parameters()).device
    for name, layer in layers.items():
        layer.__class__, vars(layer)["observation"] = _Observed, Observation(name)
    index = None
    for index, batch in enumerate(batches):
        try:
            args, kwargs = tree_map_only(Tensor, lambda each: each.to(device), _arguments(model, batch))
            model(*args, **kwargs)
        except Exception as error:
            error.add_note(f"quantize was running calibration batch {index}")
            raise
    if index is None:
        raise ValueError("batches is empty, but quantize needs typical inputs to find each layer's range")
    for layer in layers.values():
        layer.__class__ = FusedAdder
    return {name: vars(layer).pop("observation") for name, layer in layers.items()}


def _arguments(model: nn.Module, batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """What the model's `forward` does not ask for is taken to be labels."""
    if isinstance(batch, tuple | list):
        return tuple(batch[: max(1, len(required_arguments(type(model).forward)))]), {}
    if isinstance(batch, Mapping):
        names = inspect.signature(type(model).forward).parameters
        if kwargs := {name: value for name, value in batch.items() if name in names}:
            return (), kwargs
    return (batch,), {}
