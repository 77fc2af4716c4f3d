"""``focal_loss`` and its backward pass."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ssd_ext import reference
from ssd_ext.checks import (
    check_fraction,
    check_head_limits,
    check_integer,
    floating_shape,
    result_type,
    shape_error,
    tensor_shape,
)
from ssd_ext.dispatch import Arguments, Backward, define, kernels
from ssd_ext.recycling import empty_gradient, empty_recycled
from ssd_ext.targets import join_labels, split_images


def focal_loss(
    logits: Tensor,
    labels: Tensor | Sequence[Tensor],
    matches: Tensor,
    *,
    alpha: float | None = 0.25,
    gamma: float = 2.0,
    quality: Tensor | None = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    """Sum the sigmoid focal loss of each image, without building its targets.

    A score ``x`` has the target ``t`` = 0, except in a matched prior's label column. It adds
    ``(alpha t + (1 - alpha)(1 - t)) |t - sigmoid(x)|^gamma BCE(x, t)``.

    Args:
        logits: ``[B, P, C]``, with no background column. Differentiable.
        labels: each box's column, from 0 to C - 1, as one ``[G]`` tensor per image or as ``[B, G]``. Only the labels
            of matched boxes are read.
        matches: ``[B, P]`` from :func:`match`, :func:`match_aligned` or your own assigner. Priors at -2 are skipped.
        alpha: ``None`` drops the first factor.
        gamma: 0 gives plain binary cross-entropy.
        quality: ``[B, P]``, the matched priors' targets in place of 1. It gets no gradient.
        label_smoothing: ``s`` changes only BCE's target, to ``t (1 - s) + s / 2``.

    Returns:
        ``[B]`` sums. A logit that is not finite, in any row, makes its image's loss and gradient NaN.

    Raises:
        ValueError: on the CPU, if a matched box's label is out of range or a match points at no label. On CUDA, where
            raising would wait for the device, that image's loss is NaN instead.
    """
    counts = None
    if isinstance(labels, (list, tuple)):
        counts = [math.prod(tensor_shape(f"labels[{image}]", part)) for image, part in enumerate(labels)]
    elif not isinstance(labels, Tensor):
        raise TypeError(f"labels must be a tensor or a list of tensors, got {type(labels).__name__}")
    joined = join_labels(labels, counts, logits)
    return _focal_loss(logits, joined, counts, matches, alpha, gamma, quality, label_smoothing)


def _check(args: Arguments) -> None:
    shape = floating_shape("logits", args.logits)
    if len(shape) != 3 or shape[2] < 1:
        raise shape_error("logits", "[B, P, C] with C >= 1", shape)
    batch, prior_count, columns = shape
    check_head_limits(prior_count, columns)
    if (found := tensor_shape("matches", args.matches)) != (batch, prior_count):
        hint = ". If logits is [B, C, P], pass logits.mT" if found == (batch, columns) else ""
        raise ValueError(
            f"{shape_error('matches', f'{[batch, prior_count]} to go with logits {list(shape)}', found)}{hint}"
        )
    check_integer("matches", args.matches)
    if args.labels.ndim != (2 if args.counts is None else 1):
        raise shape_error("labels", "[B, G], or be a list of [G] tensors", args.labels.shape)
    if (images := args.labels.shape[0] if args.counts is None else len(args.counts)) != batch:
        raise ValueError(f"labels has {images} images, but logits has {batch}")
    if args.quality is not None and floating_shape("quality", args.quality) != (batch, prior_count):
        raise shape_error("quality", (batch, prior_count), args.quality.shape)
    if args.alpha is not None:
        check_fraction("alpha", args.alpha)
    if not 0 <= args.gamma < math.inf:
        raise ValueError(f"gamma must be finite and at least 0, got {args.gamma}")
    check_fraction("label_smoothing", args.label_smoothing)


def _allocate(args: Arguments) -> tuple[Tensor, Tensor]:
    real = result_type(args.logits, args.logits if args.quality is None else args.quality)
    loss = args.logits.new_empty(args.logits.shape[0], dtype=real)
    return loss, torch.empty_like(loss)


def _run(args: Arguments) -> tuple[Tensor, Tensor]:
    loss, soundness = out = _allocate(args)
    kernels.focal_loss(args, labels=args.labels.long().unsqueeze(-1), loss=loss, soundness=soundness)
    return out


def _allocate_gradient(args: Arguments) -> Tensor:
    return empty_gradient(args.logits)


def _run_backward(args: Arguments) -> Tensor:
    gradient = empty_recycled(_allocate_gradient(args))
    kernels.focal_loss_backward(args, labels=args.labels.long().unsqueeze(-1), gradient=gradient)
    return gradient


def _twin(labels: Tensor, counts: list[int] | None, **rest: Any) -> Tensor:
    return reference.focal_loss(labels=split_images(labels, counts), **rest)


_focal_loss = define(
    "focal_loss(Tensor logits, Tensor labels, SymInt[]? counts, Tensor matches, float? alpha, float gamma,"
    " Tensor? quality, float label_smoothing) -> (Tensor loss, Tensor soundness)",
    check=_check,
    allocate=_allocate,
    run=_run,
    twin=_twin,
    differentiable=("logits",),
    backward=Backward(_allocate_gradient, _run_backward, saved=("soundness",)),
)
