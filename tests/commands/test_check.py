"""`adderops check` passes sound backends, catches planted faults, and names no user."""

import inspect
import re

import pytest
import torch

from adderops import backends, cli
from adderops.backends.cpu.executor import Executor
from adderops.commands import check, check_backend, check_timings

# The kernel to spoil, what to do to its result, and what must then fail.
FAULTS = {
    "output": ("adder_conv.forward", lambda out: out.mul_(1 + 2e-5), "adder 3x3 .*output"),
    "one-nan": ("adder_conv.forward", lambda out: out[-1, -1, -1, -1].fill_(torch.nan), "output nan"),
    "input-grad": ("adder_conv.input_grad", lambda out: out.mul_(1 + 1e-4), "input gradient"),
    "weight-grad": ("adder_conv.weight_grad", lambda out: out.mul_(1 + 1e-4), "weight gradient"),
    "quantized": ("quantized.forward", lambda out: out[0, 0, 0, 0].add_(1), "quantized .*sums"),
    "ghost": ("ghost.forward", lambda out: out.mul_(1 + 2e-5), "Ghost module, training .*output"),
    "ghost-grad": ("ghost.backward", lambda out: out.input.mul_(1 + 1e-4), "Ghost.*input gradient"),
}


def plant(monkeypatch, backend, kernel, spoil):
    operator, name = kernel.split(".")
    module = backends.kernels(backend, operator)
    sound = getattr(module, name)

    def faulty(*arguments, **keywords):
        result = sound(*arguments, **keywords)
        spoil(inspect.signature(sound).bind(*arguments, **keywords).arguments.get("out", result))
        return result

    monkeypatch.setattr(module, name, faulty)


def command(capsys, *arguments):
    """The exit status and the report."""
    try:
        cli.main(["check", "--no-timings", *arguments])
    except SystemExit as end:
        return end.code, capsys.readouterr().out
    return 0, capsys.readouterr().out


@pytest.fixture(autouse=True)
def _no_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


@pytest.fixture
def in_children(tmp_path, monkeypatch):
    """`in_children(code)` has each backend's process run that code as it starts."""

    def install(code):
        (tmp_path / "sitecustomize.py").write_text(code)
        monkeypatch.syspath_prepend(tmp_path)

    return install


@pytest.mark.parametrize("place", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_sound_backends_pass(capsys, monkeypatch, place):
    if (place == "gpu") != torch.cuda.is_available():
        pytest.skip(f"needs a machine {'with' if place == 'gpu' else 'without'} a GPU")
    monkeypatch.setenv("ADDEROPS_BACKEND", "abacus")
    status, report = command(capsys)
    assert status == 0, report
    assert re.search("reference ok, cpu ok, triton (ok|missing), cuda (ok|missing)\n$", report)
    assert torch.__version__ in report
    if place == "cpu":
        assert check.anonymous(backends.load("cuda").describe()) in report


@pytest.mark.parametrize(("kernel", "spoil", "finding"), FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_caught(capsys, monkeypatch, kernel, spoil, finding):
    plant(monkeypatch, "reference", kernel, spoil)
    assert check_backend.report("reference", timed=False) == 1
    assert re.search(rf"{finding}( \S+)? EXCEEDS", capsys.readouterr().out)


def test_a_fault_in_a_fused_ghost_kernel_is_caught(capsys, monkeypatch):
    bind = Executor.bind
    monkeypatch.setattr(Executor, "bind", lambda *args: lambda x: [bind(*args)(x)[0].mul_(1 + 2e-5)])
    assert check_backend.report("cpu", timed=False) == 1
    assert re.search("Ghost module, fused +FAILED", capsys.readouterr().out)


def test_an_error_fails_the_command_but_not_the_other_cases(capsys, in_children):
    in_children("from adderops.backends.reference import quantized\nquantized.forward = lambda *_: 1 / 0")
    status, report = command(capsys, "--backend", "reference")
    assert status == 1
    assert re.search(r"quantized +FAILED.*ZeroDivisionError.*Ghost module, fused +ok", report, re.DOTALL)
    assert 'File ".../sitecustomize.py"' in report


def test_a_crash_fails_the_command_but_not_the_other_backends(capsys, in_children):
    in_children(
        "import os, signal\nfrom adderops.backends import cpu\n"
        "cpu.call = lambda *_: os.kill(os.getpid(), signal.SIGKILL)\ncpu.library().call = cpu.call"
    )
    status, report = command(capsys, "--backend", "cpu", "--backend", "reference")
    assert status == 1
    assert report.endswith("cpu CRASHED (Killed), reference ok\n")


def test_a_named_backend_must_be_there(capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    status, report = command(capsys, "--backend", "cuda")
    assert (status, report.splitlines()[-1]) == (1, "cuda missing")


def test_each_layer_stands_beside_torchs(monkeypatch):
    def once(call, device):
        call()
        return 0.001

    monkeypatch.setattr(check_timings, "_median", once)
    monkeypatch.setitem(check_timings._BATCH, "cpu", 1)
    header, *rows = check_timings.lines(torch.device("cpu"))
    assert header.count("torch's") == 2
    assert [row.split()[-4:] for row in rows] == [["1.000"] * 4] * 4


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("/home/Ada L/env/libadderops_cuda.so: missing", ".../libadderops_cuda.so: missing"),
        ('File "/scratch/ada/a.py", line 3', 'File ".../a.py", line 3'),
        ("['gcc', '-I/data/ada/include', '/tmp/cache_ada']", "['gcc', '-I.../include', '.../cache_USER']"),
        ("in /home/Ada L", "in ~"),
        ("adaptive and/or 1 / 2, csrc/cuda", "adaptive and/or 1 / 2, csrc/cuda"),
    ],
)
def test_paths_and_the_users_name_are_left_out(monkeypatch, text, shown):
    monkeypatch.setenv("HOME", "/home/Ada L")
    monkeypatch.setenv("LOGNAME", "ada")
    assert check.anonymous(text) == shown
