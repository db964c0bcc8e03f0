"""Draw the README's plot from the results of the `models` and `ghostnet` suites."""

import argparse
import json
import re
from pathlib import Path

from matplotlib.figure import Figure

from bench.records import Record, Row
from bench.session import least

_ADDER = {
    "adderops": "ours.*",
    "with nn.Conv2d instead": "conv.*",
    "best torch.compile": "compiled.*",
    "unfold and cdist": "cdist",
    "unfold and broadcast": "unfold",
}
_GHOST = {
    "adderops, fused": "fused",
    "adderops": "ours",
    "OpenVINO": "OpenVINO",
    "ONNX Runtime": "ONNX Runtime",
    "torch.compile": "compile",
    "timm": "timm.*",
}
# A title, the suite, table and case of its row, and each bar with the contenders whose fastest it shows.
_PANELS = (
    ("Adder ResNet-20, inference, batch 32", "models", "Inference", "resnet20 b32", _ADDER),
    ("Adder ResNet-20, training step, batch 32", "models", "Training step", "resnet20 b32", _ADDER),
    ("GhostNet 1.0, inference, batch 1", "ghostnet", "Inference", "GhostNet 1.0, inference, batch 1", _GHOST),
    (
        "GhostNet 1.0, training step, batch 32",
        "ghostnet",
        "Training step",
        "GhostNet 1.0, training, batch 32",
        _GHOST,
    ),
)


def _milliseconds(row: Row, bars: dict[str, str]) -> dict[str, float]:
    names = {
        bar: [name for name in row.results if re.fullmatch(pattern, name)] for bar, pattern in bars.items()
    }
    return {bar: 1e3 * least(map(row.time, found)) for bar, found in names.items() if found}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.headline", description=__doc__)
    parser.add_argument(
        "results", type=Path, help="the folder that holds models-cpu.json and ghostnet-cpu.json"
    )
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    for axes, (title, suite, table, case, bars) in zip(figure.subplots(2, 2).flat, _PANELS, strict=True):
        record = Record.from_json(json.loads((options.results / f"{suite}-cpu.json").read_text()))
        times = _milliseconds(
            next(row for row in record.rows if (row.table, row.case) == (table, case)), bars
        )
        colours = ["C0" if bar.startswith("adderops") else "0.7" for bar in times]
        labels = [f"{time:,.0f} ms" if time >= 20 else f"{time:.1f} ms" for time in times.values()]
        axes.bar_label(axes.barh(list(times), list(times.values()), color=colours), labels, padding=3)
        # The adder baselines span three orders of magnitude.
        logarithmic, longest = suite == "models", max(times.values())
        axes.set(xscale="log", xlim=(1, 6 * longest)) if logarithmic else axes.set(xlim=(0, 1.25 * longest))
        axes.set_title(title + (" (log scale)" if logarithmic else ""), fontsize=10, loc="right")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(options.picture, dpi=100)


if __name__ == "__main__":
    main()
