import json
import os
import re
import shutil
import subprocess
import sys
import unicodedata

import numpy as np
import pytest

from ssd_detector.cli import main
from ssd_detector.data import check, inspection, load_dataset, load_split, training_splits, walk
from ssd_detector.data.splits import hold_out
from ssd_detector.errors import UserError
from tests.data.writers import (
    BOX,
    YOLO_ROW,
    coco_file,
    objects,
    picture,
    read_cleanly,
    voc_object,
    voc_pair,
    write,
    yolo_pair,
)

NAME, STEM = "café 猫", "été 图片 1.v2"
PINNED = ["8", "9"]  # held out of the stems 0 to 19


def as_voc(root):
    voc_pair(root, STEM, voc_object(NAME))
    write(root / "ImageSets/Main/train.txt", f"{STEM}\n")


def as_coco(root):
    picture(root / f"{STEM}.jpg")
    coco_file(root / "labels.json", [f"{STEM}.jpg"], None, [{"id": 1, "name": NAME}])


def as_yaml(root):
    yolo_pair(root, "{}", STEM)
    write(root / "data.yaml", f"train: images\nnames:\n  - {NAME}\n")


def as_darknet(root):
    yolo_pair(root, "obj", STEM)
    write(root / "obj.names", f"{NAME}\n")
    write(root / "train.txt", f"data/obj/{STEM}.jpg\n")
    write(root / "obj.data", "names = obj.names\ntrain = train.txt\n")


SAVED = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("build", [as_voc, as_coco, as_yaml, as_darknet])
def test_text_as_people_save_it_reads_like_clean_text_and_is_not_changed(tmp_path, build, saved):
    root = tmp_path / "données [数据]"
    build(root)
    for path in root.rglob("*.*"):
        if path.suffix != ".jpg":
            write(path, SAVED[saved](path.read_text("utf-8")))
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert objects(read_cleanly(root)) == {STEM: [(NAME, BOX)]}
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_text_in_another_encoding_is_refused_by_name(tmp_path):
    as_darknet(tmp_path)
    write(tmp_path / "obj.names", "café".encode("cp1252"))
    with pytest.raises(UserError, match=r"obj\.names: is not UTF-8"):
        load_dataset(tmp_path)


def test_the_held_out_stems_are_pinned():
    # Changing these would move the validation images of users' finished runs into training.
    assert hold_out([str(number) for number in range(20)], str)[1] == PINNED


def test_holding_out_survives_more_data_and_leaves_no_side_empty():
    stems = [f"image_{number}" for number in range(2000)]
    val = hold_out(stems, str)[1]
    assert 350 < len(val) < 450
    assert hold_out(stems[:100], str)[1] == [stem for stem in stems[:100] if stem in val]
    assert all(tuple(map(len, hold_out(stems[start : start + 2], str))) == (1, 1) for start in range(50))


def test_the_division_is_the_same_in_any_place_and_format(tmp_path):
    for number in range(20):
        voc_pair(tmp_path / "here", str(number), voc_object())
        yolo_pair(tmp_path / "elsewhere", "{}", str(number))
    assert all(set(objects(read_cleanly(path), "val")) == set(PINNED) for path in tmp_path.iterdir())


def test_default_training_splits_never_overlap_or_touch_test(tmp_path):
    for split, stems in (("train", "abcd"), ("test", "e")):
        for stem in stems:
            voc_pair(tmp_path / split, stem)
    dataset = read_cleanly(tmp_path)
    train, val = training_splits(dataset)
    assert val
    assert sorted(sample.image.stem for sample in train + val) == list("abcd")
    assert training_splits(dataset, "all") == (dataset.split("all"), [])
    assert training_splits(dataset, val="test") == (dataset.splits["train"], dataset.splits["test"])
    assert list(load_split(tmp_path).splits) == ["test"]
    with pytest.raises(UserError, match="no split 'val'; it has train, test"):
        load_split(tmp_path, "val")


def test_copies_stay_on_one_side_of_an_automatic_split(tmp_path):
    for number in range(20):
        for stem in (f"{number}", f"{number}_aug_1", f"{number} - Copy (2)", f"{number}_jpg.rf.{number:032x}"):
            voc_pair(tmp_path, stem)
        voc_pair(tmp_path, f"renamed{number}")
        shutil.copy(tmp_path / f"{number}.jpg", tmp_path / f"renamed{number}.jpg")
    assert sorted(re.search(r"\d+", stem)[0] for stem in objects(read_cleanly(tmp_path), "val")) == sorted(PINNED * 5)


@pytest.mark.parametrize("val", ["images/val", "copies/images"])
def test_validation_pictures_and_their_copies_are_never_trained_on(tmp_path, val):
    for split, stems in (("train", "abcde"), ("val", "f")):
        for stem in stems:
            yolo_pair(tmp_path, "{}/" + split, stem)
    yolo_pair(tmp_path, "copies/{}", "g"), yolo_pair(tmp_path, "{}/test", "h")
    shutil.copy(tmp_path / "images/train/a.jpg", tmp_path / "copies/images/g.jpg")
    write(tmp_path / "data.yaml", f"train: images\nval: {val}\ntest: images/test\nnames: [cat]")
    train, held_out = ({sample.fingerprint() for sample in own} for own in training_splits(load_dataset(tmp_path)))
    assert (len(train), len(held_out), train & held_out) == (5, 1, set())


def test_worker_processes_give_the_same_result(tmp_path, monkeypatch):
    for number in range(9):
        voc_pair(tmp_path, str(number), voc_object(corners=(4, 1, number + 1, 9)))
    alone = check(tmp_path)
    monkeypatch.setattr(inspection, "_ENTRIES_PER_TASK", 2)
    together = check(tmp_path)
    assert (objects(together), together.problems) == (objects(alone), alone.problems)
    assert len(alone.problems) == 4


def test_linked_folders_are_followed_but_not_in_circles(tmp_path):
    voc_pair(tmp_path / "store", "a", voc_object())
    (tmp_path / "set").mkdir()
    (tmp_path / "set/linked").symlink_to(tmp_path / "store")
    (tmp_path / "set/loop").symlink_to(tmp_path / "set")
    assert objects(read_cleanly(tmp_path / "set")) == {"a": [("cat", BOX)]}


def test_what_is_no_data_set_is_refused(tmp_path, monkeypatch):
    picture(tmp_path / "a.jpg")
    for path, cause in ((tmp_path / "nowhere", "no such"), (tmp_path, "holds no"), (tmp_path / "a.jpg", "not a data")):
        with pytest.raises(UserError, match=cause):
            check(path)
    as_yaml(tmp_path / "one"), as_yaml(tmp_path / "two")
    with pytest.raises(UserError, match="several data sets"):
        check(tmp_path)
    monkeypatch.setattr(walk, "MAX_FILES", 3)
    with pytest.raises(UserError, match="over 3 files"):
        check(tmp_path)


def test_the_command_reports_and_exits_with_1_on_errors_only(tmp_path, capsys):
    write(tmp_path / "classes.txt", "[bold]cat\n")
    label = yolo_pair(tmp_path, "{}", "a", YOLO_ROW + "0 0.5 0.5 0 0")
    assert main(["check", str(tmp_path)]) == 0
    text = capsys.readouterr().out
    assert f"warning: {label}:2: the [bold]cat box" in text
    assert ["[bold]cat", "1"] in map(str.split, text.splitlines())

    wrong = yolo_pair(tmp_path, "{}", "b", "1 0.5 0.5 0.1 0.1")
    assert main(["check", str(tmp_path), "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert report["classes"] == ["[bold]cat"]
    assert list(report["splits"].values()) == [{"images": 1, "boxes": 1}]
    problems = {(problem["file"], problem["line"], problem["severity"]) for problem in report["problems"]}
    assert problems == {(str(label), 2, "warning"), (str(wrong), 1, "error")}


def test_the_command_accounts_for_every_file_and_draws_a_sheet(tmp_path, capsys):
    first, second = tmp_path / "first", tmp_path / "second"
    as_yaml(first), voc_pair(second, "b", voc_object())
    picture(first / "images/sand.jpg"), picture(first / "previews/\x1b[2J.jpg"), write(second / "c.heic", "")
    sheet = first / "images/sheet.jpg"
    assert main(["check", str(first), str(second), "--sheet", str(sheet)]) == 0
    text = capsys.readouterr().out
    assert "6 file(s) read, 2 left out" in text
    assert "\x1b" not in text

    assert main(["check", str(first), str(second), "--sheet", str(sheet), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["classes"], sum(report["background"].values())) == ([NAME, "cat"], 1)
    assert (report["sizes"]["image_width"]["max"], report["sizes"]["box_percent"]["median"]) == (100, 40)
    assert {"file": str(sheet), "reason": "is a drawing by ssd"} in report["left_out"]
    before = (second / "b.jpg").read_bytes()
    assert main(["check", str(first), "--sheet", str(second / "b.jpg")]) == 1
    assert (second / "b.jpg").read_bytes() == before


def test_the_command_does_not_import_torch(tmp_path):
    as_voc(tmp_path)
    code = "import sys; from ssd_detector.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([sys.executable, "-c", code, "check", tmp_path], env=environment).returncode == 0


def test_bccd(shared_data):
    report = check(shared_data / "bccd").to_dict()
    assert {name: split["images"] for name, split in report["splits"].items()} == {
        "train": 205,
        "val": 87,
        "trainval": 292,
        "test": 72,
    }
    assert report["splits"]["trainval"]["boxes"] + report["splits"]["test"]["boxes"] == 4888 - 2
    assert (report["classes"], len(report["problems"])) == (["Platelets", "RBC", "WBC"], 2)


@pytest.mark.parametrize("copy", ["instances_default.json", "instances_v2.json", "yolo", "yolo/obj.data", "complete"])
def test_the_copies_of_voc12_sample_read_alike(shared_data, tmp_path, copy):
    root = shared_data / "voc12_sample"
    path = root / copy
    if copy == "complete":
        path = tmp_path
        for source, target in ((root / "yolo", path), (root / "voc/JPEGImages", path / "obj_train_data")):
            for file in source.rglob("*.*"):
                shutil.copyfile(file, write(target / file.relative_to(source), b""))
    original, other = read_cleanly(root / "voc"), load_dataset(path)
    assert sum(sample.difficult.sum() for sample in original.split("all")) == 38
    for split in ("train", "val"):
        ours, theirs = objects(original, split), objects(other, split)
        assert ours.keys() == theirs.keys()
        for stem in ours:
            # The copies did not subtract VOC's 1, and list the objects in another order.
            expected = sorted((name, np.add(box, [1, 1, 0, 0]).tolist()) for name, box in ours[stem])
            assert sorted((name, np.round(box, 1).tolist()) for name, box in theirs[stem]) == expected
