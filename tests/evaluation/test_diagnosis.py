import json

import pytest

from benchmarks.scoring import voc07
from ssd_detector.analysis.diagnosis import diagnose
from ssd_detector.analysis.similarity import default_groups, named_groups
from ssd_detector.errors import UserError
from ssd_detector.metrics import score_detections
from tests.evaluation.cases import found, sample

NAMES = ["cat", "dog", "car"]
CAT, DOG, CAR = 1, 2, 3


def cell(place, width=10, height=10):
    return (100 * place, 0, 100 * place + width, height)


def at_depth(report, curves, depth):
    return {name: values[report["depths"].index(depth)] for name, values in curves.items()}


def test_each_kind_of_detection_on_a_scene_worked_out_on_paper():
    truth = sample([cell(place) for place in range(7)], [CAT] * 4 + [DOG, CAR, CAT], difficult=[6])
    boxes = [
        cell(0),  # Cor
        cell(6),  # neutral: a difficult cat
        cell(0),  # Loc: a duplicate
        cell(1, width=3),  # Loc: IoU 0.3
        cell(4),  # Sim: the dog
        cell(5),  # Oth: the car
        cell(2, width=0.9),  # BG: IoU 0.09
        cell(9),  # BG
        cell(3),  # Cor
    ]
    report = diagnose([truth], [found(boxes)], NAMES)
    cat = report["classes"]["cat"]
    assert (cat["objects"], cat["correct"]) == (4, 1)
    assert cat["false_positives"] == {"Loc": 2, "Sim": 1, "Oth": 0, "BG": 0}
    assert at_depth(report, cat["shares"], 0.5) == {"Cor": 0.5, "Loc": 0.5, "Sim": 0, "Oth": 0, "BG": 0}
    assert at_depth(report, cat["shares"], 2) == {"Cor": 2 / 8, "Loc": 2 / 8, "Sim": 1 / 8, "Oth": 1 / 8, "BG": 2 / 8}
    assert at_depth(report, cat["false_positive_shares"], 1) == {"Loc": 0.5, "Sim": 0.25, "Oth": 0.25, "BG": 0}
    assert at_depth(report, cat["recall"], 1) == {"0.5": 1 / 4, "0.1": 2 / 4}
    assert at_depth(report, cat["recall"], 8) == {"0.5": 2 / 4, "0.1": 3 / 4}
    assert at_depth(report, report["recall"], 8)["0.5"] == 2 / 6
    assert report["groups"]["animals"]["objects"] == 5
    assert cat["voc_area"] == (1 + 2 / 8) / 4

    worst = report["worst_false_positives"]
    assert [case["kind"] for case in worst] == ["Loc", "Loc", "Sim", "Oth", "BG", "BG"]
    assert [case["object"]["class"] for case in worst[:4]] == ["cat", "cat", "dog", "car"]
    assert worst[1]["iou"] == pytest.approx(0.3)
    misses = [(case["box"][0], case["score"]) for case in report["worst_misses"]]
    assert misses == [(100, None), (200, None), (400, None), (500, None), (300, 0.1)]


def test_its_own_class_explains_a_detection_before_a_better_fitting_other():
    truth = sample([cell(0, width=2), cell(0, width=5), cell(0)], [CAT, DOG, CAR])
    for labels, kind in (([CAT], "Loc"), ([CAR], None)):
        cases = diagnose([truth], [found([cell(0)], labels)], NAMES)["worst_false_positives"]
        assert [case["kind"] for case in cases] == ([kind] if kind else [])
    without_cat = sample(truth.boxes[1:], [DOG, CAR])
    assert diagnose([without_cat], [found([cell(0)])], NAMES)["worst_false_positives"][0]["kind"] == "Sim"
    assert diagnose([without_cat], [found([cell(0)])], NAMES, {})["worst_false_positives"][0]["kind"] == "Oth"


def test_ap_by_size_and_shape():
    # Ten boxes that grow in area and get taller. The smallest is missed; one false positive leads the rest.
    boxes = [cell(place, height=5 + place) for place in range(10)]
    report = diagnose([sample(boxes)], [found([cell(20), *boxes[1:]])], NAMES)
    # A bin with k of the ten objects meets k/10 of that false positive: its precision ends at k / (k + k/10).
    sizes = report["ap_by_size"]
    assert sizes == pytest.approx({"XS": 0, "S": 1 / 1.1, "M": 1 / 1.1, "L": 1 / 1.1, "XL": 1 / 1.1})
    assert report["size_ranges"]["S"] == pytest.approx([60**0.5, 70**0.5], abs=0.005)
    assert list(report["ap_by_aspect_ratio"].values()) == list(sizes.values())[::-1]


def test_equal_objects_share_a_bin():
    boxes = [cell(place) for place in range(10)]
    sizes = diagnose([sample(boxes)], [found(boxes)], NAMES)["ap_by_size"]
    assert sizes == {"XS": None, "S": None, "M": 1, "L": None, "XL": None}


@pytest.mark.parametrize(("objects", "detections"), [([cell(0)], []), ([], [cell(0)]), ([], [])])
def test_nothing_to_analyse_is_still_a_report(objects, detections):
    report = json.loads(json.dumps(diagnose([sample(objects)], [found(detections)], NAMES), allow_nan=False))
    assert (report["correct"], len(report["worst_misses"])) == (0, len(objects))


def test_default_groups():
    assert default_groups(["person", "dog", "sofa", "chair", "bottle", "tvmonitor"]) == {
        "animals": ["person", "dog"],
        "furniture": ["sofa", "chair"],
    }
    assert default_groups(["person", "dog", "Zebra", "hot dog", "pizza"]) == {
        "animal": ["dog", "Zebra"],
        "food": ["hot dog", "pizza"],
    }
    assert default_groups(list("abc"), {"a": "x", "b": "x", "c": "y"}) == {"x": ["a", "b"]}
    assert default_groups(list("abc"), dict.fromkeys("abc", "everything")) == {}


def test_named_groups():
    assert list(named_groups(NAMES, ["Cat, car", ["dog", "car"]]).values()) == [["cat", "car"], ["dog", "car"]]
    with pytest.raises(UserError, match="'cow' is not one of"):
        named_groups(NAMES, ["cat,cow"])
    with pytest.raises(UserError, match="two or more"):
        named_groups(NAMES, ["cat", "dog"])


def test_voc2007_shows_ssds_known_weaknesses(shared_data):
    data = voc07(shared_data / "voc07_detections")
    report = diagnose(*data)
    assert report["voc_area"] == pytest.approx(score_detections(*data).voc_area)
    assert report["correct"] + sum(report["false_positives"].values()) == report["objects"]
    assert report["ap_by_size"]["XS"] < report["ap_by_size"]["S"] < report["ap_by_size"]["M"]
    animals = report["groups"]["animals"]["false_positives"]
    assert max(animals, key=animals.get) == "Sim"
