"""The twin of ``match_aligned``."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ssd_ext.reference.boxes import centre_and_size, is_usable, pairwise_iou
from ssd_ext.reference.tensors import as_padded, best_first, real_type

_LARGEST_MULTIPLIED = 16  # exponents up to this are taken by multiplying, as in `Power` of match_aligned.h


def match_aligned(
    scores: Tensor,
    predicted: Tensor,
    points: Tensor,
    boxes: Tensor | Sequence[Tensor],
    labels: Tensor | Sequence[Tensor],
    *,
    top_k: int = 10,
    alpha: float = 0.5,
    beta: float = 6.0,
    overlap: str = "iou",
    min_size: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Twin of :func:`ssd_ext.match_aligned`. A bad label makes its image's quality NaN on every device."""
    boxes, labels = as_padded(boxes, (4,), points.device), as_padded(labels, (), points.device).long()
    real = real_type(scores, predicted, points, boxes)
    predicted, points, boxes = (tensor.detach().to(real) for tensor in (predicted, points, boxes))
    (batch, point_count, columns), box_count = scores.shape, boxes.shape[1]

    # From here on, a vector has one entry for each pair of a box and a point inside it.
    image, box, point = _holds(boxes, points, min_size).nonzero().unbind(1)
    of_box, of_point = image * box_count + box, image * point_count + point
    overlaps = (_ciou if overlap == "ciou" else _iou)(boxes[image, box], predicted[image, point])
    score = scores.detach()[image, point, labels[image, box].clamp(0, columns - 1)].to(real)
    metric = _power(score, alpha) * _power(overlaps, beta)
    metric = torch.where(metric > 0, metric, 0)

    picked = (metric > 0) & (_ranks(metric, of_box) < top_k)
    picks = torch.bincount(of_point[picked], minlength=batch * point_count)[of_point]
    won = torch.where(picks > 1, _ranks(overlaps, of_point) == 0, picked)
    box, of_box, of_point, overlaps, metric = (vector[won] for vector in (box, of_box, of_point, overlaps, metric))

    def best(values: Tensor) -> Tensor:
        return values.new_zeros(batch * box_count).scatter_reduce(0, of_box, values, "amax")[of_box]

    matches = box.new_full((batch * point_count,), -1).scatter(0, of_point, box)
    quality = metric.new_zeros(batch * point_count).scatter(
        0, of_point, metric * best(overlaps) / (best(metric) + 1e-9)
    )
    unsound = (is_usable(boxes) & ((labels < 0) | (labels >= columns))).any(1, keepdim=True)
    return matches.view(batch, point_count), quality.view(batch, point_count).masked_fill(unsound, math.nan)


def _holds(boxes: Tensor, points: Tensor, min_size: float) -> Tensor:
    """Give ``[B, G, P]``: whether the point is strictly inside the widened box."""
    centre, size = centre_and_size(boxes)
    x1, y1 = torch.where(size < min_size, centre - min_size / 2, boxes[..., :2])[..., None].unbind(2)
    x2, y2 = torch.where(size < min_size, centre + min_size / 2, boxes[..., 2:])[..., None].unbind(2)
    x, y = points.T.contiguous()
    return is_usable(boxes)[..., None] & (x1 < x) & (x < x2) & (y1 < y) & (y < y2)


def _iou(a: Tensor, b: Tensor) -> Tensor:
    return pairwise_iou(a[:, None], b[:, None])[:, 0, 0]


def _ciou(a: Tensor, b: Tensor) -> Tensor:
    """Give the complete IoU (Zheng et al., 2020) of each row's two boxes, clamped at 0."""
    iou = _iou(a, b)
    (centre_a, size_a), (centre_b, size_b) = centre_and_size(a), centre_and_size(b)
    hull = torch.maximum(a[:, 2:], b[:, 2:]) - torch.minimum(a[:, :2], b[:, :2])
    distance = (centre_a - centre_b).square().sum(1) / hull.square().sum(1)
    aspect = (4 / math.pi**2) * (torch.atan2(*size_a.unbind(1)) - torch.atan2(*size_b.unbind(1))).square()
    ciou = iou - (distance + aspect * aspect / (aspect + (1 - iou) + 1e-7))
    return torch.where(ciou > 0, ciou, 0)


def _power(base: Tensor, exponent: float) -> Tensor:
    """Take whole and half powers by steps that round alike on every device, which ``pow`` does not."""
    if exponent > _LARGEST_MULTIPLIED or exponent % 0.5:
        return base.pow(exponent)
    result = base.sqrt() if exponent % 1 else torch.ones_like(base)
    for bit in reversed(f"{int(exponent):b}"):
        result = result * base if bit == "1" else result
        base = base * base
    return result


def _ranks(values: Tensor, groups: Tensor) -> Tensor:
    """Give each value's place within its group, from 0 for the highest. Ties go to the earlier entry."""
    order = best_first(values)
    ordered_groups, by_group = groups[order].sort(stable=True)
    places = torch.arange(len(values), device=values.device) - torch.searchsorted(ordered_groups, ordered_groups)
    return places.scatter(0, order[by_group], places)
