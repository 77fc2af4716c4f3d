"""Fit prior shapes to the boxes of a data set."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ssd_detector.model.spec import ModelSpec, Shape

_BOXES_PER_SHAPE = 10  # with fewer, a map keeps its priors: the clusters would be noise
_MAX_BOXES = 50_000
_ROUNDS = 30


def fit_priors(spec: ModelSpec, box_sizes: NDArray[np.floating]) -> ModelSpec:
    """Move each source map's prior sizes and aspect ratios to where the data's boxes are.

    A box belongs to the map with the prior nearest in area, so that small objects stay on fine maps.
    Each map's boxes are then clustered, by k-means on the logarithms of width and height, into as many
    shapes as the map had. The result is repeatable, and the network's size is unchanged.

    Args:
        box_sizes: ``[N, 2]`` width and height of each box, as fractions of its image's.
    """
    sizes = np.asarray(box_sizes, dtype=np.float64).reshape(-1, 2) * spec.input_size[::-1]
    sizes = sizes[(sizes > 0).all(axis=1)]
    points = np.log(sizes[:: len(sizes) // _MAX_BOXES + 1])
    cells = [np.log(np.array(shapes)) for shapes in spec.priors.shapes]
    gaps = [np.abs(points.sum(axis=1)[:, None] - cell.sum(axis=1)).min(axis=1) for cell in cells]
    levels = np.argmin(gaps, axis=0)
    shapes = tuple(
        _cluster(points[levels == level], len(old)) if (levels == level).sum() >= _BOXES_PER_SHAPE * len(old) else old
        for level, old in enumerate(spec.priors.shapes)
    )
    return replace(spec, priors=replace(spec.priors, shapes=shapes))


def _cluster(points: NDArray[np.float64], count: int) -> tuple[Shape, ...]:
    rng = np.random.default_rng(0)
    # Training rescales every box, and the spread keeps equal boxes from giving equal priors.
    points = points + rng.normal(0, 0.1, (len(points), 1)) + rng.normal(0, 0.05, points.shape)
    centres = points[rng.choice(len(points), count, replace=False)]
    for _ in range(_ROUNDS):
        nearest = np.square(points[:, None] - centres).sum(axis=2).argmin(axis=1)
        for index in np.unique(nearest):
            centres[index] = points[nearest == index].mean(axis=0)
    by_area = np.exp(centres[np.argsort(centres.sum(axis=1))]).round(2)
    return tuple((float(width), float(height)) for width, height in by_area)
