import pytest

from ssd_detector.data import check, load_dataset, load_split
from ssd_detector.errors import UserError
from ssd_detector.metrics import score_detections
from ssd_detector.metrics.results import coco_results
from tests.data.writers import BOX, coco_file, coco_record, images_by_split, objects, picture, read_cleanly, write


@pytest.mark.parametrize(
    ("file", "images", "recorded"),
    [
        ("annotations/instances_{}2017.json", "{}2017", "1.jpg"),
        ("annotations/instances_{}2017.json", "images/{}2017", "1.jpg"),
        ("{}/_annotations.coco.json", "{}", "1.jpg"),
        ("{}/labels.json", "{}/data", "1.jpg"),
        ("{}.json", "images/{}", "C:\\Users\\me\\{}\\1.jpg"),
        ("{}/result.json", "{}/images", "images/1.jpg"),
    ],
)
def test_layouts(tmp_path, file, images, recorded):
    for split in ("train", "val"):
        picture(tmp_path / images.format(split) / "1.jpg")
        coco_file(tmp_path / file.format(split), [recorded.format(split)])
    write(tmp_path / "annotations/captions_val2017.json", '{"images": [{"file_name": "1.jpg"}], "annotations": []}')
    write(tmp_path / "results.json", '[{"image_id": 1, "category_id": 1}]')
    expected = {split: [images.format(split) + "/1.jpg"] for split in ("train", "val")}
    assert images_by_split(read_cleanly(tmp_path), tmp_path) == expected
    assert images_by_split(read_cleanly(tmp_path / file.format("val")), tmp_path) == {"val": expected["val"]}


def test_a_missing_image_is_not_replaced_by_its_namesake_in_another_split(tmp_path):
    for name in ("train/1.jpg", "train/2.jpg", "val/1.jpg"):
        picture(tmp_path / name)
    coco_file(tmp_path / "annotations/val.json", ["1.jpg", "2.jpg"])
    dataset = load_dataset(tmp_path)
    assert images_by_split(dataset, tmp_path) == {"val": ["val/1.jpg"]}
    assert "2.jpg was not found" in dataset.problems[0].message


@pytest.mark.parametrize("ids", [(0, 1), (7, 90), ("3", "12"), ("a", "b")], ids=str)
def test_any_ids_score_perfectly_and_come_back_in_the_results(tmp_path, ids):
    names = dict(zip(ids, ("a.jpg", "b.jpg"), strict=True))
    for name in names.values():
        picture(tmp_path / name)
    categories = [{"id": id_, "name": name} for id_, name in zip(ids, ("dog", "cat"), strict=True)]
    records = [coco_record(id_, id_, id=number, iscrowd=None) for number, id_ in enumerate(ids)]
    dataset = read_cleanly(coco_file(tmp_path / "val.json", names, records, categories))
    assert objects(dataset) == {"a": [("dog", BOX)], "b": [("cat", BOX)]}

    samples = dataset.split("val")
    perfect = [{"boxes": sample.boxes, "labels": sample.labels, "scores": [0.5]} for sample in samples]
    scores = score_detections(samples, perfect, dataset.class_names)
    assert (scores.ap, scores.voc07) == (1, 1)
    expected = [{"image_id": id_, "category_id": id_, "bbox": [10, 5, 40, 20], "score": 0.5} for id_ in ids]
    assert coco_results(samples, perfect, dataset.class_names) == expected


def test_classes_go_by_name_across_files(tmp_path):
    for split, names in (("train", ("cat", "dog")), ("val", ("dog", "cat"))):
        picture(tmp_path / split / "a.jpg")
        categories = [{"id": id_, "name": name} for id_, name in enumerate(names, 1)]
        coco_file(tmp_path / split / "labels.json", ["a.jpg"], [coco_record("1", 1.0)], categories)
    dataset = read_cleanly(tmp_path)
    assert dataset.class_names == ["cat", "dog"]
    assert objects(dataset, "val") == {"a": [("dog", BOX)]}
    assert dataset.splits["val"][0].category_ids == {"dog": 1, "cat": 2}


@pytest.mark.parametrize("parent", ["pets", "cat"])
def test_an_unused_parent_category_is_no_class(tmp_path, parent):
    picture(tmp_path / "a.jpg")
    children = [{"id": id_, "name": name, "supercategory": parent} for id_, name in enumerate(("cat", "unseen"), 1)]
    coco_file(tmp_path / "x.json", ["a.jpg"], None, [{"id": 0, "name": parent, "supercategory": "none"}, *children])
    dataset = read_cleanly(tmp_path)
    assert dataset.class_names == ["cat", "unseen"]
    assert dataset.split("all")[0].category_ids["cat"] == 1


def test_crowds_areas_polygons_and_background_images(tmp_path):
    picture(tmp_path / "a.jpg"), picture(tmp_path / "b.jpg")
    records = [
        coco_record(iscrowd=1, area=123),
        coco_record(bbox=[], segmentation=[[10, 5, 50, 9, 30, 25]], iscrowd="0"),
    ]
    dataset = read_cleanly(coco_file(tmp_path / "val.json", ["a.jpg", "b.jpg"], records))
    assert objects(dataset) == {"a": [("cat", BOX)] * 2, "b": []}
    first = dataset.split("val")[0]
    assert (first.crowd.tolist(), first.areas.tolist()) == ([True, False], [123, 800])
    assert dataset.to_dict()["splits"] == {"val": {"images": 2, "boxes": 1}}


def test_an_empty_box_is_named_with_its_image(tmp_path):
    picture(tmp_path / "a.jpg")
    dataset = load_dataset(coco_file(tmp_path / "x.json", ["a.jpg"], [coco_record(bbox=[9, 9, 0, 4])]))
    assert objects(dataset) == {"a": []}
    assert "in a.jpg has no area" in dataset.problems[0].message


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (coco_record(category_id=5), "category_id 5"),
        (coco_record(bbox=[1, 2]), "not four numbers"),
        ({"image_id": 1}, "no 'category_id'"),
    ],
)
def test_a_malformed_record_is_an_error(tmp_path, record, cause):
    picture(tmp_path / "a.jpg")
    with pytest.raises(UserError, match=rf"x\.json.*{cause}"):
        load_dataset(coco_file(tmp_path / "x.json", ["a.jpg"], [record]))


def test_a_truncated_file_is_an_error_for_its_split_alone(tmp_path):
    picture(tmp_path / "a.jpg")
    whole = coco_file(tmp_path / "val.json", ["a.jpg"])
    cut = write(tmp_path / "train.json", whole.read_bytes()[:-30])
    assert [problem.file for problem in check(tmp_path).errors] == [str(cut)]
    with pytest.raises(UserError, match=r"train\.json:\d+: .*truncated"):
        load_dataset(tmp_path)
    assert list(load_split(tmp_path).splits) == ["val"]


def test_rival_files_keep_their_own_names(tmp_path):
    for name in ("train2014", "train2017", "val2017"):
        picture(tmp_path / name / "a.jpg")
        coco_file(tmp_path / f"annotations/instances_{name}.json", ["a.jpg"])
    dataset = read_cleanly(tmp_path)
    assert images_by_split(dataset, tmp_path) == {
        "val": ["val2017/a.jpg"],
        "train2014": ["train2014/a.jpg"],
        "train2017": ["train2017/a.jpg"],
    }
    assert dataset.split("val2017") == dataset.splits["val"]


@pytest.mark.parametrize("name", [None, "", " "])
def test_a_category_without_a_name_is_an_error(tmp_path, name):
    picture(tmp_path / "a.jpg")
    with pytest.raises(UserError, match="category 1 has no name"):
        load_dataset(coco_file(tmp_path / "x.json", ["a.jpg"], None, [{"id": 1, "name": name}]))


def test_invisible_characters_make_no_new_class(tmp_path):
    picture(tmp_path / "a.jpg")
    categories = [{"id": id_, "name": name} for id_, name in enumerate(["cat\0", "\x1b[32mcat\x1b[0m", "cat\xa0"])]
    assert read_cleanly(coco_file(tmp_path / "x.json", ["a.jpg"], None, categories)).class_names == ["cat"]


@pytest.mark.parametrize("text", ["", '// exported\n{"categories": []}'])
def test_a_failed_export_is_not_passed_over(tmp_path, text):
    picture(tmp_path / "a.jpg")
    coco_file(tmp_path / "train.json", ["a.jpg"])
    write(tmp_path / "val.json", text)
    with pytest.raises(UserError, match=r"val\.json:1: is not valid JSON"):
        load_dataset(tmp_path)


def test_an_image_that_could_be_either_of_two_is_named_and_not_guessed(tmp_path):
    for name in ("x/a.jpg", "y/a.jpg", "x/b.jpg", "y/b.jpg"):
        picture(tmp_path / name)
    dataset = check(coco_file(tmp_path / "val.json", ["a.jpg", "y/b.jpg"]))
    assert images_by_split(dataset, tmp_path) == {"val": ["y/b.jpg"]}
    assert "a.jpg could be" in dataset.errors[0].message
