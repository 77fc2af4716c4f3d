import pytest

from ssd_detector.data import load_dataset, load_split
from tests.data.writers import (
    BOX,
    images_by_split,
    objects,
    picture,
    read_cleanly,
    voc_file,
    voc_object,
    voc_pair,
    voc_size,
    write,
)

CAT = [("cat", BOX)]


@pytest.mark.parametrize(
    ("xml", "expected"),
    [
        (voc_object(), CAT),
        ("", []),
        (voc_object(corners=(11, 6, 45.7, " 25 ")), [("cat", [10, 5, 45.7, 25])]),
        (voc_object(corners=(0, 0, 101, 50)), [("cat", [0, 0, 100, 50])]),
        (voc_object(" cat\n"), CAT),
        (voc_size(0, 0) + voc_object(), CAT),
        (voc_size("", "") + voc_object(), CAT),
        ("<filename>before_renaming.png</filename>" + voc_object(), CAT),
        (voc_object(extra=voc_object("head", (1, 1, 5, 5)).replace("object>", "part>")), CAT),
        (
            "<object><bndbox><ymax>25</ymax><xmax>50</xmax><ymin>6</ymin><xmin>11</xmin></bndbox>"
            "<name>cat</name></object>" + voc_size(100, 50),
            CAT,
        ),
    ],
    ids=["clean", "none", "decimal", "zero", "spaces", "size 0", "no size", "stale name", "part", "any order"],
)
def test_annotations_are_read_as_meant(tmp_path, xml, expected):
    voc_pair(tmp_path, "a", xml)
    assert objects(read_cleanly(tmp_path)) == {"a": expected}


def test_difficult_objects_are_flagged_and_counted(tmp_path):
    flags = ["<difficult>1</difficult>", "<difficult>0</difficult>", "", "<difficult/>", "<difficult>True</difficult>"]
    voc_pair(tmp_path, "a", *(voc_object(corners=(x, 6, 50, 25), extra=flag) for x, flag in enumerate(flags)))
    dataset = read_cleanly(tmp_path)
    assert dataset.split("all")[0].difficult.tolist() == [True, False, False, False, True]
    assert dataset.to_dict()["splits"] == {"train": {"images": 1, "boxes": 5}}


@pytest.mark.parametrize(
    ("corners", "fault"),
    [
        ((9, 9, 9, 9), "no area"),
        ((200, 6, 300, 25), "no area"),
        (("nan",) * 4, "not finite"),
    ],
)
def test_an_unusable_box_is_named_and_left_out(tmp_path, corners, fault):
    file = voc_pair(tmp_path, "a", voc_object(corners=corners), voc_object())
    dataset = load_dataset(tmp_path)
    assert objects(dataset) == {"a": CAT}
    assert [(problem.file, fault in problem.message) for problem in dataset.problems] == [(str(file), True)]


@pytest.mark.parametrize(
    "text", ["<annotation><object><name>c", "", f"<annotation>{voc_object(corners=(1, 'x', 3, 4))}</annotation>"]
)
def test_a_broken_annotation_is_named_and_its_image_is_not_taken_for_background(tmp_path, text):
    voc_pair(tmp_path, "good", voc_object())
    broken = write(voc_pair(tmp_path, "bad"), text)
    dataset = load_dataset(tmp_path)
    assert (objects(dataset), [problem.file for problem in dataset.problems]) == ({"good": CAT}, [str(broken)])


def test_unpaired_files_are_named(tmp_path):
    voc_pair(tmp_path, "good", voc_object())
    lonely = voc_file(tmp_path / "a.xml", "<filename>good.jpg</filename>"), voc_file(tmp_path / "b.xml")
    unlabelled = picture(tmp_path / "c.jpg")
    dataset = load_dataset(tmp_path)
    assert objects(dataset) == {"good": CAT}
    assert {problem.file for problem in dataset.problems} == {*map(str, lonely), str(unlabelled)}


def test_filename_settles_what_the_files_own_name_cannot(tmp_path):
    for name in ("photo.jpg", "twin.jpg", "twin.png"):
        picture(tmp_path / name)
    voc_file(tmp_path / "labels_1.xml", "<filename>C:\\data\\photo.jpg</filename>")
    voc_file(tmp_path / "twin.xml", "<filename>twin.png</filename>")
    assert {sample.image.name for sample in read_cleanly(tmp_path).split("all")} == {"photo.jpg", "twin.png"}


@pytest.mark.parametrize(
    ("xml", "images", "given"),
    [("Annotations", "JPEGImages", ""), ("xml", "photos", ""), ("Annotations", "JPEGImages", "Annotations")],
)
def test_two_folders(tmp_path, xml, images, given):
    voc_file(tmp_path / xml / "a.xml", voc_object())
    image = picture(tmp_path / images / "a.JPG")
    picture(tmp_path / "SegmentationClass" / "a.png")
    write(tmp_path / xml / "._a.xml", b"\0\5\26\7")
    assert [sample.image for sample in read_cleanly(tmp_path / given).split("all")] == [image]


def test_folders_name_the_splits_and_namesakes_stay_apart(tmp_path):
    voc_pair(tmp_path / "Train", "1", voc_object("cat"))
    voc_pair(tmp_path / "valid", "1", voc_object("dog"))
    dataset = read_cleanly(tmp_path)
    assert images_by_split(dataset, tmp_path) == {"train": ["Train/1.jpg"], "val": ["valid/1.jpg"]}
    assert objects(dataset, "valid") == {"1": [("dog", BOX)]}


def write_year(root, lists):
    for stem in {stem for stems in lists.values() for stem in stems}:
        picture(root / "JPEGImages" / f"{stem}.jpg")
        voc_file(root / "Annotations" / f"{stem}.xml", voc_object())
    for name, stems in lists.items():
        write(root / "ImageSets/Main" / f"{name}.txt", "\n".join(stems))
    write(root / "ImageSets/Main/cat_train.txt", "a  1\nb -1\n")
    write(root / "ImageSets/Segmentation/train.txt", "z\n")


def test_a_devkit_joins_its_years(tmp_path):
    write_year(tmp_path / "VOCdevkit/VOC2007", {"train": "a", "val": "b", "trainval": "ab", "test": "c"})
    write_year(tmp_path / "VOCdevkit/VOC2012", {"train": "d", "val": "e", "trainval": "de"})
    hidden_test = write(tmp_path / "VOCdevkit/VOC2012/ImageSets/Main/test.txt", "x\ny\n")
    dataset = load_dataset(tmp_path)
    stems = {name: "".join(sorted(objects(dataset, name))) for name in dataset.splits}
    assert stems == {
        **{"train": "ad", "val": "be", "trainval": "abde", "test": "c"},
        **{"2007_train": "a", "2007_val": "b", "2007_trainval": "ab", "2007_test": "c"},
        **{"2012_train": "d", "2012_val": "e", "2012_trainval": "de"},
    }
    assert list(objects(dataset, "2007_train + 2007_trainval+test")) == ["a", "b", "c"]
    assert [problem.file for problem in dataset.problems] == [str(hidden_test)]


@pytest.mark.parametrize(
    ("lists", "sizes"),
    [
        ({"trainval": "ab", "test": "c"}, {"train": 1, "val": 1, "trainval": 2, "test": 1}),
        ({"trainval": "abc", "val": "c"}, {"train": 2, "val": 1, "trainval": 3}),
        ({"default": "ab"}, {"train": 1, "val": 1}),
    ],
)
def test_train_and_val_are_derived_where_lists_lack_them(tmp_path, lists, sizes):
    write_year(tmp_path, lists)
    dataset = read_cleanly(tmp_path)
    assert {name: len(own) for name, own in dataset.splits.items()} == sizes
    assert not set(dataset.splits["train"]) & set(dataset.splits["val"])


def test_a_declared_encoding_is_honoured(tmp_path):
    text = f'<?xml version="1.0" encoding="ISO-8859-1"?><annotation>{voc_object("café")}</annotation>'
    write(voc_pair(tmp_path, "a"), text.encode("latin-1"))
    assert read_cleanly(tmp_path).class_names == ["café"]


def test_one_split_has_the_labels_of_the_whole_data_set_and_its_own_problems(tmp_path):
    voc_pair(tmp_path / "train", "a", voc_object("cat"), voc_object(corners=(1, 1, 1, 1)))
    voc_pair(tmp_path / "val", "b", voc_object("dog"))
    dataset = load_split(tmp_path)
    assert (dataset.class_names, dataset.splits["val"][0].labels.tolist(), dataset.problems) == (
        ["cat", "dog"],
        [2],
        [],
    )


def test_frames_with_the_same_names_go_with_their_own_video(tmp_path):
    for video in ("v1", "v2"):
        for frame in "01":
            picture(tmp_path / "images" / video / f"{frame}.jpg")
            voc_file(tmp_path / "annotations" / video / f"{frame}.xml", voc_object(video))
    dataset = read_cleanly(tmp_path)
    pairs = [(sample.image.parent.name, dataset.class_names[sample.labels[0] - 1]) for sample in dataset.split("all")]
    assert sorted(pairs) == [("v1", "v1")] * 2 + [("v2", "v2")] * 2
