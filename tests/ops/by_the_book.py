"""The discrete ops as slow loops, one step of the definition at a time. They keep the vectorised twins honest."""

import math

import numpy as np
import torch


def area(box):
    """In float32. None for a box that is empty, inverted or not finite."""
    with np.errstate(all="ignore"):
        size = (box[2] - box[0]) * (box[3] - box[1])
    return size if box[2] > box[0] and box[3] > box[1] and 0 < size < math.inf else None


def iou(a, b):
    """In float32. None if either box is unusable."""
    area_a, area_b = area(a), area(b)
    if area_a is None or area_b is None:
        return None
    width, height = min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1])
    inter = width * height if width > 0 and height > 0 else np.float32(0)
    return inter / (area_a + area_b - inter)


def is_mostly_inside(prior, region):
    if area(prior) is None or area(region) is None:
        return False
    width, height = np.maximum(np.minimum(prior[2:], region[2:]) - np.maximum(prior[:2], region[:2]), 0)
    return width * height / area(prior) > 0.5


def match(priors, boxes, threshold, ignore_threshold, force, force_threshold=0, ignore_regions=()):
    pairs = [(iou(prior, box), p, g) for p, prior in enumerate(priors.numpy()) for g, box in enumerate(boxes.numpy())]
    pairs = sorted((pair for pair in pairs if pair[0] is not None), key=lambda pair: -pair[0])
    best_box, best_prior = {}, {}
    for overlap, p, g in pairs:
        best_box.setdefault(p, (overlap, g))
        best_prior.setdefault(g, (overlap, p))

    matches = [-2 if any(is_mostly_inside(p, r.numpy()) for r in ignore_regions) else -1 for p in priors.numpy()]
    for p, (overlap, g) in best_box.items():
        if overlap >= np.float32(threshold):
            matches[p] = g
        elif ignore_threshold is not None and overlap >= np.float32(ignore_threshold):
            matches[p] = -2

    forced = {}
    for overlap, p, g in (pair for pair in pairs if pair[0] > 0 and pair[0] >= np.float32(force_threshold)):
        if force == "bipartite" and p not in forced and g not in forced.values():
            forced[p] = g
        elif (force == "argmax" and best_prior[g][1] == p) or (force == "argmax_all" and best_prior[g][0] == overlap):
            forced[p] = max(g, forced.get(p, -1))
        elif force == "ties" and best_prior[g][0] == overlap:
            forced[p] = best_box[p][1]
    return [forced.get(p, fallback) for p, fallback in enumerate(matches)]


def mine_hard_negatives(loss, matches, ratio, min_negatives):
    loss, matches = loss.tolist(), matches.tolist()
    count = max(math.ceil(ratio * sum(index >= 0 for index in matches)), min_negatives)
    background = [p for p, index in enumerate(matches) if index == -1]
    background.sort(key=lambda p: (0, 0) if math.isnan(loss[p]) else (1, -loss[p]))
    return sorted(background[:count])


def batched_nms(boxes, scores, classes, iou_threshold):
    boxes, scores, kept = boxes.numpy(), scores.tolist(), []
    for i in sorted((i for i, score in enumerate(scores) if not math.isnan(score)), key=lambda i: -scores[i]):
        if not any(
            classes[k] == classes[i] and (iou(boxes[k], boxes[i]) or 0) > np.float32(iou_threshold) for k in kept
        ):
            kept.append(i)
    return kept


def multiclass_nms(
    boxes, scores, *, score_threshold, top_k, iou_threshold, max_detections, class_agnostic, best_class_only
):
    """Gives (prior, class) pairs."""
    table, pairs = scores.numpy(), []
    for p, row in enumerate(table):
        passing = [c for c, score in enumerate(row) if score > np.float32(score_threshold)]
        pairs += [(p, c) for c in (sorted(passing, key=lambda c: -row[c])[:1] if best_class_only else passing)]
    pairs.sort(key=lambda pair: -table[pair])
    pairs = [pair for i, pair in enumerate(pairs) if top_k is None or [c for _, c in pairs[:i]].count(pair[1]) < top_k]
    priors, classes = torch.tensor(pairs, dtype=torch.int64).reshape(-1, 2).unbind(1)
    groups = [0] * len(pairs) if class_agnostic else classes.tolist()
    return [
        pairs[i] for i in batched_nms(boxes[priors], scores[priors, classes], groups, iou_threshold)[:max_detections]
    ]
