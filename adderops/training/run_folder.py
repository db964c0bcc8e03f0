"""A run's folder. Every file in it is replaced whole, so a kill leaves the old one or the new one."""

import contextlib
import csv
import io
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import torch

CHECKPOINT, METRICS, CURVES, FILTERS = "checkpoint.pt", "metrics.csv", "curves.png", "filters.png"


def contents(folder: Path) -> dict[str, tuple[int, int]]:
    """The run's files that exist, each with a stamp that changes when it is replaced."""
    paths = (folder / name for name in (CHECKPOINT, METRICS, CURVES, FILTERS))
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths if path.exists()}


@contextlib.contextmanager
def claimed(folder: Path, resume: bool, overwrite: bool) -> Iterator[None]:
    """Keeps other runs out until this process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(folder / ".lock", blocking=False))
        except filelock.Timeout:
            raise FileExistsError(f"another run is writing to {folder}: choose another --out") from None
        present = contents(folder)
        if present and not overwrite and not (resume and CHECKPOINT in present):
            hint = "--resume to continue it, " if CHECKPOINT in present else ""
            raise FileExistsError(
                f"{folder} already holds a run ({next(iter(present))}): pass {hint}--overwrite to replace "
                "it, or another --out"
            )
        yield


def write(folder: Path, files: Mapping[str, bytes | None]) -> None:
    """None removes a file. Nothing changes until all are on the disk, so a full one cannot mix two runs."""
    partials = {name: folder / f".{name}.partial" for name in files}
    try:
        for name, content in files.items():
            if content is not None:
                with open(partials[name], "wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
        for name, content in files.items():
            if content is None:
                (folder / name).unlink(missing_ok=True)
            else:
                partials[name].replace(folder / name)
    except OSError as error:
        raise OSError(
            f"cannot write {folder / name}: {error.strerror}. The last checkpoint that was written is intact"
        ) from None
    finally:
        for partial in partials.values():
            partial.unlink(missing_ok=True)


def save(folder: Path, checkpoint: Mapping[str, Any]) -> None:
    """The checkpoint goes first: after a kill, resuming makes the other files again from it."""
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    text = io.StringIO()
    if history := checkpoint["history"]:
        writer = csv.DictWriter(text, list(dict.fromkeys(key for row in history for key in row)))
        writer.writeheader()
        writer.writerows({key: f"{value:.6g}" for key, value in row.items()} for row in history)
    metrics = text.getvalue().encode()
    write(folder, {CHECKPOINT: buffer.getvalue(), METRICS: metrics, CURVES: None, FILTERS: None})
