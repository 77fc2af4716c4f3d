import copy
import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ssd_detector.errors import UserError
from ssd_detector.metrics import score_detections, tables
from ssd_detector.metrics.results import image_ids
from tests.evaluation.cases import from_coco, sample


def twelve_numbers(truth, results):
    scores = score_detections(*from_coco(truth, results))
    return [-1 if value is None else value for value in scores.coco.values()]


def by_pycocotools(truth, results, cap=100):
    reference = COCO()
    reference.dataset = copy.deepcopy(truth)
    reference.createIndex()
    evaluation = COCOeval(reference, reference.loadRes(copy.deepcopy(results)), "bbox")
    evaluation.params.maxDets = [1, 10, cap]
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats.tolist()


def awkward_scene(seed):
    """Boxes on a coarse grid and scores with one digit, so that IoUs, areas and scores tie with everything."""
    rng = np.random.default_rng(seed)
    step = int(rng.choice([8, 16, 32]))

    def records(count):
        boxes = np.hstack([rng.integers(0, 4, (count, 2)), rng.integers(1, 7, (count, 2))]) * step
        ids = rng.integers(1, 4, (count, 2)).tolist()
        return [{"image_id": i, "category_id": c, "bbox": box} for (i, c), box in zip(ids, boxes.tolist(), strict=True)]

    annotations = [
        record | {"id": id_, "iscrowd": int(rng.random() < 0.1), "area": np.prod(record["bbox"][2:]) * share}
        for id_, record in enumerate(records(rng.integers(1, 120)), 1)
        for share in [rng.choice([1, 0.5])]
    ]
    results = [record | {"score": round(rng.random(), 1)} for record in records(rng.choice([3, 100, 1000]))]
    categories = [{"id": id_, "name": str(id_)} for id_ in range(1, 5)]
    return {
        "images": [{"id": id_} for id_ in range(1, 5)],
        "categories": categories,
        "annotations": annotations,
    }, results


@pytest.mark.parametrize("seed", range(25))
def test_equals_pycocotools_through_ties_crowds_and_the_detection_limit(seed, monkeypatch):
    monkeypatch.setattr(tables, "_PAIRS_PER_CHUNK", 500 if seed % 2 else 7)
    truth, results = awkward_scene(seed)
    assert twelve_numbers(truth, results) == pytest.approx(by_pycocotools(truth, results), abs=1e-12)


def test_a_crowded_scene_equals_pycocotools_under_both_caps():
    rng = np.random.default_rng(0)
    boxes = np.hstack([rng.uniform(-20, 600, (130, 2)), rng.uniform(10, 120, (130, 2))])
    place = {"image_id": 1, "category_id": 1}
    annotations = [
        place | {"id": id_, "bbox": box, "area": box[2] * box[3], "iscrowd": 0}
        for id_, box in enumerate(boxes.tolist(), 1)
    ]
    guesses = (np.tile(boxes, (3, 1)) + rng.uniform(-6, 6, (390, 4))).tolist()
    results = [place | {"bbox": box, "score": rng.random()} for box in guesses]
    truth = {"images": [{"id": 1}], "categories": [{"id": 1, "name": "a"}], "annotations": annotations}
    scores = score_detections(*from_coco(truth, results))
    assert list(scores.coco.values()) == pytest.approx(by_pycocotools(truth, results), abs=1e-12)
    # pycocotools' summary has no first number under another cap.
    assert list(scores.at_cap.values())[1:] == pytest.approx(by_pycocotools(truth, results, 300)[1:], abs=1e-12)
    assert scores.ap > scores.coco["ap"]


def test_results_give_each_image_an_id_of_its_own():
    assert image_ids([sample([], image=name) for name in ("x/a/1.jpg", "x/b/2.jpg")]) == ["1", "2"]
    assert image_ids([sample([], image=name) for name in ("x/a/1.jpg", "x/b/1.jpg")]) == ["a/1.jpg", "b/1.jpg"]
    with pytest.raises(UserError, match="both have the id 7"):
        image_ids([sample([], image=name, image_id=7) for name in ("a.jpg", "b.jpg")])


def test_cocoapis_example_gives_the_published_results(shared_data):
    truth, results = (
        json.loads((shared_data / "coco_eval" / f"{name}.json").read_text()) for name in ("ground_truth", "detections")
    )
    precision = [0.503647, 0.696973, 0.571667, 0.593252, 0.557991, 0.489363]
    recall = [0.386813, 0.593680, 0.595353, 0.654764, 0.603130, 0.553744]
    assert twelve_numbers(truth, results) == pytest.approx(precision + recall, abs=1e-6)
