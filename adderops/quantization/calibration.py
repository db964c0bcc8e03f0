"""Runs the batches once, and keeps of each layer's input its range and two samples of its windows."""

import inspect
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from adderops.layers.fused_adder import FusedAdder
from adderops.layers.rewired import required_arguments

# A sample is about 2 MB. The fewest windows give a mean to a sixteenth of its spread.
_SAMPLE_VALUES, _FEWEST_WINDOWS, _MOST_WINDOWS = 1 << 19, 256, 8192


class Sample:
    """The windows that had the greatest keys."""

    def __init__(self) -> None:
        self.windows = torch.empty(0)  # float32, in the shape of a batch of images that one filter covers
        self._keys = torch.empty(0, dtype=torch.float32, device="cpu")

    def add(self, layer: FusedAdder, maps: Tensor, keys: Tensor) -> None:
        """`keys` has an entry for each image, output row and output column."""
        quota = _SAMPLE_VALUES // (maps.shape[1] * math.prod(layer.kernel_size))
        quota = min(max(quota, _FEWEST_WINDOWS), _MOST_WINDOWS)
        held, every = len(self._keys), torch.cat([self._keys, keys.flatten().cpu()])
        chosen = every.topk(min(quota, len(every)), sorted=False).indices
        old, new = chosen[chosen < held], chosen[chosen >= held]
        windows = _windows(layer, maps, *torch.unravel_index((new - held).to(maps.device), keys.shape))
        self.windows = torch.cat([self.windows[old], windows]) if held else windows
        self._keys = every[torch.cat([old, new])]


class Observation:
    def __init__(self, name: str) -> None:
        self.name = name
        self.low, self.high = math.inf, -math.inf
        self.count = 0  # of all windows
        self.typical = Sample()  # uniform
        self.extreme = Sample()  # for what is too rare for the other, such as small bright objects
        self.weight_was_read = False  # by code outside the layer
        self._generator = torch.Generator().manual_seed(0)
        self._centre = 0.0

    @property
    def reached(self) -> bool:
        return self.count > 0

    def add(self, layer: FusedAdder, maps: Tensor, output_size: torch.Size) -> None:
        lows, highs = maps.amin(1).float(), maps.amax(1).float()
        low, high = lows.min().item(), highs.max().item()
        if not (math.isfinite(low) and math.isfinite(high)):
            raise ValueError(f"the input of {self.name} holds NaN or infinity, so it has no range")
        self.low, self.high = min(self.low, low), max(self.high, high)
        shape = len(maps), *output_size
        keys = torch.rand(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        self.typical.add(layer, maps, keys)
        if not self.reached:
            self._centre = self.typical.windows.mean().item()
        self.count += keys.numel()
        top, left, bottom, right = layer.padding
        far = F.pad(torch.maximum(highs - self._centre, self._centre - lows), (left, right, top, bottom))
        self.extreme.add(layer, maps, F.max_pool2d(far, layer.kernel_size, layer.stride, 0, layer.dilation))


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

    def _state(self) -> None:
        return None

    def _operate(self, maps: Tensor, *arguments: Any) -> Tensor:
        read_before = self.observation.weight_was_read
        output = super()._operate(maps, *arguments)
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
