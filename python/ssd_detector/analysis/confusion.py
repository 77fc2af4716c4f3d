"""Which class each object was taken for, with the objects that were missed and the false alarms."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ssd_detector.metrics import voc
from ssd_detector.metrics.tables import Objects, Overlaps, Ranking


def confusion(
    ranking: Ranking,
    objects: Objects,
    overlaps: Overlaps,
    verdicts: voc.Verdicts,
    class_names: Sequence[str],
    threshold: float | None,
) -> dict[str, dict[str, Any]]:
    """Count each object once, and each detection that scores above ``threshold`` once.

    Correct detections keep their objects, so the diagonal agrees with precision and recall. Then each false one, best
    first, takes the free object of another class that it overlaps most, at IoU 0.5 or more.

    Returns:
        For each class that has objects or detections: how many of its objects were ``found_as`` each class, how many
        were ``missed``, and its ``false_alarms``, which took no object.
    """
    kept = ~verdicts.neutral & (ranking.scores > (-np.inf if threshold is None else threshold))
    found_as = np.zeros_like(objects.labels)  # 0 for a miss
    found_as[verdicts.taken[kept & verdicts.correct]] = ranking.labels[kept & verdicts.correct]
    idle = kept & ~verdicts.correct
    foreign = ranking.labels[overlaps.detections] != objects.labels[overlaps.objects]
    free = objects.required & (found_as == 0)
    pairs = overlaps.where(
        foreign & idle[overlaps.detections] & free[overlaps.objects] & (overlaps.ious >= voc.IOU_THRESHOLD)
    )
    pairs = pairs.where(np.lexsort((-pairs.ious, pairs.detections, -ranking.scores[pairs.detections])))
    for detection, target in zip(pairs.detections.tolist(), pairs.objects.tolist(), strict=True):
        if idle[detection] and not found_as[target]:
            idle[detection], found_as[target] = False, ranking.labels[detection]

    false_alarms = np.bincount(ranking.labels[idle], minlength=len(class_names) + 1).tolist()
    rows = {}
    for label in np.union1d(objects.labels[objects.required], ranking.labels[kept]).tolist():
        counts = Counter(found_as[objects.required & (objects.labels == label)].tolist())
        rows[class_names[label - 1]] = {
            "found_as": {class_names[other - 1]: counts[other] for other in sorted(counts) if other},
            "missed": counts[0],
            "false_alarms": false_alarms[label],
        }
    return rows
