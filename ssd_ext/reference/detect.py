"""The twins of ``multiclass_nms`` and ``detect``."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ssd_ext.reference.box_coding import decode
from ssd_ext.reference.boxes import pairwise_iou, take_boxes
from ssd_ext.reference.nms import refuse_tracing, survivors
from ssd_ext.reference.tensors import best_first, real_type, true_positions
from ssd_ext.results import Detections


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
    soft: str | None = None,
    sigma: float = 0.5,
) -> Detections:
    """Twin of :func:`ssd_ext.multiclass_nms`."""
    refuse_tracing("multiclass_nms")
    real = real_type(boxes, scores)
    boxes, scores = boxes.detach().to(real), scores.detach().to(real)
    if scores.numel() == 0:  # one prior that cannot pass keeps every gather in bounds
        boxes, scores = boxes.new_zeros(len(boxes), 1, 4), scores.new_full((len(boxes), 1, 1), math.nan)
    columns = scores.shape[2]

    flat, valid = true_positions(_candidates(scores, score_threshold, top_k, best_class_only).flatten(1))
    scores = scores.flatten(1)
    if soft is None:
        flat = flat.gather(1, best_first(scores.gather(1, flat).masked_fill(~valid, -math.inf)))
    flat, valid = F.pad(flat, (0, 1)), F.pad(valid, (0, 1))  # so that there is a position 0
    boxes, scores = take_boxes(boxes, flat // columns), scores.gather(1, flat)
    classes = None if class_agnostic else flat % columns

    if soft is None:
        position, found = true_positions(
            survivors(boxes, classes, valid, iou_threshold, max_detections), max_detections
        )
        scores = scores.gather(1, position)
    else:
        decay = partial(_decay, soft, sigma, iou_threshold)
        scores = scores.masked_fill(~valid, -math.inf)
        position, scores = _soft_picks(boxes, scores, classes, decay, score_threshold, max_detections)
        found = scores > -math.inf
    flat = flat.gather(1, position)
    return Detections(
        boxes=take_boxes(boxes, position).masked_fill(~found[..., None], 0),
        scores=scores.masked_fill(~found, 0),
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
    soft: str | None = None,
    sigma: float = 0.5,
) -> Detections:
    """Twin of :func:`ssd_ext.detect`."""
    refuse_tracing("detect")
    real = real_type(logits, offsets, priors)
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
        soft=soft,
        sigma=sigma,
    )
    return found._replace(labels=found.labels + (found.labels >= 0)) if softmax else found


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
            1, best_first(crowded)[:, :top_k], True
        )
    return passing


def _decay(soft: str, sigma: float, iou_threshold: float, iou: Tensor) -> Tensor:
    if soft == "gaussian":
        return (-(iou * iou) / sigma).exp()
    if soft == "linear":
        return torch.where(iou > iou_threshold, 1 - iou, 1)
    raise ValueError(f"soft must be None, 'gaussian' or 'linear', got {soft!r}")


def _soft_picks(
    boxes: Tensor, scores: Tensor, classes: Tensor | None, decay: Callable[[Tensor], Tensor], floor: float, picks: int
) -> tuple[Tensor, Tensor]:
    """Run Soft-NMS on ``[B, N]`` candidates. Gives each pick's position and score. A score of -inf stands for none."""
    positions = scores.new_zeros(len(scores), picks, dtype=torch.int64)
    final = scores.new_full((len(scores), picks), -math.inf)
    for pick in range(picks):
        best, position = scores.max(1, keepdim=True)
        if (best == -math.inf).all():
            break
        positions[:, pick], final[:, pick] = position[:, 0], best[:, 0]
        iou = pairwise_iou(take_boxes(boxes, position), boxes)[:, 0]
        scores = scores * decay(iou if classes is None else iou * (classes == classes.gather(1, position)))
        scores = torch.where(scores > floor, scores, -math.inf).scatter(1, position, -math.inf)
    return positions, final
