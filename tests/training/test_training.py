"""`adderops train`, `eval` and `summary`, as a user runs them."""

import copy
import csv
import errno
import math
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import adderops
from adderops.cli import main
from adderops.training import limits, run_folder, settings, trainer

gpu = pytest.param(
    "cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
)


@pytest.fixture(autouse=True)
def _in_a_folder_with_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(adderops.__file__).parent.parent), prepend=os.pathsep)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    random = np.random.default_rng(0)
    for name, count in (("set.npz", 24), ("test.npz", 7)):
        pixels = random.integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
        np.savez(name, images=pixels, labels=np.arange(count) % 3)
    threads, benchmark = torch.get_num_threads(), torch.backends.cudnn.benchmark
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
    torch.backends.cudnn.benchmark = benchmark
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def no_plots(monkeypatch):
    for name in ("curves", "filters"):
        monkeypatch.setattr(trainer.plots, name, lambda _: b"")


def command(options="", out="run"):
    return f"train --data set.npz --model lenet5 --epochs 2 --batch-size 8 --device cpu --out {out} {options}"


def run(line):
    main(line.split())


def refused(line, message):
    with pytest.raises(SystemExit, match=message):
        run(line)


def saved(out="run"):
    return torch.load(f"{out}/checkpoint.pt", weights_only=True)


def assert_same_run(first, second):
    for key in ("state_dict", "momentum"):
        torch.testing.assert_close(first[key], second[key], rtol=0, atol=0)
    untimed = [
        [row | {"seconds": 0, "cpu_seconds": 0} for row in each["history"]] for each in (first, second)
    ]
    assert untimed[0] == untimed[1]


def assert_trained_like(model, start):
    """To a share of the distance moved, since ReLUs near zero flip with the order of a sum."""
    trained = saved()["state_dict"]
    for name, parameter in model.named_parameters():
        moved = (parameter - start.get_parameter(name)).norm()
        assert (trained[name] - parameter).norm() < 0.05 * moved, name


def interrupt_at_epoch(monkeypatch, epoch, line):
    """Stops the run as it is about to save that epoch."""

    def save(folder, checkpoint, save=run_folder.save):
        if len(checkpoint["history"]) == epoch:
            raise KeyboardInterrupt
        save(folder, checkpoint)

    with monkeypatch.context() as patch:
        patch.setattr(run_folder, "save", save)
        refused(line, "^130$")


def test_the_default_run_learns_the_digits_and_eval_agrees(capsys):
    run("train --epochs 6")
    folder = Path("runs/lenet5-adder-digits")
    rows = list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))
    assert [int(row["epoch"]) for row in rows] == [1, 2, 3, 4, 5, 6]
    assert float(rows[-1]["test_top1"]) > 85
    for name in ("curves.png", "filters.png"):
        with Image.open(folder / name) as picture:
            assert np.asarray(picture).std() > 10
    capsys.readouterr()
    run(f"eval {folder}")
    top1, top5 = (float(rows[-1][key]) for key in ("test_top1", "test_top5"))
    assert f"360 images of digits\ntop-1 {top1:.2f}%, top-5 {top5:.2f}%" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"data": "cifar10"}, ("resnet20", 400, False, True, 0.2)),
        ({"data": "cifar100", "model": "lenet5"}, ("lenet5", 400, False, True, 0.2)),
        ({"data": "mnist"}, ("lenet5", 50, True, False, 0.1)),
        ({"data": "a.npz", "model": "lenet5", "eta": None}, ("lenet5", 50, True, False, None)),
    ],
)
def test_the_papers_recipes_are_the_defaults(given, expected):
    chosen = settings.for_new_run(given)
    assert (chosen.model, chosen.epochs, chosen.nesterov, chosen.augment, chosen.eta) == expected
    assert (chosen.batch_size, chosen.lr, chosen.momentum, chosen.weight_decay) == (256, 0.1, 0.9, 5e-4)


@pytest.mark.usefixtures("no_plots")
@pytest.mark.parametrize(
    ("options", "eta", "weight_grad"), [("", 0.1, "full"), ("--eta none --weight-grad sign", None, "sign")]
)
def test_training_is_the_plain_loop(options, eta, weight_grad):
    run(command(f"--batch-size 24 --mean 0.5 --std 0.25 {options}"))
    torch.manual_seed(0)
    model = adderops.models.lenet5(3, in_channels=3)
    for layer in model.modules():
        if isinstance(layer, adderops.AdderConv2d | adderops.AdderLinear):
            layer.eta, layer.weight_grad = eta, weight_grad
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=5e-4, nesterov=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2)
    with np.load("set.npz") as file:
        images, labels = torch.tensor(file["images"]), torch.tensor(file["labels"])
    start = copy.deepcopy(model)
    for _ in range(2):
        optimizer.zero_grad()
        F.cross_entropy(
            model((images.permute(0, 3, 1, 2).contiguous() / 255 - 0.5) / 0.25), labels
        ).backward()
        optimizer.step()
        schedule.step()
    assert_trained_like(model, start)


@pytest.mark.usefixtures("no_plots")
def test_a_killed_run_resumes_to_the_same_result():
    options = "--epochs 40 --augment --test-data test.npz"
    line = [sys.executable, "-m", "adderops", *command(options).split()]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as process:
        next(each for each in process.stdout if each.startswith("epoch 2/"))
        process.kill()
    assert 2 <= len(saved()["history"]) < 40
    run("train --resume --out run --device cpu")
    run(command(options, "unbroken"))
    assert_same_run(saved(), saved("unbroken"))
    assert len(Path("run/metrics.csv").read_text().splitlines()) == 41


@pytest.mark.usefixtures("no_plots")
@pytest.mark.parametrize("where", ["cpu", gpu])
@pytest.mark.parametrize("model", ["lenet5", "ghostnet --set width=0.1 --image-size 32"])
def test_an_interrupted_run_resumes_to_the_same_result(monkeypatch, model, where):
    """GhostNet has dropout. On a GPU, eager steps meet replayed ones."""
    options = f"--model {model} --device {where} --batch-size 6 --augment"
    options += " --deterministic" * (where == "cuda")
    interrupt_at_epoch(monkeypatch, 2, command(options))
    run(command(f"{options} --resume"))
    run(command(options, "unbroken"))
    assert_same_run(saved(), saved("unbroken"))


def test_ctrl_c_says_how_to_go_on_once_there_is_a_run(monkeypatch, capsys):
    interrupt_at_epoch(monkeypatch, 1, command(out="it's"))
    assert shlex.split(capsys.readouterr().err.partition("To go on: ")[2])[1:] == [
        "train",
        "--resume",
        "--out",
        "it's",
    ]
    monkeypatch.setattr(trainer.datasets, "load", lambda *_: signal.default_int_handler(signal.SIGINT, None))
    refused(command(), "^130$")
    assert capsys.readouterr().err == "Interrupted.\n"


@pytest.mark.usefixtures("no_plots")
@pytest.mark.parametrize("where", [gpu])
@pytest.mark.parametrize("layer", ["adder", "ghost"])
def test_a_cuda_graph_changes_nothing(layer, where):
    options = f"--model resnet20 --layer {layer} --device {where} --deterministic --epochs 3"
    run(command(options))
    run(command(f"{options} --no-cuda-graph", "eager"))
    assert_same_run(saved(), saved("eager"))


def files():
    return {path.name: path.read_bytes() for path in Path("run").iterdir() if path.name != ".lock"}


@pytest.fixture
def old_run(monkeypatch):
    """The files of a finished run."""
    for name in ("curves", "filters"):
        monkeypatch.setattr(trainer.plots, name, lambda _: b"old")
    run(command())
    return files()


@pytest.mark.parametrize("batch", [8, 24], ids=["within an epoch", "in its last step"])
def test_overwriting_keeps_the_old_run_if_the_new_one_diverges(old_run, batch):
    refused(
        command(f"--overwrite --lr 1e38 --batch-size {batch}"), "diverged.*\n.*still holds the earlier run"
    )
    assert files() == old_run


def test_overwriting_keeps_the_old_run_after_ctrl_c_and_resume_finds_it(old_run, monkeypatch, capsys):
    interrupt_at_epoch(monkeypatch, 1, command("--overwrite --seed 1"))
    assert capsys.readouterr().err == "Interrupted. No epoch was saved, so run still holds the earlier run.\n"
    assert files() == old_run
    refused(command("--resume --seed 1"), "--seed was 0, not 1")


def test_overwriting_touches_nothing_during_the_first_epoch(old_run, monkeypatch):
    """So a kill, which runs no handler, loses nothing either."""
    seen = []

    def score(*arguments, score=trainer.score):
        seen.append(files())
        return score(*arguments)

    monkeypatch.setattr(trainer, "score", score)
    run(command("--overwrite --test-data test.npz"))
    assert seen[0] == old_run
    assert seen[1].keys() == {"checkpoint.pt", "metrics.csv"}


def test_after_one_epoch_the_new_run_is_the_one_to_resume(old_run, monkeypatch, capsys):
    interrupt_at_epoch(monkeypatch, 2, command("--overwrite --seed 1"))
    assert "To go on" in capsys.readouterr().err
    run("train --resume --out run --device cpu")
    run(command("--seed 1", "unbroken"))
    assert_same_run(saved(), saved("unbroken"))


def test_running_out_of_memory_is_explained_and_keeps_the_old_run(old_run, monkeypatch):
    monkeypatch.setattr(trainer.Step, "__call__", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    refused(command("--overwrite"), "out of memory: lower --batch-size")
    assert files() == old_run


def test_eval_refuses_untrained_weights(monkeypatch):
    interrupt_at_epoch(monkeypatch, 1, command())
    refused("eval run --data set.npz", "untrained weights")


@pytest.mark.parametrize(("room", "name"), [(0, "checkpoint.pt"), (1, "metrics.csv")])
def test_a_failed_write_leaves_the_old_run(old_run, monkeypatch, room, name):
    written = []

    def fill(descriptor):
        if len(written) == room:
            raise OSError(errno.ENOSPC, "No space left on device")
        written.append(descriptor)

    monkeypatch.setattr(run_folder.os, "fsync", fill)
    refused(command("--overwrite --seed 1"), f"cannot write run/{name}: No space left")
    assert files() == old_run


@pytest.mark.usefixtures("no_plots")
def test_a_run_is_never_replaced_or_changed_unasked():
    run(command("--resume"))
    before = saved()
    refused(command(), "already holds a run")
    refused(command("--resume --lr 0.2"), "--lr was 0.1, not 0.2")
    refused(command("--resume --data test.npz"), "not the data that the run began with")
    refused(command("--overwrite --data absent.npz"), "does not exist")
    with run_folder.claimed(Path("run"), True, False):
        refused(command("--overwrite"), "another run is writing")
    Path("set.npz").rename("moved.npz")
    run(command("--resume --data moved.npz"))
    assert_same_run(saved(), before)
    run(command("--overwrite --data moved.npz --seed 1"))
    assert saved()["history"][-1]["train_loss"] != before["history"][-1]["train_loss"]


@pytest.mark.parametrize("batch", [8, 24], ids=["within an epoch", "in its last step"])
def test_divergence_keeps_the_last_good_checkpoint(batch):
    refused(command(f"--lr 1e38 --batch-size {batch}"), "training diverged in epoch 1")
    assert all(value.isfinite().all() for value in saved()["state_dict"].values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--batch-size 1", "--batch-size must be finite and at least 2"),
        ("--lr nan", "--lr must be finite"),
        ("--eta 0", "eta must be a positive number"),
        ("--image-size 28", "lenet5 takes only 32x32"),
        ("--model ghostnet_v2 --image-size 32", "at least 33"),
        ("--std 0", "--std must be positive"),
        ("--mean 0.5 0.5", "one for each of 3 channels"),
        ("--set depth=3", "no option 'depth'"),
        ("--set num_classes=3", "comes from the data"),
        ("--model regnet --image-size 32 --set depth=2.5", "depth must be a positive whole number"),
        ("--pixel-range 9 1", "the lower first"),
        ("--pixel-range 0 inf", "two finite numbers"),
        ("--background 256", "from 0 to 255"),
        ("--device gpu", "must be cpu, cuda or cuda:N"),
        ("--device cuda:99", "cannot use cuda:99"),
    ],
)
def test_bad_options(options, message):
    refused(command(options), message)


@pytest.mark.parametrize(
    "start", ["train --data set.npz --model", "summary", "eval bare.pt --layer ghost --model"]
)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("resnet20 --image-size 100000", "at most 8,192"),
        (f"resnet20 --set num_classes={10**400}", "at most 1,000,000"),
        ("regnet --set depth=100000", "depth must be at most 1,000"),
        ("regnet --set wa=100000", "at most 65,536"),
        ("regnet --set wm=nan", "wm must be finite"),
        ("regnet --set w0=64000", "parameters, and the limit is 2,147,483,648"),
        ("ghostnet --set width=1000000", "parameters, and the limit is 2,147,483,648"),
        ("ghostnet --set width=inf", "width must be finite"),
    ],
    ids=lambda text: text[:30],
)
def test_absurd_sizes_are_refused(start, options, message):
    torch.save({}, "bare.pt")
    refused(f"{start} {options}", message)


@pytest.mark.usefixtures("no_plots")
def test_a_batch_beyond_the_devices_memory_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "_memory", lambda _: 2**30)
    run(command("--model resnet20 --epochs 1"))
    for line in (command("--model resnet20 --overwrite"), "eval run --data set.npz"):
        refused(f"{line} --image-size 3200", "images of 3200x3200 needs at least .* the limit is the 1.0 GiB")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    refused("train", "pip install matplotlib pillow scikit-learn tqdm")
    monkeypatch.setitem(sys.modules, "torchvision", None)
    refused("train --data mnist", r"pip install torchvision torch==\d[\w.]+$")


@pytest.mark.usefixtures("no_plots")
def test_two_processes_average_their_gradients_and_share_the_test_set(monkeypatch, capsys):
    """The processes resume a run, so this covers the leader's sharing of a checkpoint too."""
    options = "--batch-size 24 --epochs 1 --test-data test.npz --mean 0 --std 1 --eta 0.2"
    interrupt_at_epoch(monkeypatch, 1, command(options))
    model = adderops.models.lenet5(3, in_channels=3)
    adderops.load_checkpoint(model, "run/checkpoint.pt")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    line = [sys.executable, *launch.split(), "-m", "adderops", *command(f"{options} --resume").split()]
    output = subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert (output.count("on 2 x cpu"), output.count("epoch 1/1")) == (1, 1)

    random = np.random.default_rng([0, 0])
    random.integers(2**62)
    order = random.permutation(24)
    with np.load("set.npz") as file:
        images, labels = torch.tensor(file["images"]).permute(0, 3, 1, 2) / 255, torch.tensor(file["labels"])
    images = images.contiguous()
    loss = sum(F.cross_entropy(model(images[half]), labels[half]) for half in (order[::2], order[1::2])) / 2
    loss.backward()
    start = copy.deepcopy(model)
    torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=5e-4, nesterov=True).step()
    assert_trained_like(model, start)
    (row,) = saved()["history"]
    assert math.isclose(row["train_loss"], loss.item(), rel_tol=1e-4)
    run("eval run --device cpu")
    printed = re.search(r"top-1 (\S+)%, top-5 100.00%, loss (\S+)", capsys.readouterr().out).groups()
    assert [float(each) for each in printed] == pytest.approx([row["test_top1"], row["test_loss"]], abs=0.006)


@pytest.mark.usefixtures("no_plots")
def test_eval_never_guesses(capsys):
    run(command("--layer conv"))
    refused("eval run", "pass --data")
    refused("eval run --data set.npz --layer adder", "trained with --layer conv")
    capsys.readouterr()
    run("eval run --data set.npz")
    expected = capsys.readouterr().out
    content = saved()
    torch.save(content["state_dict"], "bare.pt")
    refused("eval bare.pt --data set.npz --model lenet5", "pass --layer")
    line = "eval bare.pt --data set.npz --model lenet5 --layer conv"
    refused(line, "The model was lenet5")
    mean, std = (" ".join(map(str, content[key])) for key in ("mean", "std"))
    run(f"{line} --set num_classes=3 --set in_channels=3 --mean {mean} --std {std}")
    assert capsys.readouterr().out == expected


def test_eval_runs_the_authors_checkpoint(data, cifar10, capsys):
    with np.load(data / "cifar10_test.npz") as file:
        np.savez("first.npz", images=file["images"][:64], labels=file["labels"][:64])
    main(["eval", str(data / "ResNet20-AdderNet.pth"), "--data", "first.npz"])
    logits, labels = torch.tensor(np.load(data / "resnet20_expected.npz")["logits"]), cifar10(64)[1]
    top1, top5 = (100 * (logits.topk(k).indices == labels[:, None]).sum() / 64 for k in (1, 5))
    output = capsys.readouterr().out
    assert f"top-1 {top1:.2f}%, top-5 {top5:.2f}%" in output
    assert float(output.split()[-1]) == pytest.approx(F.cross_entropy(logits, labels).item(), abs=2e-3)


def test_summary(capsys):
    run("summary resnet20")
    output = capsys.readouterr().out
    assert re.search(r"layer1.0.conv1 +AdderConv2d +16x32x32 +2,304 +2,359,296\n", output)
    totals = dict(line.replace(",", "").split() for line in output.splitlines()[-4:])
    ordinary = 3 * 9 * 16 * 32 * 32 + 64 * 10
    assert int(totals["multiplications"]) == ordinary
    assert int(totals["additions"]) == 2 * int(totals["terms"]) - ordinary


@pytest.mark.usefixtures("no_plots")
def test_saved_statistics_are_those_of_the_saved_weights():
    run(command("--batch-size 24 --mean 0 --std 1"))
    model = adderops.models.lenet5(3, in_channels=3)
    adderops.load_checkpoint(model, "run/checkpoint.pt")
    with np.load("set.npz") as file, torch.no_grad():
        raw = model.features[0](torch.tensor(file["images"]).permute(0, 3, 1, 2) / 255)
    var, mean = torch.var_mean(raw, (0, 2, 3))
    assert ((model.features[1].running_mean - mean).abs() < 0.1 * var.sqrt()).all()
