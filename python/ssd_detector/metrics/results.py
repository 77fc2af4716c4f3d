"""Detections in COCO's results format."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ssd_detector.data.dataset import Sample
from ssd_detector.metrics.tables import ImageDetections, as_array


def coco_results(
    samples: Sequence[Sample], detections: Sequence[ImageDetections], class_names: Sequence[str]
) -> list[dict[str, Any]]:
    """One record for each detection, under the ids of the COCO file that its sample came from.

    For other formats, ``image_id`` is the file's stem and ``category_id`` the label.
    """
    records = []
    own_ids = {name: label for label, name in enumerate(class_names, 1)}
    for sample, found in zip(samples, detections, strict=True):
        image_id = sample.image.stem if sample.image_id is None else sample.image_id
        category_ids = own_ids if sample.category_ids is None else sample.category_ids
        boxes = as_array(found["boxes"]).astype(np.float64).reshape(-1, 4)
        boxes[:, 2:] -= boxes[:, :2]
        names = (class_names[label - 1] for label in as_array(found["labels"]).tolist())
        records += [
            {"image_id": image_id, "category_id": category_ids[name], "bbox": box, "score": score}
            for name, box, score in zip(names, boxes.round(3).tolist(), as_array(found["scores"]).tolist(), strict=True)
            if name in category_ids
        ]
    return records
