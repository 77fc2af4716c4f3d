"""Detections in COCO's results format."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from ssd_detector.data.dataset import Sample
from ssd_detector.errors import UserError
from ssd_detector.metrics.tables import ImageDetections, as_array


def image_ids(samples: Sequence[Sample]) -> list[int | str]:
    """Each sample's id in its COCO file, or else its stem; or its path below the common folder, if stems repeat."""
    names = [sample.image.stem for sample in samples]
    if len(set(names)) < len(names):
        root = os.path.commonpath([sample.image.absolute() for sample in samples])
        names = [sample.image.absolute().relative_to(root).as_posix() for sample in samples]
    ids = [name if sample.image_id is None else sample.image_id for sample, name in zip(samples, names, strict=True)]
    owners: dict[int | str, Sample] = {}
    for sample, image_id in zip(samples, ids, strict=True):
        if (first := owners.setdefault(image_id, sample)) is not sample:
            clash = f"{first.image} and {sample.image} both have the id {image_id}"
            raise UserError(f"{clash}; write COCO results for one annotation file at a time")
    return ids


def coco_results(
    samples: Sequence[Sample], detections: Sequence[ImageDetections], class_names: Sequence[str]
) -> list[dict[str, Any]]:
    """One record for each detection, under the ids of the COCO file that its sample came from.

    For other formats, ``category_id`` is the label; see :func:`image_ids`.
    """
    records = []
    own_ids = {name: label for label, name in enumerate(class_names, 1)}
    for sample, image_id, found in zip(samples, image_ids(samples), detections, strict=True):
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
