"""What a suite is handed: it names cases and contenders, and the session measures and records them.

def run(session: Session) -> None:
    x = torch.randn(1 << 20, device=session.device)
    if session.wants("a million values"):
        session.measure("Sums", "a million values", {"ours": lambda: x.sum, "dot": lambda: lambda: x @ x})
    session.target("Against dot", geometric_mean(ratios(session.rows, "dot", "ours")), at_least=2)
"""

import contextlib
import dataclasses
import math
import re
import statistics
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import torch

from bench import gpu_tools, machine, report
from bench.memory import peak_bytes
from bench.records import Record, Result, Row, Target
from bench.timing import Call, Context, Timing, interleave, sample


@dataclasses.dataclass(frozen=True)
class Contender:
    """`build` prepares the call to be timed. It runs only if the contender is wanted.

    `context` surrounds the build and every call, outside the timed region. A baseline that runs on part of
    the batch gives the factor that makes up the rest as `scale`, which the results state.
    """

    build: Callable[[], Call]
    context: Context = contextlib.nullcontext
    scale: float = 1.0


@dataclasses.dataclass
class Session:
    suite: str
    device: torch.device
    out: Path
    filter: str = ""
    only: tuple[str, ...] = ()
    quick: bool = False  # a suite that has a short list of cases takes it
    rehearse: bool = False  # every call runs once, which fills compile caches, and the times mean nothing
    rounds: int = 15
    seed: int = 0  # of the values, and of the shapes where a suite draws them
    checkpoint: Sequence[Path] = ()  # from adderops train, for the suites that time trained networks
    seconds: float = 0.1  # for each contender of a case; a slow one gets fewer rounds

    def __post_init__(self) -> None:
        self.record = Record(self.suite, self.device.type, machine.describe(self.device))
        self._to_profile: list[tuple[Row, str, Call, Context]] = []
        if self.rehearse:
            self.note("A rehearsal: these times include compilation and mean nothing.")

    @property
    def rows(self) -> list[Row]:
        return self.record.rows

    def wants(self, case: str) -> bool:
        """Whether `--filter` keeps the case. Ask before allocating its tensors."""
        return re.search(self.filter, case) is not None

    def keeps(self, contender: str) -> bool:
        """Whether `--only` keeps the contender."""
        return not self.only or any(re.fullmatch(pattern, contender) for pattern in self.only)

    def measure(
        self,
        table: str,
        case: str,
        contenders: Mapping[str, Contender | Callable[[], Call]],
        *,
        memory: bool = False,
        profile: bool = False,
        seconds: float | None = None,
    ) -> Row:
        """Time one case as a row of `table`. Ours comes first: the plot is relative to it.

        A contender that raises is recorded as failed, the others go on, and the command ends in failure.
        Figures added to the row's `facts` become further columns. With `profile`, a GPU's kernels are listed.
        """
        row, ready = Row(table, case), {}
        for name, given in contenders.items():
            if not self.keeps(name):
                continue
            contender = given if isinstance(given, Contender) else Contender(given)
            try:
                with contender.context():
                    call = contender.build()
                    first = sample(call, 1, self.device)
            except Exception as error:
                traceback.print_exc()
                row.errors[name] = f"{type(error).__name__}: {error}".splitlines()[0]
            else:
                ready[name] = call, contender, Timing(first, first, first, 1)
        timings = {name: timing for name, (_, _, timing) in ready.items()}
        if not self.rehearse:
            calls = {name: (call, contender.context) for name, (call, contender, _) in ready.items()}
            timings = interleave(calls, self.device, self.rounds, seconds or self.seconds)
        for name, (call, contender, _) in ready.items():
            timing, scale = timings[name], contender.scale
            with contender.context():
                peak = round(peak_bytes(call, self.device) * scale) if memory else None
            times = timing.median * scale, timing.p10 * scale, timing.p90 * scale
            row.results[name] = Result(*times, timing.samples, peak, scale)
            if profile and self.device.type == "cuda" and not self.rehearse:
                self._to_profile.append((row, name, call, contender.context))
        self.rows.append(row)
        print(report.progress(row), file=sys.stderr, flush=True)
        self.record.save(self.path.with_suffix(".json"))
        return row

    def take_profiles(self) -> None:
        """After all timings, because the profiler slows the launches that follow it."""
        for row, name, call, context in self._to_profile:
            with context():
                row.launches[name] = gpu_tools.launches(call)

    def note(self, text: str) -> None:
        self.record.notes.append(text)

    def target(
        self, name: str, figure: float, *, at_least: float | None = None, at_most: float | None = None
    ) -> None:
        """A line of the summary, with or without a goal. A NaN figure was not measured in this run."""
        unknown = self.rehearse or math.isnan(figure)
        self.record.targets.append(Target(name, None if unknown else figure, at_least, at_most))

    @property
    def path(self) -> Path:
        return self.out / f"{self.suite}-{self.device.type}"


def ratios(rows: Iterable[Row], numerator: str, denominator: str) -> list[float]:
    """One contender's median time over another's, for each row that has both."""
    return [ratio for row in rows if not math.isnan(ratio := row.time(numerator) / row.time(denominator))]


def geometric_mean(values: Iterable[float]) -> float:
    """Of the values that are not NaN; NaN if there are none."""
    known = [value for value in values if not math.isnan(value)]
    return statistics.geometric_mean(known) if known else math.nan


def least(values: Iterable[float]) -> float:
    return min((value for value in values if not math.isnan(value)), default=math.nan)


def greatest(values: Iterable[float]) -> float:
    return max((value for value in values if not math.isnan(value)), default=math.nan)
