"""A released checkpoint opens in every later release. Never rewrite a fixture or a digest: add new ones."""

import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

import adderops
from adderops.checkpoints.checkpoint_format import FORMAT_KEY, FORMAT_VERSION
from adderops.cli import main
from adderops.training import arrays, pixel_scale

FIXTURES = Path(__file__).parents[1] / "fixtures"
# A tiny adder RegNet on the digits, stopped after 11 of 12 epochs.
VERSION_1 = FIXTURES / "checkpoint_v1.pt"
# The same network on the folder of `twelve_bit_digits`, both stopped after 7 of 8 epochs.
VERSION_1_WIDE = FIXTURES / "checkpoint_v1_12_bit.pt"
VERSION_2 = FIXTURES / "checkpoint_v2.pt"


def tiny(layer):
    return adderops.models.regnet(10, layer, depth=1, w0=16, group_width=4)


def test_every_version_has_a_fixture():
    versions = [torch.load(path, weights_only=True)[FORMAT_KEY] for path in FIXTURES.glob("checkpoint_v*.pt")]
    assert sorted(set(versions)) == list(range(1, FORMAT_VERSION + 1))


def test_version_1_loads():
    model = tiny("adder")
    adderops.load_checkpoint(model, VERSION_1)
    torch.testing.assert_close(model.state_dict(), torch.load(VERSION_1, weights_only=True)["state_dict"])


def test_version_1_scores_as_it_did(capsys):
    main(["eval", str(VERSION_1), "--device", "cpu"])
    output = capsys.readouterr().out
    assert "top-1 95.83%" in output
    assert float(output.split()[-1]) == pytest.approx(0.1153, abs=1e-3)


def test_version_1_resumes(tmp_path):
    shutil.copy(VERSION_1, tmp_path / "checkpoint.pt")
    main(["train", "--resume", "--out", str(tmp_path), "--device", "cpu"])
    last = torch.load(tmp_path / "checkpoint.pt", weights_only=True)["history"][-1]
    assert (last["epoch"], last["test_loss"]) == (12, pytest.approx(0.1125, abs=2e-3))


def twelve_bit_digits(root):
    """PGM files have the same bytes wherever they are written, and so the same checksum."""
    digits = load_digits()
    for index in range(300):
        folder = root / ("train" if index % 3 else "test") / str(digits.target[index])
        folder.mkdir(parents=True, exist_ok=True)
        pixels = (digits.images[index] * 255).astype(">u2")
        (folder / f"{index}.pgm").write_bytes(b"P5 8 8 65535\n" + pixels.tobytes())
    return str(root)


@pytest.mark.parametrize(
    ("fixture", "loss", "resumed_loss", "scale"),
    [
        (VERSION_1_WIDE, 0.3834, 0.1866, None),
        (VERSION_2, 0.3946, 0.1811, {"range": (0, 4095), "background": 255, "has_8_bit": False}),
    ],
)
def test_a_run_keeps_the_pixel_scale_that_it_began_with(tmp_path, capsys, fixture, loss, resumed_loss, scale):
    options = ["--data", twelve_bit_digits(tmp_path / "digits"), "--device", "cpu"]
    main(["eval", str(fixture), *options])
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(loss, abs=1e-3)
    shutil.copy(fixture, tmp_path / "checkpoint.pt")
    main(["train", "--resume", "--out", str(tmp_path), *options])
    resumed = torch.load(tmp_path / "checkpoint.pt", weights_only=True)
    assert (resumed[FORMAT_KEY], resumed["pixel_scale"]) == (FORMAT_VERSION, scale)
    assert resumed["history"][-1]["train_loss"] == pytest.approx(resumed_loss, abs=2e-3)


RAMP = np.arange(2 * 8 * 8).reshape(2, 8, 8)


@pytest.mark.parametrize(
    ("images", "released"),
    [
        (RAMP, 1048365999),
        (RAMP > 9, 850939294),
        (RAMP / 127, 2300769832),
        (RAMP * 1.5, 1101534871),
        (RAMP.astype(np.uint16) * 32, 2002272126),
        (np.stack([RAMP, np.full_like(RAMP, 255)], 3), 1048365999),
    ],
)
def test_version_1_arrays_keep_their_pixels_and_checksum(images, released):
    labels, scaling = np.array([b"a", b"b"], "S4"), pixel_scale.Scaling(format_1=True)
    assert arrays.from_arrays("", images, labels, scaling=scaling).checksum == released


@pytest.mark.parametrize(("saved", "built"), [("adder", "conv"), ("conv", "adder")])
def test_a_twins_checkpoint_is_refused(tmp_path, saved, built):
    torch.save(torch.load(VERSION_1, weights_only=True) | {"layer": saved}, tmp_path / "twin.pt")
    with pytest.raises(RuntimeError, match=f"layer='{saved}'"):
        adderops.load_checkpoint(tiny(built), tmp_path / "twin.pt")


@pytest.mark.parametrize(
    ("content", "message"), [({FORMAT_KEY: FORMAT_VERSION + 1}, "upgrade"), ({}, "did not write")]
)
def test_resuming_leaves_other_files_alone(tmp_path, content, message):
    torch.save(content, tmp_path / "checkpoint.pt")
    with pytest.raises(SystemExit, match=message):
        main(["train", "--resume", "--out", str(tmp_path)])
    assert torch.load(tmp_path / "checkpoint.pt", weights_only=True) == content


def digest(name, layer):
    with torch.device("meta"):
        state = adderops.models.create(name, layer).state_dict()
    return zlib.crc32(repr(sorted((key, list(value.shape)) for key, value in state.items())).encode())


@pytest.mark.parametrize(
    ("name", "layer", "released"),
    [
        ("lenet5", "adder", 2376191976),
        ("lenet5", "ghost", 744977278),
        ("vgg_small", "adder", 2790982849),
        ("vgg_small", "ghost", 469168860),
        ("vgg16", "adder", 769841774),
        ("vgg16", "ghost", 3958118905),
        ("resnet20", "ghost", 61567392),
        ("resnet50", "ghost", 2118758829),
        ("regnet", "ghost", 2318782107),
    ],
)
def test_keys_that_no_outside_checkpoint_fixes_stay_as_released(name, layer, released):
    assert digest(name, layer) == released
