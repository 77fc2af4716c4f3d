"""``multibox_loss`` and its backward pass."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ssd_ext import reference
from ssd_ext.checks import check_fraction, check_variances, floating_shape, head_shape, result_type, shape_error
from ssd_ext.dispatch import Arguments, Backward, define, kernels
from ssd_ext.ops.mine_hard_negatives import check_mining
from ssd_ext.recycling import empty_gradient, empty_recycled
from ssd_ext.results import MultiboxLoss
from ssd_ext.targets import batch_size, join_boxes, join_labels, split_images

_REDUCTIONS = ("batch", "image", "none")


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
    reduction: Literal["batch", "image", "none"] = "batch",
    class_weights: Tensor | None = None,
    label_smoothing: float = 0.0,
    beta: float = 1.0,
) -> MultiboxLoss:
    """Compute SSD's training loss: matching, hard-negative mining, cross-entropy and smooth L1.

    Args:
        logits: ``[B, P, C]``, with background in column 0. Differentiable.
        offsets: ``[B, P, 4]`` predicted offsets. Differentiable.
        priors: ``[P, 4]``, or ``[B, P, 4]`` if each image has its own.
        boxes: one ``[G, 4]`` tensor per image, or ``[B, G, 4]`` padded with zeros.
        labels: integers from 1 to C - 1, as a list of ``[G]`` or as ``[B, G]``, like ``boxes``. Padding is not read.
        matches: ``[B, P]`` from :func:`match` or your own assigner. The default is ``match(priors, boxes)``.
        ratio, min_negatives: as in :func:`mine_hard_negatives`.
        variances: as in :func:`encode`.
        reduction: ``"batch"`` divides the batch's sums by its positives (at least 1). ``"image"`` divides each image's
            by its own and averages over B, with 0 for an image that has none. ``"none"`` gives the ``[B]`` sums.
        class_weights: ``[C]``, a constant. It acts on each prior as in ``F.cross_entropy``, and not on the divisor.
        label_smoothing: as in ``F.cross_entropy``. Mining ranks the loss without it and without the weights.
        beta: the error at which smooth L1 turns from a square to a line. At 0 it is L1.

    Returns:
        Softmax cross-entropy over positives and mined negatives, and smooth L1 over positives. A NaN logit anywhere
        makes the first NaN, and a NaN loss gives a NaN gradient.

    Raises:
        ValueError: on the CPU, if a matched box's label is out of range or a match points at no usable box. On CUDA,
            where raising would wait for the device, the loss is NaN instead. Also on the CPU, as in :func:`match`.
    """
    joined, counts = join_boxes(boxes, priors)
    labels = join_labels(labels, counts, joined)
    options = (matches, ratio, min_negatives, variances, reduction, class_weights, label_smoothing, beta)
    return MultiboxLoss(*_multibox_loss(logits, offsets, priors, joined, labels, counts, *options))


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
    if args.reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be one of {_REDUCTIONS}, got {args.reduction!r}")
    if args.class_weights is not None and floating_shape("class_weights", args.class_weights) != (columns,):
        raise shape_error("class_weights", f"[{columns}], with the background's first", args.class_weights.shape)
    check_fraction("label_smoothing", args.label_smoothing)
    if not 0 <= args.beta < math.inf:
        raise ValueError(f"beta must be finite and at least 0, got {args.beta}")


def _allocate(args: Arguments) -> tuple[Tensor, ...]:
    batch, prior_count, _ = args.logits.shape
    weights = args.logits if args.class_weights is None else args.class_weights
    real = result_type(args.logits, args.offsets, args.priors, args.boxes, weights)
    shape = (batch,) if args.reduction == "none" else ()
    scales = 4 if real is torch.float64 else 2  # `lay_out_notes` in multibox_loss.h says what the notes hold
    notes_per_image = prior_count * (3 if args.matches is None else 1) + scales
    new = args.logits.new_empty
    return new(shape, dtype=real), new(shape, dtype=real), new(batch * notes_per_image, dtype=torch.int32)


def _run(args: Arguments) -> tuple[Tensor, ...]:
    classification, localization, notes = out = _allocate(args)
    kernels.multibox_loss(args, classification=classification, localization=localization, notes=notes)
    return out


def _allocate_gradients(args: Arguments) -> tuple[Tensor, Tensor]:
    return empty_gradient(args.logits), args.offsets.new_empty(*args.offsets.shape)


def _run_backward(args: Arguments) -> tuple[Tensor, Tensor]:
    logits_gradient, offsets_gradient = _allocate_gradients(args)
    logits_gradient = empty_recycled(logits_gradient)
    kernels.multibox_loss_backward(args, logits_gradient=logits_gradient, offsets_gradient=offsets_gradient)
    return logits_gradient, offsets_gradient


def _twin(boxes: Tensor, labels: Tensor, counts: list[int] | None, **rest: Any) -> MultiboxLoss:
    return reference.multibox_loss(boxes=split_images(boxes, counts), labels=split_images(labels, counts), **rest)


_multibox_loss = define(
    "multibox_loss(Tensor logits, Tensor offsets, Tensor priors, Tensor boxes, Tensor labels, SymInt[]? counts,"
    " Tensor? matches, float ratio, int min_negatives, float[] variances, str reduction, Tensor? class_weights,"
    " float label_smoothing, float beta)"
    " -> (Tensor classification, Tensor localization, Tensor notes)",
    check=_check,
    allocate=_allocate,
    run=_run,
    twin=_twin,
    differentiable=("logits", "offsets"),
    backward=Backward(_allocate_gradients, _run_backward, saved=("notes",)),
)
