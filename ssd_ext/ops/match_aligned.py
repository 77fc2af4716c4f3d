"""``match_aligned``."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ssd_ext import reference
from ssd_ext.checks import check_count, floating_shape, head_shape, result_type, shape_error
from ssd_ext.dispatch import Arguments, define, kernels
from ssd_ext.targets import batch_size, join_boxes, join_labels, split_images

_OVERLAPS = ("iou", "ciou")


def match_aligned(
    scores: Tensor,
    predicted: Tensor,
    points: Tensor,
    boxes: Tensor | Sequence[Tensor],
    labels: Tensor | Sequence[Tensor],
    *,
    top_k: int = 10,
    alpha: float = 0.5,
    beta: float = 6.0,
    overlap: Literal["iou", "ciou"] = "iou",
    min_size: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Give each box the points that already predict it best: task-aligned assignment (Feng et al., 2021).

    A box's candidates are the points strictly inside it. It picks its ``top_k`` by the metric
    ``score^alpha overlap^beta``, among those above 0, with ties to the lower point. A point picked twice goes to the
    box that holds it with the highest overlap, even one that did not pick it, with ties to the lower box.

    Args:
        scores: ``[B, P, C]`` probabilities, with no background column. Only the candidates' are read.
        predicted: ``[B, P, 4]`` decoded boxes.
        points: ``[P, 2]`` as x, y, in the boxes' unit.
        boxes: one ``[G, 4]`` tensor per image, or ``[B, G, 4]`` padded with zeros. A box without area never matches.
        labels: each box's column, from 0 to C - 1, as a list of ``[G]`` or as ``[B, G]``, like ``boxes``.
        overlap: of a box and a point's predicted box: their IoU, or their complete IoU clamped at 0.
        min_size: shorter sides are widened to this about the centre, only to find the candidates.

    Returns:
        ``matches``, ``[B, P]`` int64: the index of a box, or -1 for background. And ``quality``, ``[B, P]``:
        ``metric x best overlap / (best metric + 1e-9)``, with the bests taken over the box's final points, or 0 for
        background. Neither has a gradient.

    Raises:
        ValueError: on the CPU, if a box's label is out of range, or a candidate's score is negative, as logits are.
            On CUDA, where raising would wait for the device, a bad label makes that image's quality NaN.
    """
    joined, counts = join_boxes(boxes, predicted)
    labels = join_labels(labels, counts, joined)
    return _match_aligned(scores, predicted, points, joined, labels, counts, top_k, alpha, beta, overlap, min_size)


def _check(args: Arguments) -> None:
    batch, point_count, columns = shape = head_shape("scores", args.scores, "predicted", args.predicted, None)
    if columns < 1:
        raise shape_error("scores", "[B, P, C] with C >= 1", shape)
    if floating_shape("points", args.points) != (point_count, 2):
        raise shape_error("points", f"{[point_count, 2]} to go with scores {list(shape)}", args.points.shape)
    if (images := batch_size(args.boxes, args.counts)) != batch:
        raise ValueError(f"boxes has {images} images, but scores has {batch}")
    if args.labels.shape != args.boxes.shape[:-1]:
        raise shape_error("labels", args.boxes.shape[:-1], args.labels.shape)
    check_count("top_k", args.top_k)
    for name, value in (("alpha", args.alpha), ("beta", args.beta), ("min_size", args.min_size)):
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} must be finite and at least 0, got {value}")
    if args.overlap not in _OVERLAPS:
        raise ValueError(f"overlap must be one of {_OVERLAPS}, got {args.overlap!r}")


def _allocate(args: Arguments) -> tuple[Tensor, Tensor]:
    batch, point_count, _ = args.scores.shape
    real = result_type(args.scores, args.predicted, args.points, args.boxes)
    new = args.scores.new_empty
    return new(batch, point_count, dtype=torch.int64), new(batch, point_count, dtype=real)


def _run(args: Arguments) -> tuple[Tensor, Tensor]:
    matches, quality = out = _allocate(args)
    kernels.match_aligned(args, matches=matches, quality=quality)
    return out


def _twin(boxes: Tensor, labels: Tensor, counts: list[int] | None, **rest: Any) -> tuple[Tensor, Tensor]:
    return reference.match_aligned(boxes=split_images(boxes, counts), labels=split_images(labels, counts), **rest)


_match_aligned = define(
    "match_aligned(Tensor scores, Tensor predicted, Tensor points, Tensor boxes, Tensor labels, SymInt[]? counts,"
    " int top_k, float alpha, float beta, str overlap, float min_size) -> (Tensor matches, Tensor quality)",
    check=_check,
    allocate=_allocate,
    run=_run,
    twin=_twin,
)
