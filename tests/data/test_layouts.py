"""Folders that invite a wrong guess. Each is read as meant, or stops with a message that says what to do."""

import json
import os

import pytest

from ssd_detector.data import check
from tests.data.writers import BOX, YOLO_ROW, coco_record, picture, voc_object, voc_size, write

CAT, DOG = [("cat", BOX)], [("dog", BOX)]
DOG_ROW = "1" + YOLO_ROW[1:]
PICTURE = None  # stands for a picture of noise


def xml(*elements):
    return f"<annotation>{''.join(elements or [voc_object()])}</annotation>"


def coco(*names, **fields):
    images = [{"id": id_, "file_name": name, "width": 100, "height": 50} for id_, name in enumerate(names)]
    records = [coco_record(id_, **fields) for id_ in range(len(names))]
    return json.dumps({"images": images, "annotations": records, "categories": [{"id": 1, "name": "cat"}]})


def voc(*stems, text=None):
    return {name: own for stem in stems for name, own in ((f"{stem}.jpg", PICTURE), (f"{stem}.xml", text or xml()))}


def devkit(*stems):
    return {f"JPEGImages/{stem}.jpg": PICTURE for stem in stems} | {f"Annotations/{stem}.xml": xml() for stem in stems}


def yolo(rows=YOLO_ROW, settings="train: images/train\nval: images/val"):
    labels = {"labels/train/t.txt": rows, "labels/val/v.txt": rows, "data.yaml": f"{settings}\nnames: [cat, dog]"}
    return {"images/train/t.jpg": PICTURE, "images/val/v.jpg": PICTURE} | labels


def cats(*names):
    return dict.fromkeys(names, CAT)


def link(target):
    return lambda path: path.symlink_to(target)


def build(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is PICTURE:
            picture(root / name)
        elif callable(content):
            content(root / name)
        else:
            write(root / name, content)
    return root


def contents(dataset, split, root):
    return {
        os.path.relpath(sample.image, root): sorted(
            (dataset.class_names[label - 1], box)
            for label, box in zip(sample.labels, sample.boxes.round().tolist(), strict=True)
        )
        for sample in dataset.split(split)
    }


YOLO = {"train": cats("images/train/t.jpg"), "val": cats("images/val/v.jpg")}
DARKNET = {"classes.txt": "cat\ndog\n", "images/a.jpg": PICTURE, "labels/a.txt": YOLO_ROW}
KEYPOINTS = "0 0.3 0.3 0.4 0.4 0.2 0.2 0.4 0.2 0.3 0.3 0.25 0.4\n"
ROTATION = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"

READ = {
    "masks with the photographs' suffix": (
        {
            "rgb/a.png": PICTURE,
            "masks/a.png": PICTURE,
            "annotations/a.png": PICTURE,
            "annotations/x.json": coco("a.png"),
        },
        {"all": cats("rgb/a.png")},
    ),
    "masks beside the XML files": (
        devkit("a") | {"Annotations/a.png": PICTURE, "SegmentationClass/a.png": PICTURE},
        {"all": cats("JPEGImages/a.jpg")},
    ),
    "a mask beside its photograph": (
        voc("a", text=xml("<filename>a.jpg</filename>", voc_object())) | {"a.png": PICTURE},
        {"all": cats("a.jpg")},
    ),
    "a mask whose photograph is missing": (
        {"a.jpg": PICTURE, "a.png": PICTURE, "b.png": PICTURE, "x.json": coco("a.jpg", "b.jpg")},
        {"all": cats("a.jpg")},
    ),
    "the same in VOC": (
        voc("a", text=xml("<filename>a.jpg</filename>", voc_object()))
        | {"a.png": PICTURE, "b.png": PICTURE, "b.xml": xml("<filename>b.jpg</filename>", voc_object())},
        {"all": cats("a.jpg")},
    ),
    "a preview whose photograph is missing": (
        devkit("a") | {"Annotations/b.xml": xml(), "Visualization/a.jpg": PICTURE, "Visualization/b.jpg": PICTURE},
        {"all": cats("JPEGImages/a.jpg")},
    ),
    "masks and thumbnails among YOLO's pictures": (
        yolo() | dict.fromkeys(["images/train/t_mask.png", "images/train/masks/x.png", "images/val/small/v.jpg"]),
        YOLO,
    ),
    "a class called masks, in PNG files": (
        {"images/masks/a.png": PICTURE, "images/hats/b.png": PICTURE, "xml/a.xml": xml(), "xml/b.xml": xml()},
        {"all": cats("images/masks/a.png", "images/hats/b.png")},
    ),
    "converted pictures": ({"images/a.png": PICTURE, "x.json": coco("a.jpg")}, {"all": cats("images/a.png")}),
    "splits within class folders": (
        voc("car/train/a", "car/val/b", "train/train/c", "train/val/d"),
        {"train": cats("car/train/a.jpg", "train/train/c.jpg"), "val": cats("car/val/b.jpg", "train/val/d.jpg")},
    ),
    "splits within a folder named for one": (
        voc("training_data/TrainSet/a", "training_data/validation_set/b", "training_data/testdata/c"),
        {"val": cats("training_data/validation_set/b.jpg"), "test": cats("training_data/testdata/c.jpg")},
    ),
    "an unknown name beside train": (voc("train/a", "holdout/b"), {"train": cats("train/a.jpg")}),
    "splits that only the pictures show": (
        {"images/train/a.jpg": PICTURE, "images/val/b.jpg": PICTURE, "labels/a.txt": YOLO_ROW, "labels/b.txt": YOLO_ROW}
        | {"classes.txt": "cat"},
        {"train": cats("images/train/a.jpg"), "val": cats("images/val/b.jpg")},
    ),
    "splits that are links": (
        voc("batch1/a", "batch2/b") | {"train": link("batch1"), "val": link("batch2")},
        {"train": cats("train/a.jpg"), "val": cats("val/b.jpg")},
    ),
    "pictures behind a link": (
        {"store/t.jpg": PICTURE, "images/train": link("../store")}
        | {k: v for k, v in yolo().items() if "t.jpg" not in k},
        YOLO,
    ),
    "lists beside the folders": (
        devkit("a", "b")
        | {"train.txt": "JPEGImages/a.jpg Annotations/a.xml", "val_list.txt": "b", "test.txt": "to do"},
        {"train": cats("JPEGImages/a.jpg"), "val": cats("JPEGImages/b.jpg")},
    ),
    "lists for each class, with spaces in names": (
        devkit("a 1", "b 2") | {"ImageSets/Main/cat_train.txt": "a 1 -1", "ImageSets/Main/cat_val.txt": "b 2  1"},
        {"train": cats("JPEGImages/a 1.jpg"), "val": cats("JPEGImages/b 2.jpg")},
    ),
    "a listed frame that its video lacks": (
        devkit("day/1", "day/2", "night/1") | {"ImageSets/val.txt": "night\\1\nnight\\2"},
        {"val": cats("JPEGImages/night/1.jpg")},
    ),
    "a stated folder that lacks the picture": (
        {"day/2.jpg": PICTURE, "night/1.jpg": PICTURE, "val.json": coco("night/1.jpg", "night/2.jpg")},
        {"val": cats("night/1.jpg")},
    ),
    "a validation file that takes its pictures from train": (
        {"train/a.jpg": PICTURE, "train/b.jpg": PICTURE, "train.json": coco("a.jpg"), "val.json": coco("b.jpg")},
        {"train": cats("train/a.jpg"), "val": cats("train/b.jpg")},
    ),
    "a validation file whose pictures are missing": (
        {"train/1.jpg": PICTURE, "train.json": coco("1.jpg"), "val.json": coco("1.jpg", bbox=[1, 1, 9, 9])},
        {"all": cats("train/1.jpg")},
    ),
    "old annotations": (
        devkit("a") | {"Annotations_old/a.xml": xml(voc_object("dog"))},
        {"all": cats("JPEGImages/a.jpg")},
    ),
    "a model's predictions": (
        yolo()
        | {"images/val/e.jpg": PICTURE, "runs/detect/labels/e.txt": YOLO_ROW, "runs/detect/labels/v.txt": DOG_ROW},
        {"val": cats("images/val/v.jpg") | {"images/val/e.jpg": []}},
    ),
    "captions beside the pictures": (
        yolo() | {"images/val/v.txt": "a cat", "images/val/e.jpg": PICTURE, "images/val/e.txt": "sand"},
        {"val": cats("images/val/v.jpg") | {"images/val/e.jpg": []}},
    ),
    "a picture that only LabelMe labels": (
        yolo() | {"images/val/x.jpg": PICTURE, "images/val/x.json": '{"shapes": [{"points": []}]}'},
        YOLO,
    ),
    "an unlabelled test folder": (
        yolo(settings="train: images/train\nval: images/val\ntest: images/test") | {"images/test/x.jpg": PICTURE},
        {"all": cats("images/train/t.jpg", "images/val/v.jpg")},
    ),
    "a second format for the same pictures": (yolo() | {"images/train/t.xml": xml(voc_object("dog"))}, YOLO),
    "stray XML that data.yaml does not cover": (yolo() | voc("first_try/x"), YOLO),
    "a description in its own folder": (
        {name.replace("data.yaml", "cfg/pets.yaml"): own for name, own in yolo().items()},
        YOLO,
    ),
    "Label Studio's YOLO": (DARKNET | {"notes.json": '{"categories": [{"id": 0}]}'}, {"all": cats("images/a.jpg")}),
    "Label Studio's COCO": (
        {"images/a.jpg": PICTURE, "result.json": coco("../../label-studio/data/media/upload/1/a.jpg")},
        {"all": cats("images/a.jpg")},
    ),
    "LabelMe's COCO": (
        {"JPEGImages/a.jpg": PICTURE, "Visualization/a.jpg": PICTURE, "annotations.json": coco("JPEGImages\\a.jpg")},
        {"all": cats("JPEGImages/a.jpg")},
    ),
    "CVAT's COCO": (
        {"images/default/a.jpg": PICTURE, "annotations/instances_default.json": coco("a.jpg")},
        {"all": cats("images/default/a.jpg")},
    ),
    "FiftyOne's VOC": ({"data/a.jpg": PICTURE, "labels/a.xml": xml()}, {"all": cats("data/a.jpg")}),
    "FiftyOne's Darknet": (
        {"data/a.jpg": PICTURE, "data/a.txt": YOLO_ROW, "obj.names": "cat", "images.txt": "data/a.jpg"},
        {"all": cats("data/a.jpg")},
    ),
    "a list of names for each split": (
        {"train/a.jpg": PICTURE, "train/a.txt": YOLO_ROW, "train/_darknet.labels": "cat\ndog"}
        | {"valid/b.jpg": PICTURE, "valid/b.txt": YOLO_ROW, "valid/_darknet.labels": "dog\ncat"},
        {"train": cats("train/a.jpg"), "val": {"valid/b.jpg": DOG}},
    ),
    "a blank name that the labels count": (
        {"obj.names": "dog\n\ncat", "a.jpg": PICTURE, "a.txt": "2" + YOLO_ROW[1:]},
        {"all": cats("a.jpg")},
    ),
    "label files that keep the picture's suffix": (
        {name.replace(".txt", ".jpg.txt"): own for name, own in yolo().items()},
        YOLO,
    ),
    "commas between numbers": (yolo(YOLO_ROW.replace(" ", ", ")), YOLO),
    "a track column": (yolo(YOLO_ROW.replace("\n", " 17\n")), YOLO),
    "keypoints with visibility": (yolo("0 0.3 0.3 0.4 0.4 0.2 0.2 2 0 0 0"), YOLO),
    "an oriented box": (yolo("0 0.1 0.3 0.3 0.1 0.5 0.3 0.3 0.5"), YOLO),
    "decimal commas in XML": (voc("a", text=xml(voc_object(corners=("11,0", 6, "50,0", 25)))), {"all": cats("a.jpg")}),
    "an inverted box": (voc("a", text=xml(voc_object(corners=(50, 25, 11, 6)))), {"all": cats("a.jpg")}),
    "a repeated object": (voc("a", text=xml(voc_object() * 2)), {"all": cats("a.jpg")}),
    "a rotated rectangle in XML": (
        voc("a", text=xml(voc_object(corners=(21, 6, 40, 45), extra=ROTATION))),
        {"all": {"a.jpg": [("cat", [10, 15, 50, 35])]}},
    ),
    "corners that say so": ({"a.jpg": PICTURE, "x.json": coco("a.jpg", bbox=BOX, bbox_mode=0)}, {"all": cats("a.jpg")}),
    "a polygon with an empty bbox": (
        {"a.jpg": PICTURE, "x.json": coco("a.jpg", bbox=[0, 0, 0, 0], segmentation=[[10, 5, 50, 9, 30, 25]])},
        {"all": cats("a.jpg")},
    ),
    "UTF-16 where the format declares it": (
        {"a.jpg": PICTURE, "x.json": coco("a.jpg").encode("utf-16")},
        {"all": cats("a.jpg")},
    ),
    "Shift JIS XML": (
        voc("a", text=('<?xml version="1.0" encoding="Shift_JIS"?>' + xml(voc_object("猫"))).encode("shift_jis")),
        {"all": {"a.jpg": [("猫", BOX)]}},
    ),
    "a name that is not UTF-8": (voc("caf\udce9"), {"all": cats("caf\udce9.jpg")}),
    "pipes": (yolo() | dict.fromkeys(["images/val/p.jpg", "x.json", "x.xml", "x.yaml", "x.txt"], os.mkfifo), YOLO),
}

STOP = {
    "two pictures for one XML file": (voc("a") | {"a.png": PICTURE}, "could be"),
    "two XML files for one picture": (devkit("a") | {"JPEGImages/a.xml": xml(voc_object("dog"))}, "otherwise than"),
    "two records for one picture": (
        {"a.jpg": PICTURE, "x.json": coco("a.jpg", "a.jpg").replace("[10, 5,", "[20, 5,", 1)},
        "an earlier record",
    ),
    "only masks": ({"masks/a.png": PICTURE, "x.json": coco("a.jpg")}, "no usable images"),
    "only a neighbour's pictures": (
        {"1.txt": YOLO_ROW, "../cars/1.jpg": PICTURE, "../cars/1.txt": DOG_ROW},
        "no usable",
    ),
    "a listed name in two folders": (devkit("x/a", "y/a") | {"ImageSets/val.txt": "a"}, "add its folder"),
    "a renamed picture": (
        yolo() | {"images/val/IMG 7.jpg": PICTURE, "labels/val/4f2a-img_007.txt": YOLO_ROW},
        "make their paths agree",
    ),
    "a label in the wrong split": (
        yolo() | {"images/val/x.jpg": PICTURE, "labels/train/x.txt": YOLO_ROW},
        "make their paths agree",
    ),
    "a label folder with another name": (
        {name.replace("labels/val", "labels/eval"): own for name, own in yolo().items()},
        "make their paths agree",
    ),
    "a label file that is a dead link": (
        yolo() | {"images/val/x.jpg": PICTURE, "labels/val/x.txt": link("gone")},
        "leads nowhere",
    ),
    "one split in pixels": (
        {"train/a.jpg": PICTURE, "train/a.txt": YOLO_ROW, "val/b.jpg": PICTURE, "val/b.txt": "0 30 15 40 20"},
        "fractions",
    ),
    "a label file that is a pipe": (yolo() | {"labels/train/t.txt": os.mkfifo}, "not a regular file"),
    "a folder that only ends like another": (yolo(settings="train: images/train\nval: night/images/val"), "not found"),
    "Roboflow's val folder in the parent alone": (
        {"train/images/a.jpg": PICTURE, "train/labels/a.txt": YOLO_ROW, "../valid/images/x.jpg": PICTURE}
        | {"data.yaml": "train: ../train/images\nval: ../valid/images\nnames: [cat]"},
        "not found",
    ),
    "no labels to validate on": ({k: v for k, v in yolo().items() if "v.txt" not in k}, "no picture of val"),
    "a key given twice": (yolo(settings="train: images/train\ntrain: images/val"), "two values"),
    "a broken description": (DARKNET | {"pets.yaml": "train: images\nnames: [cat"}, "not valid YAML"),
    "a description of a part": (DARKNET | {f"old/{name}": own for name, own in yolo().items()}, "name one data set"),
    "labelImg's list against data.yaml": (yolo() | {"labels/val/classes.txt": "dog\ncat"}, "orders the classes"),
    "two lists of names": (DARKNET | {"coco.names": "person"}, "disagrees with"),
    "a blank name that may count": (
        {"obj.names": "a\n\nb\nc", "a.jpg": PICTURE, "a.txt": "2" + YOLO_ROW[1:]},
        "blank line",
    ),
    "fractions in XML": (voc("a", text=xml(voc_object(corners=(0.1, 0.1, 0.5, 0.5)))), "fractions"),
    "corners where sizes belong": (
        {"a.jpg": PICTURE, "x.json": coco("a.jpg", bbox=BOX, area=800)},
        "[x1, y1, x2, y2]",
    ),
    "boxes for a larger picture": (
        voc(*"abcde", text=xml(voc_object(corners=(90, 40, 300, 200)))),
        "well outside",
    ),
    "deep JSON": ({"a.jpg": PICTURE, "x.json": '{"images": {"file_name": ' + "[" * 100_000}, "not valid JSON"),
}

SETTLED = {
    "a score and a track": (yolo(YOLO_ROW.replace("\n", " 0.9 1\n")), {"long_rows": "boxes"}, YOLO),
    "keypoints": (yolo(KEYPOINTS), {"long_rows": "boxes"}, YOLO),
    "a polygon with a score": (yolo("0 0.1 0.2 0.3 0.1 0.5 0.5 0.9"), {"long_rows": "polygons"}, YOLO),
    "a halved picture": (
        voc("a", text=xml(voc_size(200, 100), voc_object(corners=(21, 11, 100, 50)))),
        {"wrong_size": "rescale"},
        {"all": cats("a.jpg")},
    ),
    "a wrong record": (
        voc("a", text=xml(voc_size(50, 100), voc_object())),
        {"wrong_size": "ignore"},
        {"all": cats("a.jpg")},
    ),
    "a picture that only XML labels": (
        yolo() | voc("images/val/x"),
        {"data_format": "voc"},
        {"all": cats("images/val/x.jpg")},
    ),
    "a stray XML file": (DARKNET | voc("first_try/b"), {"data_format": "yolo"}, {"all": cats("images/a.jpg")}),
}


def assert_read(root, expected, **options):
    dataset = check(root, **options)
    assert dataset.errors == []
    assert {split: contents(dataset, split, root) for split in expected} == expected


@pytest.mark.parametrize("name", READ)
def test_is_read_as_meant(tmp_path, name):
    files, expected = READ[name]
    assert_read(build(tmp_path / "set", files), expected)


@pytest.mark.parametrize("name", STOP)
def test_stops_and_says_why(tmp_path, name):
    files, cause = STOP[name]
    assert cause in check(build(tmp_path / "set", files)).errors[0].message


@pytest.mark.parametrize("name", SETTLED)
def test_the_error_names_the_option_that_settles_it(tmp_path, name):
    files, options, expected = SETTLED[name]
    root = build(tmp_path / "set", files)
    ((option, value),) = options.items()
    assert f"--{option.replace('_', '-')} {value}" in check(root).errors[0].message
    assert_read(root, expected, **options)


def test_a_class_folder_called_train_is_no_split(tmp_path):
    build(tmp_path, voc("car/a", "car/b") | voc("train/c", text=xml(voc_object("train"))))
    dataset = check(tmp_path)
    assert (list(dataset.splits), len(dataset.split("train+val")), dataset.problems) == (["train", "val"], 3, [])


def test_a_folder_called_test_is_one_whole_split(tmp_path):
    root = build(tmp_path / "test", voc(*"abcde"))
    assert {name: len(own) for name, own in check(root).splits.items()} == {"test": 5}


def test_folders_that_all_link_to_each_other_are_read_once(tmp_path):
    links = {f"{first}/to_{second}": link(f"../{second}") for first in range(12) for second in range(12)}
    build(tmp_path / "set", voc(*(f"{folder}/a" for folder in range(12))) | links | {"up": link("..")} | voc("../x"))
    assert_read(tmp_path / "set", {"all": cats(*(f"{folder}/a.jpg" for folder in range(12)))})
