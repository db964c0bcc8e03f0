"""Refuses sizes that would exhaust the machine, before anything of that size is allocated."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from adderops.models import catalogue
from adderops.models.counts import count_layers

# 8 GiB in float32, and twenty times the largest published RegNetX.
MAX_PARAMETERS = 2**31
# Keeps every tensor's size within 64 bits, so that the parameters can be counted at all.
MAX_OPTION = 10**6


def outline(name: str, layer: str | None, options: Mapping[str, Any]) -> nn.Module:
    """The model on the meta device, if it is within the limits."""
    for key, value in options.items():
        if not abs(value) <= MAX_OPTION:
            raise ValueError(f"{key} must be finite and at most {MAX_OPTION:,}, got {value}")
    with torch.device("meta"):
        model = catalogue.create(name, layer, **options).eval()
    if (count := _parameters(model)) > MAX_PARAMETERS:
        listed = ", ".join(f"{key}={value}" for key, value in options.items())
        raise ValueError(
            f"{name} with {listed} would have {count:,} parameters, and the limit is {MAX_PARAMETERS:,}"
        )
    return model


def check_memory(model: nn.Module, batch: tuple[int, int, int], device: torch.device, training: bool) -> None:
    """`model` is an outline, and `batch` the number of images, their channels and their size.

    The estimate is a lower bound, so whatever could run is let through.
    """
    count, channels, size = batch
    image = torch.empty(channels, size, size, device="meta")
    maps = [image.numel(), *(torch.Size(each.output).numel() for each in count_layers(model, image))]
    # Training holds every map for the backward pass, and a gradient beside each parameter.
    floats = (
        count * sum(maps) + 2 * _parameters(model) if training else count * max(maps) + _parameters(model)
    )
    if 4 * floats > (memory := _memory(device)):
        raise ValueError(
            f"a batch of {count} images of {size}x{size} needs at least {4 * floats / 2**30:,.1f} GiB in "
            f"this model, and the limit is the {memory / 2**30:,.1f} GiB that the {device.type} device has. "
            "Lower --image-size, --batch-size or the model's size"
        )


def _parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
