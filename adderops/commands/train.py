"""`adderops train`."""

import argparse
import contextlib
import dataclasses
import shlex
from pathlib import Path
from typing import Any

from adderops import models
from adderops.checkpoints import checkpoint, checkpoint_format
from adderops.commands import shared
from adderops.training import settings


def register(commands: Any) -> None:
    # Options that were not given stay absent, so that a recipe or a checkpoint can supply them.
    parser = commands.add_parser(
        "train", help="train a reference model with the papers' recipes", argument_default=argparse.SUPPRESS
    )
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("--data", help="digits (default), mnist, cifar10, cifar100, an image folder or an .npz file")
    add("--test-data", help="default: the test images of --data, if it has any")
    add("--model", choices=models.names(), help="default: lenet5 for digits and mnist, otherwise resnet20")
    shared.add_model_options(parser)
    shared.add_input_options(parser)
    add(
        "--no-cuda-graph", action="store_true", default=False, help="launch each kernel of a step from Python"
    )

    add = parser.add_argument_group("the run's folder").add_argument
    add("--out", type=Path, default=None, help="default: runs/MODEL-LAYER-DATA")
    add(
        "--resume", action="store_true", default=False, help="continue the run in it, or start if it is empty"
    )
    add("--overwrite", action="store_true", default=False, help="replace its run, once an epoch has finished")

    add = parser.add_argument_group("the recipe").add_argument
    add("--recipe", choices=settings.RECIPES, help="default: that of the data set, or else of the model")
    add("--epochs", type=shared.positive, help="default: 400 for cifar, 50 for mnist")
    add("--batch-size", type=shared.positive, help="over all processes (default: 256)")
    add("--lr", type=float, help="where the cosine starts (default: 0.1)")
    add("--momentum", type=float, help="default: 0.9")
    add("--nesterov", action=argparse.BooleanOptionalAction, help="default: only for mnist")
    add("--weight-decay", type=float, help="default: 5e-4")
    add("--augment", action=argparse.BooleanOptionalAction, help="crop and flip (default: only for cifar)")
    add("--eta", type=_eta, help="the adaptive rate, or none (default: 0.2 for cifar, 0.1 for mnist)")
    add("--input-grad", choices=("hardtanh", "sign"), help="default: hardtanh")
    add("--weight-grad", choices=("full", "sign"), help="default: full")
    add("--seed", type=int, help="default: 0")
    add("--deterministic", action="store_true", help="make a GPU's results repeatable, as the CPU's are")


def _eta(text: str) -> float | None:
    try:
        return None if text.lower() == "none" else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a number or none, got {text!r}") from None


@shared.reporting_errors
def _run(options: argparse.Namespace) -> None:
    from adderops.training import datasets, run_folder, team, trainer

    if options.resume and options.overwrite:
        raise ValueError("choose one of --resume and --overwrite")
    names = {field.name for field in dataclasses.fields(settings.Settings)}
    given = {name: value for name, value in vars(options).items() if name in names}
    given |= {name: datasets.location(given[name]) for name in ("data", "test_data") if name in given}
    folder = options.out or _default_folder(settings.for_new_run(given))
    path = folder / run_folder.CHECKPOINT
    with team.assembled(team.choose_device(options.device)) as members, contextlib.ExitStack() as stack:
        stored, earlier = None, {}
        if members.leads:
            stack.enter_context(run_folder.claimed(folder, options.resume, options.overwrite))
            earlier = run_folder.contents(folder) if options.overwrite else {}
            if options.resume and path.exists():
                stored = checkpoint.read(path)
                if not checkpoint_format.is_ours(stored):
                    raise ValueError(f"cannot resume: adderops train did not write {path}")
        stored = members.share(stored)
        chosen = (
            settings.for_resumed_run(given, stored["settings"]) if stored else settings.for_new_run(given)
        )
        run = trainer.Trainer(chosen, members, options.downloads, stored, not options.no_cuda_graph)
        if members.leads:
            some = ", ".join(run.classes[:3]) + (", ..." if len(run.classes) > 3 else "")
            print(
                f"{chosen.model} ({chosen.layer}) on {members.size} x {members.device.type}, "
                f"{chosen.recipe} recipe: {len(run.classes)} classes ({some}), "
                f"{len(run.train)} training images, "
                f"{len(run.test) if run.test else 'no'} test images\n"
                f"{len(run.history)} of {chosen.epochs} epochs done; writing to {folder}",
                flush=True,
            )
        try:
            run.run(folder, replacing=bool(earlier))
        except BaseException as error:
            if earlier and earlier == run_folder.contents(folder):
                error.add_note(f"No epoch was saved, so {folder} still holds the earlier run.")
            elif members.leads and isinstance(error, KeyboardInterrupt):
                error.add_note(f"To go on: adderops train --resume --out {shlex.quote(str(folder))}")
            raise


def _default_folder(chosen: settings.Settings) -> Path:
    return Path("runs", f"{chosen.model}-{chosen.layer}-{Path(chosen.data).stem}")
