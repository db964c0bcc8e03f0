"""Records as Markdown tables and as a plot."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from bench.records import Record, Row, Target

_PROFILED_KERNELS = 20


def progress(row: Row) -> str:
    times = ", ".join(f"{name} {_time_cell(row, name)}" for name in _contenders([row]))
    return f"{row.table}, {row.case} (ms): {times}"


def markdown(record: Record) -> str:
    parts = [
        f"# {record.suite} on {record.device}",
        "; ".join(f"{name}: {value}" for name, value in record.machine.items()),
        *record.notes,
    ]
    for title, rows in _tables(record).items():
        names, facts = _contenders(rows), _distinct(fact for row in rows for fact in row.facts)
        times = [
            [
                row.case,
                *(_time_cell(row, name) for name in names),
                *(_number(row.facts.get(fact)) for fact in facts),
            ]
            for row in rows
        ]
        parts += [f"## {title}", table(["Median ms", *names, *facts], times)]
        peaks = [[row.case, *(_number(row.peak(name) / 2**20) for name in names)] for row in rows]
        if any(any(line[1:]) for line in peaks):
            parts.append(table(["Peak MiB", *names], peaks))
        if any(result.scale != 1 for row in rows for result in row.results.values()):
            parts.append("`~`: measured on part of the batch and scaled up. The JSON holds the factor.")
        parts += [_profile(row, name) for row in rows for name in row.launches]
        parts += [f"{name} failed on {row.case}: {why}" for row in rows for name, why in row.errors.items()]
    if record.targets:
        parts += ["## Summary", table(["", "Measured", "Target", ""], [*map(_target_line, record.targets)])]
    return "\n\n".join(parts) + "\n"


def table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    """Padded, so that it also reads well in a terminal."""
    widths = [max(3, *map(len, column)) for column in zip(header, *lines, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    return "\n".join(
        f"| {' | '.join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])])} |"
        for line in (header, rule, *lines)
    )


def plot(records: Sequence[Record], path: Path) -> None:
    """A panel for each table, with every time relative to that of the row's first contender."""
    from matplotlib.figure import Figure

    panels = [
        (f"{title} ({record.machine.get('gpu', record.machine['cpu'])})", timed)
        for record in records
        for title, rows in _tables(record).items()
        if (timed := [row for row in rows if row.results])
    ]
    if not panels:
        return
    heights = [1.2 + 0.18 * max(len(rows), len(_contenders(rows))) for _, rows in panels]
    figure = Figure(figsize=(12, sum(heights)), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for axes, (title, rows) in zip(grid[:, 0], panels, strict=True):
        names = _contenders(rows)
        for index, name in enumerate(names):
            points = [
                (y, *(time / next(iter(row.results.values())).median for time in (r.median, r.p10, r.p90)))
                for y, row in enumerate(rows)
                if (r := row.results.get(name))
            ]
            if points:
                ys, medians, lows, highs = zip(*points, strict=True)
                axes.hlines(ys, lows, highs, color=f"C{index}")
                axes.plot(medians, ys, "os^Dv<>PX*"[index % 10], color=f"C{index}", markersize=5, label=name)
        axes.set_yticks(range(len(rows)), [row.case for row in rows], fontsize=8)
        axes.set(title=title, xscale="log", ylim=(len(rows) - 0.5, -0.5))
        axes.set_xlabel(f"time relative to {names[0]}: median, 10th to 90th percentile")
        axes.grid(alpha=0.3)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8)
    figure.savefig(path, dpi=90)


def _tables(record: Record) -> dict[str, list[Row]]:
    titles = _distinct(row.table for row in record.rows)
    return {title: [row for row in record.rows if row.table == title] for title in titles}


def _profile(row: Row, contender: str) -> str:
    kernels: dict[str, list[float]] = {}
    for name, seconds in row.launches[contender]:
        kernels.setdefault(name, []).append(seconds)
    ranked = sorted(kernels.items(), key=lambda each: -sum(each[1]))
    lines = [("All", [each for times in kernels.values() for each in times]), *ranked[:_PROFILED_KERNELS]]
    cells = [[name, str(len(times)), _number(sum(times) * 1e3)] for name, times in lines]
    return table([f"Kernels of {row.case}, {contender}", "Launches", "ms"], cells)


def _contenders(rows: Iterable[Row]) -> list[str]:
    return _distinct(name for row in rows for name in (*row.results, *row.errors))


def _distinct(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _time_cell(row: Row, name: str) -> str:
    if name not in row.results:
        return "failed" if name in row.errors else ""
    return ("~" if row.results[name].scale != 1 else "") + _number(row.time(name) * 1e3)


def _number(value: float | str | None) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if math.isnan(value):
        return ""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def _target_line(target: Target) -> list[str]:
    bounds = (("at least", target.at_least), ("at most", target.at_most))
    goal = ", ".join(f"{words} {bound:g}" for words, bound in bounds if bound is not None)
    if target.figure is None:
        return [target.name, "not measured", goal, ""]
    low = target.at_least is not None and target.figure < target.at_least
    high = target.at_most is not None and target.figure > target.at_most
    return [target.name, _number(target.figure), goal, "MISSED" if low or high else "met" if goal else ""]
