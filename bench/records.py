"""A suite's results, and their JSON form."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any, Self


@dataclasses.dataclass(frozen=True)
class Result:
    """Times are in seconds. They and the peak have been multiplied by `scale`."""

    median: float
    p10: float
    p90: float
    samples: int
    peak_bytes: int | None
    scale: float


@dataclasses.dataclass
class Row:
    table: str
    case: str
    results: dict[str, Result] = dataclasses.field(default_factory=dict)
    errors: dict[str, str] = dataclasses.field(default_factory=dict)
    facts: dict[str, float | str] = dataclasses.field(default_factory=dict)
    # For each contender that was profiled on a GPU, its kernels' names and seconds.
    launches: dict[str, list[tuple[str, float]]] = dataclasses.field(default_factory=dict)

    def time(self, contender: str) -> float:
        """The median, or NaN if the contender did not run."""
        return self.results[contender].median if contender in self.results else math.nan

    def peak(self, contender: str) -> float:
        result = self.results.get(contender)
        return math.nan if result is None or result.peak_bytes is None else result.peak_bytes


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    figure: float | None
    at_least: float | None
    at_most: float | None


@dataclasses.dataclass
class Record:
    suite: str
    device: str
    machine: dict[str, str]
    notes: list[str] = dataclasses.field(default_factory=list)
    rows: list[Row] = dataclasses.field(default_factory=list)
    targets: list[Target] = dataclasses.field(default_factory=list)

    def save(self, path: Path) -> None:
        # By renaming, so that a run that is killed leaves a whole file.
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(dataclasses.asdict(self), indent=1))
        partial.replace(path)

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        rows = [Row(**row) for row in record["rows"]]
        for row, source in zip(rows, record["rows"], strict=True):
            row.results = {name: Result(**result) for name, result in source["results"].items()}
        targets = [Target(**target) for target in record["targets"]]
        return cls(record["suite"], record["device"], record["machine"], record["notes"], rows, targets)
