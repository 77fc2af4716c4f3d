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
) -> MultiboxLoss:
    """Twin of :func:`ssd_ext.multibox_loss`. A bad label or match makes the loss NaN on every device."""
    boxes, labels = as_padded(boxes, (4,), priors.device).detach(), as_padded(labels, (), priors.device).long()
    if matches is None:
        matches = match(priors, boxes)
    real = real_type(logits, offsets, priors, boxes)
    columns, box_count = logits.shape[2], boxes.shape[1]

    positive = matches >= 0
    index = matches.long().clamp(0, box_count - 1)
    boxes = boxes.to(real)
    sound = (is_usable(boxes) & (labels >= 1) & (labels < columns)).gather(1, index) & (matches < box_count)
    target = torch.where(positive & sound, labels.gather(1, index), 0)
    entropy = -logits.to(real).log_softmax(2).gather(2, target[..., None])[..., 0]
    counted = positive | mine_hard_negatives(entropy, matches, ratio=ratio, min_negatives=min_negatives)
    classification = torch.where(counted | entropy.isnan(), entropy, 0).sum()

    error = offsets.to(real) - encode(take_boxes(boxes, index), priors, variances)
    error = torch.where(positive[..., None], error, 0)
    localization = F.smooth_l1_loss(error, torch.zeros_like(error), reduction="sum")

    divisor = positive.sum().clamp(min=1).to(real).masked_fill((positive & ~sound).any(), math.nan)
    return MultiboxLoss(classification / divisor, localization / divisor)
