"""Trained networks with the real images that they were trained for, and their twins."""

import dataclasses
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.optimization import fuse as fold_norms

import adderops
from adderops.checkpoints import checkpoint, checkpoint_format
from adderops.training import datasets, inputs, labelling, pixel_scale
from bench.ghost_baselines import calibrated
from bench.records import Row
from bench.session import least

_IMAGES = 256  # enough for any batch, and to calibrate on


@dataclasses.dataclass(frozen=True)
class Network:
    name: str
    model: nn.Module  # in eval mode
    twin: nn.Module  # with ordinary layers, whose speed does not depend on their weights
    images: Tensor
    labels: Tensor


def networks(checkpoints: Sequence[Path], device: torch.device) -> Iterator[Network]:
    """The authors' ResNet-20, the same freshly initialised, and each checkpoint from `adderops train`."""
    if "ADDEROPS_TEST_DATA" not in os.environ:
        if device.type == "cuda" and not checkpoints:  # no GPU kernel skips terms, so any values will do
            noise = torch.randn(_IMAGES, 3, 32, 32), torch.randint(10, (_IMAGES,))
            yield _network("fresh resnet20 on noise", adderops.models.resnet20, None, noise, device)
            return
        raise SystemExit("set ADDEROPS_TEST_DATA to the folder of ResNet20-AdderNet.pth and cifar10_test.npz")
    folder = Path(os.environ["ADDEROPS_TEST_DATA"])
    cifar = _images(str(folder / "cifar10_test.npz"), inputs.STATISTICS["cifar10"], 32)
    yield _network(
        "authors' resnet20", adderops.models.resnet20, folder / "ResNet20-AdderNet.pth", cifar, device
    )
    yield _network("fresh resnet20", adderops.models.resnet20, None, cifar, device)
    for path in checkpoints:
        about = checkpoint.read(path)
        if not checkpoint_format.is_ours(about) or about["layer"] != "adder":
            raise SystemExit(f"{path} is not an adder network from adderops train")
        data = about["settings"]["test_data"] or about["settings"]["data"]
        batch = _images(
            data,
            inputs.Statistics(about["mean"], about["std"]),
            about["image_size"],
            pixel_scale.of_run(about),
        )
        create = partial(adderops.models.create, about["model_name"], **about["model_options"])
        yield _network(path.name, create, path, batch, device)


def folded(model: nn.Module) -> nn.Module:
    """The best eager form of a twin: its norms folded, with no needless call or allocation left."""
    traced = fold_norms(model)
    assert isinstance(traced, fx.GraphModule)
    for node in list(traced.graph.nodes):
        if node.op == "call_module" and isinstance(traced.get_submodule(node.target), nn.Identity):
            node.replace_all_uses_with(node.args[0])
            traced.graph.erase_node(node)
        elif node.target is operator.add and len(node.args[0].users) == 1:  # fx traces += as +
            node.op, node.target = "call_method", "add_"
    traced.recompile()
    return traced


def best(row: Row, name: str) -> float:
    """The least time among the contenders whose first word is `name`."""
    return least(row.time(each) for each in row.results if each.split()[0] == name)


def _images(
    data: str, statistics: inputs.Statistics, size: int, scaling: pixel_scale.Scaling = pixel_scale.AS_8_BIT
) -> tuple[Tensor, Tensor]:
    found = datasets.for_testing(data, Path("data"), scaling)
    indices = torch.arange(_IMAGES) % len(found.labels)
    labels = labelling.class_indices(found, labelling.class_names(found))[indices]
    return inputs.Normalise(statistics, torch.contiguous_format)(found.read(indices, size)), labels


def _network(
    name: str,
    create: Callable[..., nn.Module],
    path: Path | None,
    batch: tuple[Tensor, Tensor],
    device: torch.device,
) -> Network:
    torch.manual_seed(0)
    images, labels = (each.to(device) for each in batch)
    model, twin = (create(layer=layer).to(device) for layer in ("adder", "conv"))
    if path is None:
        calibrated(model, images[:32])
    else:
        adderops.load_checkpoint(model, path)
    return Network(name, model.eval(), calibrated(twin, images[:32]), images, labels)
