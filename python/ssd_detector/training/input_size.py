"""Choose a pyramid's input size and training crops from the data, and explain the choice."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ssd_detector.model.spec import ModelSpec
from ssd_detector.training.crops import Crop, object_sizes

TOO_SMALL = 8  # pixels at the input: one cell of the finest map

_SMALL_QUANTILE = 0.2
# On a CPU and on a GPU: the pixels that a small object should get, and the bounds of the input's mean side.
_SMALL_OBJECT = (32, 44)
_SIDES = ((288, 640), (416, 1024))
_MOST_ENLARGEMENT = 1.5  # of the pictures themselves
_LEAST_CROP = 320
_CROP_MARGIN = 1.3  # around a large object
_STEP = 32  # the backbone's coarsest stride


def choose_input_size(crops: Sequence[Crop], *, on_gpu: bool) -> tuple[int, int]:
    """The height and width that have the pictures' usual shape, and show the smaller objects well enough."""
    least, most = _SIDES[on_gpu]
    if not crops:
        return least, least
    pictures = np.array([crop.size for crop in crops])
    side = np.clip(_SMALL_OBJECT[on_gpu] / _small_object(crops), least, most)
    side = min(side, _MOST_ENLARGEMENT * np.median(np.sqrt(pictures.prod(axis=1))))
    aspect = np.clip(np.median(pictures[:, 0] / pictures[:, 1]), 1 / 8, 8)
    return _rounded(side / math.sqrt(aspect)), _rounded(side * math.sqrt(aspect))


def choose_crop_size(spec: ModelSpec, crops: Sequence[Crop]) -> tuple[int, int]:
    """The height and width of a training example. A step costs its pixels, and small objects need only a part."""
    height, width = spec.input_size
    if spec.timm_model is not None and spec.backbone.module.has_fixed_size(spec.timm_model):
        return height, width
    sizes, labels = object_sizes(crops)
    large = _quantile((sizes * (width, height)).max(axis=1), labels, 0.9)
    side = _rounded(max(_CROP_MARGIN * large, _LEAST_CROP))
    return min(side, height), min(side, width)


def describe_input(
    spec: ModelSpec, crops: Sequence[Crop], crop_size: Sequence[int] | None, *, chosen: bool
) -> list[str]:
    """Lines that give the input size, its reason, and a warning if many objects are too small for it."""
    height, width = spec.input_size
    line = f"input {width} wide and {height} high"
    if chosen:
        small = _small_object(crops) * math.sqrt(height * width)
        line += f", from the pictures' shape and the boxes' sizes: a fifth are under {small:.0f} pixels at this input"
    lines = [line]
    if crop_size is not None and (crop_size[0], crop_size[-1]) != spec.input_size:
        lines.append(f"training on crops {crop_size[-1]} wide and {crop_size[0]} high, most of them around an object")
    sizes, _ = object_sizes([crop for crop in crops if spec.tile is None or max(crop.size) <= spec.tile] or crops)
    too_small = np.mean(np.sqrt(sizes.prod(axis=1) * height * width) < TOO_SMALL) if len(sizes) else 0
    if too_small > 0.1:
        lines.append(
            f"warning: {too_small:.0%} of the boxes are under {TOO_SMALL} pixels at this input, too small to learn; "
            "pass a larger --input-size, or --tile for large pictures"
        )
    return lines


def _small_object(crops: Sequence[Crop]) -> float:
    """The side of a small object, as a share of its crop's."""
    sizes, labels = object_sizes(crops)
    return _quantile(np.sqrt(sizes.prod(axis=1)), labels, _SMALL_QUANTILE)


def _quantile(values: NDArray, labels: NDArray, share: float) -> float:
    """Every class counts alike, as it does in AP, unless it has too few objects to tell their size."""
    order = values.argsort()
    total = np.cumsum(1 / np.bincount(labels).clip(min=20)[labels[order]])
    return float(values[order[np.searchsorted(total, share * total[-1])]])


def _rounded(side: float) -> int:
    return max(round(side / _STEP), 2) * _STEP
