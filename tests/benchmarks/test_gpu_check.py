import json
import os
import sys

import pytest

from bench import gpu_check, gpu_stages, gpu_workload
from bench.gpu_stages import Stage
from bench.records import Record, Result, Row


def python(code):
    return [sys.executable, "-c", code]


def test_a_failed_or_hung_stage_loses_no_other_result(tmp_path):
    results, out = tmp_path / "results", tmp_path / "out"
    out.mkdir()
    row = Row("Forward", "a layer", {"ours": Result(1e-3, 1e-3, 1e-3, 3, None, 1)})
    Record("layers", "cpu", {"cpu": "any"}, rows=[row]).save(tmp_path / "made.json")
    results.mkdir()
    plan = {
        "build": Stage(1, "build", [python("raise SystemExit('no compiler')"), python("")]),
        "sanitizer": Stage(1, "sanitizer", [[str(tmp_path / "absent")]]),
        "layers": Stage(1, "bench", [["cp", str(tmp_path / "made.json"), str(results / "layers-cpu.json")]]),
    }
    assert not gpu_check.run(plan, 3600, results, out, os.environ)
    hung = {"models": Stage(1, "bench", [python("import time; time.sleep(3600)")])}
    assert not gpu_check.run(hung, 0, results, out, os.environ)

    outcomes = {name: line[0] for name, line in json.loads((out / "gpu.json").read_text())["stages"].items()}
    assert outcomes.pop("sanitizer").startswith("failed")
    assert outcomes == {"build": "failed with status 1, 0", "layers": "passed", "models": "ran out of time"}
    assert "no compiler" in (out / "build.log").read_text()
    assert "a layer" in (out / "gpu.md").read_text()
    assert (out / "gpu.png").exists()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_stages_name_what_exists_and_each_group_fits_ten_minutes(device, tmp_path):
    stages = gpu_stages.stages(device, tmp_path)
    commands = [command for stage in stages.values() for command in stage.commands]
    suites = {command[command.index("bench") + 1] for command in commands if "bench" in command}
    assert {"rates", "models"} <= suites <= {path.stem for path in gpu_check.ROOT.glob("bench/suites/*.py")}
    assert tuple(gpu_workload.PARTS) == gpu_stages.WORKLOADS
    assert {name for group in gpu_stages.GROUPS.values() for name in group} == set(stages)
    for group in gpu_stages.GROUPS.values():
        assert sum(stages[name].seconds for name in group) <= 570


def test_the_sanitizer_workload_runs(capsys):
    gpu_workload.main("cpu")
    assert "GhostModule" in capsys.readouterr().out
