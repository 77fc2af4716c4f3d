import numpy as np
import pytest

from ssd_detector.analysis.diagnosis import diagnose
from ssd_detector.cli.tables import print_scores
from ssd_detector.metrics import Caps, OperatingPoint, ScoreCurve, score_detections
from tests.evaluation.cases import found, sample


def cell(place):
    return (20 * (place % 40), 20 * (place // 40), 20 * (place % 40) + 10, 20 * (place // 40) + 10)


def cells(*places):
    return [cell(place) for place in places]


def test_precision_recall_and_f1_worked_out_on_paper():
    # Class a, with three objects: right, wrong, neutral, right, wrong. Class b has no object and one false alarm.
    truth = sample(cells(0, 1, 2, 3), difficult=[3])
    detections = found(cells(0, 9, 3, 1, 9, 9), [1, 1, 1, 1, 1, 2], [0.9, 0.8, 0.7, 0.6, 0.2, 0.95])
    scores = score_detections([truth], [detections], ["a", "b"])
    own = scores.classes["a"]
    assert own.curve.scores.tolist() == [0.9, 0.6]
    assert own.by_score.f1 == pytest.approx([2 / 4, 2 / 5, 4 / 6, 4 / 7])
    assert own.by_score.best() == OperatingPoint(0.4, 2 / 3, 2 / 3, 2 / 3)
    assert own.by_score.at(0.6) == OperatingPoint(0.6, 1 / 2, 1 / 3, 2 / 5)
    assert scores.by_score.best() == OperatingPoint(0.4, 2 / 4, 2 / 3, 4 / 7)
    assert (scores.to_dict()["threshold"], scores.to_dict(at=0.85)["classes"]["a"]["precision"]) == (0.4, 1)


@pytest.mark.parametrize("seed", range(20))
def test_the_best_threshold_gives_the_best_f1_when_it_is_applied_in_float32(seed):
    rng = np.random.default_rng(seed)
    scores = (rng.integers(1, 10, 200) / 10 if seed % 2 else rng.random(200) / 10 ** (seed % 5)).astype(np.float32)
    correct = rng.random(200) < scores / scores.max()

    def f1(kept):
        return 2 * correct[kept].sum() / (kept.sum() + 150)

    best = ScoreCurve.of(scores.astype(float), correct, 150).best()
    assert best.f1 == max(f1(scores >= score) for score in scores) == f1(scores > np.float32(best.threshold))


def test_a_class_that_is_never_found_has_no_threshold():
    assert score_detections([sample(cells(0))], [found(cells(1))], ["a"]).to_dict()["threshold"] is None


@pytest.mark.parametrize(("count", "cap"), [(100, 100), (101, 300), (1200, 2400)])
def test_a_perfect_detector_scores_one_however_crowded_the_picture(count, cap, capsys):
    boxes = cells(*range(count))
    scores = score_detections([sample(boxes)], [found(boxes, scores=np.ones(count))], ["a"])
    assert (scores.ap, scores.ap50, scores.classes["a"].ap, scores.by_score.best().f1, scores.cap) == (1, 1, 1, 1, cap)
    report = scores.to_dict()
    assert (report["ap75"], report["ap_small"], report[f"ar{cap}"]) == (1, 1, 1)
    assert report["ar100"] == report["coco"]["ar100"] == pytest.approx(100 / count)
    assert (report["coco"]["ap"] < 1) == (count > 100)
    print_scores(scores)
    assert (f"up to {cap:,} detections" in capsys.readouterr().out) == (count > 100)


def test_the_detectors_caps_follow_the_most_crowded_picture():
    assert Caps.of([]) == Caps.of([sample([]), sample(cells(*range(40)))]) == Caps()
    assert Caps.of([sample(cells(*range(240)), [1, 2, 3] * 80)]) == Caps(top_k=800, max_detections=500, scored=100)


def test_a_confusion_matrix_worked_out_on_paper():
    truth = sample(cells(0, 1, 2, 3, 4, 5), [1, 1, 1, 2, 2, 1], difficult=[5])
    rows = [
        (0, 2, 0.95),  # on a cat that a correct detection has: a false alarm, though it scores higher
        (0, 1, 0.9),
        (0, 1, 0.8),  # a duplicate
        (1, 3, 0.8),  # a cat taken for a car
        (1, 2, 0.7),  # the same cat again
        (3, 2, 0.6),
        (5, 1, 0.6),  # neutral
        (4, 2, 0.4),  # below the threshold
    ]
    places, labels, scores = zip(*rows, strict=True)
    report = diagnose([truth], [found(cells(*places), labels, scores)], ["cat", "dog", "car", "bus"], at=0.5)
    assert report["confusion"] == {
        "cat": {"found_as": {"cat": 1, "car": 1}, "missed": 1, "false_alarms": 1},
        "dog": {"found_as": {"dog": 1}, "missed": 1, "false_alarms": 2},
        "car": {"found_as": {}, "missed": 0, "false_alarms": 0},
    }
    assert report["point"] == {"threshold": 0.5, "precision": 2 / 6, "recall": 2 / 5, "f1": 4 / 11}
    curves = report["classes"]["dog"]["by_score"]
    assert [curves["precision"][report["thresholds"].index(score)] for score in (0.3, 0.5, 0.99)] == [0.5, 1 / 3, None]
