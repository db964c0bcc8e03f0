"""Data as people keep it gives the right pixels and labels, or a message that names the cause."""

import struct
import types

import numpy as np
import pytest
import torch
import torchvision
import torchvision.transforms.functional as TF
from PIL import Image

from adderops.training import datasets, images, inputs, labelling

CPU = torch.device("cpu")
PIXELS = np.random.default_rng(0).integers(256, size=(6, 8, 8, 3), dtype=np.uint8)
GREY = PIXELS[..., :1]
LABELS = np.array([2, 0, 1, 1, 0, 2])


def read(data, split="train", size=8, downloads=None):
    found = datasets.load(str(data), split, downloads)
    classes = labelling.class_names(found)
    feed = images.Feed(found, labelling.class_indices(found, classes), size, CPU)
    ((pixels, labels),) = feed.batches(torch.arange(len(feed)), len(feed))
    return pixels.numpy(), labels.tolist(), classes


@pytest.fixture
def npz(tmp_path):
    def save(**arrays):
        np.savez(tmp_path / "set.npz", **arrays)
        return tmp_path / "set.npz"

    return save


PIXEL_FORMS = {
    "NHWC": (PIXELS, PIXELS),
    "NCHW": (PIXELS.transpose(0, 3, 1, 2), PIXELS),
    "NHW": (GREY[..., 0], GREY),
    "N1HW": (GREY.transpose(0, 3, 1, 2), GREY),
    "Fortran order": (np.asfortranarray(PIXELS), PIXELS),
    "opaque alpha": (np.concatenate([PIXELS, np.full_like(GREY, 255)], 3), PIXELS),
    "0 to 1": (PIXELS / 255, PIXELS),
    "big-endian": ((PIXELS / 255).astype(">f4"), PIXELS),
    "float 0 to 255": (PIXELS.astype(np.float16), PIXELS),
    "fractions to 255": (PIXELS * 0.9, PIXELS * 0.9),
    "int64": (PIXELS.astype(np.int64), PIXELS),
    "uint16": (PIXELS.astype(np.uint16) * 257, PIXELS),
    "bool": (GREY > 99, (GREY > 99) * 255),
    "wide": (np.pad(PIXELS, ((0, 0), (0, 0), (2, 2), (0, 0))), PIXELS),
}


@pytest.mark.parametrize("form", PIXEL_FORMS)
def test_npz_pixels(npz, form):
    saved, expected = PIXEL_FORMS[form]
    np.testing.assert_allclose(read(npz(images=saved, labels=LABELS))[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    "labels",
    [
        LABELS.astype(np.uint8),
        LABELS.astype(np.float32),
        LABELS[:, None],
        LABELS[None],
        np.eye(3)[LABELS],
        np.eye(3, dtype=bool)[LABELS],
        np.array(["ant", "bee", "cat"])[LABELS],
        np.array([b"ant", b"bee", b"cat"])[LABELS],
    ],
)
def test_npz_labels(npz, labels):
    assert read(npz(images=PIXELS, labels=labels))[1] == LABELS.tolist()


def test_byte_labels_are_utf_8(npz):
    names = ["bär", "café", "猫"]
    assert read(npz(images=PIXELS, labels=np.char.encode(names, "utf-8")[LABELS]))[1:] == (
        LABELS.tolist(),
        names,
    )


@pytest.mark.parametrize(
    "keys", ["x_{} y_{}", "X_{} Y_{}", "{}_images {}_labels", "{}X {}Y", "{}_data {}_target"]
)
def test_npz_with_both_splits(npz, keys):
    names = [name for split in ("train", "test") for name in keys.format(split, split).split()]
    path = npz(**dict(zip(names, (PIXELS[:4], LABELS[:4], PIXELS[4:], LABELS[4:]), strict=True)))
    assert [read(path, split)[1] for split in ("train", "test")] == [[2, 0, 1, 1], [0, 2]]


def test_npz_without_names_has_one_order_only_for_two_arrays(tmp_path):
    np.savez(tmp_path / "two.npz", PIXELS, LABELS)
    assert read(tmp_path / "two.npz")[1] == LABELS.tolist()
    np.savez(tmp_path / "four.npz", PIXELS, LABELS, PIXELS, LABELS)
    with pytest.raises(ValueError, match="needs the arrays"):
        read(tmp_path / "four.npz")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": np.where(PIXELS > 9, PIXELS, np.nan)}, "from nan"),
        ({"images": PIXELS.reshape(6, -1)}, r"shape is \(6, 192\)"),
        ({"images": PIXELS.reshape(6, -1, 3)}, r"shape is \(6, 64, 3\)"),
        ({"images": PIXELS[:0]}, r"shape is \(0,"),
        ({"images": np.concatenate([PIXELS, GREY], 3)}, "4 channels"),
        ({"images": np.array([PIXELS[0], PIXELS[1, :5]], dtype=object)}, "plain arrays"),
        ({"labels": LABELS[:5]}, "6 images"),
        ({"labels": LABELS - 1}, "label 1 is -1"),
        ({"labels": LABELS / 2}, "label 2 is 0.5"),
        ({"labels": LABELS + 10**6}, "from 0 to 32,767.*label 0 is 1000002"),
        ({"labels": np.array(["é".encode("latin-1")] * 6)}, "not UTF-8"),
        ({"labels": np.eye(3)[LABELS] + np.eye(3)[LABELS - 1]}, "one-hot"),
    ],
)
def test_bad_arrays_are_refused(npz, arrays, message):
    with pytest.raises(ValueError, match=f"set.npz.*{message}"):
        read(npz(**{"images": PIXELS, "labels": LABELS} | arrays))


def test_bad_files_are_refused(npz, tmp_path):
    path = npz(pictures=PIXELS)
    with pytest.raises(ValueError, match=r"holds \['pictures'\], but needs"):
        read(path)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match="damaged"):
        read(path)
    with pytest.raises(FileNotFoundError, match="cifar-10 does not exist"):
        read(tmp_path / "cifar-10")


def put(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.fromarray(PIXELS[0])).save(path, **options)


def test_a_folder_as_people_keep_it(tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 6
    put(tmp_path / "cat/0.PNG")
    put(tmp_path / "cat/1 grey.Bmp", Image.fromarray(GREY[1, ..., 0]))
    put(tmp_path / "cat/2.png", Image.fromarray(PIXELS[2]).convert("RGBA"))
    put(tmp_path / "cat/3.png", Image.new("RGBA", (8, 8), (9, 9, 9, 0)))
    put(tmp_path / "cat/4.png", Image.fromarray(GREY[4, ..., 0].astype(np.uint16) * 257))
    put(tmp_path / "cat/5.png", Image.fromarray(np.rot90(PIXELS[5])), exif=turned)
    put(tmp_path / "dog/6.JPG", Image.new("CMYK", (50, 21), (0, 255, 255, 0)))
    put(tmp_path / "dog/2019/7.gif", Image.new("RGB", (3, 5), "blue"))
    for stray in (".DS_Store", "cat/._0.PNG", "cat/Thumbs.db", "dog/notes.txt"):
        (tmp_path / stray).write_text("not an image")
    for stray in (".ipynb_checkpoints/a.png", "__MACOSX/cat/a.png", "cover.png"):
        put(tmp_path / stray)
    (tmp_path / "empty").mkdir()
    pixels, labels, classes = read(tmp_path)
    assert (labels, classes) == ([0] * 6 + [1] * 2, ["cat", "dog"])
    expected = [PIXELS[0], GREY[1], PIXELS[2], 255, GREY[4], PIXELS[5], (0, 0, 255), (255, 0, 0)]
    np.testing.assert_array_equal(pixels, [np.broadcast_to(each, (8, 8, 3)) for each in expected])


def test_grey_folders_have_one_channel(tmp_path):
    put(tmp_path / "a/0.png", Image.fromarray(GREY[0, ..., 0]))
    np.testing.assert_array_equal(read(tmp_path)[0], GREY[:1])


@pytest.mark.parametrize("kept", [0, 100], ids=["empty", "truncated"])
def test_a_broken_image_is_named(tmp_path, kept):
    put(tmp_path / "a/fine.png")
    (tmp_path / "a/broken.png").write_bytes((tmp_path / "a/fine.png").read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"cannot read the image .*broken\.png"):
        read(tmp_path)


def test_split_folders_match_classes_by_name(tmp_path):
    for name in ("Train/ant/0.png", "Train/bee/0.png", "Train/cover.png", "val/bee/0.png", "test/0.png"):
        put(tmp_path / name)
    classes = read(tmp_path)[2]
    test = datasets.load(str(tmp_path), "test", None)
    assert (classes, labelling.class_indices(test, classes).tolist()) == (["ant", "bee"], [1])
    with pytest.raises(ValueError, match="class 'bee', which is not among the model's 2: ant, cat"):
        labelling.class_indices(test, ["ant", "cat"])


@pytest.mark.parametrize(
    "splits",
    [
        ("training_set", "test_set"),
        ("seg_train", "seg_test"),
        ("TrainData", "val images"),
        ("pets_training", "pets_val"),
        ("train2017", "val2017"),
        ("seg_train/seg_train", "seg_test/seg_test"),
    ],
)
def test_split_folders_under_other_names(tmp_path, splits):
    for name in (f"{splits[0]}/cat/0.png", f"{splits[0]}/dog/0.png", f"{splits[1]}/dog/0.png"):
        put(tmp_path / name)
    assert read(tmp_path)[2] == ["cat", "dog"]
    assert labelling.class_indices(datasets.load(str(tmp_path), "test", None), ["cat", "dog"]).tolist() == [1]


def test_npz_with_a_validation_split(npz):
    path = npz(x_train=PIXELS[:4], y_train=LABELS[:4], x_val=PIXELS[4:], y_val=LABELS[4:])
    assert read(path, "test")[1] == [0, 2]


def test_an_archive_unpacked_into_a_folder_of_its_name(tmp_path):
    for name in ("pets/pets/cat/0.png", "pets/pets/dog/0.png", "pets/__MACOSX/pets/cat/._0.png"):
        put(tmp_path / name)
    assert read(tmp_path / "pets")[2] == ["cat", "dog"]


def test_train_can_be_a_class(tmp_path):
    for name in ("bus/0.png", "train/0.png"):
        put(tmp_path / name)
    assert read(tmp_path)[2] == ["bus", "train"]
    with pytest.raises(ValueError, match="no subfolders with images"):
        read(tmp_path / "bus")


def test_indices_meet_classes_that_were_numbered_folders(npz):
    found = datasets.for_testing(str(npz(images=PIXELS[:2], labels=[2, 10])), None)
    assert labelling.class_indices(found, ["1", "10", "2"]).tolist() == [2, 1]


def test_mnist_comes_through_torchvision(tmp_path, monkeypatch):
    monkeypatch.setattr(torchvision.datasets.MNIST, "mirrors", [])
    with pytest.raises(OSError, match="mnist is not in"):
        read("mnist", downloads=tmp_path)
    raw = tmp_path / "MNIST/raw"
    for prefix, count in (("train", 6), ("t10k", 2)):
        header = struct.pack(">4i", 0x803, count, 8, 8)
        (raw / f"{prefix}-images-idx3-ubyte").write_bytes(header + GREY[:count].tobytes())
        header = struct.pack(">2i", 0x801, count)
        (raw / f"{prefix}-labels-idx1-ubyte").write_bytes(header + bytes(LABELS[:count].tolist()))
    pixels, labels, classes = read("mnist", "test", downloads=tmp_path)
    np.testing.assert_array_equal(pixels, GREY[:2])
    assert (labels, classes) == ([2, 0], list("0123456789"))


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_cifar_keeps_its_class_names(tmp_path, monkeypatch, name):
    found = types.SimpleNamespace(data=PIXELS, targets=LABELS.tolist(), classes=["ship", "cat", "dog"])
    monkeypatch.setattr(torchvision.datasets, name.upper(), lambda root, train, download: found)
    assert read(name, downloads=tmp_path)[1:] == (found.targets, found.classes)


@pytest.mark.parametrize("size", [5, 32])
def test_scaling_is_pillows_bilinear(size):
    expected = np.asarray(Image.fromarray(PIXELS[0]).resize((size, size), Image.Resampling.BILINEAR))
    scaled = images.fit(torch.tensor(PIXELS[:1]), size)[0].numpy()
    np.testing.assert_allclose(scaled.astype(int), expected, atol=1)


def test_a_large_set_streams_the_same_batches(npz, monkeypatch):
    monkeypatch.setattr(images, "RESIDENT_BYTES", 0)
    found = datasets.for_training(str(npz(images=PIXELS, labels=LABELS)), None)
    order = torch.tensor([5, 0, 3, 3, 1])
    pixels, labels = zip(*images.Feed(found, torch.tensor(LABELS), 8, CPU).batches(order, 2), strict=True)
    assert [each.tolist() for each in labels] == [[2, 2], [1, 1], [0]]
    np.testing.assert_array_equal(torch.cat(pixels), PIXELS[order])


def test_measured_statistics(npz):
    found = datasets.for_training(str(npz(images=PIXELS, labels=LABELS)), None)
    measured = inputs.measure(images.Feed(found, torch.tensor(LABELS), 8, CPU))
    np.testing.assert_allclose(measured, [PIXELS.mean((0, 1, 2)) / 255, PIXELS.std((0, 1, 2)) / 255])


def test_augmentation_is_torchvisions_padded_crop_and_flip():
    moves = inputs.draw_moves(np.random.default_rng(0), 200, 32)
    assert [column.unique().tolist() for column in moves.T] == [list(range(9)), list(range(9)), [0, 1]]
    pixels = torch.randint(1, 256, (200, 32, 32, 3), dtype=torch.uint8)
    statistics = inputs.STATISTICS["cifar10"]
    actual = inputs.Normalise(statistics, torch.contiguous_format)(inputs.crop_and_flip(pixels, moves))
    for image, (top, left, flip), result in zip(pixels, moves.tolist(), actual, strict=True):
        crop = TF.crop(TF.pad(image.permute(2, 0, 1), 4), top, left, 32, 32)
        torch.testing.assert_close(
            result, TF.normalize((TF.hflip(crop) if flip else crop) / 255, *statistics)
        )


def test_colour_becomes_grey_as_in_pillow():
    grey = inputs.Normalise(inputs.Statistics([0], [1 / 255]), torch.channels_last)(torch.tensor(PIXELS))
    np.testing.assert_allclose(grey[0, 0], np.asarray(Image.fromarray(PIXELS[0]).convert("L")), atol=0.51)
