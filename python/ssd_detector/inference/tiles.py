"""Cut a large picture into overlapping tiles, and merge what is found in them."""

import math
from collections import defaultdict

import torch
from torch import Tensor

import ssd_ext

Window = tuple[int, int, int, int]  # x1, y1, x2, y2

OVERLAP = 0.2
_EDGE = 0.02
_SAME_OBJECT = 0.5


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
    """One picture's detections, best first, from those of its :func:`windows` in their own pixels.

    Two windows have found the same object if their boxes agree within the region that both can see. The better box
    stands for it, and grows by the other one if the edge of its tile has cut it.
    """
    if len(windows) == 1:
        return detections[0]
    frames = torch.tensor(windows)
    owners = torch.arange(len(windows)).repeat_interleave(torch.tensor([len(found["scores"]) for found in detections]))
    boxes, scores, labels = (torch.cat([found[name] for found in detections]) for name in ("boxes", "scores", "labels"))
    boxes = boxes + frames[owners, :2].repeat(1, 2)
    margin = _EDGE * (frames[1, 2:] - frames[1, :2]).repeat(2)
    is_cut = (((boxes - frames[owners]).abs() < margin) & (frames[owners] != frames[0])).any(1)

    twins = _twins(boxes, labels, owners, frames)
    kept, joined = _join(boxes.tolist(), scores, owners.tolist(), is_cut.tolist(), twins)
    boxes, scores, labels = torch.tensor(joined).view(-1, 4), scores[kept], labels[kept]
    best = ssd_ext.batched_nms(boxes, scores, labels, iou_threshold)
    return {"boxes": boxes[best], "scores": scores[best], "labels": labels[best]}


def _twins(boxes: Tensor, labels: Tensor, owners: Tensor, frames: Tensor) -> dict[int, list[tuple[float, int]]]:
    """For each detection, those of other windows that may be the same object, each after its IoU."""
    rows = torch.arange(len(boxes)).split(torch.bincount(owners, minlength=len(frames)).tolist())
    twins = defaultdict(list)
    for first, frame in enumerate(frames):
        starts, ends = frames[:first, :2].maximum(frame[:2]), frames[:first, 2:].minimum(frame[2:])
        for second in (starts < ends).all(1).nonzero()[:, 0].tolist():
            ours, theirs = rows[first], rows[second]
            shared = starts[second].repeat(2), ends[second].repeat(2)
            ious = ssd_ext.box_iou(boxes[ours].clamp(*shared), boxes[theirs].clamp(*shared))
            a, b = ((ious > _SAME_OBJECT) & (labels[ours, None] == labels[theirs])).nonzero().unbind(1)
            for iou, one, other in zip(ious[a, b].tolist(), ours[a].tolist(), theirs[b].tolist(), strict=True):
                twins[one].append((iou, other))
                twins[other].append((iou, one))
    return twins


def _join(boxes, scores, owners, is_cut, twins):
    kept, joined, used = [], [], set()
    for leader in scores.argsort(descending=True, stable=True).tolist():
        if leader in used:
            continue
        used.add(leader)
        parts, seen = [leader], {owners[leader]}
        for part in parts:
            for _, twin in sorted(twins[part], reverse=True):
                if twin not in used and owners[twin] not in seen:
                    used.add(twin)
                    seen.add(owners[twin])
                    parts.append(twin)
        whole = [part for part in parts if not is_cut[part] and (owners[part] or part == leader)]
        corners = list(zip(*(boxes[part] for part in whole[:1] or [p for p in parts if owners[p]])))
        kept.append(leader)
        joined.append([min(corners[0]), min(corners[1]), max(corners[2]), max(corners[3])])
    return kept, joined
