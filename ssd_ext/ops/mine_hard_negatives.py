"""``mine_hard_negatives``."""

import math

import torch
from torch import Tensor

from ssd_ext import reference
from ssd_ext.checks import MAX_BOXES, check_count, check_integer, floating_shape, limit_error, shape_error, tensor_shape
from ssd_ext.dispatch import Arguments, define, kernels


def mine_hard_negatives(loss: Tensor, matches: Tensor, *, ratio: float = 3, min_negatives: int = 0) -> Tensor:
    """Pick the background priors with the highest loss in each image.

    An image gets ``max(ceil(ratio * positives), min_negatives)`` of them, or all that it has if those are fewer.

    Args:
        loss: ``[B, P]``. NaN ranks highest, and equal losses go to the lower index.
        matches: ``[B, P]`` as :func:`match` gives them: a positive is >= 0, and background is -1.
        ratio: negatives wanted for each positive.
        min_negatives: lets an image without positives contribute.

    Returns:
        ``[B, P]`` bool, true for the picked priors.
    """
    return _mine_hard_negatives(loss, matches, ratio, min_negatives)


def check_mining(matches: Tensor | None, shape: tuple[int, int], ratio: float, min_negatives: int) -> None:
    if matches is not None:
        if tensor_shape("matches", matches) != shape:
            raise shape_error("matches", shape, matches.shape)
        check_integer("matches", matches)
    if not 0 <= ratio < math.inf:
        raise ValueError(f"ratio must be finite and at least 0, got {ratio}")
    check_count("min_negatives", min_negatives)


def _check(args: Arguments) -> None:
    shape = floating_shape("loss", args.loss)
    if len(shape) != 2:
        raise shape_error("loss", "[B, P]", shape)
    batch, prior_count = shape
    if prior_count > MAX_BOXES:
        raise limit_error("priors", prior_count, MAX_BOXES)
    tensor_shape("matches", args.matches)
    check_mining(args.matches, (batch, prior_count), args.ratio, args.min_negatives)


def _allocate(args: Arguments) -> Tensor:
    return args.loss.new_empty(*args.loss.shape, dtype=torch.bool)


def _run(args: Arguments) -> Tensor:
    out = _allocate(args)
    kernels.mine_hard_negatives(args, out=out)
    return out


_mine_hard_negatives = define(
    "mine_hard_negatives(Tensor loss, Tensor matches, float ratio, int min_negatives) -> Tensor out",
    check=_check,
    allocate=_allocate,
    run=_run,
    twin=reference.mine_hard_negatives,
)
