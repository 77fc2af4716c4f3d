"""Seeded inputs for ``focal_loss`` and ``match_aligned``."""

import torch
from torch import Tensor

import ssd_ext
from benchmarks.workloads import corners, random_targets, seeded

SIDE, STRIDES = 640, (8, 16, 32)


def grid_centres(height: int, width: int, stride: int) -> Tensor:
    rows, columns = (torch.arange(stride / 2, side + stride / 2, stride) for side in (height, width))
    return torch.cartesian_prod(rows, columns).flip(1)


def retinanet_anchors(height: int, width: int) -> Tensor:
    """Nine at each place of five levels: 201,600 at 800 x 1,344."""
    shapes = torch.tensor(
        [[4 * 2 ** (k / 3) * r, 4 * 2 ** (k / 3) / r] for r in (0.5**0.5, 1, 2**0.5) for k in range(3)]
    )
    strides = (8, 16, 32, 64, 128)
    return torch.cat([corners(grid_centres(height, width, s)[:, None], s * shapes).flatten(0, 1) for s in strides])


def retinanet_inputs(batch: int, columns: int, height: int = 800, width: int = 1344) -> tuple[Tensor, Tensor, Tensor]:
    """Logits around the usual prior of 0.01, padded labels, and matches with ignored anchors."""
    anchors = retinanet_anchors(height, width)
    boxes, labels = random_targets(batch, (3, 12), columns).padded()
    matches = ssd_ext.match(anchors, boxes * torch.tensor([width, height] * 2), ignore_threshold=0.4, force="ties")
    return torch.randn(batch, len(anchors), columns, generator=seeded(1)) - 4.6, (labels - 1).clamp(min=0), matches


def aligned_inputs(batch: int, boxes_per_image: int, columns: int = 80, trained: bool = True) -> tuple[Tensor, ...]:
    """The arguments of ``match_aligned`` for 8,400 points. A crowded image has smaller boxes.

    A trained head predicts, roughly, the box whose centre is nearest. An untrained one has one shape a level.
    """
    rng = seeded(2)
    levels = [grid_centres(SIDE, SIDE, stride) for stride in STRIDES]
    points = torch.cat(levels)
    sides = (0.02, 0.5 if boxes_per_image <= 50 else 0.12)
    boxes, labels = random_targets(batch, (boxes_per_image, boxes_per_image), columns, sides).padded()
    boxes, noise = boxes * SIDE, torch.randn(batch, len(points), 4, generator=rng)
    if trained:
        nearest = torch.stack([torch.cdist(points, (image[:, :2] + image[:, 2:]) / 2).argmin(1) for image in boxes])
        wanted = boxes.gather(1, nearest[..., None].expand(-1, -1, 4))
    else:
        sizes = torch.cat([torch.full_like(level, 15 * stride) for level, stride in zip(levels, STRIDES, strict=True)])
        wanted = corners(points, sizes).expand(batch, -1, -1)
    predicted = wanted + 0.1 * noise * (wanted[..., 2:] - wanted[..., :2]).repeat(1, 1, 2)
    scores = torch.randn(batch, len(points), columns, generator=rng).sub_(4).sigmoid_()
    return scores, predicted, points, boxes, labels - 1
