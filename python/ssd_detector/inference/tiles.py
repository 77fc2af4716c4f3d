"""Cut a large picture into overlapping tiles, and merge what is found in them."""

import math
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

import ssd_ext
from ssd_detector.inference.options import DetectionOptions

Window = tuple[int, int, int, int]  # x1, y1, x2, y2

OVERLAP = 0.2  # the least share of a tile that its neighbour covers too
_EDGE = 0.03  # of a tile. A box that ends this near an edge inside the picture is taken to be cut by it.
_CUT_WEIGHT = 0.8  # on the score of such a box, since a part of an object is often mistaken
_SMALL = 0.5  # of a tile. Smaller objects are left to the tiles, which see them far better than the whole picture.
_SAME_OBJECT = 0.4  # IoU within the region that two windows share


def windows(height: int, width: int, tile: int, shape: tuple[int, int] = (1, 1)) -> list[Window]:
    """The whole picture, and then its tiles row by row, unless its longer side is at most ``tile``.

    A tile's longer side is ``tile``, and its height and width are in the proportion of ``shape``.
    """
    if max(height, width) <= tile:
        return [(0, 0, width, height)]
    tile_height, tile_width = (math.ceil(tile * side / max(shape)) for side in shape)
    tiles = [(x1, y1, x2, y2) for y1, y2 in _spans(height, tile_height) for x1, x2 in _spans(width, tile_width)]
    return [(0, 0, width, height), *tiles]


def _spans(length: int, side: int) -> list[tuple[int, int]]:
    if length <= side:
        return [(0, length)]
    steps = math.ceil((length - side) / (side * (1 - OVERLAP)))
    starts = (step * (length - side) // steps for step in range(steps + 1))
    return [(start, start + side) for start in starts]


def merge(detections: list[dict[str, Tensor]], windows: list[Window], options: DetectionOptions) -> dict[str, Tensor]:
    """One picture's detections, best first, from those of its :func:`windows` in their own pixels.

    Two windows have found the same object if their boxes agree within the region that both can see. An object gets
    the best score of its boxes. It gets a box that no edge cuts, or else the union of the cut ones.
    """
    if len(windows) == 1:
        return detections[0]
    frames = torch.tensor(windows)
    tile_size = frames[1, 2:] - frames[1, :2]
    owners = torch.repeat_interleave(torch.tensor([len(found["scores"]) for found in detections]))  # 0: the picture
    boxes, scores, labels = (torch.cat([found[name] for found in detections]) for name in ("boxes", "scores", "labels"))
    wanted = (owners > 0) | (boxes[:, 2:] - boxes[:, :2] >= _SMALL * tile_size).any(1)
    owners, boxes, scores, labels = owners[wanted], boxes[wanted], scores[wanted], labels[wanted]

    boxes = boxes + frames[owners, :2].repeat(1, 2)
    at_edge = (boxes - frames[owners]).abs() < _EDGE * tile_size.repeat(2)
    is_cut = (at_edge & (frames[owners] != frames[0])).any(1)
    scores = torch.where(is_cut, _CUT_WEIGHT * scores, scores)

    objects = _group(_partners(boxes, labels, owners, frames), scores, owners.tolist())
    joined = _joined_boxes(objects, boxes.numpy(), is_cut.numpy())
    best = [parts[0] for parts in objects]
    boxes, scores, labels = torch.from_numpy(joined), scores[best], labels[best]
    kept = ssd_ext.batched_nms(boxes, scores, labels, options.iou_threshold)
    kept = kept[scores[kept] > options.score_threshold]
    return {"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]}


def _partners(boxes: Tensor, labels: Tensor, owners: Tensor, frames: Tensor) -> dict[int, list[tuple[float, int]]]:
    """For each detection, the IoU and the row of those in other windows that may be the same object."""
    rows = torch.arange(len(boxes)).split(torch.bincount(owners, minlength=len(frames)).tolist())
    partners = defaultdict(list)
    for later, frame in enumerate(frames):
        starts, ends = frames[:later, :2].maximum(frame[:2]), frames[:later, 2:].minimum(frame[2:])
        for earlier in (starts < ends).all(1).nonzero()[:, 0].tolist():
            ours, theirs = rows[later], rows[earlier]
            shared = starts[earlier].repeat(2), ends[earlier].repeat(2)
            ious = ssd_ext.box_iou(boxes[ours].clamp(*shared), boxes[theirs].clamp(*shared))
            a, b = ((ious > _SAME_OBJECT) & (labels[ours, None] == labels[theirs])).nonzero().unbind(1)
            for iou, one, other in zip(ious[a, b].tolist(), ours[a].tolist(), theirs[b].tolist(), strict=True):
                partners[one].append((iou, other))
                partners[other].append((iou, one))
    return partners


def _group(partners: dict[int, list[tuple[float, int]]], scores: Tensor, owners: list[int]) -> list[list[int]]:
    """The rows of each object, its best first. An object has at most one in each window."""
    objects = []
    used: set[int] = set()
    for best in scores.argsort(descending=True, stable=True).tolist():
        if best in used:
            continue
        parts = {owners[best]: best}
        pending = [best]
        while pending:  # A long object is followed from tile to tile.
            for _, partner in sorted(partners[pending.pop(0)], reverse=True):
                if partner not in used and owners[partner] not in parts:
                    parts[owners[partner]] = partner
                    pending.append(partner)
        used.update(parts.values())
        objects.append(list(parts.values()))
    return objects


def _joined_boxes(objects: list[list[int]], boxes: np.ndarray, is_cut: np.ndarray) -> np.ndarray:
    joined = np.empty((len(objects), 4), boxes.dtype)
    for row, parts in zip(joined, objects, strict=True):
        whole = [part for part in parts if not is_cut[part]]
        row[:] = boxes[whole[0]] if whole else (*boxes[parts, :2].min(0), *boxes[parts, 2:].max(0))
    return joined
