"""The twin of ``multibox_loss``."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ssd_ext.reference.box_coding import encode
from ssd_ext.reference.boxes import is_usable, take_boxes
from ssd_ext.reference.match import match
from ssd_ext.reference.mine_hard_negatives import mine_hard_negatives
from ssd_ext.reference.tensors import as_padded, real_type
from ssd_ext.results import MultiboxLoss


def multibox_loss(
    logits: Tensor,
    offsets: Tensor,
    priors: Tensor,
    boxes: Tensor | Sequence[Tensor],
    labels: Tensor | Sequence[Tensor],
    *,
    matches: Tensor | None = None,
    ratio: float = 3,
    min_negatives: int = 0,
    variances: Sequence[float] = (0.1, 0.2),
    reduction: str = "batch",
    class_weights: Tensor | None = None,
    label_smoothing: float = 0.0,
    beta: float = 1.0,
) -> MultiboxLoss:
    """Twin of :func:`ssd_ext.multibox_loss`. A bad label or match makes the loss NaN on every device."""
    boxes, labels = as_padded(boxes, (4,), priors.device).detach(), as_padded(labels, (), priors.device).long()
    if matches is None:
        matches = match(priors, boxes)
    real = real_type(logits, offsets, priors, boxes, logits if class_weights is None else class_weights)
    columns, box_count = logits.shape[2], boxes.shape[1]

    positive = matches >= 0
    index = matches.long().clamp(0, box_count - 1)
    boxes = boxes.to(real)
    sound = (is_usable(boxes) & (labels >= 1) & (labels < columns)).gather(1, index) & (matches < box_count)
    target = torch.where(positive & sound, labels.gather(1, index), 0)
    log_probabilities = logits.to(real).log_softmax(2)
    entropy = -log_probabilities.gather(2, target[..., None])[..., 0]
    counted = positive | mine_hard_negatives(entropy, matches, ratio=ratio, min_negatives=min_negatives)
    counted |= entropy.isnan()
    if class_weights is not None or label_smoothing:
        weights = None if class_weights is None else class_weights.detach().to(real)
        entropy = F.cross_entropy(
            logits.to(real).flatten(0, 1), target.flatten(), weights, reduction="none", label_smoothing=label_smoothing
        ).view_as(target)
    classification = torch.where(counted, entropy, 0).sum(1)

    error = offsets.to(real) - encode(take_boxes(boxes, index), priors, variances)
    error = torch.where(positive[..., None], error, 0)
    localization = F.smooth_l1_loss(error, torch.zeros_like(error), reduction="none", beta=beta).sum((1, 2))

    spoiled = torch.ones_like(classification).masked_fill((positive & ~sound).any(1), math.nan)
    return MultiboxLoss(
        *(_reduce(sums * spoiled, positive.sum(1), reduction) for sums in (classification, localization))
    )


def _reduce(sums: Tensor, positives: Tensor, reduction: str) -> Tensor:
    """Both tensors are ``[B]``."""
    if reduction == "none":
        return sums
    if reduction == "batch":
        return sums.sum() / positives.sum().clamp(min=1)
    return torch.where((positives > 0) | sums.isnan(), sums / positives.clamp(min=1), 0).sum() / max(len(sums), 1)
