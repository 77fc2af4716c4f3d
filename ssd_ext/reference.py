"""The ops in plain PyTorch: the definition that the kernels are tested against, and the fallback on other devices.

Names, signatures and results are those of :mod:`ssd_ext`. Arguments are assumed to be valid.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ssd_ext.results import Detections, MultiboxLoss

__all__ = [
    "batched_nms",
    "box_iou",
    "decode",
    "detect",
    "encode",
    "match",
    "mine_hard_negatives",
    "multibox_loss",
    "multiclass_nms",
    "nms",
]

_BACKGROUND, _IGNORED = -1, -2
_MAX_LOG_GROWTH = math.log(1000 / 16)
# NMS compares _NMS_BLOCK candidates with _NMS_RIVALS kept boxes at a time, which bounds its memory.
_NMS_BLOCK, _NMS_RIVALS = 256, 2048


def box_iou(a: Tensor, b: Tensor) -> Tensor:
    """Twin of :func:`ssd_ext.box_iou`."""
    real = _real_type(a, b)
    return _pairwise_iou(a.to(real), b.to(real))


def match(
    priors: Tensor,
    boxes: Tensor | Sequence[Tensor],
    *,
    threshold: float = 0.5,
    ignore_threshold: float | None = None,
    force: str = "bipartite",
) -> Tensor:
    """Twin of :func:`ssd_ext.match`."""
    boxes = _padded(boxes, (4,), priors.device)
    real = _real_type(priors, boxes)
    priors, boxes = priors.detach().to(real), boxes.detach().to(real)
    if len(priors) == 0:
        return boxes.new_empty((len(boxes), 0), dtype=torch.int64)

    # -1 is below every threshold, so a pair with an unusable side never matches.
    usable = _usable(boxes)[:, :, None] & _usable(priors)
    iou = torch.where(usable, _pairwise_iou(boxes, priors), -1)  # [B, G, P]
    best_iou, best_box = iou.max(1)
    matches = torch.full_like(best_box, _BACKGROUND)
    if ignore_threshold is not None:
        matches = matches.masked_fill(best_iou >= ignore_threshold, _IGNORED)
    matches = torch.where(best_iou >= threshold, best_box, matches)

    if force == "none":
        return matches
    if force == "ties":
        tied = ((iou == iou.amax(2, keepdim=True)) & (iou > 0)).any(1)
        return torch.where(tied, best_box, matches)
    owners = _argmax_owners(iou) if force == "argmax" else _bipartite_owners(iou)
    return torch.where(owners >= 0, owners, matches)


def encode(boxes: Tensor, priors: Tensor, variances: Sequence[float] = (0.1, 0.2)) -> Tensor:
    """Twin of :func:`ssd_ext.encode`."""
    real = _real_type(boxes, priors)
    centre, size = _centre_and_size(boxes.to(real))
    prior_centre, prior_size = _centre_and_size(priors.detach().to(real))
    shift = (centre - prior_centre) / (variances[0] * prior_size)
    return torch.cat([shift, torch.log(size / prior_size) / variances[1]], -1)


def decode(offsets: Tensor, priors: Tensor, variances: Sequence[float] = (0.1, 0.2)) -> Tensor:
    """Twin of :func:`ssd_ext.decode`."""
    real = _real_type(offsets, priors)
    offsets = offsets.to(real)
    prior_centre, prior_size = _centre_and_size(priors.detach().to(real))
    centre = offsets[..., :2] * variances[0] * prior_size + prior_centre
    size = torch.exp((offsets[..., 2:] * variances[1]).clamp(max=_MAX_LOG_GROWTH)) * prior_size
    return torch.cat([centre - 0.5 * size, centre + 0.5 * size], -1)


def mine_hard_negatives(loss: Tensor, matches: Tensor, *, ratio: float = 3, min_negatives: int = 0) -> Tensor:
    """Twin of :func:`ssd_ext.mine_hard_negatives`."""
    prior_count = loss.shape[1]
    positives = (matches >= 0).sum(1, keepdim=True)
    if ratio == int(ratio):
        quota = positives * min(int(ratio), prior_count)
    else:  # on the host, because some devices have no float64
        quota = (positives.cpu().double() * ratio).ceil().long().to(loss.device)
    order = _best_first(loss.detach())
    background = (matches == _BACKGROUND).gather(1, order)
    chosen = background & (background.cumsum(1) <= quota.clamp(min=min(min_negatives, prior_count)))
    return torch.zeros_like(chosen).scatter(1, order, chosen)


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
    boxes, labels = _padded(boxes, (4,), priors.device).detach(), _padded(labels, (), priors.device).long()
    if matches is None:
        matches = match(priors, boxes)
    real = _real_type(logits, offsets, priors, boxes)
    columns, box_count = logits.shape[2], boxes.shape[1]

    positive = matches >= 0
    index = matches.long().clamp(0, box_count - 1)
    boxes = boxes.to(real)
    sound = (_usable(boxes) & (labels >= 1) & (labels < columns)).gather(1, index) & (matches < box_count)
    target = torch.where(positive & sound, labels.gather(1, index), 0)
    entropy = -logits.to(real).log_softmax(2).gather(2, target[..., None])[..., 0]
    counted = positive | mine_hard_negatives(entropy, matches, ratio=ratio, min_negatives=min_negatives)
    classification = torch.where(counted | entropy.isnan(), entropy, 0).sum()

    error = offsets.to(real) - encode(_take_boxes(boxes, index), priors, variances)
    error = torch.where(positive[..., None], error, 0)
    localization = F.smooth_l1_loss(error, torch.zeros_like(error), reduction="sum")

    divisor = positive.sum().clamp(min=1).to(real).masked_fill((positive & ~sound).any(), math.nan)
    return MultiboxLoss(classification / divisor, localization / divisor)


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Twin of :func:`ssd_ext.nms`."""
    order = _best_first(scores.detach())
    boxes = boxes.detach().to(_real_type(boxes, scores))
    return order[_survivors(boxes[None, order], None, ~scores[None, order].isnan(), iou_threshold)[0]]


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """Twin of :func:`ssd_ext.batched_nms`."""
    order = _best_first(scores.detach())
    by_class = order[idxs[order].argsort(stable=True)]  # so that a block meets few classes
    boxes = boxes.detach().to(_real_type(boxes, scores))
    alive = _survivors(boxes[None, by_class], idxs[None, by_class], ~scores[None, by_class].isnan(), iou_threshold)[0]
    return order[torch.zeros_like(alive).scatter(0, by_class, alive)[order]]


def multiclass_nms(
    boxes: Tensor,
    scores: Tensor,
    *,
    score_threshold: float = 0.01,
    top_k: int | None = 400,
    iou_threshold: float = 0.45,
    max_detections: int = 200,
    class_agnostic: bool = False,
    best_class_only: bool = False,
) -> Detections:
    """Twin of :func:`ssd_ext.multiclass_nms`."""
    real = _real_type(boxes, scores)
    boxes, scores = boxes.detach().to(real), scores.detach().to(real)
    if scores.numel() == 0:  # one prior that cannot pass keeps every gather in bounds
        boxes, scores = boxes.new_zeros(len(boxes), 1, 4), scores.new_full((len(boxes), 1, 1), math.nan)
    columns = scores.shape[2]

    flat, valid = _true_positions(_candidates(scores, score_threshold, top_k, best_class_only).flatten(1))
    scores = scores.flatten(1)
    flat = flat.gather(1, _best_first(scores.gather(1, flat).masked_fill(~valid, -math.inf)))
    classes = None if class_agnostic else flat % columns
    alive = _survivors(_take_boxes(boxes, flat // columns), classes, valid, iou_threshold, max_detections)

    position, found = _true_positions(alive, max_detections)
    flat = F.pad(flat, (0, 1)).gather(1, position)
    return Detections(
        boxes=_take_boxes(boxes, flat // columns).masked_fill(~found[..., None], 0),
        scores=scores.gather(1, flat).masked_fill(~found, 0),
        labels=(flat % columns).masked_fill(~found, -1),
        indices=(flat // columns).masked_fill(~found, -1),
        counts=found.sum(1),
    )


def detect(
    logits: Tensor,
    offsets: Tensor,
    priors: Tensor,
    *,
    activation: str = "softmax",
    image_size: Tensor | Sequence[float] | None = None,
    variances: Sequence[float] = (0.1, 0.2),
    score_threshold: float = 0.01,
    top_k: int | None = 400,
    iou_threshold: float = 0.45,
    max_detections: int = 200,
    class_agnostic: bool = False,
    best_class_only: bool = False,
) -> Detections:
    """Twin of :func:`ssd_ext.detect`."""
    real = _real_type(logits, offsets, priors)
    logits = logits.detach().to(real)
    boxes = decode(offsets.detach().to(real), priors, variances)
    if image_size is not None:
        height_width = torch.as_tensor(image_size, dtype=real, device=boxes.device).detach().reshape(-1, 1, 2)
        boxes = torch.minimum(boxes.clamp(min=0), height_width.flip(2).repeat(1, 1, 2))
    softmax = activation == "softmax"
    # torch.sigmoid rounds a tensor's last few elements differently from the rest, which would break ties.
    scores = logits.softmax(2)[..., 1:] if softmax else logits.neg().exp_().add_(1).reciprocal_()
    found = multiclass_nms(
        boxes,
        scores,
        score_threshold=score_threshold,
        top_k=top_k,
        iou_threshold=iou_threshold,
        max_detections=max_detections,
        class_agnostic=class_agnostic,
        best_class_only=best_class_only,
    )
    return found._replace(labels=found.labels + (found.labels >= 0)) if softmax else found


def _real_type(*tensors: Tensor) -> torch.dtype:
    return torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32


def _padded(items: Tensor | Sequence[Tensor], item_shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Give ``[B, G, *item_shape]`` with G >= 1, so that reductions and gathers over G are defined."""
    if not isinstance(items, Tensor):
        if len(items) == 0:
            return torch.zeros(0, 1, *item_shape, device=device)
        dtype = _real_type(*items) if item_shape else torch.int64
        items = pad_sequence([item.reshape(-1, *item_shape).to(dtype) for item in items], batch_first=True)
    return items if items.shape[1] else items.new_zeros(len(items), 1, *item_shape)


def _centre_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    size = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2] + 0.5 * size, size


def _usable(boxes: Tensor) -> Tensor:
    """Tell which boxes are neither empty, inverted nor infinite."""
    width, height = (boxes[..., 2:] - boxes[..., :2]).unbind(-1)
    area = width * height
    return (width > 0) & (area > 0) & (area < math.inf)


def _corners_and_area(boxes: Tensor) -> tuple[Tensor, ...]:
    """An unusable box becomes a point of area 1, whose IoU with anything is 0."""
    usable = _usable(boxes)
    x1, y1, x2, y2 = torch.where(usable[..., None], boxes, 0).movedim(-1, 0).contiguous()
    return x1, y1, x2, y2, torch.where(usable, (x2 - x1) * (y2 - y1), 1)


def _pairwise_iou(a: Tensor, b: Tensor) -> Tensor:
    """``[..., N, 4]`` and ``[..., M, 4]`` give ``[..., N, M]``."""
    ax1, ay1, ax2, ay2, area_a = (part[..., :, None] for part in _corners_and_area(a))
    bx1, by1, bx2, by2, area_b = (part[..., None, :] for part in _corners_and_area(b))
    width = (torch.minimum(ax2, bx2) - torch.maximum(ax1, bx1)).clamp(min=0)
    height = (torch.minimum(ay2, by2) - torch.maximum(ay1, by1)).clamp(min=0)
    inter = width * height
    return inter / (area_a + area_b - inter)


def _take_boxes(boxes: Tensor, index: Tensor) -> Tensor:
    return boxes.gather(1, index[..., None].expand(-1, -1, 4))


def _best_first(scores: Tensor) -> Tensor:
    """Order the last axis: NaN, then descending, with ties to the lower index."""
    return (scores + 0).argsort(dim=-1, descending=True, stable=True)  # adding 0 turns -0 into 0


def _true_positions(mask: Tensor, width: int | None = None) -> tuple[Tensor, Tensor]:
    """List each row's first ``width`` true positions (default: all), padded with 0, and say which are real."""
    counts = mask.sum(1)
    longest = int(counts.max()) if len(counts) else 0
    width = longest if width is None else width
    real = torch.arange(max(longest, width), device=mask.device) < counts[:, None]
    positions = torch.zeros_like(real, dtype=torch.int64).masked_scatter(real, mask.nonzero()[:, 1])
    return positions[:, :width], real[:, :width]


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


def _candidates(scores: Tensor, score_threshold: float, top_k: int | None, best_class_only: bool) -> Tensor:
    """Give the ``[B, P, C]`` mask of the scores that enter NMS."""
    passing = scores > score_threshold
    if best_class_only:
        best = scores.masked_fill(~passing, -math.inf).argmax(2, keepdim=True)
        passing &= best == torch.arange(scores.shape[2], device=scores.device)
    if top_k is not None:
        image, column = (passing.sum(1) > top_k).nonzero().unbind(1)
        crowded = scores[image, :, column].masked_fill(~passing[image, :, column], -math.inf)  # [classes over, P]
        passing[image, :, column] = torch.zeros_like(crowded, dtype=torch.bool).scatter(
            1, _best_first(crowded)[:, :top_k], True
        )
    return passing


def _survivors(
    boxes: Tensor, classes: Tensor | None, valid: Tensor, iou_threshold: float, enough: int | None = None
) -> Tensor:
    """Run greedy NMS on ``[B, N, 4]`` boxes, earlier ones first, until every image has ``enough``. Gives a mask."""

    def suppresses(rivals: Tensor, block: slice) -> Tensor:  # [B, rivals, block]
        overlap = _pairwise_iou(_take_boxes(boxes, rivals), boxes[:, block]) > iou_threshold
        return (
            overlap if classes is None else overlap & (classes.gather(1, rivals)[..., None] == classes[:, None, block])
        )

    alive = torch.zeros_like(valid)
    everyone = torch.arange(valid.shape[1], device=valid.device).expand_as(valid)
    for start in range(0, valid.shape[1], _NMS_BLOCK):
        block = slice(start, start + _NMS_BLOCK)
        earlier = alive[:, :start]
        if enough is not None and ((earlier.sum(1) >= enough) | ~valid[:, start]).all():
            break
        if classes is not None:
            earlier = earlier & (classes[:, :start] >= classes[:, block].amin(1, keepdim=True))
        hopeful = valid[:, block]
        for rivals, real in zip(*(part.split(_NMS_RIVALS, 1) for part in _true_positions(earlier)), strict=True):
            hopeful = hopeful & ~(suppresses(rivals, block) & real[..., None]).any(1)

        # Within the block, each round settles at least one more box; the fixed point is the greedy result.
        beats = suppresses(everyone[:, block], block).triu(1)
        kept = hopeful
        while not torch.equal(revised := hopeful & ~(beats & kept[..., None]).any(1), kept):
            kept = revised
        alive[:, block] = kept
    return alive
