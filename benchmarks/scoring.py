"""Time scoring, analysis and drawing in memory: `python -m benchmarks.scoring`, with SSD_TEST_DATA set.

Each feature runs on an input of the usual size and on one ten times as large.
"""

import csv
import lzma
import os
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from ssd_detector.analysis.diagnosis import diagnose
from ssd_detector.data import Sample
from ssd_detector.drawing.boxes import draw_detections
from ssd_detector.drawing.sheets import contact_sheet, labelled_tile
from ssd_detector.metrics import score_detections
from ssd_detector.metrics.results import coco_results

NAMES = ["fish", "shark", "ray"]
SIZE = (1024, 768)


def sample(boxes, labels, difficult, image_id):
    boxes = np.array(boxes, dtype=np.float64).reshape(-1, 4)
    flags = np.array(difficult, dtype=bool), np.zeros(len(boxes), dtype=bool)
    labels = np.array(labels, dtype=np.int64)
    return Sample(Path(f"{image_id}.jpg"), *SIZE, boxes.astype(np.float32), labels, *flags, boxes, image_id=image_id)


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
    for image_id, image in enumerate(sorted(objects.keys() | hits.keys()), 1):
        rows = [row for row in objects[image] if row["class"] in names]
        boxes = [[float(row[key]) for key in ("xmin", "ymin", "xmax", "ymax")] - shift for row in rows]
        labels = [names.index(row["class"]) + 1 for row in rows]
        samples.append(sample(boxes, labels, [row["difficult"] == "1" for row in rows], image_id))
        table = np.array(hits[image]).reshape(-1, 6)
        detections.append({"boxes": table[:, 2:] - shift, "labels": table[:, 0].astype(int), "scores": table[:, 1]})
    return samples, detections, names


def crowds(images, objects):
    """Pictures whose boxes cover a quarter of them, with two noisy detections of each box."""
    rng = np.random.default_rng(0)
    side = np.sqrt(np.prod(SIZE) / objects) / 2
    samples, detections = [], []
    for image_id in range(1, images + 1):
        corners = rng.random((objects, 2)) * (np.array(SIZE) - side)
        boxes, labels = np.hstack([corners, corners + side]), rng.integers(1, len(NAMES) + 1, objects)
        samples.append(sample(boxes, labels, [False] * objects, image_id))
        noisy = np.tile(boxes, (2, 1)) + rng.uniform(-side / 5, side / 5, (2 * objects, 4))
        detections.append({"boxes": noisy, "labels": np.tile(labels, 2), "scores": rng.random(2 * objects)})
    return samples, detections, NAMES


def faster_coco_eval(samples, detections, names):
    """The peer's call, for COCO's rule alone. Its records are made before the clock starts."""
    from faster_coco_eval import COCO, COCOeval_faster

    truth = [{"boxes": own.boxes, "labels": own.labels, "scores": own.difficult.astype(int)} for own in samples]
    records = [
        record | {"id": id_, "iscrowd": record["score"], "area": record["bbox"][2] * record["bbox"][3]}
        for id_, record in enumerate(coco_results(samples, truth, names), 1)
    ]
    results = coco_results(samples, detections, names)
    images = [{"id": own.image_id} for own in samples]
    categories = [{"id": label} for label in range(1, len(names) + 1)]

    def call():
        reference = COCO({"images": images, "categories": categories, "annotations": records})
        COCOeval_faster(reference, reference.loadRes(results), "bbox").run()

    return call


def score_with_thresholds(samples, detections, names):
    return score_detections(samples, detections, names).to_dict()


def sheet(picture, samples):
    tiles = (labelled_tile(picture, own.boxes, own.labels, NAMES) for own in samples)
    return contact_sheet(tiles, [own.image.name for own in samples])


def rows():
    """The name of each call, its input in words, and the call."""
    samples, detections, names = voc07(Path(os.environ["SSD_TEST_DATA"]) / "voc07_detections")
    inputs = {
        "a tenth of VOC2007 test": (samples[::10], detections[::10], names),
        "VOC2007 test": (samples, detections, names),
        "100 pictures of 150 objects": crowds(100, 150),
        "100 pictures of 1,500 objects": crowds(100, 1500),
    }
    for title, data in inputs.items():
        yield "score_detections", title, partial(score_with_thresholds, *data)
        yield "diagnose", title, partial(diagnose, *data)
        if "VOC" in title:
            yield "faster-coco-eval", title, faster_coco_eval(*data)
    picture = Image.effect_noise(SIZE, 40).convert("RGB")
    for count in (20, 200):
        _, (found,), _ = crowds(1, count // 2)
        draw = partial(draw_detections, picture, found["boxes"], found["labels"], NAMES, found["scores"])
        yield "draw_detections", f"{count} boxes", draw
    for count in (16, 160):
        yield "contact_sheet", f"{count} pictures", partial(sheet, picture, crowds(count, 10)[0])


if __name__ == "__main__":
    for name, title, call in rows():
        start = time.perf_counter()
        call()
        print(f"| {name} | {title} | {time.perf_counter() - start:.3f} s |", flush=True)
