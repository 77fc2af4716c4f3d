"""Box arithmetic that the twins share."""

import math

import torch
from torch import Tensor


def centre_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    size = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2] + 0.5 * size, size


def is_usable(boxes: Tensor) -> Tensor:
    """Tell which boxes are neither empty, inverted nor infinite."""
    width, height = (boxes[..., 2:] - boxes[..., :2]).unbind(-1)
    area = width * height
    return (width > 0) & (area > 0) & (area < math.inf)


def _corners_and_area(boxes: Tensor) -> tuple[Tensor, ...]:
    """An unusable box becomes a point of area 1, whose IoU with anything is 0."""
    usable = is_usable(boxes)
    x1, y1, x2, y2 = torch.where(usable[..., None], boxes, 0).movedim(-1, 0).contiguous()
    return x1, y1, x2, y2, torch.where(usable, (x2 - x1) * (y2 - y1), 1)


def pairwise_iou(a: Tensor, b: Tensor) -> Tensor:
    """``[..., N, 4]`` and ``[..., M, 4]`` give ``[..., N, M]``."""
    ax1, ay1, ax2, ay2, area_a = (part[..., :, None] for part in _corners_and_area(a))
    bx1, by1, bx2, by2, area_b = (part[..., None, :] for part in _corners_and_area(b))
    width = (torch.minimum(ax2, bx2) - torch.maximum(ax1, bx1)).clamp(min=0)
    height = (torch.minimum(ay2, by2) - torch.maximum(ay1, by1)).clamp(min=0)
    inter = width * height
    return inter / (area_a + area_b - inter)


def take_boxes(boxes: Tensor, index: Tensor) -> Tensor:
    return boxes.gather(1, index[..., None].expand(-1, -1, 4))
