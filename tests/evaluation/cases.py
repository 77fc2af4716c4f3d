"""Samples and detections written out in a test, or taken from COCO's records."""

from pathlib import Path

import numpy as np

from ssd_detector.data import Sample


def sample(boxes, labels=None, *, difficult=(), crowd=(), size=(500, 500), image="image.jpg", **extra):
    """``difficult`` and ``crowd`` list the places of the boxes that are so."""
    places = np.arange(len(boxes))
    return Sample(
        Path(image),
        *size,
        boxes=np.array(boxes, dtype=np.float32).reshape(-1, 4),
        exact_boxes=np.array(boxes, dtype=np.float64).reshape(-1, 4),
        labels=np.array([1] * len(boxes) if labels is None else labels, dtype=np.int64),
        difficult=np.isin(places, difficult),
        crowd=np.isin(places, crowd),
        **extra,
    )


def found(boxes, labels=None, scores=None):
    """Detections whose scores fall in the order given."""
    return {
        "boxes": np.array(boxes, dtype=np.float64).reshape(-1, 4),
        "labels": np.array([1] * len(boxes) if labels is None else labels, dtype=np.int64),
        "scores": np.linspace(0.9, 0.1, len(boxes)) if scores is None else np.array(scores),
    }


def from_coco(truth, results):
    """Samples, detections and class names from the contents of two COCO files."""
    labels = {category["id"]: label for label, category in enumerate(truth["categories"], 1)}
    samples, detections = [], []
    for image_id in sorted(image["id"] for image in truth["images"]):
        objects, hits = (
            [r for r in records if r["image_id"] == image_id] for records in (truth["annotations"], results)
        )
        crowd = [place for place, record in enumerate(objects) if record["iscrowd"]]
        areas = np.array([record["area"] for record in objects], dtype=np.float64)
        samples.append(sample(*_corners_and_labels(objects, labels), crowd=crowd, areas=areas))
        detections.append(found(*_corners_and_labels(hits, labels), [record["score"] for record in hits]))
    return samples, detections, [category["name"] for category in truth["categories"]]


def _corners_and_labels(records, labels):
    boxes = [(x, y, x + width, y + height) for x, y, width, height in (record["bbox"] for record in records)]
    return boxes, [labels[record["category_id"]] for record in records]
