import pytest

from ssd_detector.data import check, load_dataset
from ssd_detector.errors import UserError
from tests.data.writers import BOX, YOLO_ROW, images_by_split, objects, picture, read_cleanly, write, yolo_pair


def one_image(root, rows, settings="names: [cat, dog]"):
    write(root / "data.yaml", f"train: images\n{settings}\n")
    return yolo_pair(root, "{}", "a", rows)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (YOLO_ROW, [("cat", BOX)]),
        ("", []),
        ("1.0\t3e-1  .3 0.4 0.4 ", [("dog", BOX)]),
        ("0 0.5 0.5 1.0004 1.0004", [("cat", [0, 0, 100, 50])]),
        (YOLO_ROW + "1 0.1 0.2 0.3 0.1 0.5 0.5\n" + YOLO_ROW, [("cat", BOX), ("dog", BOX)]),
    ],
    ids=["clean", "empty", "spelling", "overhang", "polygon"],
)
def test_rows_are_read_as_meant(tmp_path, rows, expected):
    one_image(tmp_path, rows)
    assert objects(read_cleanly(tmp_path)) == {"a": expected}


def test_keypoints_are_not_taken_for_a_polygon(tmp_path):
    one_image(tmp_path, "0 0.3 0.3 0.4 0.4 0.9 0.9 2 0.8 0.8 2", "names: [cat]\nkpt_shape: [2, 3]")
    assert objects(read_cleanly(tmp_path)) == {"a": [("cat", BOX)]}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("2 0.3 0.3 0.4 0.4", "class index 2"),
        ("-1 0.3 0.3 0.4 0.4", "class index -1"),
        ("0 0.3 0.3 0.4", "4 numbers"),
        ("0 0.3 0.3 0.4 0.4 1.57", "may be an angle"),
        ("0 0.95 0.3 0.3 0.4 0.4", "score seems to come before"),
        ("0 0.1 0.2 0.3 0.1 0.5 0.5 0.9", "--long-rows"),
        ("0 30 15 40 20", "fractions"),
        ("cat 0.3 0.3 0.4 0.4", "expected numbers"),
    ],
)
def test_a_wrong_row_is_an_error_with_file_and_line(tmp_path, row, cause):
    file = one_image(tmp_path, f"{YOLO_ROW}\n{row}\n")
    assert [(problem.file, problem.line) for problem in check(tmp_path).errors] == [(str(file), 3)]
    with pytest.raises(UserError, match=rf"a\.txt:3: .*{cause}"):
        load_dataset(tmp_path)


def test_a_missing_label_file_is_background_and_classes_txt_is_no_label_file(tmp_path):
    one_image(tmp_path, YOLO_ROW)
    picture(tmp_path / "images/b.png")
    write(tmp_path / "labels/classes.txt", "cat\ndog\n")
    assert objects(read_cleanly(tmp_path)) == {"a": [("cat", BOX)], "b": []}


def test_labels_without_an_image_and_boxes_far_outside_are_named(tmp_path):
    label = one_image(tmp_path, "0 0.9 0.3 0.6 0.4\n0 0.5 0.5 0 0.1")
    lonely = write(tmp_path / "labels/gone.txt", YOLO_ROW)
    dataset = load_dataset(tmp_path)
    assert objects(dataset) == {"a": [("cat", [60, 5, 100, 25])]}
    assert {(p.file, p.line) for p in dataset.problems} == {(str(lonely), None), (str(label), 1), (str(label), 2)}


@pytest.mark.parametrize(
    ("pattern", "settings"),
    [
        ("{split}/{{}}", "train: ../train/images\nval: ../valid/images"),
        ("{split}/{{}}", "train: /content/drive/pets/train/images\nvalid: /content/drive/pets/valid/images/"),
        ("{split}/{{}}", "train: C:\\Users\\me\\train\\images\nval: D:\\valid\\images"),
        ("{split}/{{}}", "train: train\nval: [./valid]\ntest:"),
        ("{{}}/{split}", "path: ../datasets/pets\ntrain: images/train\nval: images/valid\ntest: null"),
        ("{{}}/{split}", "path: /home/someone/pets\ntrain: train.txt\nval: valid.txt"),
        ("{{}}/{split}", ""),
    ],
)
@pytest.mark.parametrize("given", ["", "data.yaml"])
def test_paths_are_found_beside_the_file(tmp_path, pattern, settings, given):
    root = tmp_path / "set"
    yolo_pair(tmp_path, "train/{}", "of_another_data_set")
    expected = {}
    for split, name, row in (("train", "train", YOLO_ROW), ("valid", "val", "1" + YOLO_ROW[1:])):
        yolo_pair(root, pattern.format(split=split), "a", row)
        expected[name] = [pattern.format(split=split).format("images") + "/a.jpg"]
        write(root / f"{split}.txt", f"/home/someone/pets/images/{split}/a.jpg\n")
    write(root / "data.yaml", f"{settings}\nnames: [cat, dog]")
    dataset = read_cleanly(root / given)
    assert images_by_split(dataset, root) == expected
    assert objects(dataset, "valid") == {"a": [("dog", BOX)]}


@pytest.mark.parametrize("names", ["[no, 007]", "\n  - no\n  - '007'", "\n  1: 007\n  0: no", "{'0': no, '1': 007}"])
def test_names_as_a_list_or_a_map_stay_text(tmp_path, names):
    one_image(tmp_path, YOLO_ROW, f"names: {names}")
    assert read_cleanly(tmp_path).class_names == ["no", "007"]


def test_a_missing_val_folder_is_an_error_and_a_missing_test_folder_is_not(tmp_path):
    one_image(tmp_path, YOLO_ROW, "val: ../valid/images\ntest: ../test/images\nnames: [cat]")
    assert [(p.severity, p.message) for p in check(tmp_path).problems] == [
        ("error", "val: ../valid/images was not found"),
        ("warning", "test: ../test/images was not found"),
    ]


def test_an_image_in_both_train_and_val_is_reported(tmp_path):
    one_image(tmp_path, YOLO_ROW, "val: images\nnames: [cat]")
    assert "both train and val" in load_dataset(tmp_path).problems[0].message


@pytest.mark.parametrize("with_settings", [True, False])
def test_darknet_lists(tmp_path, with_settings):
    for stem, split in (("a", "train"), ("b", "valid")):
        yolo_pair(tmp_path, "obj", stem)
        write(tmp_path / f"{split}.txt", f"data/obj/{stem}.jpg\n")
    write(tmp_path / "obj.names", "cat\ndog\n")
    if with_settings:
        write(
            tmp_path / "obj.data", "classes= 2\ntrain = data/train.txt\nvalid = data/valid.txt\nnames = data/obj.names"
        )
    dataset = read_cleanly(tmp_path)
    assert images_by_split(dataset, tmp_path) == {"train": ["obj/a.jpg"], "val": ["obj/b.jpg"]}
    assert objects(dataset) == {"a": [("cat", BOX)], "b": [("cat", BOX)]}


@pytest.mark.parametrize("pattern", ["", "{}"])
def test_a_bare_folder_takes_its_names_from_classes_txt_or_the_indices(tmp_path, pattern):
    label = yolo_pair(tmp_path, pattern, "a", "10" + YOLO_ROW[1:] + "2" + YOLO_ROW[1:])
    assert read_cleanly(tmp_path).class_names == ["2", "10"]
    write(label.with_name("classes.txt"), "\n".join("abcdefghijk"))
    assert objects(read_cleanly(tmp_path)) == {"a": [("k", BOX), ("c", BOX)]}


@pytest.mark.parametrize(
    "text",
    [
        "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20)) + "train: *a20",
        "train: " + "[" * 600,
    ],
    ids=["aliases", "nesting"],
)
def test_absurd_yaml_is_refused(tmp_path, text):
    assert [problem.file for problem in check(write(tmp_path / "data.yaml", text)).errors] == [f"{tmp_path}/data.yaml"]


def test_a_stray_folder_of_pictures_is_not_taught_as_background(tmp_path):
    yolo_pair(tmp_path, "{}", "a")
    picture(tmp_path / "images/empty_scenes/b.jpg")
    picture(tmp_path / "runs/train/batch.jpg")
    assert objects(load_dataset(tmp_path)) == {"a": [("0", BOX)], "b": []}
