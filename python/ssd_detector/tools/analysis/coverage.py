"""How well priors cover boxes, by the matching rule that training uses."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import ssd_ext
from ssd_detector.data.augmentation import CROWD
from ssd_detector.metrics.tables import box_areas
from ssd_detector.model.pyramid import pyramid_grids
from ssd_detector.model.spec import MAX_INPUT_SIDE, PYRAMID_STRIDES
from ssd_detector.training.crops import Crop
from ssd_detector.training.losses import MIN_SIZE, TOP_K

SIZES = ("<16", "16-32", "32-64", "64-128", ">=128")  # the square root of a box's area, in pixels of the input
_SIZE_ENDS = (16, 32, 64, 128)
_BOXES_AT_ONCE = 64  # their IoUs with all priors stay in cache
_IMAGES_AT_ONCE = 32
ENOUGH_COVERED = 0.95
_INPUT_STEP = 32

Columns = dict[str, NDArray[Any]]  # figures with an entry for each box


def input_boxes(crop: Crop, input_size: tuple[int, int]) -> Tensor:
    """The boxes that training would use, in pixels of the network's input."""
    return torch.from_numpy(crop.boxes[crop.labels != CROWD] * np.tile(input_size[::-1], 2)).float()


def cover_by_iou(priors: Tensor, boxes: Sequence[Tensor], threshold: float) -> Columns:
    """A classic SSD's rule, for each image's ``boxes``.

    A box is ``covered`` if its ``best_iou`` with a prior reaches ``threshold``. Its ``positives`` include the prior
    that every box gets regardless.
    """
    best = _best_ious(priors, torch.cat(list(boxes)))
    positives = _count_positives(priors, boxes, threshold)
    return {"covered": best >= np.float32(threshold), "best_iou": best, "positives": positives}


def cover_by_cells(priors: Tensor, boxes: Tensor, input_size: tuple[int, int]) -> Columns:
    """A pyramid's rule. A box is ``covered`` if it :func:`spans_a_cell`.

    Its ``positives`` are the most cells that can learn it; which ones do depends on what the network predicts.
    """
    return {
        "covered": spans_a_cell(boxes).numpy(),
        "best_iou": _best_ious(priors, boxes),
        "positives": _count_cells(widened(boxes), input_size).clip(max=TOP_K),
    }


def spans_a_cell(boxes: Tensor) -> Tensor:
    """Whether each box holds a cell's centre wherever augmentation moves it, without being widened."""
    return (boxes[:, 2:] - boxes[:, :2]).amin(1) > PYRAMID_STRIDES[0]


def widened(boxes: Tensor) -> Tensor:
    """The regions from which a pyramid's training picks each box's cells."""
    growth = (MIN_SIZE - (boxes[:, 2:] - boxes[:, :2])).clamp(min=0) / 2
    return boxes + torch.cat([-growth, growth], 1)


def fit_input_size(boxes: Tensor, input_size: tuple[int, int], crops: Sequence[Crop]) -> tuple[int, int]:
    """Grow a pyramid's input until it covers enough boxes, or has about as many pixels as the pictures."""
    most = min(
        math.sqrt(np.median([math.prod(crop.size) for crop in crops]) / math.prod(input_size)),
        MAX_INPUT_SIDE / max(input_size),
    )
    size, scale = input_size, 1.0
    while scale < most and spans_a_cell(rescaled(boxes, input_size, size)).numpy().mean() < ENOUGH_COVERED:
        scale = min(1.1 * scale, most)
        height, width = (_INPUT_STEP * round(scale * side / _INPUT_STEP) for side in input_size)
        size = max(height, size[0]), max(width, size[1])
    return size


def rescaled(boxes: Tensor, old: tuple[int, int], new: tuple[int, int]) -> Tensor:
    return boxes * torch.tensor([new[1] / old[1], new[0] / old[0]] * 2)


def summarise(columns: Columns, boxes: Tensor, labels: NDArray[np.int64], class_names: Sequence[str]) -> dict[str, Any]:
    """The number of ``boxes`` and each column's mean: overall, by size, by class, and by size within a class."""
    sizes = np.searchsorted(_SIZE_ENDS, np.sqrt(box_areas(boxes.numpy())), "right")

    def figures(rows: NDArray[np.int64]) -> dict[str, Any]:
        return {"boxes": len(rows), **{name: values[rows].mean(dtype=float).item() for name, values in columns.items()}}

    def with_sizes(rows: NDArray[np.int64]) -> dict[str, Any]:
        by_size = {SIZES[size]: figures(rows[sizes[rows] == size]) for size in np.unique(sizes[rows])}
        return figures(rows) | {"sizes": by_size}

    classes = {class_names[label - 1]: with_sizes(np.flatnonzero(labels == label)) for label in np.unique(labels)}
    return with_sizes(np.arange(len(labels))) | {"classes": classes}


def _count_cells(boxes: Tensor, input_size: tuple[int, int]) -> NDArray[np.int64]:
    """How many of a pyramid's cells have their centre strictly inside each box."""
    x1, y1, x2, y2 = boxes.numpy().T
    counts = np.zeros(len(boxes), np.int64)
    for stride, (rows, columns) in zip(PYRAMID_STRIDES, pyramid_grids(*input_size), strict=True):
        xs, ys = ((np.arange(count) + 0.5) * stride for count in (columns, rows))
        across = xs.searchsorted(x2, "left") - xs.searchsorted(x1, "right")
        down = ys.searchsorted(y2, "left") - ys.searchsorted(y1, "right")
        counts += across.clip(0) * down.clip(0)
    return counts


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
