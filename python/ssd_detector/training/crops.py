"""What training draws its examples from: whole pictures, or tiles of large ones."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ssd_detector.data import Sample
from ssd_detector.data.augmentation import CROWD, clip_boxes
from ssd_detector.inference.tiles import Window, windows

_BACKGROUND_SHARE = 0.25  # tiles without objects, for each tile with some


class Crop(NamedTuple):
    """A part of a sample's picture, with the boxes in it."""

    sample: Sample
    window: Window  # in the picture's pixels
    boxes: NDArray[np.floating]  # [N, 4] as fractions of the window
    labels: NDArray[np.int64]  # [N]

    @property
    def size(self) -> tuple[int, int]:
        """Width and height."""
        return self.window[2] - self.window[0], self.window[3] - self.window[1]

    @property
    def is_whole(self) -> bool:
        return self.size == (self.sample.width, self.sample.height)


def training_crops(samples: Sequence[Sample], tile: int | None = None) -> list[Crop]:
    """Each whole picture and, given a tile size, the tiles that prediction would cut it into.

    Most tiles of a large picture can be empty, so only a share of those is kept. Difficult objects are trained on.
    """
    crops = [_crop(sample, (0, 0, sample.width, sample.height)) for sample in samples]
    if tile is None:
        return crops
    tiles = [_crop(sample, window) for sample in samples for window in windows(sample.height, sample.width, tile)[1:]]
    occupied, empty = ([crop for crop in tiles if bool(crop.labels.any()) == wanted] for wanted in (True, False))
    count = min(len(empty), round(_BACKGROUND_SHARE * len(occupied)))
    return crops + occupied + [empty[index] for index in np.random.default_rng(0).permutation(len(empty))[:count]]


def object_sizes(crops: Sequence[Crop]) -> tuple[NDArray[np.floating], NDArray[np.int64]]:
    """Every object's ``[N, 2]`` width and height as fractions of its crop, and its label."""
    boxes, labels = np.concatenate([crop.boxes for crop in crops]), np.concatenate([crop.labels for crop in crops])
    return (boxes[:, 2:] - boxes[:, :2])[labels != CROWD], labels[labels != CROWD]


def _crop(sample: Sample, window: Window) -> Crop:
    left, top, right, bottom = window
    boxes = (sample.boxes.astype(np.float64) - (left, top, left, top)) / ((right - left, bottom - top) * 2)
    return Crop(sample, window, *clip_boxes(boxes, np.where(sample.crowd, CROWD, sample.labels)))
