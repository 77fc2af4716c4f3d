"""``multibox_loss`` and its backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ssd_ext import reference
from ssd_ext.checks import check_variances, head_shape, result_type, shape_error
from ssd_ext.dispatch import Arguments, Backward, define, kernels
from ssd_ext.ops.match import match_by_default
from ssd_ext.ops.mine_hard_negatives import check_mining
from ssd_ext.recycling import empty_recycled
from ssd_ext.results import MultiboxLoss
from ssd_ext.targets import batch_size, join_boxes, join_labels, split_images


def multibox_loss(
    logits: Tensor,
    offsets: Tensor,
    priors: Tensor,
    boxes: Tensor | Sequence[Tensor],
    labels: Tensor | Sequence[Tensor],
    *,
    matches: Tensor | None = None,
    ratio: float = 3,
    min_negatives: int = 0,
    variances: Sequence[float] = (0.1, 0.2),
) -> MultiboxLoss:
    """Compute SSD's training loss: matching, hard-negative mining, cross-entropy and smooth L1.

    Args:
        logits: ``[B, P, C]``, with background in column 0. Differentiable.
        offsets: ``[B, P, 4]`` predicted offsets. Differentiable.
        priors: ``[P, 4]``.
        boxes: one ``[G, 4]`` tensor per image, or ``[B, G, 4]`` padded with zeros.
        labels: integers from 1 to C - 1, as a list of ``[G]`` or as ``[B, G]``, like ``boxes``. Padding is not read.
        matches: ``[B, P]`` from :func:`match` or your own assigner. The default is ``match(priors, boxes)``.
        ratio, min_negatives: as in :func:`mine_hard_negatives`.
        variances: as in :func:`encode`.

    Returns:
        Softmax cross-entropy over positives and mined negatives, and smooth L1 over positives, each divided by the
        batch's positives (at least 1). A NaN logit anywhere makes the first NaN, and a NaN loss gives a NaN gradient.

    Raises:
        ValueError: on the CPU, if a matched box's label is out of range or a match points at no usable box. On CUDA,
            where raising would wait for the device, the loss is NaN instead.
    """
    joined, counts = join_boxes(boxes, priors)
    labels = join_labels(labels, counts, joined)
    return MultiboxLoss(
        *_multibox_loss(logits, offsets, priors, joined, labels, counts, matches, ratio, min_negatives, variances)
    )


def _check(args: Arguments) -> None:
    batch, prior_count, columns = head_shape("logits", args.logits, "offsets", args.offsets, args.priors)
    if columns < 1:
        raise shape_error("logits", "[B, P, C] with C >= 1", args.logits.shape)
    if (images := batch_size(args.boxes, args.counts)) != batch:
        raise ValueError(f"boxes has {images} images, but logits has {batch}")
    if args.labels.shape != args.boxes.shape[:-1]:
        raise shape_error("labels", args.boxes.shape[:-1], args.labels.shape)
    check_mining(args.matches, (batch, prior_count), args.ratio, args.min_negatives)
    check_variances(args.variances)


def _allocate(args: Arguments) -> tuple[Tensor, ...]:
    batch, prior_count, _ = args.logits.shape
    real = result_type(args.logits, args.offsets, args.priors, args.boxes)
    new = args.logits.new_empty
    return (
        new((), dtype=real),
        new((), dtype=real),
        new(batch, prior_count, dtype=torch.int32),
        new(2, dtype=real),
        new(batch if args.matches is None else 0, prior_count, dtype=torch.int64),
    )


def _run(args: Arguments) -> tuple[Tensor, ...]:
    classification, localization, columns, scales, default_matches = out = _allocate(args)
    if args.matches is None:  # matching here saves a second trip through the dispatcher
        match_by_default(args, default_matches)
    kernels.multibox_loss(
        args,
        classification=classification,
        localization=localization,
        columns=columns,
        scales=scales,
        default_matches=default_matches,
    )
    return out


def _allocate_gradients(args: Arguments) -> tuple[Tensor, Tensor]:
    logits, offsets_gradient = args.logits, args.offsets.new_empty(*args.offsets.shape)
    _, prior_stride, column_stride = logits.stride()
    # In the layout of the logits, so that the layer before them need not copy it.
    if prior_stride == 1 and column_stride != 1:
        return logits.new_empty(*logits.mT.shape).mT, offsets_gradient
    return logits.new_empty(*logits.shape), offsets_gradient


def _run_backward(args: Arguments) -> tuple[Tensor, Tensor]:
    logits_gradient, offsets_gradient = _allocate_gradients(args)
    logits_gradient = empty_recycled(logits_gradient)
    kernels.multibox_loss_backward(args, logits_gradient=logits_gradient, offsets_gradient=offsets_gradient)
    return logits_gradient, offsets_gradient


def _twin(boxes: Tensor, labels: Tensor, counts: list[int] | None, **rest: Any) -> MultiboxLoss:
    return reference.multibox_loss(boxes=split_images(boxes, counts), labels=split_images(labels, counts), **rest)


_multibox_loss = define(
    "multibox_loss(Tensor logits, Tensor offsets, Tensor priors, Tensor boxes, Tensor labels, SymInt[]? counts,"
    " Tensor? matches, float ratio, int min_negatives, float[] variances)"
    " -> (Tensor classification, Tensor localization, Tensor columns, Tensor scales, Tensor default_matches)",
    check=_check,
    allocate=_allocate,
    run=_run,
    twin=_twin,
    differentiable=("logits", "offsets"),
    backward=Backward(_allocate_gradients, _run_backward, saved=("columns", "scales", "default_matches")),
)
