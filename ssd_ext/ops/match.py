"""``match``."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from ssd_ext import reference
from ssd_ext.checks import box_count, check_fraction
from ssd_ext.dispatch import define, is_direct, kernels, lacks_kernels
from ssd_ext.targets import batch_size, join_boxes

_FORCE_RULES = ("bipartite", "argmax", "ties", "none")  # in the order of `Force` in match.h


def match(
    priors: Tensor,
    boxes: Tensor | Sequence[Tensor],
    *,
    threshold: float = 0.5,
    ignore_threshold: float | None = None,
    force: Literal["bipartite", "argmax", "ties", "none"] = "bipartite",
) -> Tensor:
    """Give each prior the ground-truth box that it should predict.

    Args:
        priors: ``[P, 4]``.
        boxes: one ``[G, 4]`` tensor per image, or ``[B, G, 4]`` padded with zeros. A box without area never matches.
        threshold: a prior takes its best box where IoU >= this.
        ignore_threshold: a prior that misses ``threshold`` is ignored, not background, where IoU >= this.
        force: how boxes get a prior of their own, which overrides the threshold and never happens at zero overlap.
            ``"bipartite"`` repeatedly takes the best pair whose box and prior are both free. Under ``"argmax"`` each
            box claims its best prior, and the later box wins a contest. Under ``"ties"`` every prior that ties for
            some box's best IoU takes its own best box. ``"none"`` forces nothing.

    Returns:
        ``[B, P]`` int64: the index of a box, -1 for background or -2 for ignored. Equal IoUs go to the lower index.
    """
    joined, counts = join_boxes(boxes, priors)
    options = (threshold, threshold if ignore_threshold is None else ignore_threshold, force)
    if is_direct(priors, joined):
        return _run(priors, joined, counts, *options)
    _check(priors, joined, counts, *options)
    if lacks_kernels(priors=priors, boxes=joined):
        return reference.match(priors, boxes, threshold=threshold, ignore_threshold=ignore_threshold, force=force)
    return _op(priors, joined, counts, *options)


def match_joined(priors: Tensor, boxes: Tensor, counts: list[int] | None) -> Tensor:
    """:func:`match` with its defaults, for boxes from :func:`join_boxes` on a device with kernels."""
    return (_run if is_direct(priors, boxes) else _op)(priors, boxes, counts, 0.5, 0.5, "bipartite")


def _check(
    priors: Tensor, boxes: Tensor, counts: list[int] | None, threshold: float, ignore_threshold: float, force: str
) -> tuple[int, int]:
    check_fraction("threshold", threshold)
    check_fraction("ignore_threshold", ignore_threshold)
    if ignore_threshold > threshold:
        raise ValueError(f"ignore_threshold must be at most threshold ({threshold}), got {ignore_threshold}")
    if force not in _FORCE_RULES:
        raise ValueError(f"force must be one of {_FORCE_RULES}, got {force!r}")
    return batch_size(boxes, counts), box_count("priors", priors)


def _allocate(
    priors: Tensor, boxes: Tensor, counts: list[int] | None, threshold: float, ignore_threshold: float, force: str
) -> Tensor:
    shape = _check(priors, boxes, counts, threshold, ignore_threshold, force)
    return priors.new_empty(*shape, dtype=torch.int64)


def _run(
    priors: Tensor, boxes: Tensor, counts: list[int] | None, threshold: float, ignore_threshold: float, force: str
) -> Tensor:
    out = _allocate(priors, boxes, counts, threshold, ignore_threshold, force)
    kernels.match(priors, boxes, counts, threshold, ignore_threshold, _FORCE_RULES.index(force), out)
    return out


_op = define(
    "match(Tensor priors, Tensor boxes, SymInt[]? counts, float threshold, float ignore_threshold, str force)"
    " -> Tensor",
    _run,
    _allocate,
)
