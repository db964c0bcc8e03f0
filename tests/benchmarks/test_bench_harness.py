import contextlib
import json
import math

import pytest
import torch

from bench import report, timing
from bench.memory import peak_bytes
from bench.records import Record
from bench.session import Contender, Session, geometric_mean, ratios

CPU = torch.device("cpu")


@pytest.fixture
def costs(monkeypatch):
    """A clock that only the calls made by the returned function advance."""
    now, log = [0.0], []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])

    def call(name, seconds):
        def run():
            now[0] += seconds
            log.append(name)

        return run

    call.log = log
    return call


def test_contenders_take_turns_and_slow_ones_sit_out_rounds(costs):
    calls = {name: (costs(name, cost), contextlib.nullcontext) for name, cost in (("a", 0.01), ("b", 0.02))}
    calls["slow"] = costs("slow", 5.0), contextlib.nullcontext
    timings = timing.interleave(calls, CPU, rounds=6, seconds=1.0)
    assert [t.median for t in timings.values()] == pytest.approx([0.01, 0.02, 5.0])
    assert [t.samples for t in timings.values()] == [6, 6, 3]
    assert "aaa" not in "".join(costs.log)


def test_peak_memory_counts_what_is_held_at_once():
    def call():
        kept = torch.empty(1000)
        for _ in range(3):
            torch.empty(500)
        return kept

    assert peak_bytes(call, CPU) == 6000


def test_a_failed_contender_loses_no_other_result(costs, tmp_path):
    session = Session("suite", CPU, tmp_path, only=("ours", "half.*", "broken"))
    contenders = {
        "ours": lambda: costs("ours", 0.001),
        "broken": lambda: 1 / 0,
        "half batch": Contender(lambda: costs("half", 0.002), scale=2),
        "unwanted": pytest.fail,
    }
    row = session.measure("Table", "case", contenders, memory=True)
    assert list(row.errors) == ["broken"]
    assert Record.from_json(json.loads((tmp_path / "suite-cpu.json").read_text())) == session.record

    session.target("speed-up", geometric_mean(ratios(session.rows, "half batch", "ours")), at_least=5)
    session.target("absent", geometric_mean(ratios(session.rows, "broken", "ours")), at_most=1)
    assert math.isclose(session.record.targets[0].figure, 4)
    text = report.markdown(session.record)
    assert all(part in text for part in ("~4.00", "MISSED", "not measured", "ZeroDivisionError"))
    report.plot([session.record], tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
