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


@contextlib.contextmanager
def claimed(folder: Path, resume: bool, overwrite: bool) -> Iterator[None]:
    """Keeps other runs out until this process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(folder / ".lock", blocking=False))
        except filelock.Timeout:
            raise FileExistsError(f"another run is writing to {folder}: choose another --out") from None
        present = [name for name in (CHECKPOINT, METRICS, CURVES, FILTERS) if (folder / name).exists()]
        if present and not overwrite and not (resume and CHECKPOINT in present):
            hint = "--resume to continue it, " if CHECKPOINT in present else ""
            raise FileExistsError(
                f"{folder} already holds a run ({present[0]}): pass {hint}--overwrite to replace it, "
                "or another --out"
            )
        yield


def write(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        with open(partial, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}. Any earlier checkpoint is intact") from None
    finally:
        partial.unlink(missing_ok=True)


def save(folder: Path, checkpoint: Mapping[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    write(folder / CHECKPOINT, buffer.getvalue())
    text = io.StringIO()
    if history := checkpoint["history"]:
        writer = csv.DictWriter(text, list(dict.fromkeys(key for row in history for key in row)))
        writer.writeheader()
        writer.writerows({key: f"{value:.6g}" for key, value in row.items()} for row in history)
    write(folder / METRICS, text.getvalue().encode())
