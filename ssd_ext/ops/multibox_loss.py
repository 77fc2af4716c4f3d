"""``multibox_loss`` and its backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ssd_ext import reference
from ssd_ext.checks import check_variances, head_shape, result_type, shape_error
from ssd_ext.dispatch import define, define_gradient, is_direct, kernels, lacks_kernels
from ssd_ext.ops.match import match_joined
from ssd_ext.ops.mine_hard_negatives import check_mining
from ssd_ext.recycling import empty_recycled
from ssd_ext.results import MultiboxLoss
from ssd_ext.targets import batch_size, join_boxes, join_labels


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
    joined_labels = join_labels(labels, counts, joined)
    options = (counts, ratio, min_negatives, variances)
    _check(logits, offsets, priors, joined, joined_labels, matches, *options)
    direct = is_direct(logits, offsets, priors, joined, joined_labels, priors if matches is None else matches)
    if not direct and lacks_kernels(
        logits=logits, offsets=offsets, priors=priors, boxes=joined, labels=joined_labels, matches=matches
    ):
        return reference.multibox_loss(
            logits, offsets, priors, boxes, labels,
            matches=matches, ratio=ratio, min_negatives=min_negatives, variances=variances,
        )  # fmt: skip
    if priors.requires_grad or joined.requires_grad:
        priors, joined = priors.detach(), joined.detach()
    matches = match_joined(priors, joined, counts) if matches is None else matches
    run = _run_with_gradient if direct else _op
    classification, localization, _, _ = run(logits, offsets, priors, joined, joined_labels, matches, *options)
    return MultiboxLoss(classification, localization)


def _check_terms(
    logits: Tensor, offsets: Tensor, priors: Tensor, boxes: Tensor, counts: list[int] | None, variances: Sequence[float]
) -> tuple[int, int]:
    batch, prior_count, columns = head_shape("logits", logits, "offsets", offsets, priors)
    if columns < 1:
        raise shape_error("logits", "[B, P, C] with C >= 1", logits.shape)
    if (images := batch_size(boxes, counts)) != batch:
        raise ValueError(f"boxes has {images} images, but logits has {batch}")
    check_variances(variances)
    return batch, prior_count


def _check(
    logits: Tensor, offsets: Tensor, priors: Tensor, boxes: Tensor, labels: Tensor, matches: Tensor | None,
    counts: list[int] | None, ratio: float, min_negatives: int, variances: Sequence[float],
) -> tuple[int, int]:  # fmt: skip
    shape = _check_terms(logits, offsets, priors, boxes, counts, variances)
    if labels.shape != boxes.shape[:-1]:
        raise shape_error("labels", boxes.shape[:-1], labels.shape)
    check_mining(matches, shape, ratio, min_negatives)
    return shape


def _allocate(logits: Tensor, offsets: Tensor, priors: Tensor, boxes: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """Give the two losses, and the `columns` and `scales` of multibox_loss.h that the backward pass needs."""
    shape = _check(logits, offsets, priors, boxes, *rest)
    real = result_type(logits, offsets, priors, boxes)
    new = logits.new_empty
    return new((), dtype=real), new((), dtype=real), new(*shape, dtype=torch.int32), new(2, dtype=real)


def _run(
    logits: Tensor, offsets: Tensor, priors: Tensor, boxes: Tensor, labels: Tensor, matches: Tensor,
    counts: list[int] | None, ratio: float, min_negatives: int, variances: Sequence[float],
) -> tuple[Tensor, ...]:  # fmt: skip
    out = _allocate(logits, offsets, priors, boxes, labels, matches, counts, ratio, min_negatives, variances)
    classification, localization, columns, scales = out
    terms = (logits, offsets, priors, boxes, counts, matches.long().contiguous(), *variances, columns, scales)
    kernels.multibox_loss(terms, labels.long(), ratio, min_negatives, classification, localization)
    return out


def _allocate_backward(
    upstream_classification: Tensor, upstream_localization: Tensor, logits: Tensor, offsets: Tensor, priors: Tensor,
    boxes: Tensor, matches: Tensor, columns: Tensor, scales: Tensor, counts: list[int] | None,
    variances: Sequence[float],
) -> tuple[Tensor, Tensor]:  # fmt: skip
    shape = _check_terms(logits, offsets, priors, boxes, counts, variances)
    real = result_type(logits, offsets, priors, boxes)
    saved = (upstream_classification, upstream_localization, columns, scales)
    expected = [((), real), ((), real), (shape, torch.int32), ((2,), real)]
    if matches.shape != shape or [(tuple(tensor.shape), tensor.dtype) for tensor in saved] != expected:
        raise ValueError("multibox_loss_backward needs the tensors that multibox_loss took and gave")
    # In the layout of the logits, so that the layer before them need not copy it.
    if logits.stride(1) == 1 and logits.stride(2) != 1:
        return logits.new_empty(logits.mT.shape).mT, offsets.new_empty(offsets.shape)
    return logits.new_empty(logits.shape), offsets.new_empty(offsets.shape)


def _run_backward(*arguments: Any) -> tuple[Tensor, Tensor]:
    logits_gradient, offsets_gradient = _allocate_backward(*arguments)
    gradients = (empty_recycled(logits_gradient), offsets_gradient)
    *upstream, logits, offsets, priors, boxes, matches, columns, scales, counts, variances = arguments
    matches, columns, scales = matches.long().contiguous(), columns.contiguous(), scales.contiguous()
    terms = (logits, offsets, priors, boxes, counts, matches, *variances, columns, scales)
    kernels.multibox_loss_backward(terms, *upstream, *gradients)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    logits, offsets, priors, boxes, _, matches, ctx.counts, _, _, ctx.variances = inputs
    _, _, columns, scales = output
    ctx.mark_non_differentiable(columns, scales)
    ctx.set_materialize_grads(False)  # or autograd would make a [B, P] gradient of zeros for `columns`
    ctx.save_for_backward(logits, offsets, priors, boxes, matches, columns, scales)


def _backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    weights = [saved[-1].new_zeros(()) if weight is None else weight for weight in upstream[:2]]
    run = _backward_op if torch.is_grad_enabled() or not is_direct(*weights, *saved) else _run_backward
    return *run(*weights, *saved, ctx.counts, ctx.variances), *[None] * 8


_op = define(
    "multibox_loss(Tensor logits, Tensor offsets, Tensor priors, Tensor boxes, Tensor labels, Tensor matches,"
    " SymInt[]? counts, float ratio, int min_negatives, float[] variances) -> (Tensor, Tensor, Tensor, Tensor)",
    _run,
    _allocate,
)
_backward_op = define(
    "multibox_loss_backward(Tensor upstream_classification, Tensor upstream_localization, Tensor logits,"
    " Tensor offsets, Tensor priors, Tensor boxes, Tensor matches, Tensor columns, Tensor scales, SymInt[]? counts,"
    " float[] variances) -> (Tensor, Tensor)",
    _run_backward,
    _allocate_backward,
)
_run_with_gradient = define_gradient("multibox_loss", _run, _save, _backward)
