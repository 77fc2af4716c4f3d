"""What a model is trained to make small."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import ssd_ext
from ssd_detector.model.network import SSD

TOP_K = 10  # cells that learn each box
GAMMA = 1.0  # with the usual 2, faint false alarms cost so little that they crowd out faint objects
MIN_SIZE = 16.0  # twice the finest stride, so that even the smallest box holds a few cells' centres


class Losses(NamedTuple):
    """The two losses of a batch, and what both were divided by if that was at least 1."""

    classification: Tensor
    localization: Tensor
    positives: Tensor


def detection_losses(
    model: SSD,
    logits: Tensor,
    offsets: Tensor,
    boxes: Tensor,
    labels: Tensor,
    crowds: Tensor | None = None,
    *,
    priors: Tensor | None = None,
    by_position: bool = False,
    negative_ratio: float = 3.0,
    min_negatives: int = 16,
) -> Losses:
    """A pyramid's quality focal loss and GIoU loss, or a classic SSD's multibox loss.

    Args:
        logits, offsets: what ``model`` gave for a batch.
        boxes: ``[B, G, 4]`` in pixels of the input, padded with zeros.
        labels: ``[B, G]`` from 1, padded with zeros.
        crowds: ``[B, R, 4]`` regions that are neither objects nor background, padded with zeros.
        priors: from ``model.priors_at``, for images of another size than the model's input.
        by_position: give a box the cells of a pyramid whose priors fit it best, not those that predict it best.
        negative_ratio, min_negatives: how a classic SSD mines its negatives.
    """
    priors = model.priors if priors is None else priors
    if model.spec.is_pyramid:
        return _aligned_losses(priors, logits, offsets, boxes, labels - 1, crowds, by_position)
    matches = ssd_ext.match(priors, boxes, ignore_regions=crowds)
    losses = ssd_ext.multibox_loss(
        logits, offsets, priors, boxes, labels, matches=matches, ratio=negative_ratio, min_negatives=min_negatives
    )
    return Losses(*losses, (matches >= 0).sum())


def _aligned_losses(
    priors: Tensor,
    logits: Tensor,
    offsets: Tensor,
    boxes: Tensor,
    columns: Tensor,
    crowds: Tensor | None,
    by_position: bool,
) -> Losses:
    if not boxes.shape[1]:  # one row of padding keeps the gather below in bounds
        boxes, columns = boxes.new_zeros(len(boxes), 1, 4), columns.new_zeros(len(boxes), 1)
    points = (priors[:, :2] + priors[:, 2:]) / 2
    predicted = ssd_ext.decode(offsets, priors)
    assign = partial(ssd_ext.match_aligned, points=points, boxes=boxes, labels=columns, top_k=TOP_K, min_size=MIN_SIZE)
    if by_position:  # many priors have the same IoU with a box, and CIoU prefers those near its centre
        matches, quality = assign(priors.new_ones(logits.shape), priors.expand_as(predicted), beta=1, overlap="ciou")
    else:
        matches, quality = assign(logits.detach().float().sigmoid(), predicted.detach())
    if crowds is not None:  # a cell belongs to a crowd if its centre does
        centres = torch.cat([points - 0.5, points + 0.5], 1)
        in_crowd = ssd_ext.match(centres, boxes[:, :0], ignore_regions=crowds)
        matches = torch.where(matches >= 0, matches, in_crowd)

    classification = ssd_ext.focal_loss(logits, columns, matches, alpha=None, gamma=GAMMA, quality=quality).sum()
    targets = boxes.gather(1, matches.clamp(min=0)[..., None].expand(-1, -1, 4))
    localization = ((1 - _generalised_iou(predicted, targets)) * quality).sum()
    positives = quality.sum()
    return Losses(classification / positives.clamp(min=1), localization / positives.clamp(min=1), positives)


def _generalised_iou(a: Tensor, b: Tensor) -> Tensor:
    """The GIoU (Rezatofighi et al., 2019) of corresponding boxes."""
    (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = a.unbind(-1), b.unbind(-1)
    inter = (ax2.minimum(bx2) - ax1.maximum(bx1)).clamp(min=0) * (ay2.minimum(by2) - ay1.maximum(by1)).clamp(min=0)
    union = (ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - inter + 1e-6
    hull = (ax2.maximum(bx2) - ax1.minimum(bx1)) * (ay2.maximum(by2) - ay1.minimum(by1)) + 1e-6
    return inter / union - 1 + union / hull
