"""`adderops eval`."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from adderops import models
from adderops.checkpoints import checkpoint, checkpoint_format
from adderops.commands import shared
from adderops.models import catalogue
from adderops.training import limits, pixel_scale
from adderops.training.settings import flag

# The data that a model's published checkpoints were trained on, where it is not ImageNet.
_USUAL_DATA = {"lenet5": "mnist"}


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "eval",
        help="give a checkpoint's top-1 and top-5 accuracy",
        description="A checkpoint from adderops train describes its model and input. For any other, such as "
        "the AdderNet authors', the defaults are ResNet-20 and CIFAR-10.",
    )
    parser.set_defaults(run=_run)
    parser.add_argument("checkpoint", type=Path, help="a file, or a run's folder")
    parser.add_argument("--data", help="as for train (default: what the checkpoint was tested on)")
    parser.add_argument("--model", choices=models.names())
    shared.add_model_options(parser)
    shared.add_input_options(parser)
    parser.add_argument("--batch-size", type=shared.positive, default=100)


@shared.reporting_errors
def _run(options: argparse.Namespace) -> None:
    from adderops.training import datasets, inputs, labelling, run_folder, team
    from adderops.training.images import Feed
    from adderops.training.scores import score

    pixel_scale.check_options(options.pixel_range, options.background)
    device = team.choose_device(options.device)
    path = options.checkpoint / run_folder.CHECKPOINT if options.checkpoint.is_dir() else options.checkpoint
    content = checkpoint.read(path)
    about = (
        _ours(content, path, options)
        if checkpoint_format.is_ours(content)
        else _foreign(content, path, options)
    )
    name, arguments = about["model_name"], about["model_options"]
    size = catalogue.image_size(name, options.image_size or about.get("image_size"))
    # The meta device takes seconds to start, and a checkpoint's own sizes have run before.
    is_resized = options.model_options or options.image_size
    outline = limits.outline(name, about["layer"], arguments) if is_resized else None
    model = catalogue.create(name, about["layer"], **arguments)
    try:
        checkpoint.load_checkpoint(model, path)
    except RuntimeError as error:
        raise ValueError(
            f"{str(error)[:600]}\nThe model was {name}: see --model, --layer and --set"
        ) from None

    data = datasets.location(options.data) if options.data else about["data"]
    if data is None:
        raise ValueError(f"{path} does not say which images to test on: pass --data")
    images = datasets.for_testing(data, options.downloads, about["scaling"])
    arguments = catalogue.entry(name).defaults | arguments
    channels = arguments.get("in_channels", 3)
    if outline is not None:
        batch = min(options.batch_size, len(images.labels)), channels, size
        limits.check_memory(outline, batch, device, training=False)
    classes = about.get("classes") or [str(index) for index in range(arguments["num_classes"])]
    if "classes" not in about and images.labels.dtype.kind == "U":
        classes = labelling.class_names(images)
        if len(classes) != arguments["num_classes"]:
            raise ValueError(
                f"{images.source} has {len(classes)} classes and the model has {arguments['num_classes']}. "
                f"{path} does not name its classes, so they cannot be matched"
            )
    default = inputs.Statistics(about["mean"], about["std"])
    statistics = inputs.override(default, channels, options.mean, options.std)
    normalise = inputs.Normalise(statistics).to(device)
    feed = Feed(images, labelling.class_indices(images, classes), size, device)
    result = score(model.to(device), normalise, feed, options.batch_size, team.Team(device))
    print(f"{name} ({about['layer']}) on {len(feed)} images of {images.source}")
    print(f"top-1 {result.top1:.2f}%, top-5 {result.top5:.2f}%, loss {result.loss:.4f}")


def _ours(content: Mapping[str, Any], path: Path, options: argparse.Namespace) -> Mapping[str, Any]:
    if not content["history"]:
        raise ValueError(
            f"{path} holds untrained weights, as its run has not finished an epoch. "
            "Continue it with adderops train --resume"
        )
    stored = content["settings"]
    for name in ("model", "layer", "model_options"):
        if getattr(options, name) not in (None, stored[name]):
            raise ValueError(f"the checkpoint was trained with {flag(name)} {stored[name]}")
    tested = any("test_top1" in row for row in content["history"])
    return {
        **content,
        "data": (stored["test_data"] or stored["data"]) if tested else None,
        "scaling": pixel_scale.of_run(content, options.pixel_range, options.background),
    }


def _foreign(content: Any, path: Path, options: argparse.Namespace) -> Mapping[str, Any]:
    from adderops.training.inputs import STATISTICS

    name = options.model or "resnet20"
    entry, layer = catalogue.entry(name), options.layer
    authors = isinstance(content, Mapping) and any(str(key).endswith(".adder") for key in content)
    if layer is None and "layer" in entry.defaults and not authors:
        raise ValueError(f"{path} does not say whether its layers are adder, conv or ghost: pass --layer")
    usual = _USUAL_DATA.get(name, "cifar10" if entry.image_size == 32 else "imagenet")
    return {
        "model_name": name,
        "model_options": options.model_options or {},
        "layer": layer or entry.layer,
        "data": None if usual == "imagenet" or options.model_options else usual,
        "scaling": pixel_scale.Scaling(pixel_scale.PixelScale(), options.pixel_range, options.background),
        **STATISTICS[usual]._asdict(),
    }
