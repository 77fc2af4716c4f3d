"""Samples and detections written by hand or read from the public evaluation data."""

import csv
import lzma
from collections import defaultdict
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


def voc07(folder, *, plus_one=True):
    """VOC2007 test and its 420,563 detections. ``plus_one`` reads the pixels as the devkit does."""
    names = sorted(path.name.split(".")[0] for path in folder.glob("*.txt.xz"))
    shift = np.array([1, 1, 0, 0]) * plus_one
    objects, hits = defaultdict(list), defaultdict(list)
    with open(folder / "voc2007_test_gt.csv", newline="") as file:
        for row in csv.DictReader(file):
            objects[row["image_id"]].append(row)
    for label, name in enumerate(names, 1):
        for line in lzma.decompress((folder / f"{name}.txt.xz").read_bytes()).decode().splitlines():
            image, *numbers = line.split()
            hits[image].append((label, *map(float, numbers)))
    samples, detections = [], []
    for image in sorted(objects.keys() | hits.keys()):
        rows = [row for row in objects[image] if row["class"] in names]
        boxes = [[float(row[key]) for key in ("xmin", "ymin", "xmax", "ymax")] - shift for row in rows]
        difficult = [place for place, row in enumerate(rows) if row["difficult"] == "1"]
        labels = [names.index(row["class"]) + 1 for row in rows]
        samples.append(sample(boxes, labels, difficult=difficult, image_id=len(samples) + 1))
        table = np.array(hits[image]).reshape(-1, 6)
        detections.append(found(table[:, 2:] - shift, table[:, 0], table[:, 1]))
    return samples, detections, names
