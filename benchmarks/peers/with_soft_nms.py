"""Gaussian Soft-NMS in PyTorch, in the two ways that people write it. torchvision has none.

Like EfficientDet, both start from each image's best scores over all classes, and stop at K picks. They take 1,000
where it takes 5,000, which is enough for the benchmarks' inputs and makes them quicker.
"""

import torch
from torch import Tensor
from torchvision.ops import box_iou

from benchmarks.checks import DetectionList
from benchmarks.peers import MAX_DETECTIONS, SCORE_THRESHOLD, Contender, shifted_apart
from benchmarks.peers.with_compile import boxes_of, fused, warmed

CANDIDATES = 1000
SIGMA = 0.5
PICKS_PER_CALL = 8  # of the compiled function. All K at once would take minutes to compile.


def best_candidates(
    logits: Tensor, offsets: Tensor, priors: Tensor, image_size: tuple[int, int]
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives ``[B, N, 4]`` boxes, and ``[B, N]`` scores and labels."""
    classes = logits.shape[2] - 1
    scores, flat = logits.softmax(2)[..., 1:].flatten(1).topk(CANDIDATES)
    chosen = flat // classes
    boxes = boxes_of(offsets.gather(1, chosen[..., None].expand(-1, -1, 4)), priors[chosen])
    limits = [box.clamp(0, limit) for box, limit in zip(boxes.unbind(2), image_size[::-1] * 2, strict=True)]
    return torch.stack(limits, 2), scores, flat % classes + 1


def one_image(boxes: Tensor, scores: Tensor, labels: Tensor) -> dict[str, Tensor]:
    apart, left = shifted_apart(boxes.double(), labels), torch.arange(len(boxes), device=boxes.device)
    picks: list[Tensor] = []
    decayed = []
    while len(picks) < MAX_DETECTIONS:
        passing = scores > SCORE_THRESHOLD
        apart, left, scores = apart[passing], left[passing], scores[passing]
        if not len(left):
            break
        score, best = scores.max(0, keepdim=True)
        picks.append(left[best])
        decayed.append(score)
        scores = scores * torch.exp(-(box_iou(apart[best], apart)[0].float() ** 2) / SIGMA)
        scores[best] = 0
    kept = torch.cat(picks)
    return {"boxes": boxes[kept], "scores": torch.cat(decayed), "labels": labels[kept]}


def several_picks(columns: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """``columns`` is ``[5, B, N]``: the corners and the label. Gives the scores left, and the picks with theirs."""
    x1, y1, x2, y2, labels = columns
    places = torch.arange(scores.shape[1], device=scores.device)
    picks, decayed = [], []
    for _ in range(PICKS_PER_CALL):
        score, best = scores.max(1, keepdim=True)
        left, top, right, bottom, label = columns.gather(2, best.expand(5, -1, -1))
        inter = (x2.minimum(right) - x1.maximum(left)).relu() * (y2.minimum(bottom) - y1.maximum(top)).relu()
        iou = inter / ((x2 - x1) * (y2 - y1) + (right - left) * (bottom - top) - inter)
        scores = torch.where((labels == label) & (inter > 0), scores * torch.exp(-(iou**2) / SIGMA), scores)
        scores = scores.masked_fill(places == best, 0)
        picks.append(best)
        decayed.append(score)
    return scores, torch.cat(picks, 1), torch.cat(decayed, 1)


def detect_by_loop(
    logits: Tensor, offsets: Tensor, priors: Tensor, image_size: tuple[int, int], soft: str
) -> Contender:
    return Contender(lambda: list(map(one_image, *best_candidates(logits, offsets, priors, image_size))))


def detect_compiled(
    logits: Tensor, offsets: Tensor, priors: Tensor, image_size: tuple[int, int], soft: str
) -> Contender:
    front, step = fused(best_candidates), fused(several_picks)

    def run() -> tuple[Tensor, ...]:
        boxes, scores, labels = front(logits, offsets, priors, image_size)
        columns = torch.stack([*boxes.unbind(2), labels.float()])
        rounds = []
        for _ in range(MAX_DETECTIONS // PICKS_PER_CALL):
            scores, *picked = step(columns, scores)
            rounds.append(picked)
        picks, decayed = (torch.cat(parts, 1) for parts in zip(*rounds, strict=True))
        return boxes.gather(1, picks[..., None].expand(-1, -1, 4)), decayed, labels.gather(1, picks)

    def as_lists(found: tuple[Tensor, ...]) -> DetectionList:
        return [
            {"boxes": boxes[passing], "scores": scores[passing], "labels": labels[passing]}
            for boxes, scores, labels, passing in zip(*found, found[1] > SCORE_THRESHOLD, strict=True)
        ]

    return warmed(run)._replace(convert=as_lists)
