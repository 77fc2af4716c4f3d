"""The usual PyTorch for ``focal_loss`` and ``match_aligned``, and batched forms of it under ``torch.compile``."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import sigmoid_focal_loss

from benchmarks.peers import Contender, with_backward
from benchmarks.peers.with_compile import contender, fused, warmed


def _retinanet_loop(logits: Tensor, labels: Tensor, matches: Tensor, gamma: float = 2) -> Tensor:
    sums = []
    for scores, classes, owners in zip(logits, labels, matches, strict=True):
        positive, counted, targets = owners >= 0, owners != -2, torch.zeros_like(scores, dtype=torch.float32)
        targets[positive, classes[owners[positive]]] = 1
        sums.append(sigmoid_focal_loss(scores[counted].float(), targets[counted], gamma=gamma, reduction="sum"))
    return torch.stack(sums)


def _targets(logits: Tensor, labels: Tensor, matches: Tensor) -> Tensor:
    columns = torch.where(matches >= 0, labels.gather(1, matches.clamp(min=0)), -1)
    return (columns[..., None] == torch.arange(logits.shape[2], device=logits.device)).float()


def _batched_focal(
    logits: Tensor, labels: Tensor, matches: Tensor, alpha: float | None = 0.25, gamma: float = 2
) -> Tensor:
    """For hard targets the loss is a function of the logit with its sign turned, which halves the arithmetic."""
    positive = _targets(logits, labels, matches) > 0
    wrong = torch.where(positive, -logits, logits).float()
    terms = F.softplus(wrong) * wrong.sigmoid() ** gamma if gamma else F.softplus(wrong)
    if alpha is not None:
        terms = terms * torch.where(positive, alpha, 1 - alpha)
    return (terms.sum(2) * (matches != -2)).sum(1)


def _bce(logits: Tensor, labels: Tensor, matches: Tensor) -> Tensor:
    positive = (matches >= 0).nonzero(as_tuple=True)
    targets = torch.zeros_like(logits)
    targets[(*positive, labels[positive[0], matches[positive]])] = 1
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum((1, 2))


def focal_loop(*args: Tensor, **options: Any) -> Contender:
    return with_backward(partial(_retinanet_loop, **options), *args, differentiable=1)


def bce(*args: Tensor, **options: Any) -> Contender:
    return with_backward(_bce, *args, differentiable=1)


def focal_compiled(*args: Tensor, **options: Any) -> Contender:
    loss = partial(fused(_batched_focal), **options)
    return warmed(with_backward(loss, *args, differentiable=1).run)


def _ciou(a: Tensor, b: Tensor) -> Tensor:
    (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = a, b
    inter = (ax2.minimum(bx2) - ax1.maximum(bx1)).relu() * (ay2.minimum(by2) - ay1.maximum(by1)).relu()
    iou = inter / ((ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - inter)
    diagonal = (ax2.maximum(bx2) - ax1.minimum(bx1)) ** 2 + (ay2.maximum(by2) - ay1.minimum(by1)) ** 2
    distance = ((ax1 + ax2 - bx1 - bx2) ** 2 + (ay1 + ay2 - by1 - by2) ** 2) / (4 * diagonal)
    aspect = 4 / math.pi**2 * (((ax2 - ax1) / (ay2 - ay1)).atan() - ((bx2 - bx1) / (by2 - by1)).atan()) ** 2
    return (iou - distance - aspect**2 / (aspect + 1 - iou + 1e-7)).relu()


def _aligned(
    scores: Tensor, predicted: Tensor, points: Tensor, boxes: Tensor, labels: Tensor, *, sparse: bool
) -> tuple[Tensor, Tensor]:
    """On ``[B, G, P]`` tensors. ``sparse`` scores only the candidates, which is quicker unless it is compiled."""
    (x, y), corners = points.T.contiguous(), boxes.permute(2, 0, 1)[..., None]
    inside = (corners[0] < x) & (x < corners[2]) & (corners[1] < y) & (y < corners[3])
    if sparse:
        image, box, point = pairs = inside.nonzero(as_tuple=True)
        overlap, metric = scores.new_zeros(2, *inside.shape)
        overlap[pairs] = found = _ciou(boxes[image, box].T, predicted[image, point].T)
        metric[pairs] = scores[image, point, labels[image, box]].sqrt() * found**6
    else:
        overlap = torch.where(inside, _ciou(corners, predicted.permute(2, 0, 1).contiguous()[:, :, None]), 0)
        metric = scores.mT[torch.arange(len(labels), device=labels.device)[:, None], labels].sqrt() * overlap**6

    # From here on only the [B, G x 10] picks matter.
    best, picks = (part.flatten(1) for part in metric.topk(10))
    pickers = torch.arange(best.shape[1], device=best.device) // 10
    counts = torch.zeros_like(scores[..., 0], dtype=torch.int64).scatter_add(1, picks, (best > 0).long())
    only = torch.zeros_like(counts).scatter_add(1, picks, (best > 0) * pickers)
    owner = torch.where(counts > 1, overlap.max(1).indices, only)
    metric, overlap = (values.gather(1, owner[:, None])[:, 0] * (counts > 0) for values in (metric, overlap))
    top_metric, top_overlap = (
        torch.zeros_like(boxes[..., 0]).scatter_reduce(1, owner, values, "amax").gather(1, owner)
        for values in (metric, overlap)
    )
    return torch.where(counts > 0, owner, -1), metric * top_overlap / (top_metric + 1e-9)


def aligned_eager(*args: Tensor, **options: Any) -> Contender:
    return Contender(partial(_aligned, *args, sparse=True))


def aligned_compiled(*args: Tensor, **options: Any) -> Contender:
    return contender(partial(_aligned, sparse=False), *args)
