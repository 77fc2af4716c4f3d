import numpy as np
import pytest
from PIL import Image, ImageOps

from ssd_detector.data import load_dataset
from ssd_detector.data.images import UnreadableImageError, load_image, probe_image, upright_rgb
from tests.data.writers import objects, picture, voc_file, voc_object, voc_pair, write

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
