"""Wide and transparent images keep their content, on one scale for training, testing and `eval`."""

import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from adderops.cli import main
from adderops.training import datasets, trainer
from adderops.training.pixel_scale import AS_8_BIT, DECIDING, Scaling

# Four images that hold every 8-bit level.
RAMP = np.random.default_rng(0).permutation(256).reshape(4, 8, 8, 1)
COLOUR = np.concatenate([RAMP, 255 - RAMP, RAMP[::-1]], 3)
SHAPE = np.where(RAMP > 160, 255, np.where(RAMP > 140, RAMP, 0))


def write_png(path, image):
    """Pillow cannot write 16-bit colour."""

    def chunk(kind, content):
        return (
            struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
        )

    header = struct.pack(">2I5B", 8, 8, 16, {2: 4, 3: 2, 4: 6}[image.shape[2]], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in image))
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )


def write_tiff(path, image, deflate=False, planar=1):
    """Nor most of TIFF's integer types."""
    content = zlib.compress(image.tobytes()) if deflate else image.tobytes()
    tags = {256: 8, 257: 8, 258: 8 * image.itemsize, 259: 8 if deflate else 1, 262: 1 + (image.shape[2] > 1)}
    tags |= {273: 8, 277: image.shape[2], 278: 8, 279: len(content), 284: planar}
    tags[339] = "uif".index(image.dtype.kind) + 1
    entries = b"".join(struct.pack("<2H2I", tag, 3, 1, value) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    path.write_bytes(b"II*\0" + struct.pack("<I", 8 + len(content)) + content + directory)


def write_with_pillow(path, image, **options):
    Image.fromarray(image[..., 0] if image.shape[2] == 1 else image).save(path, "PNG", **options)


def write_ppm(path, image):
    path.write_bytes(b"P6 8 8 65535\n" + image.astype(">u2").tobytes())


def folder(root, images, write=None):
    for index, image in enumerate(images):
        (root / str(index)).mkdir(parents=True)
        usual = write_with_pillow if image.dtype == np.uint8 else write_tiff
        (write or usual)(root / str(index) / "image.png", image)  # Pillow goes by the content
    return str(root)


def npz(root, images):
    np.savez(f"{root}.npz", images=images, labels=np.arange(len(images)))
    return f"{root}.npz"


def pixels(data, scaling=DECIDING):
    found = datasets.for_training(data, None, scaling)
    return found.read(torch.arange(len(found.labels)), 8).numpy()


def after(training):
    return Scaling(datasets.for_training(training, None).scale)


either = pytest.mark.parametrize("save", [folder, npz])

WIDE = {
    "8 bits in 16": (RAMP.astype(np.uint16), RAMP),
    "10-bit": (RAMP.astype(np.uint16) * 4, RAMP * 4 * 255 / 1023),
    "12-bit": (RAMP.astype(np.uint16) * 16, RAMP * 16 * 255 / 4095),
    "12-bit colour": (COLOUR.astype(np.uint16) * 16, COLOUR * 16 * 255 / 4095),
    "16-bit": (RAMP.astype(np.uint16) * 257, RAMP),
    "16-bit with an offset": (RAMP.astype(np.uint16) + 32768, RAMP),
    "int8": ((RAMP - 128).astype(np.int8), RAMP),
    "int16": ((RAMP * 4 - 1024).astype(np.int16), RAMP),
    "dark int32": (RAMP.astype(np.int32) // 2, RAMP // 2),
    "full int32": ((RAMP * 0x01010101 - 2**31).astype(np.int32), RAMP),
    "full uint32": ((RAMP * 0x01010101).astype(np.uint32), RAMP),
    "float to 1": ((RAMP / 255).astype(np.float32), RAMP),
    "normalised": ((RAMP / 127.5 - 1).astype(np.float32), RAMP),
    "tiny floats": ((RAMP * 1e-12).astype(np.float32), RAMP),
    "large floats": ((RAMP * 1e9).astype(np.float32), RAMP),
}


@either
@pytest.mark.parametrize("form", WIDE)
def test_wide_pixels_keep_every_level(tmp_path, save, form):
    stored, expected = WIDE[form]
    data = save(tmp_path / "set", stored)
    np.testing.assert_allclose(pixels(data), expected, atol=1e-3)
    np.testing.assert_array_equal(pixels(data, after(data)), pixels(data))


@pytest.mark.parametrize("write", [write_png, lambda *given: write_tiff(*given, deflate=True)])
def test_compressed_16_bit_colour_keeps_its_low_bytes(tmp_path, write):
    stored, expected = WIDE["12-bit colour"]
    np.testing.assert_allclose(pixels(folder(tmp_path, stored, write)), expected, atol=1e-3)


def test_16_bit_colour_that_pillow_would_lose_is_refused(tmp_path):
    np.testing.assert_allclose(pixels(folder(tmp_path / "full", COLOUR * 257, write_ppm)), COLOUR, atol=1e-3)
    with pytest.raises(ValueError, match="only the high 8 of the 16 bits"):
        pixels(folder(tmp_path / "ppm", COLOUR * 4, write_ppm))
    with pytest.raises(ValueError, match="only the high 8 of the 16 bits"):
        pixels(folder(tmp_path / "grey and alpha", np.concatenate([RAMP * 4, SHAPE * 257], 3), write_png))
    with pytest.raises(ValueError, match="separate planes"):
        pixels(
            folder(tmp_path / "planes", COLOUR.astype(np.uint16), lambda *given: write_tiff(*given, planar=2))
        )


def test_a_wide_file_is_turned_upright(tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 6
    stored = np.rot90(RAMP, axes=(1, 2)).astype(np.uint16)
    data = folder(tmp_path, stored, lambda *given: write_with_pillow(*given, exif=turned))
    np.testing.assert_array_equal(pixels(data), RAMP)


@either
@pytest.mark.parametrize(
    ("train", "test", "expected"),
    [
        (WIDE["16-bit"][0], RAMP.astype(np.uint16), RAMP / 257),
        (WIDE["10-bit"][0], RAMP.astype(np.uint16) * 5, RAMP * 5 * 255 / 1023),
        (WIDE["int16"][0], (RAMP - 1024).astype(np.int16), RAMP / 4),
        (RAMP.astype(np.float32), (RAMP / 100).astype(np.float32), RAMP / 100),
        (WIDE["float to 1"][0], RAMP.astype(np.uint8), RAMP),
        (RAMP.astype(np.uint8), WIDE["float to 1"][0], RAMP),
        (RAMP.astype(np.uint8), WIDE["16-bit"][0], RAMP),
    ],
    ids=["darker", "brighter", "signed", "dark floats", "8-bit test", "float test", "16-bit test"],
)
def test_test_images_take_the_training_scale(tmp_path, save, train, test, expected):
    found = pixels(save(tmp_path / "test", test), after(save(tmp_path / "train", train)))
    np.testing.assert_allclose(found, expected, atol=1e-3)


@either
@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        (WIDE["float to 1"][0], RAMP.astype(np.float32), "scale runs from 0 to 1"),
        (RAMP.astype(np.float32), WIDE["float to 1"][0], "scale runs from 0 to 255"),
        (WIDE["10-bit"][0], WIDE["16-bit"][0], "scale runs from 0 to 1023"),
        (WIDE["12-bit"][0], WIDE["int16"][0] * 4, "scale runs from 0 to 4095"),
        (WIDE["16-bit"][0], SHAPE.astype(np.int32), "from 0 to 255, but .* from 0 to 65535"),
        ((RAMP / 127.5 - 1).astype(np.float32), (SHAPE / 255).astype(np.float32), "runs from -1 to 1"),
        (WIDE["int16"][0], RAMP.astype(np.uint8), "has 8-bit images"),
        (RAMP.astype(np.uint8), WIDE["12-bit"][0], "from 0 to 4080.*--pixel-range"),
        (RAMP.astype(np.uint8), WIDE["normalised"][0], "before normalising"),
    ],
)
def test_images_on_another_scale_are_refused(tmp_path, save, train, test, message):
    with pytest.raises(ValueError, match=message):
        pixels(save(tmp_path / "test", test), after(save(tmp_path / "train", train)))


def test_a_folder_may_mix_8_bits_with_more_but_not_two_wide_scales(tmp_path):
    mixed = folder(tmp_path / "fine", [*RAMP[:2].astype(np.uint8), *WIDE["12-bit"][0][2:]])
    np.testing.assert_allclose(pixels(mixed), RAMP, atol=1)
    np.testing.assert_allclose(pixels(mixed, after(mixed)), RAMP, atol=1)
    with pytest.raises(ValueError, match="one scale"):
        pixels(folder(tmp_path / "two", [WIDE["float to 1"][0][0], *WIDE["12-bit"][0][1:]]))


@either
def test_a_marker_for_missing_data_is_refused_until_a_range_clips_it(tmp_path, save):
    data = save(tmp_path / "set", np.where(RAMP < 9, -9999, RAMP / 255).astype(np.float32))
    with pytest.raises(ValueError, match=r"from -9999 .*--pixel-range"):
        pixels(data)
    np.testing.assert_allclose(pixels(data, Scaling(pixel_range=(0, 1))), RAMP * (RAMP >= 9), atol=1e-3)
    with pytest.raises(ValueError, match="must be finite"):
        pixels(save(tmp_path / "nan", np.where(RAMP == 9, np.nan, RAMP).astype(np.float32)))


def test_one_extreme_image_among_many_counts(tmp_path):
    stored = np.tile(RAMP, (500, 1, 1, 1))
    stored[1, 0, 0] = 1023
    assert pixels(npz(tmp_path / "set", stored)).max() == 255


def shapes(*inks, channels=3):
    colour = np.broadcast_to(np.resize(inks, (4, 1, 1, 1)), (4, 8, 8, channels))
    return np.concatenate([colour, SHAPE], 3).astype(np.uint8)


@either
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(("inks", "background"), [((0,), 255), ((255,), 0), ((235,), 0), ((0, 255), 128)])
def test_the_background_contrasts_with_the_shapes(tmp_path, save, channels, inks, background):
    stored = shapes(*inks, channels=channels)
    expected = stored[..., :-1] * (SHAPE / 255) + background * (1 - SHAPE / 255)
    np.testing.assert_allclose(pixels(save(tmp_path / "set", stored)), expected, atol=1)


def test_other_forms_of_transparency(tmp_path):
    def keyed(path, image):
        write_with_pillow(path, image, transparency=7)

    def in_a_palette(path, image):
        Image.fromarray(image).quantize().save(path)

    white = np.where(SHAPE > 0, 255, 0)
    for data, expected in (
        (folder(tmp_path / "16-bit", shapes(255).astype(np.uint16) * 257, write_png), SHAPE),
        (npz(tmp_path / "floats", shapes(255) / 255), SHAPE),
        (folder(tmp_path / "palette", np.repeat(white, 4, 3).astype(np.uint8), in_a_palette), white),
        (folder(tmp_path / "8-bit key", np.where(white, 255, 7).astype(np.uint8), keyed), white),
        (folder(tmp_path / "16-bit key", np.where(white, 4095, 7).astype(np.uint16), keyed), white),
    ):
        np.testing.assert_allclose(pixels(data)[..., :1], expected, atol=1, err_msg=data)


@either
def test_a_test_image_never_vanishes_in_the_training_background(tmp_path, save):
    data = save(tmp_path / "set", shapes(255))
    with pytest.raises(ValueError, match=r"would vanish.*--background"):
        pixels(data, AS_8_BIT)
    np.testing.assert_allclose(pixels(data, AS_8_BIT._replace(background=0))[..., :1], SHAPE, atol=1e-3)


@pytest.mark.parametrize(
    ("train", "test", "options", "expected"),
    [
        (WIDE["16-bit"][0], RAMP.astype(np.uint16), "", RAMP / 257),
        (shapes(255, channels=1), shapes(99, channels=1), "", SHAPE * 99 / 255),
        (WIDE["12-bit"][0], WIDE["10-bit"][0], "--pixel-range 0 255", (RAMP * 4).clip(0, 255)),
        (shapes(255, channels=1), shapes(0, channels=1), "--background 51", 51 - SHAPE / 5),
    ],
)
@pytest.mark.parametrize("layout", ["splits", "--test-data"])
def test_the_run_stores_its_scale_for_testing_resuming_and_eval(
    tmp_path, monkeypatch, layout, train, test, options, expected
):
    def score(model, normalise, feed, *rest, score=trainer.score):
        seen.append(next(feed.batches(torch.arange(4), 4))[0].numpy())
        return score(model, normalise, feed, *rest)

    seen = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # restored after the trainer sets it
    monkeypatch.setattr(trainer.plots, "curves", lambda _: b"")
    monkeypatch.setattr(trainer.plots, "filters", lambda _: b"")
    monkeypatch.setattr(trainer, "score", score)
    monkeypatch.setattr("adderops.training.scores.score", score)
    np.savez("both.npz", x_train=train, y_train=range(4), x_test=test, y_test=range(4))
    test_data = npz("test", test)
    data = "both.npz" if layout == "splits" else f"{npz('train', train)} --test-data {test_data}"
    model = "--model regnet --set depth=1 --image-size 8"
    main(f"train --data {data} {model} --epochs 1 --out run --device cpu {options}".split())
    content = torch.load("run/checkpoint.pt", weights_only=True)
    content["settings"]["epochs"] = 2
    torch.save(content, "run/checkpoint.pt")
    for line in ("train --resume --out run", "eval run", f"eval run --data {test_data}"):
        main([*line.split(), "--device", "cpu"])
    np.testing.assert_allclose(seen, [expected] * 4, atol=1e-3)
