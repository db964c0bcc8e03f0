"""What marks a checkpoint from `adderops train`, and what it promises about the model that loads it."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from adderops.checkpoints.checkpoint_kinds import has_adder_layers

FORMAT_KEY = "adderops_format"
# Every released version stays readable. tests/fixtures holds a checkpoint of each.
FORMAT_VERSION = 2


def is_ours(content: Any) -> bool:
    return isinstance(content, Mapping) and FORMAT_KEY in content


def check_version(content: Any, path: str) -> None:
    if is_ours(content) and content[FORMAT_KEY] not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{path} has checkpoint format {content[FORMAT_KEY]}, and this adderops reads up to "
            f"{FORMAT_VERSION}: upgrade it"
        )


def upgraded(content: Any) -> Any:
    """A checkpoint of any released format, in the current one. Other content is returned as it is."""
    if is_ours(content) and content[FORMAT_KEY] == 1:
        settings = {"pixel_range": None, "background": None, **content.get("settings", {})}
        # Without a scale, the run goes on reading images as it began: see training/format_1_pixels.py.
        return {**content, FORMAT_KEY: 2, "pixel_scale": None, "settings": settings}
    return content


def check_layer_kind(content: Any, model: nn.Module, path: str) -> None:
    """An adder network and its conv twin have the same keys and shapes, but the trainer records the kind."""
    if not is_ours(content):
        return
    has_adders = has_adder_layers(model)
    if has_adders != (content["layer"] == "adder"):
        raise RuntimeError(
            f"{path} holds the weights of {content['layer']} layers, but the model has "
            f"{'' if has_adders else 'no '}adder layers. Build it with layer={content['layer']!r}"
        )
