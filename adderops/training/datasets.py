"""Finds the images that `--data` names."""

import contextlib
import os
from pathlib import Path

import filelock
import numpy as np
import torch

from adderops.training import arrays, folders
from adderops.training.images import Images
from adderops.training.pixel_scale import AS_8_BIT, DECIDING, Scaling

_TORCHVISION = {"mnist": "MNIST", "cifar10": "CIFAR10", "cifar100": "CIFAR100"}
_DIGITS = list("0123456789")


def location(data: str) -> str:
    """A name as it is, and a path in a form that holds in any working directory."""
    return data if data == "digits" or data in _TORCHVISION else os.path.abspath(os.path.expanduser(data))


def load(data: str, split: str, downloads: Path, scaling: Scaling = DECIDING) -> Images | None:
    """The "train" or "test" images. Every source has the first."""
    if data == "digits":
        return _digits(split, scaling)
    if data in _TORCHVISION:
        return _download(data, split, downloads, scaling)
    if os.path.isdir(data):
        return folders.from_folder(data, split, scaling)
    if os.path.exists(data):
        return arrays.from_npz(data, split, scaling)
    raise FileNotFoundError(
        f"{data} does not exist. Data is digits, {', '.join(_TORCHVISION)}, a folder or an .npz file"
    )


def for_training(data: str, downloads: Path, scaling: Scaling = DECIDING) -> Images:
    images = load(data, "train", downloads, scaling)
    assert images is not None
    return images


def for_testing(data: str, downloads: Path, scaling: Scaling = AS_8_BIT) -> Images:
    """The source's test images, or all of them if it is not split."""
    return load(data, "test", downloads, scaling) or for_training(data, downloads, scaling)


def _digits(split: str, scaling: Scaling) -> Images:
    from sklearn.datasets import load_digits

    digits = load_digits()
    chosen = (np.arange(len(digits.target)) % 5 == 0) == (split == "test")
    return arrays.from_arrays("digits", digits.images[chosen] / 16, digits.target[chosen], scaling=scaling)


def _download(name: str, split: str, folder: Path, scaling: Scaling) -> Images:
    try:
        import torchvision
    except (ImportError, RuntimeError) as error:  # the second, from one built for another torch
        raise ImportError(
            f"{name} comes through torchvision, which cannot be imported ({error}). Install it from the "
            "same index as torch, and name torch's version so that it stays: "
            f"pip install torchvision torch=={torch.__version__.partition('+')[0]}"
        ) from None

    # Under torchrun, one process downloads while the others wait.
    read_only = folder.exists() and not os.access(folder, os.W_OK)
    try:
        with contextlib.nullcontext() if read_only else filelock.FileLock(folder / ".lock"):
            found = getattr(torchvision.datasets, _TORCHVISION[name])(folder, split == "train", download=True)
    except (OSError, RuntimeError) as error:
        raise OSError(f"{name} is not in {folder}, and downloading it failed: {error}") from None
    classes = _DIGITS if name == "mnist" else found.classes
    return arrays.from_arrays(name, np.asarray(found.data), np.asarray(found.targets), classes, scaling)
