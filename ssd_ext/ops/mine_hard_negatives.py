"""``mine_hard_negatives``."""

import math

import torch
from torch import Tensor

from ssd_ext import reference
from ssd_ext.checks import MAX_BOXES, check_count, check_integer, floating_shape, limit_error, shape_error, tensor_shape
from ssd_ext.dispatch import define, is_direct, kernels, lacks_kernels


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
    if is_direct(loss, matches):
        return _run(loss, matches, ratio, min_negatives)
    _check(loss, matches, ratio, min_negatives)
    if lacks_kernels(loss=loss, matches=matches):
        return reference.mine_hard_negatives(loss, matches, ratio=ratio, min_negatives=min_negatives)
    return _op(loss, matches, ratio, min_negatives)


def check_mining(matches: Tensor | None, shape: tuple[int, int], ratio: float, min_negatives: int) -> None:
    if matches is not None:
        if tensor_shape("matches", matches) != shape:
            raise shape_error("matches", shape, matches.shape)
        check_integer("matches", matches)
    if not 0 <= ratio < math.inf:
        raise ValueError(f"ratio must be finite and at least 0, got {ratio}")
    check_count("min_negatives", min_negatives)


def _check(loss: Tensor, matches: Tensor, ratio: float, min_negatives: int) -> tuple[int, int]:
    shape = floating_shape("loss", loss)
    if len(shape) != 2:
        raise shape_error("loss", "[B, P]", shape)
    batch, prior_count = shape
    if prior_count > MAX_BOXES:
        raise limit_error("priors", prior_count, MAX_BOXES)
    tensor_shape("matches", matches)
    check_mining(matches, (batch, prior_count), ratio, min_negatives)
    return batch, prior_count


def _allocate(loss: Tensor, matches: Tensor, ratio: float, min_negatives: int) -> Tensor:
    shape = _check(loss, matches, ratio, min_negatives)
    return loss.new_empty(*shape, dtype=torch.bool)


def _run(loss: Tensor, matches: Tensor, ratio: float, min_negatives: int) -> Tensor:
    out = _allocate(loss, matches, ratio, min_negatives)
    kernels.mine_hard_negatives(loss, matches.long().contiguous(), ratio, min_negatives, out)
    return out


_op = define(
    "mine_hard_negatives(Tensor loss, Tensor matches, float ratio, int min_negatives) -> Tensor", _run, _allocate
)
