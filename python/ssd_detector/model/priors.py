"""Tile prior shapes over the source maps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ssd_detector.model.spec import ModelSpec


def tile_priors(spec: ModelSpec, grids: Sequence[tuple[int, int]]) -> Tensor:
    """Give ``[P, 4]`` priors as ``x1, y1, x2, y2`` in input pixels, ordered by map, row, column and shape."""
    height, width = spec.input_size
    extent = torch.tensor([width, height], dtype=torch.float64)
    levels = []
    for level, ((rows, columns), shapes) in enumerate(zip(grids, spec.priors.shapes, strict=True)):
        step = spec.priors.steps[level] if spec.priors.steps else extent / torch.tensor([columns, rows])
        cells = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1).double()
        centres = ((cells + 0.5) * step)[:, None]  # [cells, 1, 2]
        sizes = torch.tensor(shapes, dtype=torch.float64)  # [shapes, 2]
        if spec.priors.clip in ("size", "centre_and_size"):
            sizes = sizes.minimum(extent)
        if spec.priors.clip == "centre_and_size":
            centres = centres.minimum(extent)
        levels.append(torch.cat([centres - sizes / 2, centres + sizes / 2], dim=2).flatten(0, 1))
    priors = torch.cat(levels)
    return (priors.clamp(min=0).minimum(extent.repeat(2)) if spec.priors.clip == "corners" else priors).float()
