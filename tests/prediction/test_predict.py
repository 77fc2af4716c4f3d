import json
import os
import threading
from itertools import count, islice

import numpy as np
import pytest
import torch
from PIL import Image

from ssd_detector import Detector, UserError, predict
from ssd_detector.drawing.boxes import class_colour, draw_detections
from ssd_detector.inference.options import DetectionOptions
from ssd_detector.inference.prediction import predict_stream


@pytest.fixture(scope="module")
def detector(weights):
    return Detector(weights, device="cpu")


def assert_same(actual, expected):
    assert len(expected["boxes"]) > 0
    for name in ("boxes", "scores", "labels"):
        torch.testing.assert_close(torch.as_tensor(actual[name]), expected[name], rtol=1e-3, atol=1e-3)


def test_every_kind_of_source_gives_the_same_detections(detector, photo, tmp_path):
    picture, array = photo(), np.array(photo())
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    picture.save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as lazy:
        sources = [picture, picture.convert("RGBA"), lazy, lazy, array, tensor, tmp_path / "a.png", str(tmp_path)]
        results = predict(detector, [*sources, np.stack([array] * 2), tensor[None]])
    assert [result["image"] for result in results] == [None] * 6 + [str(tmp_path / "a.png")] * 2 + [None] * 3
    for result in results:
        assert_same(result, detector([picture])[0])
        assert result["names"] == [("cat", "Bär", "狗")[label - 1] for label in result["labels"]]


def test_floating_pictures_are_in_0_to_1(detector, photo, tmp_path):
    array = np.array(photo(size=(128, 96)))
    assert_same(predict(detector, array / 255, out=tmp_path)[0], predict(detector, array)[0])
    assert np.array(Image.open(tmp_path / "0.detections.jpg")).mean() == pytest.approx(array.mean(), rel=0.5)


@pytest.mark.parametrize("batch_size", [1, 3, 100])
def test_a_batch_equals_its_pictures_one_by_one(detector, photo, batch_size):
    pictures = [photo(seed, (100 + 30 * seed, 150)) for seed in range(7)]
    for result, picture in zip(predict(detector, pictures, batch_size=batch_size), pictures, strict=True):
        assert_same(result, detector([picture])[0])


def test_exif_orientation(detector, photo, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    photo().transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    with Image.open(tmp_path / "turned.png") as opened:
        results = predict(detector, [tmp_path / "turned.png", opened], out=tmp_path)
    for result in results:
        assert_same(result, detector([photo()])[0])
        assert Image.open(result["drawn"]).size == photo().size


def test_a_large_jpeg_keeps_its_own_pixels(detector, photo, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 8
    photo(size=(1603, 1201)).save(tmp_path / "large.jpg", exif=exif, quality=95)
    with Image.open(tmp_path / "large.jpg") as opened:
        reduced, whole = predict(detector, [tmp_path / "large.jpg", opened])
    assert (reduced["width"], reduced["height"]) == (1201, 1603)
    torch.testing.assert_close(reduced["boxes"][0], whole["boxes"][0], rtol=0, atol=8)
    torch.testing.assert_close(reduced["scores"][0], whole["scores"][0], rtol=0, atol=0.05)


def test_an_endless_source_that_reuses_its_buffer(detector, photo):
    def camera():
        buffer = torch.empty(3, 120, 160, dtype=torch.uint8)
        for seed in count():
            yield buffer.copy_(torch.tensor(np.array(photo(seed))).permute(2, 0, 1))

    threads = threading.active_count()
    stream = predict_stream(detector, camera())
    for seed, result in enumerate(islice(stream, 6)):
        assert_same(result, detector([photo(seed)])[0])
    stream.close()
    assert threading.active_count() == threads


def test_json_lines(ssd, weights, detector, photo, tmp_path):
    for name in ("b/été 图.PNG", "a.jpg", "b/._a.jpg", ".cache/a.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        photo().save(tmp_path / name)
    (tmp_path / "notes.txt").write_text("not a picture")
    (tmp_path / "b" / "circle").symlink_to(tmp_path)
    status, out, err = ssd("predict", weights, tmp_path, "--json", "--device", "cpu")
    lines = [json.loads(line) for line in out]
    assert (status, err) == (0, [])
    assert [line["image"] for line in lines] == [str(tmp_path / "a.jpg"), str(tmp_path / "b/été 图.PNG")]
    assert list(lines[1]) == ["image", "width", "height", "boxes", "scores", "labels", "names"]
    assert (lines[1]["width"], lines[1]["height"]) == photo().size
    assert_same(lines[1], detector([photo()])[0])


def test_no_detections(ssd, weights, photo, tmp_path):
    photo().save(path := tmp_path / os.fsdecode(b"caf\xe9.jpg"))
    arguments = ("predict", weights, path, "--score-threshold", "1")
    assert ssd(*arguments) == (0, [f"{tmp_path}/caf\\xe9.jpg: nothing found"], [])
    line = json.loads(ssd(*arguments, "--json", "--out", tmp_path)[1][0])
    assert line["boxes"] == line["scores"] == line["labels"] == line["names"] == []


def test_unreadable_sources_are_reported_and_the_rest_done(ssd, weights, detector, photo, tmp_path):
    photo().save(tmp_path / "good.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "good.jpg").read_bytes()[:1500])
    (tmp_path / "text.png").write_text("hello")
    (tmp_path / "empty").mkdir()
    bad = [tmp_path / name for name in ("cut.jpg", "text.png", "missing.jpg", "empty")]
    status, out, err = ssd("predict", weights, *bad, tmp_path / "good.jpg", "--json")
    assert status == 1
    assert [json.loads(line)["image"] for line in out] == [str(tmp_path / "good.jpg")]
    assert [line.split(": ")[1] for line in err] == [str(path) for path in bad]

    with pytest.warns(UserWarning, match="cut.jpg"):
        failed, good = predict(detector, [bad[0], tmp_path / "good.jpg"])
    assert list(failed) == ["image", "error"]
    assert len(good["boxes"]) > 0


def test_a_phones_photographs_are_not_skipped_in_silence(detector, photo, tmp_path):
    photo().save(tmp_path / "a.jpg")
    (tmp_path / "b.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.warns(UserWarning, match="b.HEIC: cannot read the image"):
        assert len(predict(detector, tmp_path)) == 2


def test_drawings_replace_neither_originals_nor_each_other(detector, photo, tmp_path):
    (tmp_path / "sub").mkdir()
    names = ["a-2.jpg", "a.jpg", "a.png", "sub/a.jpg"]
    for seed, name in enumerate(names):
        photo(seed).save(tmp_path / name)
    originals = [(tmp_path / name).read_bytes() for name in names]
    for _ in range(2):  # The second run must not take the drawings for input.
        results = predict(detector, tmp_path, out=tmp_path)
        assert [result["drawn"] for result in results] == [
            str(tmp_path / f"{stem}.detections.jpg") for stem in ("a-2", "a", "a-3", "sub/a")
        ]
    assert [(tmp_path / name).read_bytes() for name in names] == originals
    drawn = np.array(Image.open(results[2]["drawn"]), dtype=float)
    assert np.abs(drawn - np.array(photo(2))).max() > 100


def test_a_users_picture_with_a_drawings_name_is_kept(detector, photo, tmp_path):
    for name in ("a.jpg", "a.detections.jpg"):
        photo().save(tmp_path / name)
    (result,) = predict(detector, tmp_path, out=tmp_path)
    assert result["drawn"] == str(tmp_path / "a-2.detections.jpg")
    assert (tmp_path / "a.detections.jpg").read_bytes() == (tmp_path / "a.jpg").read_bytes()


def test_a_drawing_that_cannot_be_saved_fails_the_command_but_not_the_others(ssd, weights, photo, tmp_path):
    for name in ("a.jpg", "b" * 250 + ".jpg", "c.jpg"):
        photo().save(tmp_path / name)
    (tmp_path / "out/a.detections.jpg").mkdir(parents=True)
    status, out, err = ssd("predict", weights, tmp_path, "--out", tmp_path / "out", "--json")
    assert (status, len(err)) == (1, 2)
    assert "a.detections.jpg (Is a directory)" in err[0]
    assert ["drawn" in json.loads(line) for line in out] == [False, False, True]
    assert sorted(os.listdir(tmp_path / "out")) == ["a.detections.jpg", "c.detections.jpg"]


def test_a_picture_too_wide_for_jpeg_is_drawn_as_png(detector, photo, tmp_path):
    (result,) = predict(detector, photo(size=(66_000, 4)), out=tmp_path, score_threshold=1)
    assert Image.open(result["drawn"]).size == (66_000, 4)


def test_names_cannot_steer_the_terminal_and_a_pipe_does_not_hang(ssd, weights, photo, tmp_path):
    photo().save(tmp_path / "a\x1b[2J.jpg")
    os.mkfifo(pipe := tmp_path / "b\x1b[2J.mp4")
    status, out, err = ssd("predict", weights, tmp_path, pipe)
    assert (status, len(out), len(err)) == (1, 1, 2)
    assert "\x1b" not in "".join(out + err)


@pytest.mark.parametrize("options", [{}, {"score_threshold": 0.05}, {"max_detections": 1}, {"tile": 100}])
def test_a_detector_and_its_file_agree(weights, detector, photo, options):
    (expected,) = predict(weights, photo(), device="cpu", **options)
    configured = Detector(weights, device="cpu", **options)
    for found in (*predict(detector, photo(), **options), *predict(configured, photo()), *configured([photo()])):
        assert_same(found, expected)
    assert detector.options == DetectionOptions()


@pytest.mark.parametrize(
    ("sources", "options", "message"),
    [
        (np.zeros((3, 50, 60), np.uint8), {}, r"got ndarray \[3, 50, 60\]"),
        (None, {}, "got NoneType"),
        ([], {"batch_size": 0}, "got 0"),
        ([], {"batch_size": 10**9}, "must be 1 to 1024"),
        ([], {"device": "cpu"}, "give device when you create it"),
        ([], {"score_treshold": 0.5}, "unknown option 'score_treshold'"),
    ],
)
def test_mistakes(detector, sources, options, message):
    with pytest.raises(UserError, match=message):
        predict(detector, sources, **options)


def test_drawing():
    blank = Image.new("L", (200, 100))
    boxes, labels = np.array([[20.0, 50, 80, 90], [120, 50, 120, 50]]), np.array([2, 1])
    drawn = draw_detections(blank, boxes, labels, ["$a$", "Bär"], np.array([0.9, 0.5]))
    assert blank.getextrema() == (0, 0)
    assert drawn.getpixel((20, 70)) == drawn.getpixel((20, 45)) == class_colour(2)  # the line and the caption
    assert drawn.getpixel((50, 70)) == (0, 0, 0)
    plain = draw_detections(blank, boxes, labels, ["a", "b"], colour=(1, 2, 3), captions=False)
    assert (plain.getpixel((20, 70)), plain.getpixel((20, 45))) == ((1, 2, 3), (0, 0, 0))
