"""All objects and detections of a split as flat arrays, and the overlaps between them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ssd_detector.data.dataset import Sample

ImageDetections = Mapping[str, Any]
"""One image's ``boxes [K, 4]``, ``scores [K]`` and ``labels [K]``, as arrays, lists or tensors."""

# Pairs are formed this many at a time, which keeps crowded data in cache and its memory bounded.
_PAIRS_PER_CHUNK = 1 << 16
_COLUMNS = 1 << 20  # x is rounded into this many steps, to be sorted in one integer with the image and class


@dataclass(frozen=True, eq=False)
class Objects:
    """The ground truth, one row for each object, in the order of the samples."""

    images: NDArray[np.int64]
    boxes: NDArray[np.float64]
    labels: NDArray[np.int64]
    difficult: NDArray[np.bool_]
    crowd: NDArray[np.bool_]
    areas: NDArray[np.float64]

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> "Objects":
        boxes = [sample.boxes if sample.exact_boxes is None else sample.exact_boxes for sample in samples]
        return cls(
            images=_image_of_each([len(sample.labels) for sample in samples]),
            boxes=_join(boxes, np.float64).reshape(-1, 4),
            labels=_join([sample.labels for sample in samples], np.int64),
            difficult=_join([sample.difficult for sample in samples], np.bool_),
            crowd=_join([sample.crowd for sample in samples], np.bool_),
            areas=_join([box_areas(s.boxes) if s.areas is None else s.areas for s in samples], np.float64),
        )

    @property
    def required(self) -> NDArray[np.bool_]:
        """The objects that count towards recall."""
        return ~(self.difficult | self.crowd)


@dataclass(frozen=True, eq=False)
class Ranking:
    """The detections, one row each, by class and then best first. Equal scores keep their input order."""

    images: NDArray[np.int64]
    boxes: NDArray[np.float64]
    labels: NDArray[np.int64]
    scores: NDArray[np.float64]

    @classmethod
    def of(cls, detections: Sequence[ImageDetections], class_count: int) -> "Ranking":
        images = _image_of_each([len(found["scores"]) for found in detections])
        boxes = _join([found["boxes"] for found in detections], np.float64).reshape(-1, 4)
        labels = _join([found["labels"] for found in detections], np.int64)
        scores = _join([found["scores"] for found in detections], np.float64)
        if not len(boxes) == len(labels) == len(scores):
            raise ValueError(f"got {len(boxes)} boxes, {len(labels)} labels and {len(scores)} scores")
        if not (np.isfinite(boxes).all() and np.isfinite(scores).all()):
            raise ValueError("the detections' boxes and scores must be finite")
        unknown = labels[(labels < 1) | (labels > class_count)]
        if len(unknown):
            raise ValueError(f"labels must be in 1..{class_count}, got {unknown[0]}")
        order = np.lexsort((-scores, labels))
        return cls(images[order], boxes[order], labels[order], scores[order])

    def rows_of(self, label: int) -> slice:
        start, stop = np.searchsorted(self.labels, (label, label + 1))
        return slice(start, stop)


class Overlaps(NamedTuple):
    """Pairs of a detection's row and an object's row, ordered by the first and then the second."""

    detections: NDArray[np.int64]
    objects: NDArray[np.int64]
    ious: NDArray[np.float64]

    def where(self, keep: NDArray[Any]) -> "Overlaps":
        return Overlaps(self.detections[keep], self.objects[keep], self.ious[keep])

    def best(self) -> "Overlaps":
        """Each detection's pair with the highest IoU; the earlier object wins a tie."""
        ordered = self.where(np.lexsort((-self.ious, self.detections)))
        return ordered.where(run_starts(ordered.detections))


def find_overlaps(ranking: Ranking, objects: Objects, floor: float, *, same_class: bool = True) -> Overlaps:
    """The pairs within an image whose IoU reaches ``floor``, which is above 0.

    As in COCO, the overlap with a crowd is the share of the detection that lies inside it.
    """
    detection_keys, object_keys = ranking.images, objects.images
    if same_class:
        stride = max(ranking.images.max(initial=0), objects.images.max(initial=0)) + 1
        detection_keys, object_keys = detection_keys + ranking.labels * stride, object_keys + objects.labels * stride
    by_key, firsts, counts = _neighbours(ranking.boxes, detection_keys, objects.boxes, object_keys)
    cuts = np.searchsorted(np.cumsum(counts), np.arange(_PAIRS_PER_CHUNK, counts.sum(), _PAIRS_PER_CHUNK))

    found, truth = np.ascontiguousarray(ranking.boxes.T), np.ascontiguousarray(objects.boxes.T)
    found_areas, true_areas = box_areas(ranking.boxes), box_areas(objects.boxes)
    chunks = []
    for rows in np.split(np.arange(len(counts)), cuts):
        d = np.repeat(rows, counts[rows])
        o = by_key[firsts[d] + ranks_in_runs(d)]
        widths = np.minimum(found[2][d], truth[2][o]) - np.maximum(found[0][d], truth[0][o])
        heights = np.minimum(found[3][d], truth[3][o]) - np.maximum(found[1][d], truth[1][o])
        touching = np.flatnonzero((widths > 0) & (heights > 0))
        d, o, shared = d[touching], o[touching], widths[touching] * heights[touching]
        ious = shared / np.where(objects.crowd[o], found_areas[d], found_areas[d] + true_areas[o] - shared)
        pairs = Overlaps(d, o, ious).where(ious >= floor)
        chunks.append(pairs.where(np.lexsort((pairs.objects, pairs.detections))))
    return Overlaps(*(np.concatenate(column) for column in zip(*chunks, strict=True)))


def _neighbours(
    found: NDArray[np.float64], found_keys: NDArray[np.int64], truth: NDArray[np.float64], true_keys: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """Order the objects by key and left edge, and give the start and length of each detection's run among them.

    A run holds every object of the detection's key that it can touch, and in a crowded image little else.
    """

    def places(keys: NDArray[np.int64], x: NDArray[np.float64]) -> NDArray[np.int64]:
        return keys * _COLUMNS + x.clip(0, _COLUMNS - 1).astype(np.int64)

    lefts = places(true_keys, truth[:, 0])
    order = np.argsort(lefts, kind="stable")
    furthest_rights = np.maximum.accumulate(places(true_keys, truth[:, 2])[order])
    firsts = np.searchsorted(furthest_rights, places(found_keys, found[:, 0]), "left")
    stops = np.searchsorted(lefts[order], places(found_keys, found[:, 2]), "right")
    return order, firsts, (stops - firsts).clip(0)


def box_areas(boxes: NDArray[np.floating]) -> NDArray[Any]:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def run_starts(keys: NDArray[np.int64]) -> NDArray[np.int64]:
    """Where each run of equal, non-negative keys begins."""
    return np.flatnonzero(np.diff(keys, prepend=-1))


def ranks_in_runs(keys: NDArray[np.int64]) -> NDArray[np.int64]:
    """Each key's place within its run of equal keys, from 0."""
    starts = run_starts(keys)
    return np.arange(len(keys)) - np.repeat(starts, np.diff(starts, append=len(keys)))


def _image_of_each(counts: list[int]) -> NDArray[np.int64]:
    return np.repeat(np.arange(len(counts)), counts)


def as_array(values: Any) -> NDArray[Any]:
    """An array from an array, a list, or a tensor on any device."""
    return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)


def _join(parts: list[Any], dtype: type) -> NDArray[Any]:
    return np.concatenate([np.empty(0), *(as_array(part).ravel() for part in parts)], dtype=dtype, casting="unsafe")
