"""How well priors cover boxes, by the matching rule that training uses."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import ssd_ext
from ssd_detector.data import Sample
from ssd_detector.metrics.tables import box_areas
from ssd_detector.training.batches import training_targets

SIZES = ("<16", "16-32", "32-64", "64-128", ">=128")  # the square root of a box's area, in pixels of the input
_SIZE_ENDS = (16, 32, 64, 128)
_BOXES_AT_ONCE = 64  # their IoUs with all priors stay in cache
_IMAGES_AT_ONCE = 32


def input_boxes(sample: Sample, input_size: tuple[int, int]) -> Tensor:
    """The boxes that training would use, in pixels of the network's input."""
    return torch.from_numpy(training_targets(sample)[0] * np.tile(input_size[::-1], 2)).float()


def measure_coverage(
    priors: Tensor, boxes: Sequence[Tensor], labels: NDArray[np.int64], class_names: Sequence[str], threshold: float
) -> dict[str, Any]:
    """Figures for all boxes, each size, each class, and each size within a class.

    Args:
        boxes: each image's, in the unit of the priors.
        labels: of all the boxes in a row.

    Returns:
        For each group its ``boxes``; the share ``covered`` by a prior at IoU >= ``threshold``; their mean ``best_iou``;
        and the mean number of ``positives``, which includes the prior that every box gets regardless.
    """
    joined = torch.cat(list(boxes))
    best_ious = _best_ious(priors, joined)
    columns = {
        "covered": best_ious >= np.float32(threshold),
        "best_iou": best_ious,
        "positives": _count_positives(priors, boxes, threshold),
    }
    sizes = np.searchsorted(_SIZE_ENDS, np.sqrt(box_areas(joined.numpy())), "right")

    def figures(rows: NDArray[np.int64]) -> dict[str, Any]:
        return {"boxes": len(rows), **{name: values[rows].mean(dtype=float).item() for name, values in columns.items()}}

    def with_sizes(rows: NDArray[np.int64]) -> dict[str, Any]:
        by_size = {SIZES[size]: figures(rows[sizes[rows] == size]) for size in np.unique(sizes[rows])}
        return figures(rows) | {"sizes": by_size}

    classes = {class_names[label - 1]: with_sizes(np.flatnonzero(labels == label)) for label in np.unique(labels)}
    return with_sizes(np.arange(len(labels))) | {"classes": classes}


def _best_ious(priors: Tensor, boxes: Tensor) -> NDArray[np.float32]:
    # Written in place: a list of small results would pin every freed IoU matrix in the heap.
    best = torch.empty(len(boxes))
    for part, out in zip(boxes.split(_BOXES_AT_ONCE), best.split(_BOXES_AT_ONCE), strict=True):
        torch.amax(ssd_ext.box_iou(part, priors), 1, out=out)
    return best.numpy()


def _count_positives(priors: Tensor, boxes: Sequence[Tensor], threshold: float) -> NDArray[np.int64]:
    counts, end = np.empty(sum(map(len, boxes)), np.int64), 0
    for start in range(0, len(boxes), _IMAGES_AT_ONCE):
        batch = list(boxes[start : start + _IMAGES_AT_ONCE])
        for own, matches in zip(batch, ssd_ext.match(priors, batch, threshold=threshold).numpy(), strict=True):
            end += len(own)
            counts[end - len(own) : end] = np.bincount(matches[matches >= 0], minlength=len(own))
    return counts
