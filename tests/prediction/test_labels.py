import os

import pytest
import torch
import yaml
from PIL import Image

from ssd_detector import Detector, UserError, check, predict, validate
from tests.prediction.test_video import write_video


@pytest.fixture(scope="module")
def detector(weights):
    return Detector(weights, device="cpu")


def save(picture, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, **options)
    return path


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def objects(dataset):
    """Each picture's class names and boxes, by its path under `images`."""
    assert not dataset.problems
    return {
        sample.image.as_posix().partition("/set/images/")[2]: (
            [dataset.class_names[label - 1] for label in sample.labels],
            torch.tensor(sample.boxes),
        )
        for sample in dataset.split("all")
    }


def test_check_reads_what_was_detected(detector, photo, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    names = ["a.jpg", "a.png", os.fsdecode(b"caf\xe9.v2.JPG"), "images/b.jpg", "sub/a.jpg"]
    for seed, name in enumerate(names):
        save(photo(seed), tmp_path / "photos" / name)
    save(photo(6), tmp_path / "photos/turned.jpg", exif=exif)
    write_video(tmp_path / "photos/video.mp4", [photo(7), photo(8)])
    results = predict(detector, [tmp_path / "photos", photo(9)], labels=tmp_path / "set")

    expected = [
        "a.jpg",
        "a-2.png",
        names[2],
        "b.jpg",
        "sub/a.jpg",
        "turned.jpg",
        "video_000000.jpg",
        "video_000001.jpg",
        "1.jpg",
    ]
    read = objects(check(tmp_path / "set"))
    assert read.keys() == set(expected)
    for name, result in zip(expected, results, strict=True):
        assert read[name][0] == result["names"] != []
        torch.testing.assert_close(read[name][1], result["boxes"], rtol=0, atol=1e-3)
    assert validate(detector, tmp_path / "set", split="all").ap50 > 0.9


def test_a_picture_without_detections_is_background(detector, photo, tmp_path):
    (result,) = predict(detector, photo(), labels=tmp_path / "set", score_threshold=1)
    assert result["label_file"] == str(tmp_path / "set/labels/0.txt")
    assert objects(check(tmp_path / "set"))["0.jpg"][0] == []


def test_later_runs_only_add_files(ssd, weights, photo, tmp_path):
    first, namesake = (save(photo(seed), tmp_path / f"{seed}/a.jpg") for seed in range(2))
    folder = tmp_path / "set"
    assert ssd("predict", weights, first, "--labels", folder)[0] == 0
    (folder / "labels/a.txt").write_text("0 0.5 0.5 0.1 0.1\n")
    (folder / "labels/a-2.txt").write_text("")  # Its picture was deleted.
    before = contents(folder)

    status, _, err = ssd("predict", weights, namesake, first, "--labels", folder)
    assert status == 0
    assert err == [f"1 picture(s) already had labels in {folder}, which are kept"]
    after = contents(folder)
    assert after.items() >= before.items()
    assert after.keys() - before.keys() == {"images/a-3.jpg", "labels/a-3.txt"}

    for source in ([first, namesake], [folder]):
        assert ssd("predict", weights, *source, "--labels", folder)[0] == 0
        assert contents(folder) == after


def test_a_users_data_set_keeps_its_class_numbers(detector, photo, tmp_path):
    folder = tmp_path / "set"
    picture = save(photo(), folder / "images/train/a.jpg")
    names = {0: "狗", 1: "other", 2: "cat", 3: "Bär"}
    (folder / "data.yaml").write_text(yaml.safe_dump({"train": "images/train", "names": names}))
    (result,) = predict(detector, picture, labels=folder)
    assert contents(folder).keys() == {"data.yaml", "images/train/a.jpg", "labels/train/a.txt"}
    assert objects(check(folder))["train/a.jpg"][0] == result["names"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("data.yaml", "names: [cat]", "lacks the model's class 'Bär'"),
        ("data.yaml", "port: 80", "does not name a data set's classes"),
        ("labels/x.txt", "0 0.5 0.5 0.1 0.1", "no data.yaml"),
    ],
)
def test_a_folder_with_other_classes_is_refused(detector, photo, tmp_path, name, text, message):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        predict(detector, photo(), labels=tmp_path)
    assert contents(tmp_path) == {name: text.encode()}
