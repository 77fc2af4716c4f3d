"""``match``."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ssd_ext import reference
from ssd_ext.checks import check_fraction, count_priors
from ssd_ext.dispatch import Arguments, define, kernels
from ssd_ext.targets import batch_size, join_boxes, split_images

_FORCE_RULES = ("bipartite", "argmax", "argmax_all", "ties", "none")


def match(
    priors: Tensor,
    boxes: Tensor | Sequence[Tensor],
    *,
    threshold: float = 0.5,
    ignore_threshold: float | None = None,
    force: Literal["bipartite", "argmax", "argmax_all", "ties", "none"] = "bipartite",
    force_threshold: float = 0.0,
    ignore_regions: Tensor | Sequence[Tensor] | None = None,
) -> Tensor:
    """Give each prior the ground-truth box that it should predict.

    Args:
        priors: ``[P, 4]``, or ``[B, P, 4]`` if each image has its own.
        boxes: one ``[G, 4]`` tensor per image, or ``[B, G, 4]`` padded with zeros. A box without area never matches.
        threshold: a prior takes its best box where IoU >= this.
        ignore_threshold: a prior that misses ``threshold`` is ignored, not background, where IoU >= this.
        force: how boxes get a prior of their own, which overrides the threshold and never happens at zero overlap.
            ``"bipartite"`` repeatedly takes the best pair whose box and prior are both free. Under ``"argmax"`` each
            box claims its best prior, and the later box wins a contest. ``"argmax_all"`` is the same, but a box claims
            every prior that ties for its best IoU. Under ``"ties"`` such a prior takes its own best box instead.
            ``"none"`` forces nothing.
        force_threshold: a box forces a match only where IoU >= this.
        ignore_regions: boxes, in either form. A background prior with more than half of its area inside one of them
            is ignored.

    Returns:
        ``[B, P]`` int64: the index of a box, -1 for background or -2 for ignored. Equal IoUs go to the lower index.

    Raises:
        ValueError: on the CPU, if the priors are evidently in centre form, or in another unit than the boxes.
    """
    joined, counts = join_boxes(boxes, priors)
    regions = (None, None) if ignore_regions is None else join_boxes(ignore_regions, priors, "ignore_regions")
    return _match(priors, joined, counts, threshold, ignore_threshold, force, force_threshold, *regions)


def _check(args: Arguments) -> None:
    check_fraction("threshold", args.threshold)
    if args.ignore_threshold is not None:
        check_fraction("ignore_threshold", args.ignore_threshold)
        if args.ignore_threshold > args.threshold:
            raise ValueError(
                f"ignore_threshold must be at most threshold ({args.threshold}), got {args.ignore_threshold}"
            )
    if args.force not in _FORCE_RULES:
        raise ValueError(f"force must be one of {_FORCE_RULES}, got {args.force!r}")
    check_fraction("force_threshold", args.force_threshold)
    images = batch_size(args.boxes, args.counts)
    count_priors(args.priors, images)
    if args.ignore_regions is not None:
        with_regions = batch_size(args.ignore_regions, args.region_counts, "ignore_regions")
        if with_regions != images:
            raise ValueError(f"ignore_regions has {with_regions} images, but boxes has {images}")


def _allocate(args: Arguments) -> Tensor:
    images = args.boxes.shape[0] if args.counts is None else len(args.counts)
    return args.priors.new_empty(images, args.priors.shape[-2], dtype=torch.int64)


def _run(args: Arguments) -> Tensor:
    out = _allocate(args)
    kernels.match(args, out=out)
    return out


def _twin(
    boxes: Tensor, counts: list[int] | None, ignore_regions: Tensor | None, region_counts: list[int] | None, **rest: Any
) -> Tensor:
    regions = None if ignore_regions is None else split_images(ignore_regions, region_counts)
    return reference.match(boxes=split_images(boxes, counts), ignore_regions=regions, **rest)


_match = define(
    "match(Tensor priors, Tensor boxes, SymInt[]? counts, float threshold, float? ignore_threshold, str force,"
    " float force_threshold, Tensor? ignore_regions, SymInt[]? region_counts) -> Tensor out",
    check=_check,
    allocate=_allocate,
    run=_run,
    twin=_twin,
)
