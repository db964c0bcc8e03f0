"""One training step, from pixels to updated weights.

Its shapes never change and it never waits for the device, so on one GPU it replays as a CUDA graph:
small networks are otherwise bound by launches and Python.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from adderops.training.inputs import Normalise, crop_and_flip
from adderops.training.settings import Settings
from adderops.training.team import Team

# Eager steps before capture. They create the momentum, compile kernels and let cuDNN choose its algorithms.
_WARM_UP = 3


class Step:
    def __init__(self, model: nn.Module, normalise: Normalise, settings: Settings, team: Team) -> None:
        self._normalise, self._augment = normalise, settings.augment
        # A graph would freeze a Python number.
        self.learning_rate = torch.tensor(settings.lr, dtype=torch.float32, device=team.device)
        # The batches' summed loss and top-1 accuracy.
        self.totals = torch.zeros(2, dtype=torch.float64, device=team.device)
        self._optimizer = torch.optim.SGD(
            model.parameters(),
            self.learning_rate,
            settings.momentum,
            weight_decay=settings.weight_decay,
            nesterov=settings.nesterov and settings.momentum > 0,
            fused=True,
        )
        self._model = model
        self._forward: nn.Module = model
        if team.size > 1:
            shape = 2, settings.image_size, settings.image_size, 1
            self._forward = _distributed(model, normalise(torch.zeros(shape, device=team.device)))

    def __call__(self, pixels: Tensor, labels: Tensor, moves: Tensor) -> None:
        self._optimizer.zero_grad()
        logits = self._forward(self._normalise(crop_and_flip(pixels, moves) if self._augment else pixels))
        loss = F.cross_entropy(logits, labels)
        loss.backward()
        self._optimizer.step()
        self.totals += torch.stack([loss.detach(), (logits.argmax(1) == labels).float().mean()])

    def momentum(self) -> dict[str, Tensor]:
        state = self._optimizer.state
        named = self._model.named_parameters()
        return {name: state[p]["momentum_buffer"].cpu() for name, p in named if state.get(p)}

    def load_momentum(self, momentum: dict[str, Tensor]) -> None:
        for name, value in momentum.items():
            parameter = self._model.get_parameter(name)
            # The fused optimizer needs the parameter's strides.
            self._optimizer.state[parameter]["momentum_buffer"] = torch.empty_like(parameter).copy_(value)


def _distributed(model: nn.Module, example: Tensor) -> nn.Module:
    """DDP regroups its buckets after one pass, which reorders its sums. A resumed run must not see that."""
    wrapped = DistributedDataParallel(model.eval())
    wrapped(example).sum().backward()
    return wrapped.train()


class Replayed:
    """Runs a step as a CUDA graph. The eager steps before the capture count as any other."""

    def __init__(self, step: Step) -> None:
        self._step, self._calls = step, 0
        self._stream = torch.cuda.Stream()
        self._graph = torch.cuda.CUDAGraph()
        self._inputs: list[Any] = []

    def __call__(self, *batch: Tensor) -> None:
        self._calls += 1
        if self._calls <= _WARM_UP:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                self._step(*batch)
            torch.cuda.current_stream().wait_stream(self._stream)
            return
        if not self._inputs:
            self._inputs = [tensor.clone() for tensor in batch]
            with torch.cuda.graph(self._graph, stream=self._stream):
                self._step(*self._inputs)
        for static, tensor in zip(self._inputs, batch, strict=True):
            static.copy_(tensor)
        self._graph.replay()
