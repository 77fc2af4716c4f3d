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
    force_threshold: float = 0.0,
    ignore_regions: Tensor | Sequence[Tensor] | None = None,
) -> Tensor:
    """Twin of :func:`ssd_ext.match`."""
    boxes = as_padded(boxes, (4,), priors.device)
    regions = None if ignore_regions is None else as_padded(ignore_regions, (4,), priors.device)
    real = real_type(priors, boxes, boxes if regions is None else regions)
    priors, boxes = priors.detach().to(real), boxes.detach().to(real)
    if priors.shape[-2] == 0:
        return boxes.new_empty((len(boxes), 0), dtype=torch.int64)

    # -1 is below every threshold, so a pair with an unusable side never matches.
    usable = is_usable(boxes)[:, :, None] & is_usable(priors)[..., None, :]
    iou = torch.where(usable, pairwise_iou(boxes, priors), -1)  # [B, G, P]
    best_iou, best_box = iou.max(1)
    matches = torch.full_like(best_box, BACKGROUND)
    if ignore_threshold is not None:
        matches = matches.masked_fill(best_iou >= ignore_threshold, IGNORED)
    matches = torch.where(best_iou >= threshold, best_box, matches)

    if force != "none":
        owners = _owners(iou.masked_fill(iou < force_threshold, -1) if force_threshold else iou, best_box, force)
        matches = torch.where(owners >= 0, owners, matches)
    if regions is not None:
        matches = matches.masked_fill((matches == BACKGROUND) & _mostly_inside(priors, regions.to(real)), IGNORED)
    return matches


def _mostly_inside(priors: Tensor, regions: Tensor) -> Tensor:
    """Give ``[B, P]``: whether one region holds more than half of the prior's area."""
    priors, regions = priors[..., None, :, :], regions[:, :, None]
    sides = torch.minimum(priors[..., 2:], regions[..., 2:]) - torch.maximum(priors[..., :2], regions[..., :2])
    shared, area = sides.clamp(min=0).prod(-1), (priors[..., 2:] - priors[..., :2]).prod(-1)
    return (is_usable(priors) & is_usable(regions) & (2 * shared > area)).any(1)


def _owners(iou: Tensor, best_box: Tensor, force: str) -> Tensor:
    """Give ``[B, P]``: the box that ``force`` gives each prior, or -1."""
    if force == "bipartite":
        return _bipartite_owners(iou)
    if force == "argmax":
        return _argmax_owners(iou)
    tied = (iou == iou.amax(2, keepdim=True)) & (iou > 0)
    if force == "ties":
        return torch.where(tied.any(1), best_box, -1)
    return torch.where(tied, torch.arange(iou.shape[1], dtype=torch.int32, device=iou.device)[:, None], -1).amax(1)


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
