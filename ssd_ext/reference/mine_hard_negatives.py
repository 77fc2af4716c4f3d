"""The twin of ``mine_hard_negatives``."""

import torch
from torch import Tensor

from ssd_ext.reference.match import BACKGROUND
from ssd_ext.reference.tensors import best_first


def mine_hard_negatives(loss: Tensor, matches: Tensor, *, ratio: float = 3, min_negatives: int = 0) -> Tensor:
    """Twin of :func:`ssd_ext.mine_hard_negatives`."""
    prior_count = loss.shape[1]
    positives = (matches >= 0).sum(1, keepdim=True)
    if ratio == int(ratio):
        quota = positives * min(int(ratio), prior_count)
    else:  # on the host, because some devices have no float64
        quota = (positives.cpu().double() * ratio).ceil().long().to(loss.device)
    order = best_first(loss.detach())
    background = (matches == BACKGROUND).gather(1, order)
    chosen = background & (background.cumsum(1) <= quota.clamp(min=min(min_negatives, prior_count)))
    return torch.zeros_like(chosen).scatter(1, order, chosen)
