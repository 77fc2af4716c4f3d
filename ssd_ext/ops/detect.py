"""``multiclass_nms``, and ``detect``, which is the same kernel with activation and decoding fused in."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ssd_ext import reference
from ssd_ext.checks import (
    FLOATING,
    MAX_BOXES,
    check_count,
    check_fraction,
    check_variances,
    head_shape,
    limit_error,
    result_type,
    shape_error,
)
from ssd_ext.dispatch import define, is_direct, kernels, lacks_kernels
from ssd_ext.results import Detections

_ACTIVATIONS = {"softmax": 1, "sigmoid": 2}  # `Activation` in detect.h, where 0 is none


class _Selection(NamedTuple):
    score_threshold: float
    top_k: int | None
    iou_threshold: float
    max_detections: int
    class_agnostic: bool
    best_class_only: bool


def multiclass_nms(
    boxes: Tensor,
    scores: Tensor,
    *,
    score_threshold: float = 0.01,
    top_k: int | None = 400,
    iou_threshold: float = 0.45,
    max_detections: int = 200,
    class_agnostic: bool = False,
    best_class_only: bool = False,
) -> Detections:
    """Select a batch's final detections from decoded boxes and their class scores.

    Args:
        boxes: ``[B, P, 4]``, at any strides.
        scores: ``[B, P, C]``, at any strides. Every column is a class.
        score_threshold: only scores > this are candidates.
        top_k: how many candidates of each class enter NMS, or ``None`` for all.
        iou_threshold: a box is suppressed at IoU > this with a better kept box of its class.
        max_detections: K, the rows of the result.
        class_agnostic: let any class suppress any other. ``top_k`` still counts within each class.
        best_class_only: first drop all but each prior's best class.

    Returns:
        The best K survivors of each image. Equal scores go to the lower prior, then the lower class.
    """
    selection = _Selection(score_threshold, top_k, iou_threshold, max_detections, class_agnostic, best_class_only)
    if is_direct(boxes, scores):
        return Detections(*_run_nms(boxes, scores, *selection))
    _check_nms(boxes, scores, selection)
    if lacks_kernels(boxes=boxes, scores=scores):
        return reference.multiclass_nms(boxes, scores, **selection._asdict())
    return Detections(*_nms_op(boxes.detach(), scores.detach(), *selection))


def detect(
    logits: Tensor,
    offsets: Tensor,
    priors: Tensor,
    *,
    activation: Literal["softmax", "sigmoid"] = "softmax",
    image_size: Tensor | Sequence[float] | None = None,
    variances: Sequence[float] = (0.1, 0.2),
    score_threshold: float = 0.01,
    top_k: int | None = 400,
    iou_threshold: float = 0.45,
    max_detections: int = 200,
    class_agnostic: bool = False,
    best_class_only: bool = False,
) -> Detections:
    """Turn a head's raw output into detections: activation, :func:`decode`, clipping and :func:`multiclass_nms`.

    Args:
        logits: ``[B, P, C]``, at any strides.
        offsets: ``[B, P, 4]``, at any strides.
        priors: ``[P, 4]``.
        activation: under ``"softmax"`` column 0 is background; under ``"sigmoid"`` every column is a class.
        image_size: ``(height, width)``, or a ``[B, 2]`` tensor of them, to clip to. ``None`` does not clip.
        variances: as in :func:`decode`.
        score_threshold, top_k, iou_threshold, max_detections, class_agnostic, best_class_only: as in
            :func:`multiclass_nms`.

    Returns:
        The best K survivors of each image. A label is the column of its score.
    """
    selection = _Selection(score_threshold, top_k, iou_threshold, max_detections, class_agnostic, best_class_only)
    sizes, height, width = _split_image_size(image_size)
    options = (height, width, activation, variances)
    if is_direct(logits, offsets, priors, priors if sizes is None else sizes):
        return Detections(*_run_detect(logits, offsets, priors, sizes, *options, *selection))
    _check_detect(logits, offsets, priors, sizes, activation, variances, selection)
    if lacks_kernels(logits=logits, offsets=offsets, priors=priors, image_size=sizes):
        return reference.detect(
            logits, offsets, priors,
            activation=activation, image_size=image_size, variances=variances, **selection._asdict(),
        )  # fmt: skip
    return Detections(*_detect_op(logits.detach(), offsets.detach(), priors.detach(), sizes, *options, *selection))


def _split_image_size(image_size: Tensor | Sequence[float] | None) -> tuple[Tensor | None, float | None, float | None]:
    if image_size is None:
        return None, None, None
    if isinstance(image_size, Tensor):
        return image_size.detach(), None, None
    if not hasattr(image_size, "__len__") or len(image_size) != 2 or isinstance(image_size[0], (list, tuple)):
        raise ValueError(f"image_size must be (height, width) or a [B, 2] tensor, got {image_size}")
    height, width = image_size
    if not (height > 0 and width > 0):
        raise ValueError(f"image_size must be positive, got {image_size}")
    return None, height, width


def _check_selection(selection: _Selection) -> None:
    if selection.score_threshold != selection.score_threshold:
        raise ValueError(f"score_threshold must be a number, got {selection.score_threshold}")
    if selection.top_k is not None:
        check_count("top_k", selection.top_k)
    check_fraction("iou_threshold", selection.iou_threshold)
    check_count("max_detections", selection.max_detections)
    if selection.max_detections > MAX_BOXES:
        raise limit_error("max_detections", selection.max_detections, MAX_BOXES)


def _check_nms(boxes: Tensor, scores: Tensor, selection: _Selection) -> int:
    _check_selection(selection)
    return head_shape("scores", scores, "boxes", boxes, None)[0]


def _check_detect(
    logits: Tensor, offsets: Tensor, priors: Tensor, sizes: Tensor | None, activation: str,
    variances: Sequence[float], selection: _Selection,
) -> int:  # fmt: skip
    batch = head_shape("logits", logits, "offsets", offsets, priors)[0]
    if sizes is not None and sizes.shape != (batch, 2):
        raise shape_error("image_size", [batch, 2], sizes.shape)
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation must be 'softmax' or 'sigmoid', got {activation!r}")
    check_variances(variances)
    _check_selection(selection)
    return batch


def _new_detections(like: Tensor, batch: int, rows: int, real: torch.dtype) -> tuple[Tensor, ...]:
    new = like.new_empty
    return (
        new(batch, rows, 4, dtype=real),
        new(batch, rows, dtype=real),
        new(batch, rows, dtype=torch.int64),
        new(batch, rows, dtype=torch.int64),
        new(batch, dtype=torch.int64),
    )


def _allocate_nms(boxes: Tensor, scores: Tensor, *options: Any) -> tuple[Tensor, ...]:
    selection = _Selection(*options)
    batch = _check_nms(boxes, scores, selection)
    return _new_detections(scores, batch, selection.max_detections, result_type(boxes, scores))


def _run_nms(boxes: Tensor, scores: Tensor, *selection: Any) -> tuple[Tensor, ...]:
    out = _allocate_nms(boxes, scores, *selection)
    kernels.detect(0, scores, boxes, None, 1, 1, None, None, None, selection, out)
    return out


def _allocate_detect(
    logits: Tensor, offsets: Tensor, priors: Tensor, sizes: Tensor | None, height: float | None, width: float | None,
    activation: str, variances: Sequence[float], *options: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    selection = _Selection(*options)
    batch = _check_detect(logits, offsets, priors, sizes, activation, variances, selection)
    return _new_detections(logits, batch, selection.max_detections, result_type(logits, offsets, priors))


def _run_detect(
    logits: Tensor, offsets: Tensor, priors: Tensor, sizes: Tensor | None, height: float | None, width: float | None,
    activation: str, variances: Sequence[float], *selection: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    out = _allocate_detect(logits, offsets, priors, sizes, height, width, activation, variances, *selection)
    if sizes is not None and sizes.dtype not in FLOATING:
        sizes = sizes.to(out[0].dtype)
    code = _ACTIVATIONS[activation]
    kernels.detect(code, logits, offsets, priors, variances[0], variances[1], sizes, height, width, selection, out)
    return out


_SELECTION_AND_RESULT = (
    "float score_threshold, int? top_k, float iou_threshold, int max_detections, bool class_agnostic,"
    " bool best_class_only) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
_nms_op = define(f"multiclass_nms(Tensor boxes, Tensor scores, {_SELECTION_AND_RESULT}", _run_nms, _allocate_nms)
_detect_op = define(
    "detect(Tensor logits, Tensor offsets, Tensor priors, Tensor? sizes, Scalar? height, Scalar? width,"
    f" str activation, float[] variances, {_SELECTION_AND_RESULT}",
    _run_detect,
    _allocate_detect,
)
