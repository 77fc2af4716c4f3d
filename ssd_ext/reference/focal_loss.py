"""The twin of ``focal_loss``."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ssd_ext.reference.tensors import as_padded, real_type


def focal_loss(
    logits: Tensor,
    labels: Tensor | Sequence[Tensor],
    matches: Tensor,
    *,
    alpha: float | None = 0.25,
    gamma: float = 2.0,
    quality: Tensor | None = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    """Twin of :func:`ssd_ext.focal_loss`. A bad label or match makes its image's loss NaN on every device."""
    x = logits.to(real_type(logits) if quality is None else real_type(logits, quality))
    columns, positive = x.shape[2], matches >= 0
    label = torch.where(positive, _matched_labels(labels, matches), -1)
    target = (label[..., None] == torch.arange(columns, device=x.device)).to(x.dtype)
    if quality is not None:
        target = torch.where(target > 0, quality.detach().to(x.dtype)[..., None], 0)

    # These forms keep their precision where sigmoid(x) rounds to 1.
    smoothed = target * (1 - label_smoothing) + label_smoothing / 2
    terms = -(smoothed * F.logsigmoid(x) + (1 - smoothed) * F.logsigmoid(-x))
    if gamma != 0:
        error = (target * torch.sigmoid(-x) - (1 - target) * torch.sigmoid(x)).abs()
        exact = error < torch.finfo(x.dtype).tiny  # where the power's slope can be infinite
        terms = terms * error.masked_fill(exact, 1).pow(gamma).masked_fill(exact, 0)
    if alpha is not None:
        terms = terms * (alpha * target + (1 - alpha) * (1 - target))

    loss = (terms.sum(2) * (matches >= -1)).sum(1)
    unsound = (positive & ((label < 0) | (label >= columns))).any(1) | ~loss.isfinite()
    return loss * torch.ones_like(loss).masked_fill(unsound, math.nan)


def _matched_labels(labels: Tensor | Sequence[Tensor], matches: Tensor) -> Tensor:
    """Give ``[B, P]``: the label of each prior's box, or -1 where the image has no such box."""
    counted_from_1 = labels.long() + 1 if isinstance(labels, Tensor) else [part.long() + 1 for part in labels]
    padded = F.pad(as_padded(counted_from_1, (), matches.device).long(), (0, 1))
    return padded.gather(1, matches.long().clamp(0, padded.shape[1] - 1)) - 1
