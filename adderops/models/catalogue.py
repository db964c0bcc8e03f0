"""The models by name, with the input that each was designed for."""

import inspect
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from adderops.models import ghost, plain, regnet_x, resnet

# At this size, one map of the narrowest network takes 4 GiB for each image.
MAX_IMAGE_SIZE = 8192


class Entry(NamedTuple):
    build: Callable[..., nn.Module]
    image_size: int
    any_size: bool = True
    smallest: int = 1

    @property
    def defaults(self) -> dict[str, Any]:
        return {name: each.default for name, each in inspect.signature(self.build).parameters.items()}

    @property
    def layer(self) -> str:
        return self.defaults.get("layer", "ghost")


_ENTRIES = {
    entry.build.__name__: entry
    for entry in (
        Entry(plain.lenet5, 32, any_size=False),
        Entry(plain.vgg_small, 32, any_size=False),
        Entry(plain.vgg16, 32, any_size=False),
        Entry(resnet.resnet20, 32),
        Entry(resnet.resnet32, 32),
        Entry(resnet.resnet56, 32),
        Entry(resnet.resnet18, 224),
        Entry(resnet.resnet50, 224),
        Entry(regnet_x.regnet, 224),
        Entry(ghost.ghostnet, 224),
        Entry(ghost.ghostnet_v2, 224, smallest=33),  # its attention halves the last maps once more
    )
}


def names() -> list[str]:
    return list(_ENTRIES)


def entry(name: str) -> Entry:
    if name not in _ENTRIES:
        raise ValueError(f"unknown model {name!r}: choose from {', '.join(_ENTRIES)}")
    return _ENTRIES[name]


def image_size(name: str, wanted: int | None) -> int:
    found = entry(name)
    if wanted not in (None, found.image_size) and not found.any_size:
        raise ValueError(f"{name} takes only {found.image_size}x{found.image_size} images, not {wanted}")
    if wanted is not None and wanted < found.smallest:
        raise ValueError(f"{name} needs an image size of at least {found.smallest}, not {wanted}")
    if wanted is not None and wanted > MAX_IMAGE_SIZE:
        raise ValueError(f"the image size must be at most {MAX_IMAGE_SIZE:,}, not {wanted:,}")
    return wanted or found.image_size


def create(name: str, layer: str | None = None, **options: Any) -> nn.Module:
    """The model of that name. `options` are its function's arguments, such as `num_classes`."""
    found = entry(name)
    if unknown := options.keys() - found.defaults.keys():
        raise ValueError(f"{name} has no option {min(unknown)!r}: it takes {', '.join(found.defaults)}")
    for key, value in options.items():
        if isinstance(found.defaults[key], int) and not (
            isinstance(value, numbers.Integral) and int(value) > 0
        ):
            raise ValueError(f"{key} must be a positive whole number, got {value!r}")
    if layer not in (None, found.layer):
        if "layer" not in found.defaults:
            raise ValueError(f"{name} is built from Ghost layers only, not {layer!r}")
        options["layer"] = layer
    return found.build(**options)
