"""Batched PyTorch under ``torch.compile``.

Unlike the twins, these have fixed shapes and ignore ties and unusable boxes, which lets the compiler fuse more.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.peers import TOP_K, Contender, as_padded, with_backward
from benchmarks.peers.with_torchvision import best_survivors
from ssd_ext import reference


def fused(function: Callable[..., Any], fullgraph: bool = True) -> Callable[..., Any]:
    torch.compiler.reset()  # or the cells together would pass the limit on recompilations
    return torch.compile(function, fullgraph=fullgraph, dynamic=False)


def warmed(run: Callable[[], Any]) -> Contender:
    run()
    return Contender(run)


def contender(function: Callable[..., Any], *args: Any) -> Contender:
    return warmed(partial(fused(function), *args))


def overlaps(a: Tensor, b_columns: Tensor) -> Tensor:
    """``[..., N, 4]`` and ``[4, M]`` give ``[..., N, M]``."""
    (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = a[..., None].unbind(-2), b_columns
    inter = (ax2.minimum(bx2) - ax1.maximum(bx1)).relu() * (ay2.minimum(by2) - ay1.maximum(by1)).relu()
    return inter / ((ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - inter)


def offsets_of(boxes: Tensor, priors: Tensor) -> Tensor:
    """Coordinate by coordinate, which compiles to quicker code than the twin's pairs do."""
    (x1, y1, x2, y2), (left, top, right, bottom) = boxes.unbind(-1), priors.unbind(-1)
    width, height = right - left, bottom - top
    shift = [(x1 + x2 - left - right) / width, (y1 + y2 - top - bottom) / height]
    return 5 * torch.stack([*shift, ((x2 - x1) / width).log(), ((y2 - y1) / height).log()], -1)


def boxes_of(offsets: Tensor, priors: Tensor) -> Tensor:
    (dx, dy, dw, dh), (left, top, right, bottom) = offsets.unbind(-1), priors.unbind(-1)
    width, height = right - left, bottom - top
    x, y = left + (0.5 + 0.1 * dx) * width, top + (0.5 + 0.1 * dy) * height
    w, h = (0.5 * size * (0.2 * d).clamp(max=math.log(1000 / 16)).exp() for size, d in [(width, dw), (height, dh)])
    return torch.stack([x - w, y - h, x + w, y + h], -1)


def assign(prior_columns: Tensor, boxes: Tensor) -> Tensor:
    iou = overlaps(boxes, prior_columns)
    (best_iou, best_box), (box_iou, best_prior) = iou.max(1), iou.max(2)
    claims = torch.where(box_iou > 0, torch.arange(boxes.shape[1], device=boxes.device), -1)
    owners = torch.full_like(best_box, -1).scatter_reduce(1, best_prior, claims, "amax")
    return torch.where(owners >= 0, owners, torch.where(best_iou >= 0.5, best_box, -1))


@torch.compiler.disable
def highest(loss: Tensor, quota: Tensor) -> Tensor:
    """Quicker than a sort, but its size depends on the data, which breaks the graph."""
    return loss.topk(int(quota.max()) + 1).values


def mine(loss: Tensor, matches: Tensor, by_topk: bool = False) -> Tensor:
    loss = loss.masked_fill(matches != -1, -torch.inf)
    quota = (3 * (matches >= 0).sum(1, keepdim=True)).clamp(max=loss.shape[1] - 1)
    ranked = highest(loss, quota) if by_topk else loss.sort(1, descending=True).values
    return loss > ranked.gather(1, quota)


def losses(
    logits: Tensor, offsets: Tensor, priors: Tensor, prior_columns: Tensor, boxes: Tensor, labels: Tensor, by_topk: bool
) -> tuple[Tensor, Tensor]:
    matches = assign(prior_columns, boxes)
    positive, index = matches >= 0, matches.clamp(min=0)
    target = labels.gather(1, index) * positive
    entropy = F.cross_entropy(logits.float().flatten(0, 1), target.flatten(), reduction="none").view_as(target)
    wanted = reference.encode(boxes.gather(1, index[..., None].expand(-1, -1, 4)), priors)
    distance = F.smooth_l1_loss(offsets.float(), wanted, reduction="none").sum(2)
    counted = positive | mine(entropy.detach(), matches, by_topk)
    count = positive.sum().clamp(min=1)
    return (entropy * counted).sum() / count, (distance * positive).sum() / count


def candidates(logits: Tensor, offsets: Tensor, priors: Tensor, limits: Tensor) -> tuple[Tensor, ...]:
    boxes = reference.decode(offsets, priors).clamp(min=0).minimum(limits)
    return boxes, *logits.float().softmax(2)[..., 1:].transpose(1, 2).topk(TOP_K)


def box_iou(a: Tensor, b: Tensor) -> Contender:
    columns = b.movedim(-1, 0).contiguous()
    return contender(overlaps, a, columns if b.ndim == 2 else columns[:, :, None])


def match(priors: Tensor, boxes: Tensor) -> Contender:
    return contender(assign, priors.T.contiguous(), as_padded(boxes))


def encode(boxes: Tensor, priors: Tensor) -> Contender:
    return contender(offsets_of, boxes, priors)


def decode(offsets: Tensor, priors: Tensor) -> Contender:
    return contender(boxes_of, offsets, priors)


def mine_hard_negatives(loss: Tensor, matches: Tensor) -> Contender:
    return contender(mine, loss, matches)


def mine_hard_negatives_by_topk(loss: Tensor, matches: Tensor) -> Contender:
    return warmed(partial(fused(mine, fullgraph=False), loss, matches, by_topk=True))


def multibox_loss(
    logits: Tensor, offsets: Tensor, priors: Tensor, boxes: Tensor, labels: Tensor, by_topk: bool = False
) -> Contender:
    targets = priors, priors.T.contiguous(), as_padded(boxes), as_padded(labels)
    return warmed(with_backward(fused(losses, not by_topk), logits, offsets, *targets, by_topk).run)


multibox_loss_by_topk = partial(multibox_loss, by_topk=True)


def detect(logits: Tensor, offsets: Tensor, priors: Tensor, image_size: tuple[int, int]) -> Contender:
    """Exact NMS has no fixed shape, so torchvision does that part."""
    front = contender(candidates, logits, offsets, priors, priors.new_tensor(image_size[::-1] * 2)).run
    return Contender(lambda: [best_survivors(*image, first_label=1) for image in zip(*front(), strict=True)])
