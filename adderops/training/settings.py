"""Everything that decides a run's result, with the papers' recipes as defaults."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from adderops.adaptive import check_eta
from adderops.models import catalogue
from adderops.training import pixel_scale

RECIPES: dict[str, dict[str, Any]] = {
    "cifar": {"epochs": 400, "nesterov": False, "augment": True, "eta": 0.2},
    "mnist": {"epochs": 50, "nesterov": True, "augment": False, "eta": 0.1},
}
_RECIPE_OF_DATA = {"digits": "mnist", "mnist": "mnist", "cifar10": "cifar", "cifar100": "cifar"}


@dataclasses.dataclass(frozen=True)
class Settings:
    """Checkpoints store these, so a new field needs a default that keeps the old behaviour."""

    data: str
    model: str
    layer: str
    image_size: int
    recipe: str
    epochs: int
    nesterov: bool
    augment: bool
    eta: float | None
    test_data: str | None = None
    model_options: dict[str, Any] = dataclasses.field(default_factory=dict)
    batch_size: int = 256
    lr: float = 0.1
    momentum: float = 0.9
    weight_decay: float = 5e-4
    input_grad: str = "hardtanh"
    weight_grad: str = "full"
    mean: list[float] | None = None
    std: list[float] | None = None
    seed: int = 0
    deterministic: bool = False
    pixel_range: list[float] | None = None
    background: int | None = None

    def __post_init__(self) -> None:
        check_eta(self.eta)
        pixel_scale.check_options(self.pixel_range, self.background)
        least = {"epochs": 1, "batch_size": 2, "image_size": 1}
        for name in (*least, "lr", "momentum", "weight_decay", "seed"):
            if not least.get(name, 0) <= (value := getattr(self, name)) < math.inf:
                raise ValueError(
                    f"{flag(name)} must be finite and at least {least.get(name, 0)}, got {value}"
                )

    def learning_rate(self, epoch: int) -> float:
        """Half a cosine, stepped once an epoch. Epochs count from 0."""
        return self.lr * (1 + math.cos(math.pi * epoch / self.epochs)) / 2


def flag(name: str) -> str:
    return "--set" if name == "model_options" else "--" + name.replace("_", "-")


def for_new_run(given: Mapping[str, Any]) -> Settings:
    data = given.get("data", "digits")
    model = given.get("model", "lenet5" if _RECIPE_OF_DATA.get(data) == "mnist" else "resnet20")
    recipe = given.get("recipe", _RECIPE_OF_DATA.get(data, "mnist" if model == "lenet5" else "cifar"))
    defaults = {"data": data, "model": model, "layer": catalogue.entry(model).layer, "recipe": recipe}
    size = catalogue.image_size(model, given.get("image_size"))
    return Settings(**{**defaults, **RECIPES[recipe], "image_size": size, **given})


def for_resumed_run(given: Mapping[str, Any], stored: Mapping[str, Any]) -> Settings:
    """The data may have moved, since its contents are compared later. Nothing else may change."""
    before = Settings(**stored)
    changes = [
        f"{flag(name)} was {getattr(before, name)}, not {value}"
        for name, value in given.items()
        if name not in ("data", "test_data") and value != getattr(before, name)
    ]
    if changes:
        raise ValueError(f"cannot resume with other settings: {'; '.join(changes)}")
    return dataclasses.replace(before, **given)
