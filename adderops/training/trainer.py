"""The training loop.

All that is random in an epoch follows from the seed and the epoch's number, so a checkpoint needs no
generator state, and the batches are the same for any number of processes.
"""

import dataclasses
import math
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from adderops.checkpoints.checkpoint_format import FORMAT_KEY, FORMAT_VERSION
from adderops.layers.adder import AdderLayer
from adderops.models import catalogue
from adderops.models.counts import weighted_layers
from adderops.training import datasets, inputs, labelling, limits, pixel_scale, plots, run_folder
from adderops.training.images import Feed, Images
from adderops.training.scores import score
from adderops.training.settings import Settings
from adderops.training.step import Replayed, Step
from adderops.training.team import Team


class Trainer:
    def __init__(
        self, settings: Settings, team: Team, downloads: Path, stored: Mapping[str, Any] | None, graph: bool
    ) -> None:
        """`stored` is the checkpoint to go on from. `graph` allows a CUDA graph."""
        self.settings, self.team = settings, team
        if settings.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark = not settings.deterministic
        if settings.model_options:  # before the data, which can take minutes to read
            limits.outline(settings.model, settings.layer, settings.model_options)
        self._load_data(downloads, stored)
        self._build_model()
        self.history: list[dict[str, float]] = []
        if stored is not None:
            self.model.load_state_dict(stored["state_dict"])
            self.history = list(stored["history"])
        self._step = Step(self.model, self._normalise, settings, team)
        self._step.load_momentum(stored["momentum"] if stored else {})
        replay = graph and team.device.type == "cuda" and team.size == 1
        self._take_step: Callable[..., None] = Replayed(self._step) if replay else self._step

    def _load_data(self, downloads: Path, stored: Mapping[str, Any] | None) -> None:
        settings, team = self.settings, self.team
        scaling = pixel_scale.Scaling(None, settings.pixel_range, settings.background)
        scaling = scaling if stored is None else pixel_scale.of_run(stored)
        train = datasets.for_training(settings.data, downloads, scaling)
        self._scale, scaling = train.scale, scaling._replace(trained=train.scale)
        if stored is not None and stored["data_checksum"] != train.checksum:
            raise ValueError(f"cannot resume: {settings.data} is not the data that the run began with")
        if settings.test_data is None:
            test = datasets.load(settings.data, "test", downloads, scaling)
        else:
            test = datasets.for_testing(settings.test_data, downloads, scaling)
        self._checksum, self.classes = train.checksum, labelling.class_names(train)
        if len(np.unique(train.labels)) < 2:
            raise ValueError(
                f"{train.source} has only the class {train.labels[0].item()!r}, and training needs two. "
                "If that is a folder around the classes, pass it as --data"
            )
        if settings.batch_size % team.size or min(settings.batch_size, len(train.labels)) < 2 * team.size:
            raise ValueError(
                f"a batch of {settings.batch_size} must divide evenly among {team.size} processes, "
                "and give each at least 2 images"
            )
        self.batch_size = min(settings.batch_size, len(train.labels) // team.size * team.size)
        channels = self._choose_options(train)
        self.test = None if test is None else self._feed(test)
        self.train = self._feed(train)
        if stored is not None:
            self._statistics = inputs.Statistics(stored["mean"], stored["std"])
        else:
            default = inputs.STATISTICS.get(settings.data) or inputs.measure(self.train)
            self._statistics = inputs.override(default, channels, settings.mean, settings.std)

    def _choose_options(self, train: Images) -> int:
        """Settles the model's arguments, and returns its number of input channels."""
        settings = self.settings
        self._options = {"num_classes": len(self.classes)}
        if "in_channels" in catalogue.entry(settings.model).defaults:
            self._options["in_channels"] = train.channels
        if clash := self._options.keys() & settings.model_options.keys():
            raise ValueError(f"--set cannot change {min(clash)}, which comes from the data")
        self._options |= settings.model_options
        channels = self._options.get("in_channels", 3)
        batch = self.batch_size // self.team.size, channels, settings.image_size
        outline = limits.outline(settings.model, settings.layer, self._options)
        limits.check_memory(outline, batch, self.team.device, training=True)
        return channels

    def _feed(self, images: Images) -> Feed:
        labels = labelling.class_indices(images, self.classes)
        return Feed(images, labels, self.settings.image_size, self.team.device)

    def _build_model(self) -> None:
        settings = self.settings
        torch.manual_seed(settings.seed)
        self.model = catalogue.create(settings.model, settings.layer, **self._options)
        for layer in self.model.modules():
            if isinstance(layer, AdderLayer):
                layer.eta = settings.eta
                layer.input_grad, layer.weight_grad = settings.input_grad, settings.weight_grad
        self.model.to(self.team.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._normalise = inputs.Normalise(self._statistics).to(self.team.device)

    def checkpoint(self) -> dict[str, Any]:
        """Released keys keep their meaning for ever: see docs/training.md."""
        return {
            FORMAT_KEY: FORMAT_VERSION,
            "model_name": self.settings.model,
            "model_options": self._options,
            "layer": self.settings.layer,
            "state_dict": {key: value.cpu().contiguous() for key, value in self.model.state_dict().items()},
            "classes": self.classes,
            "image_size": self.settings.image_size,
            **self._statistics._asdict(),
            "pixel_scale": self._scale and self._scale._asdict(),
            "settings": dataclasses.asdict(self.settings),
            "data_checksum": self._checksum,
            "momentum": self._step.momentum(),
            "history": self.history,
        }

    def run(self, folder: Path, replacing: bool) -> None:
        """`replacing` says that the folder holds another run, which stays until an epoch has succeeded."""
        leads, epochs = self.team.leads, self.settings.epochs
        if leads and not replacing:
            run_folder.save(folder, self.checkpoint())
        steps, done = math.ceil(len(self.train) / self.batch_size), len(self.history)
        # With None, tqdm draws the bar only on a terminal.
        with tqdm(
            total=epochs * steps, initial=done * steps, unit="step", disable=None if leads else True
        ) as bar:
            for epoch in range(done, epochs):
                self.history.append(self._epoch(epoch, steps, bar.update))
                if leads:
                    run_folder.save(folder, self.checkpoint())
                    with bar.external_write_mode():
                        print(_describe(self.history[-1], epochs), flush=True)
        if leads:
            curves = plots.curves({self.settings.layer: self.history})
            filters = plots.filters(next(iter(weighted_layers(self.model).values())).weight)
            run_folder.write(folder, {run_folder.CURVES: curves, run_folder.FILTERS: filters})

    def _epoch(self, epoch: int, steps: int, advance: Callable[[], Any]) -> dict[str, float]:
        settings, team = self.settings, self.team
        started, cpu_started = time.perf_counter(), time.process_time()
        random = np.random.default_rng([settings.seed, epoch])
        torch.manual_seed(int(random.integers(2**62)) + team.rank)  # for dropout
        # The last batch is filled up from the first, so that all have one shape.
        order = torch.from_numpy(np.resize(random.permutation(len(self.train)), steps * self.batch_size))
        moves = inputs.draw_moves(random, len(order), settings.image_size)
        ours, share = slice(team.rank, None, team.size), self.batch_size // team.size
        self.model.train()
        self._step.learning_rate.fill_(settings.learning_rate(epoch))
        self._step.totals.zero_()
        batches = self.train.batches(order[ours], share)
        for batch, move in zip(batches, moves[ours].to(team.device).split(share), strict=True):
            self._take_step(*batch, move)
            advance()
        loss, top1 = (total / steps / team.size for total in team.total(self._step.totals))
        # No loss has seen the last step's weights, so they are checked too.
        finite = torch.stack([value.isfinite().all() for value in self.model.state_dict().values()])
        if not math.isfinite(loss) or team.total((~finite).sum()[None])[0]:
            raise FloatingPointError(f"training diverged in epoch {epoch + 1}: try a lower --lr")
        row = {"epoch": epoch + 1, "lr": settings.learning_rate(epoch)}
        row |= {"train_loss": loss, "train_top1": 100 * top1}
        if self.test is not None:
            result = score(self.model, self._normalise, self.test, settings.batch_size, team)
            row |= {f"test_{name}": value for name, value in result._asdict().items()}
        return row | {
            "seconds": time.perf_counter() - started,
            "cpu_seconds": time.process_time() - cpu_started,
        }


def _describe(row: Mapping[str, float], epochs: int) -> str:
    parts = [
        f"{split} loss {row[f'{split}_loss']:.4f}, top-1 {row[f'{split}_top1']:.2f}%"
        for split in ("train", "test")
        if f"{split}_loss" in row
    ]
    return f"epoch {row['epoch']}/{epochs}: {'; '.join(parts)}; {row['seconds']:.1f} s"
