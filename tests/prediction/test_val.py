import json
import os
import shutil

import numpy as np
import pytest

from ssd_detector import Detector, UserError, predict, validate
from ssd_detector.data import Dataset, load_dataset
from ssd_detector.model.network import SSD
from ssd_detector.model.provenance import Provenance
from ssd_detector.model.spec import standard_spec
from ssd_detector.model.weights import load_weights, save_weights


def detection_count(scores):
    return sum(result.detections for result in scores.classes.values())


def test_a_detector_scores_as_its_file_does(weights, labelled):
    expected = validate(weights, labelled).to_dict()
    assert validate(Detector(weights), labelled).to_dict() == expected
    assert validate(load_weights(weights), load_dataset(labelled)).to_dict() == expected
    assert validate(weights, labelled, score_threshold=0.01, batch_size=1).ap == pytest.approx(expected["ap"])


@pytest.mark.parametrize("options", [{"score_threshold": 0.5}, {"max_detections": 2}, {"tile": 100}])
def test_options_count_wherever_they_are_given(weights, labelled, options):
    expected = validate(weights, labelled, **options).to_dict()
    assert expected != validate(weights, labelled).to_dict()
    assert validate(Detector(weights), labelled, **options).to_dict() == expected
    assert validate(Detector(weights, **options), labelled).to_dict() == expected


@pytest.mark.parametrize("options", [{"score_treshold": 0.5}, {"device": "cpu"}, {"precision": "bfloat16"}])
def test_options_that_a_detector_cannot_honour_are_refused(weights, labelled, options):
    with pytest.raises(UserError, match=str(*options)):
        validate(Detector(weights), labelled, **options)


def test_several_data_sets_and_chosen_classes(ssd, weights, labelled, photo, tmp_path):
    predict(weights, [photo(20), photo(21)], labels=tmp_path)
    (tmp_path / "data.yaml").write_text((labelled / "data.yaml").read_text())
    status, out, _ = ssd("val", weights, labelled, tmp_path, "--classes", "Bär", "--json", "--at", 0.3)
    report = json.loads(out[0])
    assert (status, report["images"], list(report["classes"])) == (0, 8, ["Bär"])
    assert report["recall"] > 0.9


def test_a_perfect_detector_scores_1_on_a_crowd(photo, tmp_path, capsys):
    model = SSD(standard_spec("mobilenet", ["a"], input_size=(192, 192), sources=[0]))
    for head in (*model.score_heads, *model.offset_heads):
        head.weight.data.zero_()
    model.score_heads[0].bias.data[1] = 20
    photo(size=(192, 192)).save(path := tmp_path / "a.png")
    boxes = predict(model, path, iou_threshold=0.9)[0]["boxes"].numpy()
    assert len(boxes) == 24 * 24
    crowd = Dataset.from_boxes([path], [boxes], [["a"] * len(boxes)], split="val")
    assert validate(model, crowd, iou_threshold=0.9).ap == pytest.approx(1)
    assert "crowded" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("trained", "split", "scored", "message"),
    [
        (0, [], 6, "Detecting in the 6"),
        (2, [], 4, "2 of the 6 image(s) of val, so these are left out"),
        (2, ["--split", "val"], 6, "2 of the 6 image(s) of val, so its scores are higher"),
        (6, [], None, "6 of the 6 image(s) of val; name another --split"),
    ],
)
def test_training_pictures_are_never_scored_without_a_word(
    ssd, weights, labelled, tmp_path, trained, split, scored, message
):
    model = load_weights(weights)
    seen = load_dataset(labelled).split("val")[:trained]
    model.provenance = Provenance(trained_on=frozenset(sample.fingerprint() for sample in seen))
    save_weights(model, tmp_path / "model.safetensors")
    moved = shutil.copytree(labelled, tmp_path / "moved")
    for path in moved.glob("*/*"):
        path.rename(path.with_stem(f"renamed{path.stem}"))
    status, out, err = ssd("val", tmp_path / "model.safetensors", moved, "--json", *split)
    assert (json.loads(out[0])["images"] if status == 0 else None) == scored
    assert message in err[0]


def test_weights_without_a_record_are_checked_against_the_training_split(weights, labelled, tmp_path, capsys):
    data = shutil.copytree(labelled, tmp_path / "data")
    (data / "train.txt").write_text("images/0.jpg\nimages/1.jpg\n")
    (data / "data.yaml").write_text((data / "data.yaml").read_text() + "train: train.txt\n")
    validate(weights, data)
    assert "2 of the 6 image(s) of val are training pictures" in capsys.readouterr().err


RESULT = {"image_id": 1, "category_id": 1, "bbox": [0, 0, 1, 1], "score": 0.5}


@pytest.mark.parametrize(
    "text",
    [
        '[{"image": "a.jpg", "annotations": []}]',
        json.dumps([RESULT, RESULT | {"checked": True}]),
        json.dumps({"annotations": [RESULT]}),
        "[1, 2]",
        "[section]\nkey = 1",
    ],
)
def test_results_do_not_replace_a_users_file(weights, labelled, tmp_path, text):
    (path := tmp_path / "mine.json").write_text(text)
    with pytest.raises(UserError, match="does not hold COCO results"):
        validate(weights, labelled, coco_json=path)
    assert path.read_text() == text


def test_results_do_not_replace_an_empty_label_file_or_a_pipe(weights, labelled, tmp_path):
    data = shutil.copytree(labelled, tmp_path / "data")
    (data / "labels/0.txt").write_text("")
    os.mkfifo(tmp_path / "pipe")
    for path in (data / "labels/0.txt", tmp_path / "pipe"):
        with pytest.raises(UserError, match="name another file"):
            validate(weights, data, coco_json=path)


@pytest.mark.parametrize("text", ["", "[]", json.dumps([RESULT])])
def test_results_replace_earlier_results(weights, labelled, tmp_path, text):
    (path := tmp_path / "results.json").write_text(text)
    scores = validate(weights, labelled, coco_json=path)
    assert len(json.loads(path.read_text())) == detection_count(scores)


def test_val_and_predict_see_the_same_boxes_in_a_large_jpeg(weights, photo, tmp_path):
    photo(size=(1603, 1201)).save(path := tmp_path / "a.jpg")
    (found,) = predict(weights, path)
    has_area = np.flatnonzero((found["boxes"][:, 2:] > found["boxes"][:, :2]).all(1))
    names = [found["names"][index] for index in has_area]
    dataset = Dataset.from_boxes([path], [found["boxes"].numpy()[has_area]], [names], split="val")
    assert validate(weights, dataset).ap > 0.95
