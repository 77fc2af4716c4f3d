"""The twin of ``match``."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ssd_ext.reference.boxes import is_usable, pairwise_iou
from ssd_ext.reference.tensors import as_padded, real_type

BACKGROUND, IGNORED = -1, -2


def match(
    priors: Tensor,
    boxes: Tensor | Sequence[Tensor],
    *,
    threshold: float = 0.5,
    ignore_threshold: float | None = None,
    force: str = "bipartite",
) -> Tensor:
    """Twin of :func:`ssd_ext.match`."""
    boxes = as_padded(boxes, (4,), priors.device)
    real = real_type(priors, boxes)
    priors, boxes = priors.detach().to(real), boxes.detach().to(real)
    if len(priors) == 0:
        return boxes.new_empty((len(boxes), 0), dtype=torch.int64)

    # -1 is below every threshold, so a pair with an unusable side never matches.
    usable = is_usable(boxes)[:, :, None] & is_usable(priors)
    iou = torch.where(usable, pairwise_iou(boxes, priors), -1)  # [B, G, P]
    best_iou, best_box = iou.max(1)
    matches = torch.full_like(best_box, BACKGROUND)
    if ignore_threshold is not None:
        matches = matches.masked_fill(best_iou >= ignore_threshold, IGNORED)
    matches = torch.where(best_iou >= threshold, best_box, matches)

    if force == "none":
        return matches
    if force == "ties":
        tied = ((iou == iou.amax(2, keepdim=True)) & (iou > 0)).any(1)
        return torch.where(tied, best_box, matches)
    owners = _argmax_owners(iou) if force == "argmax" else _bipartite_owners(iou)
    return torch.where(owners >= 0, owners, matches)


def _argmax_owners(iou: Tensor) -> Tensor:
    """Give ``[B, P]``: the last box whose best prior this is, or -1."""
    best_iou, best_prior = iou.max(2)
    claims = torch.where(best_iou > 0, torch.arange(iou.shape[1], device=iou.device), -1)
    return best_prior.new_full((iou.shape[0], iou.shape[2]), -1).scatter_reduce(1, best_prior, claims, "amax")


def _bipartite_owners(iou: Tensor) -> Tensor:
    """Give ``[B, P]``: each prior's box in the greedy pairing, or -1.

    A free box and a free prior that prefer each other are a greedy pair, so each round takes all such pairs at once.
    """
    batch, box_count, prior_count = iou.shape
    best_iou, best_prior = iou.max(2)
    owners = best_prior.new_full((batch, prior_count), -1)
    free = best_iou > 0
    while free.any():
        image, box = free.nonzero().unbind(1)
        prior = best_prior[image, box]
        won = iou[image, :, prior].masked_fill(~free[image], -1).argmax(1) == box
        owners[image[won], prior[won]] = box[won]
        image, box = image[~won], box[~won]
        best_iou, best_prior[image, box] = iou[image, box].masked_fill(owners[image] >= 0, -1).max(1)
        free = iou.new_zeros((batch, box_count), dtype=torch.bool).index_put((image, box), best_iou > 0)
    return owners
