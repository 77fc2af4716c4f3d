"""Score a split's detections by the VOC and COCO rules at once."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from ssd_detector.data.dataset import Sample
from ssd_detector.metrics import voc
from ssd_detector.metrics.caps import COCO_CAP, Caps
from ssd_detector.metrics.coco import coco_table
from ssd_detector.metrics.tables import ImageDetections, Objects, Ranking, find_overlaps
from ssd_detector.metrics.thresholds import ScoreCurve


@dataclass(frozen=True, eq=False)
class ClassScores:
    """One class's results. The curves follow VOC's rule at IoU 0.5.

    Attributes:
        curve: ``recall``, interpolated ``precision`` and ``scores`` at each correct detection.
        by_score: precision, recall and F1 at every score; its ``best()`` is the threshold to use.
    """

    objects: int
    detections: int
    voc07: float
    voc_area: float
    ap50: float
    ap: float
    curve: voc.ClassCurve
    by_score: ScoreCurve


@dataclass(frozen=True, eq=False)
class Scores:
    """Fractions. APs are averaged over the classes that have objects to find.

    Attributes:
        voc07, voc_area: VOC's mean AP at 11 recalls, and as the area under the curve.
        ap50, ap: COCO's AP at IoU 0.5, and over 0.5 to 0.95, under ``cap``.
        cap: how many detections of a class count in one image. It is COCO's 100 unless an image has more objects.
        at_cap: the twelve numbers under that cap. One for a size that has no objects is ``None``.
        coco: the twelve numbers under COCO's own cap, as pycocotools gives them.
        by_score: precision, recall and F1 of all detections together, under one threshold.
        classes: the results of the classes that have objects, by name.
    """

    voc07: float
    voc_area: float
    ap50: float
    ap: float
    cap: int
    at_cap: dict[str, float | None]
    coco: dict[str, float | None]
    by_score: ScoreCurve
    classes: dict[str, ClassScores]
    images: int

    def to_dict(self, at: float | None = None) -> dict[str, Any]:
        """Everything but the curves, ready for JSON. Precision, recall and F1 are at score ``at``, or at their best."""

        def figures(scores: Scores | ClassScores, *names: str) -> dict[str, Any]:
            point = scores.by_score.best() if at is None else scores.by_score.at(at)
            return {name: getattr(scores, name) for name in (*names, "voc07", "voc_area", "ap50", "ap")} | asdict(point)

        classes = {name: figures(scores, "objects", "detections") for name, scores in self.classes.items()}
        return self.coco | self.at_cap | figures(self, "images", "cap") | {"coco": self.coco, "classes": classes}


def tabulate(
    samples: Sequence[Sample], detections: Sequence[ImageDetections], class_count: int
) -> tuple[Ranking, Objects]:
    if len(samples) != len(detections):
        raise ValueError(f"got detections for {len(detections)} images, but {len(samples)} samples")
    return Ranking.of(detections, class_count), Objects.of(samples)


def score_detections(
    samples: Sequence[Sample], detections: Sequence[ImageDetections], class_names: Sequence[str]
) -> Scores:
    """Compare detections with the ground truth. No detections, or no objects, score 0.

    Args:
        samples: the images' ground truth.
        detections: for each sample, a dict of ``boxes`` in its pixels, ``scores``, and ``labels`` from 1.
        class_names: label k is ``class_names[k - 1]``, in both.
    """
    ranking, objects = tabulate(samples, detections, len(class_names))
    overlaps = find_overlaps(ranking, objects, voc.IOU_THRESHOLD)
    verdicts = voc.judge(ranking, objects, overlaps)
    cap = Caps.of(samples).scored
    table = coco_table(ranking, objects, overlaps, len(class_names), cap)
    usual_table = table if cap == COCO_CAP else coco_table(ranking, objects, overlaps, len(class_names))

    classes = {}
    for label, count in zip(*np.unique(objects.labels[objects.required], return_counts=True), strict=True):
        rows = ranking.rows_of(label)
        curve = voc.class_curve(ranking, verdicts, rows, count)
        by_threshold = table.precision[label - 1, 0]
        classes[class_names[label - 1]] = ClassScores(
            objects=int(count),
            detections=int(rows.stop - rows.start),
            voc07=curve.eleven_point_ap(),
            voc_area=curve.area_ap(),
            ap50=float(by_threshold[0]),
            ap=float(by_threshold.mean()),
            curve=curve,
            by_score=voc.score_curve(ranking, verdicts, rows, int(count)),
        )
    at_cap = table.summary()
    return Scores(
        voc07=sum(scores.voc07 for scores in classes.values()) / max(len(classes), 1),
        voc_area=sum(scores.voc_area for scores in classes.values()) / max(len(classes), 1),
        ap50=at_cap["ap50"] or 0.0,
        ap=at_cap["ap"] or 0.0,
        cap=cap,
        at_cap=at_cap,
        coco=usual_table.summary(),
        by_score=voc.score_curve(ranking, verdicts, slice(None), int(objects.required.sum())),
        classes=classes,
        images=len(samples),
    )
