"""A set's classes, and which of a model's outputs each label stands for."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from adderops.training.images import Images


def class_names(images: Images) -> list[str]:
    """Names are sorted, as in torchvision's ImageFolder. Indices are their own names."""
    if images.classes is not None:
        return list(images.classes)
    if images.labels.dtype.kind == "U":
        return np.unique(images.labels).tolist()
    return [str(index) for index in range(images.labels.max() + 1)]


def class_indices(images: Images, classes: Sequence[str]) -> Tensor:
    """The model's output for each label. Names count where both have them, as a set may lack a class."""
    values, positions = np.unique(images.labels, return_inverse=True)
    named = images.labels.dtype.kind == "U"
    numbered = all(name.isdecimal() for name in classes)
    if named:
        index = {name: position for position, name in enumerate(classes)}
    else:
        index = {str(int(name) if numbered else position): position for position, name in enumerate(classes)}
        if images.classes is not None and not numbered:
            index = {str(i): classes.index(name) for i, name in enumerate(images.classes) if name in classes}
    if unknown := [value for value in values.tolist() if str(value) not in index]:
        listed = ", ".join(classes[:10]) + (", ..." if len(classes) > 10 else "")
        raise ValueError(
            f"{images.source} has the class {unknown[0]!r}, "
            f"which is not among the model's {len(classes)}: {listed}"
        )
    return torch.tensor([index[str(value)] for value in values.tolist()])[positions]
