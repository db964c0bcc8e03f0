"""The table in which `convert`, `fuse` and `quantize` say what they did."""

from collections.abc import Mapping, Sequence

# A line then fits a terminal of 110 columns, unless a single name is longer.
_NAMES_WIDTH = 56


def table(title: str, rows: Mapping[str, Sequence[str]]) -> str:
    """Each row that has names gets a line: their number, what became of them, and the first few."""
    rows = {what: names for what, names in rows.items() if names}
    width = max(map(len, rows), default=0)
    lines = [f"{len(names):>5}  {what:<{width}}  {_first_few(names)}" for what, names in rows.items()]
    return "\n".join([title, *lines])


def _first_few(names: Sequence[str]) -> str:
    shown = [name or "(the model)" for name in names[:_NAMES_WIDTH]]
    while len(shown) > 1 and len(", ".join(shown)) > _NAMES_WIDTH:
        shown.pop()
    return ", ".join(shown + ["..."] * (len(shown) < len(names)))
