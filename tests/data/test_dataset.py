import shutil

import numpy as np
import pytest
from PIL import Image

from ssd_detector.data import Dataset, load_dataset, load_split, training_splits
from ssd_detector.errors import UserError
from tests.data.writers import BOX, coco_file, objects, picture, voc_object, voc_pair

OTHER = [60, 5, 90, 45]


@pytest.fixture
def pets(tmp_path):
    images = [picture(tmp_path / f"{stem}.jpg") for stem in "abc"]
    boxes, names = [np.array([BOX, OTHER]), [BOX], []], [["dog", "cat"], ["dog"], []]
    return Dataset.from_boxes(images, boxes, names, split=["train", "valid", "train"])


def test_a_data_set_is_built_from_paths_and_boxes(pets):
    assert pets.class_names == ["cat", "dog"]
    assert objects(pets, "train") == {"a": [("dog", BOX), ("cat", OTHER)], "c": []}
    assert objects(load_split(pets)) == {"b": [("dog", BOX)]}


@pytest.mark.parametrize(
    ("boxes", "names", "cause"),
    [
        ([], [[]], "boxes has 0"),
        ([[BOX]], [[]], "0 x 4"),
        ([[BOX]], [[1]], "class name"),
        ([[BOX]], ["cat"], "class name"),
        ([[[0.1, 0.1, 0.5, 0.5]]], [["cat"]], "fractions"),
    ],
)
def test_wrong_arguments_are_named(tmp_path, boxes, names, cause):
    with pytest.raises(UserError, match=cause):
        Dataset.from_boxes([picture(tmp_path / "a.jpg")], boxes, names)


def test_filters_choose_classes_and_then_samples(pets):
    assert objects(load_dataset(pets, classes=["cat"])) == {"a": [("cat", OTHER)], "b": [], "c": []}
    assert pets.filter(classes=["dog", "cat"]).splits["val"][0].labels.tolist() == [1]
    assert list(pets.filter(lambda sample: len(sample.labels), classes=["cat"]).splits) == ["train"]
    with pytest.raises(UserError, match="no class 'cow'; it has cat, dog"):
        pets.filter(classes=["cow"])


def test_joining_goes_by_class_name_and_merges_a_shared_picture(pets, tmp_path):
    voc_pair(tmp_path / "more/val", "d", voc_object("ant"), voc_object("dog"))
    again = Dataset.from_boxes([tmp_path / "b.jpg"], [[BOX, OTHER]], [["dog", "bee"]], split="val")
    joined = load_dataset([pets, tmp_path / "more", again])
    assert joined.class_names == ["cat", "dog", "ant", "bee"]
    assert objects(joined, "val") == {"b": [("dog", BOX), ("bee", OTHER)], "d": [("ant", BOX), ("dog", BOX)]}


def test_a_named_validation_split_is_taken_out_of_training(pets):
    assert training_splits(pets, "all", "val") == (pets.splits["train"], pets.splits["val"])
    with pytest.raises(UserError, match="every picture of val is also in all"):
        training_splits(pets, "val", "all")


def test_the_files_of_unread_splits_are_known_under_any_name(tmp_path):
    for split in ("train", "val"):
        picture(tmp_path / split / "a.jpg"), coco_file(tmp_path / f"{split}.json", ["a.jpg"])
    (tmp_path / "results.json").write_text("[]")
    (tmp_path / "link").symlink_to("train.json")
    dataset = load_split(tmp_path / "val.json")
    held = [name for name in ("train.json", "train/a.jpg", "link", "results.json") if dataset.holds(tmp_path / name)]
    assert held == ["train.json", "train/a.jpg", "link"]


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp"])
def test_a_fingerprint_survives_renaming_but_no_change_of_pixels(tmp_path, suffix):
    image = Image.effect_noise((600, 600), 60)
    paths = [tmp_path / f"{stem}.{suffix}" for stem in "abc"]
    image.save(paths[0]), shutil.copy(paths[0], paths[1])
    image.paste(0, (100, 100, 110, 110))
    image.save(paths[2])
    samples = Dataset.from_boxes(paths, [[]] * 3, [[]] * 3, split="val").split("val")
    first, copy, changed = (sample.fingerprint() for sample in samples)
    assert first == copy != changed
