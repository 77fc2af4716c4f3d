"""Task-aligned assignment as loops over boxes and points."""

import torch

from ssd_ext.reference import box_iou
from ssd_ext.reference.boxes import is_usable


def _holds(box, point, min_size):
    for low, high, place in zip(box[:2], box[2:], point, strict=True):
        if high - low < min_size:
            low, high = (low + high - min_size) / 2, (low + high + min_size) / 2
        if not low < place < high:
            return False
    return True


def aligned_by_the_book(scores, predicted, points, boxes, labels, top_k=10, alpha=0.5, beta=6, min_size=0, iou=box_iou):
    matches, quality = torch.full(scores.shape[:2], -1), torch.zeros(scores.shape[:2])
    for image, truth in enumerate(boxes):
        overlap = iou(truth, predicted[image])
        metric = (scores[image].T[labels[image]] ** alpha * overlap**beta).nan_to_num(0).tolist()
        overlap, holders, pickers = overlap.tolist(), {}, {}
        for box in is_usable(truth).nonzero()[:, 0].tolist():
            inside = [p for p, point in enumerate(points.tolist()) if _holds(truth[box].tolist(), point, min_size)]
            for point in inside:
                holders.setdefault(point, []).append(box)
            for _, point in sorted((-metric[box][p], p) for p in inside if metric[box][p] > 0)[:top_k]:
                pickers.setdefault(point, []).append(box)
        for point, rivals in pickers.items():
            matches[image, point] = (
                rivals[0] if len(rivals) == 1 else min((-overlap[b][point], b) for b in holders[point])[1]
            )
        for point in pickers:
            box = int(matches[image, point])
            own = (matches[image] == box).nonzero()[:, 0].tolist()
            best_overlap, best_metric = (max(values[box][p] for p in own) for values in (overlap, metric))
            quality[image, point] = metric[box][point] * best_overlap / (best_metric + 1e-9)
    return matches, quality
