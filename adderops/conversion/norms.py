"""The norms that `convert` adds, and what it does to those that it finds behind a new layer."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from adderops import torch_private
from adderops.layers import fusible
from adderops.layers.norms import StableBatchNorm1d, StableBatchNorm2d
from adderops.rewriting import copy_model

# Running statistics of single samples follow about the last 50. Torch's 10 are too few for a variance.
_SAMPLE_MOMENTUM = 0.02


class _AnyBatch(nn.Module):
    """One value for each channel has no statistics, so it joins the running ones and is judged by them."""

    _check_input_dim: Any
    momentum: float | None
    eps: float

    def forward(self, input: Tensor) -> Tensor:
        measures = isinstance(input, Tensor) and self.training and self.track_running_stats
        if not measures or input.numel() != self.num_features:
            return super().forward(input)
        self._check_input_dim(input)
        state: Any = self
        state.num_batches_tracked.add_(1)
        # The initial statistics count as a sample, so that the variance is never 0.
        share = (state.num_batches_tracked + 1).reciprocal()
        share = share if self.momentum is None else share.clamp(min=_SAMPLE_MOMENTUM)
        wide = torch.promote_types(input.dtype, torch.float32)
        distance = input.flatten().to(wide) - state.running_mean
        variance = (1 - share) * (state.running_var.clone() + share * distance.square())
        with torch.no_grad():
            state.running_mean.add_(share * distance)
            state.running_var.copy_(variance)
        output = (1 - share) * distance * (variance + self.eps).rsqrt()
        return (output * self.weight + self.bias).to(input.dtype).view_as(input)


class AnyBatchNorm2d(_AnyBatch, StableBatchNorm2d):
    """`torch.nn.BatchNorm2d` that also trains on one 1x1 map, as in squeeze-and-excite at batch 1."""


class AnyBatchNorm1d(_AnyBatch, StableBatchNorm1d):
    """`torch.nn.BatchNorm1d` that also trains on one row."""


fusible.STANDS_FOR.update({AnyBatchNorm2d: nn.BatchNorm2d, AnyBatchNorm1d: nn.BatchNorm1d})


class FeatureBatchNorm(nn.Module):
    """BatchNorm over the last dimension, where a linear layer has its features, for any leading ones."""

    def __init__(self, features: int, **factory: Any) -> None:
        super().__init__()
        self.norm = AnyBatchNorm1d(features, **factory)

    def forward(self, input: Tensor) -> Tensor:
        return self.norm(input.reshape(-1, input.shape[-1])).view_as(input)


def is_frozen_class(module: nn.Module) -> bool:
    """Whether it is a FrozenBatchNorm, as in torchvision, timm, Detectron2 and DETR: all is in buffers."""
    buffers = {name for name, _ in module.named_buffers(recurse=False)}
    has_more = bool(module._modules) and not type(module).__module__.startswith("timm.")
    is_batch_norm = {"weight", "bias", "running_mean", "running_var"} <= buffers
    return is_batch_norm and not has_more and not torch_private.is_norm_with_statistics(module)


def thawed(frozen: Any) -> nn.Module:
    """A fresh BatchNorm to take a FrozenBatchNorm's place."""
    kind: Any = AnyBatchNorm1d if "1d" in type(frozen).__name__ else AnyBatchNorm2d
    if frozen._modules:
        from timm.layers import BatchNormAct2d

        kind = BatchNormAct2d
    like = frozen.running_mean
    norm = kind(len(like), getattr(frozen, "eps", 1e-5), device=like.device, dtype=like.dtype)
    norm._modules.update(frozen._modules)
    return norm.train(frozen.training)


def renew(norm: Any, training: bool) -> bool:
    """Lets a norm learn and measure again, from the start. Returns whether it was frozen or trained."""
    stale = not all(each.requires_grad for each in norm.parameters()) or (training and not norm.training)
    norm.requires_grad_().train(training or norm.training)
    if getattr(norm, "running_mean", None) is None:
        return stale
    if norm.momentum == 0 or not norm.track_running_stats:
        norm.momentum, norm.track_running_stats, stale = norm.momentum or 0.1, True, True
    if not norm.running_mean.is_meta and (norm.running_mean.any() or (norm.running_var != 1).any()):
        norm.reset_parameters()
        return True
    return stale


def keep_training(model: nn.Module, names: Sequence[str]) -> None:
    """Exempts these modules from a `train` method that freezes them, as many detectors' backbones have."""
    for path, module in model.named_modules():
        prefix = path and f"{path}."
        inside = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
        if inside and type(module).train is not nn.Module.train:
            (trial := copy_model(module)).train()
            frozen = [name for name, each in trial.named_modules() if name in inside and _is_frozen(each)]
            if frozen:
                vars(module)["train"] = functools.partial(_train, module, frozen)


def _is_frozen(module: nn.Module) -> bool:
    trains = all(each.training for each in module.modules())
    return not (trains and all(each.requires_grad for each in module.parameters()))


def _train(module: nn.Module, exempt: Sequence[str], mode: bool = True) -> nn.Module:
    """Pickled models name this function."""
    modules = [each for name, each in module.named_modules() if name in exempt]
    trainable = [parameter for each in modules for parameter in each.parameters() if parameter.requires_grad]
    type(module).train(module, mode)
    for each in modules:
        each.train(mode)
    for parameter in trainable:
        parameter.requires_grad_()
    return module


def start_at_zero(norm: Any) -> bool:
    """Only a norm that can then learn does: not one without a scale, nor one with a ReLU inside."""
    norm = norm.norm if isinstance(norm, FeatureBatchNorm) else norm
    scale, bias = (norm._parameters.get(name) for name in ("weight", "bias"))
    if scale is None or not all(isinstance(each, nn.Identity | nn.SiLU) for each in norm.children()):
        return False
    for each in (scale, bias):
        if each is not None:
            nn.init.zeros_(each)
    return True
