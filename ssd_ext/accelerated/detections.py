"""Post-processing steps that the accelerated models share."""

from typing import Any

import torch
from torch import Tensor

import ssd_ext
from ssd_ext.results import Detections

ImageShapes = list[tuple[int, int]]


def detect_with_gradient(
    logits: Tensor,
    offsets: Tensor,
    anchors: Tensor,
    image_shapes: ImageShapes,
    *,
    activation: Any,
    variances: tuple[float, float],
    **nms_options: Any,
) -> Detections:
    """:func:`ssd_ext.detect`, with the gradient that torchvision's detections carry for saliency maps and the like."""
    # A tensor of sizes would have to be copied to the GPU, which waits for it.
    size = image_shapes[0] if len(set(image_shapes)) == 1 else torch.tensor(image_shapes, device=logits.device)
    found = ssd_ext.detect(
        logits, offsets, anchors, activation=activation, image_size=size, variances=variances, **nms_options
    )
    if not (torch.is_grad_enabled() and (logits.requires_grad or offsets.requires_grad)):
        return found
    rows = source_rows(found)
    chosen = logits[rows].to(found.scores.dtype)
    scores = chosen.softmax(-1) if activation == "softmax" else chosen.sigmoid()
    scores = scores.gather(-1, found.labels.clamp(min=0)[..., None])[..., 0]
    boxes = clip(ssd_ext.decode(offsets[rows], anchors[rows[1]], variances), image_shapes)
    # Adding x - x keeps the kernel's values to the last bit, and with them their order.
    return found._replace(
        boxes=found.boxes + (boxes - boxes.detach()), scores=found.scores + (scores - scores.detach())
    )


def source_rows(found: Detections) -> tuple[Tensor, Tensor]:
    """The index that picks each detection's row from a ``[B, P, ...]`` tensor. Padding picks the last row."""
    return torch.arange(len(found.indices), device=found.indices.device)[:, None], found.indices


def clip(boxes: Tensor, image_shapes: ImageShapes) -> Tensor:
    """Clip ``[B, N, 4]`` boxes, each to its own image."""
    limits = boxes.new_tensor([(width, height, width, height) for height, width in image_shapes])
    return boxes.clamp(min=0).clamp(max=limits[:, None])


def has_sides(boxes: Tensor, min_size: float) -> Tensor:
    """Whether both sides of each box reach ``min_size``."""
    return (boxes[..., 2:] - boxes[..., :2] >= min_size).all(-1)


def suppress(
    boxes: Tensor, scores: Tensor, groups: Tensor, eligible: Tensor, iou_threshold: float, limit: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The best ``limit`` boxes of one image, with their scores and groups, after NMS among the eligible of a group."""
    rows = eligible.nonzero()[:, 0]
    kept = ssd_ext.batched_nms(boxes.detach().index_select(0, rows), scores.detach()[rows], groups[rows], iou_threshold)
    rows = rows[kept[:limit]]
    return boxes.index_select(0, rows), scores[rows], groups[rows]
