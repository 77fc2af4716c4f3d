import os
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from ssd_detector.data import images, load_dataset
from ssd_detector.data.images import UnreadableImageError, load_image, probe_image, upright_rgb
from ssd_detector.errors import UserError
from tests.data.writers import BOX, objects, picture, voc_file, voc_object, voc_pair, voc_size, write

ORANGE, GREY = (204, 102, 0), (102, 102, 102)


@pytest.mark.parametrize(
    ("name", "kind", "image", "colour"),
    [
        ("a.png", "JPEG", Image.new("RGB", (8, 4), ORANGE), ORANGE),
        ("a.JPG", "JPEG", Image.new("L", (8, 4), 102), GREY),
        ("a.jpg", "JPEG", Image.new("RGB", (8, 4), ORANGE).convert("CMYK"), ORANGE),
        ("a.png", "PNG", Image.new("RGB", (8, 4), ORANGE).convert("P"), ORANGE),
        ("a.png", "PNG", Image.new("RGBA", (8, 4), (*ORANGE, 128)).quantize(), ORANGE),
        ("a.png", "PNG", Image.new("RGBA", (8, 4), (*ORANGE, 255)), ORANGE),
        ("a.png", "PNG", Image.new("LA", (8, 4), (102, 255)), GREY),
        ("a.png", "PNG", Image.new("I;16", (8, 4), 102 * 257), GREY),
        ("a.tif", "TIFF", Image.new("I;16B", (8, 4), 102 * 257), GREY),
        ("a.tif", "TIFF", Image.new("F", (8, 4), 0.4), GREY),
        ("a.bmp", "BMP", Image.new("1", (8, 4), 1), (255, 255, 255)),
    ],
    ids=lambda value: getattr(value, "mode", None),
)
@pytest.mark.filterwarnings("error")
def test_every_kind_of_pixel_becomes_the_right_rgb(tmp_path, name, kind, image, colour):
    image.save(tmp_path / name, kind)
    loaded = load_image(tmp_path / name)
    assert (loaded.mode, loaded.size, probe_image(tmp_path / name)) == ("RGB", (8, 4), (8, 4))
    assert np.abs(np.asarray(loaded, dtype=int) - colour).max() <= 2


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_pictures_come_upright_and_invalid_orientations_are_ignored(tmp_path, suffix, orientation):
    if suffix == "tif" and orientation in (0, 9):
        orientation = None  # libtiff refuses to write these
    path = picture(tmp_path / f"a.{suffix}", (8, 4), orientation=orientation)
    loaded = load_image(path)
    assert loaded.size == probe_image(path) == ((4, 8) if orientation in (5, 6, 7, 8) else (8, 4))
    with path.open("rb") as file:
        assert np.array_equal(loaded, ImageOps.exif_transpose(Image.open(file)))
    assert np.array_equal(upright_rgb(loaded), loaded)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", b"Exif\0\0II*\0\x08\0\0\0\xff\xff"])
def test_damaged_exif_does_not_lose_the_picture(tmp_path, exif):
    Image.new("RGB", (8, 4)).save(tmp_path / "a.jpg", exif=exif)
    assert load_image(tmp_path / "a.jpg").size == probe_image(tmp_path / "a.jpg") == (8, 4)


def test_a_reduced_decode_covers_the_upright_size_asked_for(tmp_path):
    path = picture(tmp_path / "a.jpg", (800, 200), orientation=6)
    assert load_image(path, at_least=(50, 150)).size == (50, 200)


@pytest.mark.parametrize("kept", [0, 0.02, 0.7])
@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "webp"])
def test_a_truncated_image_is_named_left_out_and_left_alone(tmp_path, suffix, kept):
    voc_pair(tmp_path, "good", voc_object())
    voc_file(tmp_path / "cut.xml", voc_object())
    whole = picture(tmp_path / f"cut.{suffix}").read_bytes()
    path = write(tmp_path / f"cut.{suffix}", whole[: int(len(whole) * kept)])
    dataset = load_dataset(tmp_path)
    assert (list(objects(dataset)), [problem.file for problem in dataset.problems]) == (["good"], [str(path)])
    assert path.read_bytes() == whole[: int(len(whole) * kept)]
    with pytest.raises(UnreadableImageError, match=f"cut.{suffix}"):
        load_image(path)


def test_data_after_a_jpegs_end_is_harmless(tmp_path):
    path = picture(tmp_path / "a.jpg")
    assert probe_image(write(path, path.read_bytes() + b"a motion photo's video")) == (100, 50)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_boxes_drawn_on_stored_pixels_turn_with_the_picture(tmp_path, suffix, orientation):
    stored, exif = Image.new("RGB", (100, 50)), Image.Exif()
    stored.paste("white", BOX)
    exif[0x0112] = orientation
    stored.save(tmp_path / f"a.{suffix}", exif=exif)
    voc_file(tmp_path / "a.xml", voc_size(100, 50), voc_object())
    (sample,) = load_dataset(tmp_path, drawn_on="stored").split("all")
    upright = load_image(sample.image)
    assert (sample.boxes.tolist(), (sample.width, sample.height)) == ([list(upright.getbbox())], upright.size)


@pytest.mark.parametrize("size", [voc_size(50, 100), ""])
def test_signs_that_exif_was_ignored_need_the_option(tmp_path, size):
    picture(tmp_path / "a.jpg", (50, 100), orientation=6)
    voc_file(tmp_path / "a.xml", size, voc_object(corners=(11, 6, 50, 25 if size else 90)))
    with pytest.raises(UserError, match=r"--drawn-on stored .* --drawn-on upright"):
        load_dataset(tmp_path)
    assert objects(load_dataset(tmp_path, drawn_on="upright")) == {"a": [("cat", BOX if size else [10, 5, 50, 50])]}
    voc_file(tmp_path / "a.xml", voc_size(100, 50), voc_object())
    assert objects(load_dataset(tmp_path)) == {"a": [("cat", BOX)]}


def chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def test_a_png_may_give_its_orientation_after_its_pixels(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    content = picture(tmp_path / "a.png").read_bytes()
    content = content.replace(chunk(b"eXIf", Image.Exif().tobytes()[6:]), b"")
    path = write(tmp_path / "a.png", content[:-12] + chunk(b"eXIf", exif.tobytes()[6:]) + content[-12:])
    assert probe_image(path) == load_image(path).size == (50, 100)


RAMP = np.tile(np.linspace(0, 1, 256), (8, 1))


@pytest.mark.parametrize(
    ("low", "high", "kind"),
    [
        (0, 65535, "u2"),
        (0, 4095, "u2"),
        (0, 255, "u2"),
        (7000, 7510, "u2"),
        (0, 1, "f4"),
        (-20, 45, "f4"),
        (-9, 1e6, "i4"),
    ],
)
def test_deep_pixels_use_all_eight_bits(tmp_path, low, high, kind):
    values = low + RAMP * (high - low)
    Image.fromarray((values if kind == "f4" else values.round()).astype(kind)).save(tmp_path / "a.tif")
    assert np.abs(np.asarray(load_image(tmp_path / "a.tif"))[..., 0] - RAMP * 255).max() <= 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("rows", "value"), [(1, 65535), (1, 0), (3, 0), (3, -9999), (3, np.nan), (3, np.inf)])
def test_dead_pixels_and_missing_data_do_not_flatten_a_thermal_picture(tmp_path, rows, value):
    values = (30000 + RAMP * 1000).astype(np.float32)
    values[:rows, :9] = value
    Image.fromarray(values).save(tmp_path / "a.tif")
    assert len(np.unique(load_image(tmp_path / "a.tif"))) > 200


def test_twelve_bit_colour_keeps_its_low_bits(tmp_path):
    colours = np.dstack([RAMP, 1 - RAMP, RAMP / 2])
    rows = b"".join(b"\0" + (row * 4095).round().astype(">u2").tobytes() for row in colours)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 256, 8, 16, 2, 0, 0, 0))
    write(tmp_path / "a.png", b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b""))
    assert np.abs(np.asarray(load_image(tmp_path / "a.png")) - colours * 255).max() <= 1


def test_a_tiff_s_pages_are_bands_previews_or_a_reason_to_refuse(tmp_path):
    def save(*pages):
        pages[0].save(tmp_path / "a.tif", save_all=True, append_images=pages[1:])
        return tmp_path / "a.tif"

    bands = [Image.new("L", (8, 4), value) for value in ORANGE]
    assert load_image(save(*bands)).getcolors() == [(32, ORANGE)]
    assert load_image(save(bands[1], Image.new("L", (4, 2)))).getcolors() == [(32, GREY)]
    with pytest.raises(UnreadableImageError, match="pages are bands"):
        probe_image(save(*bands, bands[0]))


@pytest.mark.parametrize("ink", [0, 255])
def test_ink_on_transparency_stands_out(ink):
    image = Image.new("RGBA", (100, 50), (ink, ink, ink, 0))
    image.paste((ink, ink, ink, 255), BOX)
    assert sorted(upright_rgb(image).getcolors()) == [(800, (ink,) * 3), (4200, (255 - ink,) * 3)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_our_size_limit_stands_in_for_pillow_s(tmp_path, monkeypatch, suffix):
    path = picture(tmp_path / f"a.{suffix}")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert load_image(path).size == probe_image(path) == (100, 50)
    assert Image.MAX_IMAGE_PIXELS == 100
    monkeypatch.setattr(images, "MAX_PIXELS", 4999)
    with pytest.raises(UnreadableImageError, match="is over the limit of 4,999 pixels"):
        probe_image(path)
    assert Image.MAX_IMAGE_PIXELS == 100
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)  # or its warning, an error here, would come first
    with pytest.raises(UnreadableImageError, match="100x50 is over the limit"):
        probe_image(path)


def test_a_pipe_is_refused_at_once(tmp_path):
    os.mkfifo(tmp_path / "a.jpg")
    with pytest.raises(UnreadableImageError, match="not a regular file"):
        load_image(tmp_path / "a.jpg")
