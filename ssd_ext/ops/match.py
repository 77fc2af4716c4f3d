"""``match``."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, Literal

import torch
from torch import Tensor

from ssd_ext import reference
from ssd_ext.checks import box_count, check_fraction
from ssd_ext.dispatch import Arguments, define, kernels
from ssd_ext.targets import batch_size, join_boxes, split_images

_FORCE_RULES = ("bipartite", "argmax", "ties", "none")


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
    return _match(priors, joined, counts, threshold, ignore_threshold, force)


_DEFAULTS = SimpleNamespace(**(match.__kwdefaults__ or {}))


def match_by_default(args: Arguments, out: Tensor) -> None:
    """Run the kernel with :func:`match`'s default options, from inside an op that has checked the same tensors."""
    kernels.match(_DEFAULTS, priors=args.priors, boxes=args.boxes, counts=args.counts, out=out)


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
    batch_size(args.boxes, args.counts)
    box_count("priors", args.priors)


def _allocate(args: Arguments) -> Tensor:
    images = args.boxes.shape[0] if args.counts is None else len(args.counts)
    return args.priors.new_empty(images, args.priors.shape[-2], dtype=torch.int64)


def _run(args: Arguments) -> Tensor:
    out = _allocate(args)
    kernels.match(args, out=out)
    return out


def _twin(boxes: Tensor, counts: list[int] | None, **rest: Any) -> Tensor:
    return reference.match(boxes=split_images(boxes, counts), **rest)


_match = define(
    "match(Tensor priors, Tensor boxes, SymInt[]? counts, float threshold, float? ignore_threshold, str force)"
    " -> Tensor out",
    check=_check,
    allocate=_allocate,
    run=_run,
    twin=_twin,
)
