"""Cut a large picture into overlapping tiles, and merge what is found in them."""

import math

import torch
from torch import Tensor

import ssd_ext

Window = tuple[int, int, int, int]  # x1, y1, x2, y2

OVERLAP = 0.2


def windows(height: int, width: int, tile: int) -> list[Window]:
    """The whole picture, and then, if it is larger than one, its tiles row by row."""
    spans = [(x1, y1, x2, y2) for y1, y2 in _spans(height, tile) for x1, x2 in _spans(width, tile)]
    return spans if len(spans) == 1 else [(0, 0, width, height), *spans]


def _spans(length: int, tile: int) -> list[tuple[int, int]]:
    if length <= tile:
        return [(0, length)]
    steps = math.ceil((length - tile) / (tile * (1 - OVERLAP)))
    starts = (step * (length - tile) // steps for step in range(steps + 1))
    return [(start, start + tile) for start in starts]


def merge(detections: list[dict[str, Tensor]], windows: list[Window], iou_threshold: float) -> dict[str, Tensor]:
    boxes = torch.cat([found["boxes"] + torch.tensor(w[:2] * 2) for found, w in zip(detections, windows, strict=True)])
    scores, labels = (torch.cat([found[name] for found in detections]) for name in ("scores", "labels"))
    kept = ssd_ext.batched_nms(boxes, scores, labels, iou_threshold)
    return {"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]}
