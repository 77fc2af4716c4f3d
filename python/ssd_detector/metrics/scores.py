"""Score a split's detections by the VOC and COCO rules at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ssd_detector.data.dataset import Sample
from ssd_detector.metrics import voc
from ssd_detector.metrics.coco import coco_table
from ssd_detector.metrics.tables import ImageDetections, Objects, Ranking, find_overlaps


@dataclass(frozen=True, eq=False)
class ClassScores:
    """One class's results. ``curve`` has ``recall`` and ``precision`` arrays, by VOC's rule at IoU 0.5."""

    objects: int
    detections: int
    voc07: float
    voc_area: float
    ap50: float
    ap: float
    curve: voc.Curve


@dataclass(frozen=True, eq=False)
class Scores:
    """Fractions, averaged over the classes that have objects to find.

    Attributes:
        voc07, voc_area: VOC's mean AP at 11 recalls, and as the area under the curve.
        ap50, ap: COCO's AP at IoU 0.5, and over 0.5 to 0.95.
        coco: COCO's twelve numbers. One for a size that has no objects is ``None``.
        classes: the results of those classes, by name.
    """

    voc07: float
    voc_area: float
    ap50: float
    ap: float
    coco: dict[str, float | None]
    classes: dict[str, ClassScores]
    images: int

    def to_dict(self) -> dict[str, Any]:
        """Everything but the curves, ready for JSON."""
        means = {"voc07": self.voc07, "voc_area": self.voc_area, **self.coco, "ap50": self.ap50, "ap": self.ap}
        classes = {
            name: {key: value for key, value in vars(scores).items() if key != "curve"}
            for name, scores in self.classes.items()
        }
        return {**means, "images": self.images, "classes": classes}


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
    table = coco_table(ranking, objects, overlaps, len(class_names))

    classes = {}
    for label, count in zip(*np.unique(objects.labels[objects.required], return_counts=True), strict=True):
        rows = ranking.rows_of(label)
        curve = voc.class_curve(verdicts, rows, count)
        by_threshold = table.precision[label - 1, 0]
        classes[class_names[label - 1]] = ClassScores(
            objects=int(count),
            detections=int(rows.stop - rows.start),
            voc07=curve.eleven_point_ap(),
            voc_area=curve.area_ap(),
            ap50=float(by_threshold[0]),
            ap=float(by_threshold.mean()),
            curve=curve,
        )
    coco = table.summary()
    return Scores(
        voc07=sum(scores.voc07 for scores in classes.values()) / max(len(classes), 1),
        voc_area=sum(scores.voc_area for scores in classes.values()) / max(len(classes), 1),
        ap50=coco["ap50"] or 0.0,
        ap=coco["ap"] or 0.0,
        coco=coco,
        classes=classes,
        images=len(samples),
    )
