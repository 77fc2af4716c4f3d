import json

import numpy as np
import pytest
import torch

from benchmarks.scoring import voc07
from ssd_detector.metrics import score_detections
from tests.evaluation.cases import found, sample

A, B, C, NOWHERE = (0, 0, 10, 10), (20, 0, 30, 10), (40, 0, 50, 10), (200, 200, 210, 210)


def score(truth, detections, names=("thing",)):
    return score_detections([truth], [detections], names)


def test_a_ranking_worked_out_on_paper():
    # Correct at ranks 1 and 3, of three objects: precision 1 up to recall 1/3, then 2/3 up to recall 2/3.
    scores = score(sample([A, B, C]), found([A, NOWHERE, B, A]))
    assert scores.voc07 == pytest.approx((4 * 1 + 3 * 2 / 3) / 11)
    assert scores.voc_area == pytest.approx(1 / 3 + 1 / 3 * 2 / 3)
    assert scores.classes["thing"].curve.recall == pytest.approx([1 / 3, 2 / 3])
    assert scores.classes["thing"].curve.precision == pytest.approx([1, 2 / 3])


def test_a_recall_of_exactly_three_tenths_reaches_that_point():
    boxes = [(20 * i, 0, 20 * i + 10, 10) for i in range(10)]
    assert score(sample(boxes), found(boxes[:3])).voc07 == pytest.approx(4 / 11)


def test_iou_of_exactly_one_half_is_a_match():
    assert score(sample([A]), found([(0, 0, 10, 5)])).voc07 == 1
    assert score(sample([A]), found([(0, 0, 10, 4.99)])).voc07 == 0


def test_voc_gives_no_second_choice_and_coco_does():
    scores = score(sample([A, (2, 0, 12, 10)]), found([A, A]))
    assert (scores.voc_area, scores.ap50) == (0.5, 1)


def test_difficult_objects_are_neither_demanded_nor_penalised():
    scores = score(sample([A, B, C], difficult=[1, 2]), found([B, B, A]))
    assert (scores.voc07, scores.voc_area, scores.ap, scores.classes["thing"].objects) == (1, 1, 1, 1)


def test_detections_inside_a_crowd_are_neutral():
    scores = score(sample([A, (100, 100, 400, 400)], crowd=[1]), found([NOWHERE, NOWHERE, A]))
    assert (scores.voc07, scores.ap) == (1, 1)


def test_a_detection_only_matches_in_its_own_image_and_class():
    samples = [sample([A], [1]), sample([B], [2])]
    assert score_detections(samples, [found([A, B], [2, 2]), found([A, B], [1, 1])], ["a", "b"]).voc07 == 0


def test_classes_without_objects_are_left_out_of_the_means():
    scores = score(sample([A]), found([B, A], [2, 1]), ["present", "absent"])
    assert (scores.voc07, scores.ap, list(scores.classes)) == (1, 1, ["present"])


@pytest.mark.parametrize(("objects", "detections"), [([A], []), ([], [A]), ([], [])])
def test_no_detections_or_no_objects_score_zero(objects, detections):
    report = json.loads(json.dumps(score(sample(objects), found(detections)).to_dict(), allow_nan=False))
    assert [report[key] for key in ("voc07", "voc_area", "ap50", "ap")] == [0, 0, 0, 0]


def test_detections_may_be_tensors_or_lists():
    tensors = {key: torch.as_tensor(values) for key, values in found([A]).items()}
    assert score(sample([A]), tensors).ap == score(sample([A]), {"boxes": [A], "scores": [1], "labels": [1]}).ap == 1


def test_mistaken_input_is_refused():
    with pytest.raises(ValueError, match=r"1\.\.1, got 0"):
        score(sample([A]), found([A], [0]))
    with pytest.raises(ValueError, match="0 images, but 1 samples"):
        score_detections([sample([A])], [], ["thing"])


@pytest.mark.parametrize(("plus_one", "column"), [(False, "published"), (True, "recomputed_devkit_plus1")])
def test_voc2007_gives_the_published_results(shared_data, plus_one, column):
    folder = shared_data / "voc07_detections"
    expected = {name: row[column] for name, row in json.loads((folder / "expected_ap.json").read_text()).items()}
    scores = score_detections(*voc07(folder, plus_one=plus_one))
    assert sum(result.detections for result in scores.classes.values()) == 420_563
    assert scores.voc07 == pytest.approx(np.mean(list(expected.values())), abs=1e-3)
    # Their evaluator stepped through the recalls by adding 0.1.
    stepped = {name: result.curve.mean_at(np.arange(0, 1.1, 0.1)) for name, result in scores.classes.items()}
    assert stepped == pytest.approx(expected, abs=1e-6)
