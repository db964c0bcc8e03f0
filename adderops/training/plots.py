"""PNG pictures of a run. They use no pyplot, so they need no display."""

import io
import math
from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

History = Sequence[Mapping[str, float]]


def curves(runs: Mapping[str, History]) -> bytes:
    """Loss and accuracy by epoch, with a colour for each named run."""
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, quantity, title in zip(
        figure.subplots(1, 2), ("loss", "top1"), ("loss", "top-1, %"), strict=True
    ):
        for index, (name, history) in enumerate(runs.items()):
            for split, style in (("test", ".-"), ("train", ":")):
                key = f"{split}_{quantity}"
                if points := [(row["epoch"], row[key]) for row in history if key in row]:
                    axes.plot(*zip(*points, strict=True), f"C{index}{style}", ms=3, label=f"{name}, {split}")
        axes.set(xlabel="epoch", ylabel=title, yscale="log" if quantity == "loss" else "linear")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    return _png(figure)


def filters(weight: Tensor) -> bytes:
    """A convolution's filters, each stretched from black to white."""
    columns = min(len(weight), 8)
    rows = math.ceil(len(weight) / columns)
    figure = Figure(figsize=(columns, rows), layout="constrained")
    for index, each in enumerate(weight.detach().cpu(), 1):
        axes = figure.add_subplot(rows, columns, index)
        stretched = (each - each.min()) / (each.max() - each.min()).clamp_min(1e-12)
        axes.imshow(stretched.expand(3, -1, -1).permute(1, 2, 0).numpy())
        axes.set_axis_off()
    return _png(figure)


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return buffer.getvalue()
