"""Runs the batches once, and keeps of each layer's input its range and two samples of its windows."""

import inspect
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adderops.conversion.norms import FeatureBatchNorm
from adderops.inference.precision import NORMS
from adderops.layers.fused_adder import as_maps
from adderops.ops.arguments import window_of
from adderops.plan.steps import Window
from adderops.rewriting import rewrite

# A sample is about 2 MB. The fewest windows give a mean to a sixteenth of its spread.
_SAMPLE_VALUES, _FEWEST_WINDOWS, _MOST_WINDOWS = 1 << 19, 256, 8192


class Sample:
    """The windows that had the greatest keys."""

    def __init__(self) -> None:
        self.windows = torch.empty(0)  # float32, in the shape of a batch of images that one filter covers
        self._keys = torch.empty(0, dtype=torch.float32, device="cpu")

    def add(self, window: Window, maps: Tensor, keys: Tensor) -> None:
        """`keys` has an entry for each image, output row and output column."""
        quota = _SAMPLE_VALUES // (maps.shape[1] * math.prod(window.kernel))
        quota = min(max(quota, _FEWEST_WINDOWS), _MOST_WINDOWS)
        held, every = len(self._keys), torch.cat([self._keys, keys.flatten().cpu()])
        chosen = every.topk(min(quota, len(every)), sorted=False).indices
        old, new = chosen[chosen < held], chosen[chosen >= held]
        windows = _windows(window, maps, *torch.unravel_index((new - held).to(maps.device), keys.shape))
        self.windows = torch.cat([self.windows[old], windows]) if held else windows
        self._keys = every[torch.cat([old, new])]


class Observation:
    def __init__(self, name: str, layer: Any) -> None:
        self.name, self.layer = name, layer
        stride, padding, same, dilation, self.groups = layer.fused0.geometry()
        fields: Any = window_of(layer.weight.shape[2:], stride, "same" if same else padding, dilation)
        self.window = Window(*fields)
        self.low, self.high = math.inf, -math.inf
        self.count = 0  # of all windows
        self.typical = Sample()  # uniform
        self.extreme = Sample()  # for what is too rare for the other, such as small bright objects
        self.read: set[str] = set()  # the attributes that code outside the layer has read
        self.norm: Any = None  # the first batch norm to take the layer's output
        self._generator = torch.Generator().manual_seed(0)
        self._centre = 0.0

    @property
    def reached(self) -> bool:
        return self.count > 0

    def add(self, input: Tensor, output: Tensor) -> None:
        window, axes = self.window, self.layer.weight.dim() - 2
        maps, output_size = as_maps(self.layer.fused0.padded(input), axes), as_maps(output, axes).shape[2:]
        lows, highs = maps.amin(1).float(), maps.amax(1).float()
        low, high = lows.min().item(), highs.max().item()
        if not (math.isfinite(low) and math.isfinite(high)):
            raise ValueError(f"the input of {self.name} holds NaN or infinity, so it has no range")
        self.low, self.high = min(self.low, low), max(self.high, high)
        shape = len(maps), *output_size
        keys = torch.rand(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        self.typical.add(window, maps, keys)
        if not self.reached:
            self._centre = self.typical.windows.mean().item()
        self.count += keys.numel()
        top, left, bottom, right = window.padding
        far = F.pad(torch.maximum(highs - self._centre, self._centre - lows), (left, right, top, bottom))
        self.extreme.add(window, maps, F.max_pool2d(far, window.kernel, window.stride, 0, window.dilation))


def _windows(window: Window, maps: Tensor, sample: Tensor, *place: Tensor) -> Tensor:
    taps, inside = [], []
    for axis, size in enumerate(maps.shape[2:]):
        offsets = torch.arange(window.kernel[axis], device=maps.device) * window.dilation[axis]
        index = (place[axis] * window.stride[axis] - window.padding[axis])[:, None] + offsets
        taps.append(index.clamp(0, size - 1))
        inside.append(taps[-1] == index)
    values = maps[sample[:, None, None], :, taps[0][:, :, None], taps[1][:, None, :]].float()
    return (values * (inside[0][:, :, None, None] & inside[1][:, None, :, None])).permute(0, 3, 1, 2)


class _Observer(nn.Module):
    """Stands in a layer's place, to see which attributes the model reads, and what takes the output."""

    def __init__(self, seen: Observation) -> None:
        super().__init__()
        vars(self).update(seen=seen, output=None, training=False)
        # First among the layer's own hooks, which may change its input before this and its output after.
        self._hook = seen.layer.register_forward_hook(self._observe, prepend=True, with_kwargs=True)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.output = self.seen.layer(*args, **kwargs)
        return self.output

    def _observe(self, _: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
        if output.numel():
            self.seen.add(*args, *kwargs.values(), output)

    def pair(self, norm: Any, args: Any) -> None:
        """The norm must work on the layer's channels."""
        if args and args[0] is self.output and self.seen.norm is None:
            rank = self.seen.layer.weight.dim()
            inner = norm.norm if isinstance(norm, FeatureBatchNorm) else norm
            fits = args[0].dim() == rank if inner is norm else rank == 2
            if fits and inner.affine and inner.running_mean is not None and inner.weight.dtype.itemsize >= 4:
                self.seen.norm = inner

    def __getattr__(self, name: str) -> Any:
        self.seen.read.add(name)
        return getattr(self.seen.layer, name)


def observe(model: nn.Module, layers: Mapping[str, nn.Module], batches: Iterable[Any]) -> list[Observation]:
    if isinstance(batches, Tensor | Mapping):
        batches = [batches]
    if not isinstance(batches, Iterable):
        raise TypeError(f"batches must be a tensor or an iterable of batches, got {type(batches).__name__}")
    device = next(model.parameters()).device
    observers = {layer: _Observer(Observation(name, layer)) for name, layer in layers.items()}

    def pair(norm: nn.Module, args: Any) -> None:
        for observer in observers.values():
            observer.pair(norm, args)

    norms = [each for each in model.modules() if isinstance(each, (FeatureBatchNorm, *NORMS))]
    hooks = [each._hook for each in observers.values()] + [
        each.register_forward_pre_hook(pair) for each in norms
    ]
    observed = rewrite(model, [lambda _, module: observers.get(module)], wrapping=True)
    index = None
    for index, batch in enumerate(batches):
        try:
            args, kwargs = _on(device, _arguments(model, batch))
            observed(*args, **kwargs)
        except Exception as error:
            error.add_note(f"quantize was running calibration batch {index}")
            raise
    if index is None:
        raise ValueError("batches is empty, but quantize needs typical inputs to find each layer's range")
    for hook in hooks:
        hook.remove()
    rewrite(observed, [lambda _, module: module.seen.layer if isinstance(module, _Observer) else None])
    return [each.seen for each in observers.values()]


def _on(device: torch.device, value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to(device)
    if type(value) in (tuple, list):
        return type(value)(_on(device, each) for each in value)
    return {key: _on(device, each) for key, each in value.items()} if type(value) is dict else value


def _arguments(model: nn.Module, batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """What the model's `forward` does not ask for is taken to be labels."""
    parameters = inspect.signature(model.forward).parameters
    if isinstance(batch, tuple | list):
        positional = [each for each in parameters.values() if each.kind <= each.POSITIONAL_OR_KEYWORD]
        return tuple(batch[: max(1, sum(each.default is each.empty for each in positional))]), {}
    if isinstance(batch, Mapping) and parameters.keys() & batch:
        return (), {name: value for name, value in batch.items() if name in parameters}
    return (batch,), {}
