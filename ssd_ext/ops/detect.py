"""``multiclass_nms``, and ``detect``, which is the same kernel with activation and decoding fused in."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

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
from ssd_ext.dispatch import Arguments, define, kernels
from ssd_ext.results import Detections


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
    soft: Literal["gaussian", "linear"] | None = None,
    sigma: float = 0.5,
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
        soft: use Soft-NMS. The best remaining candidate is picked, and multiplies the other scores of its class by
            ``exp(-iou**2 / sigma)`` (``"gaussian"``), or by ``1 - iou`` where IoU > ``iou_threshold`` (``"linear"``).
            A score that falls to ``score_threshold`` is dropped, and the result holds the decayed scores.
        sigma: the width of the Gaussian.

    Returns:
        The best K survivors of each image. Equal scores go to the lower prior, then the lower class.
    """
    selection = (score_threshold, top_k, iou_threshold, max_detections, class_agnostic, best_class_only, soft, sigma)
    return Detections(*_multiclass_nms(boxes, scores, *selection))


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
    soft: Literal["gaussian", "linear"] | None = None,
    sigma: float = 0.5,
) -> Detections:
    """Turn a head's raw output into detections: activation, :func:`decode`, clipping and :func:`multiclass_nms`.

    Args:
        logits: ``[B, P, C]``, at any strides.
        offsets: ``[B, P, 4]``, at any strides.
        priors: ``[P, 4]``, or ``[B, P, 4]`` if each image has its own.
        activation: under ``"softmax"`` column 0 is background; under ``"sigmoid"`` every column is a class.
        image_size: ``(height, width)``, or a ``[B, 2]`` tensor of them, to clip to. ``None`` does not clip.
        variances: as in :func:`decode`.
        score_threshold, top_k, iou_threshold, max_detections, class_agnostic, best_class_only, soft, sigma: as in
            :func:`multiclass_nms`.

    Returns:
        The best K survivors of each image. A label is the column of its score.
    """
    selection = (score_threshold, top_k, iou_threshold, max_detections, class_agnostic, best_class_only, soft, sigma)
    sizes, height, width = _split_image_size(image_size)
    return Detections(*_detect(logits, offsets, priors, sizes, height, width, activation, variances, *selection))


def _split_image_size(image_size: Tensor | Sequence[float] | None) -> tuple[Tensor | None, float | None, float | None]:
    if image_size is None:
        return None, None, None
    if isinstance(image_size, Tensor):
        return image_size, None, None
    if not hasattr(image_size, "__len__") or len(image_size) != 2 or isinstance(image_size[0], (list, tuple)):
        raise ValueError(f"image_size must be (height, width) or a [B, 2] tensor, got {image_size}")
    height, width = image_size
    if not (height > 0 and width > 0):
        raise ValueError(f"image_size must be positive, got {image_size}")
    return None, height, width


def _check_selection(args: Arguments) -> None:
    if args.score_threshold != args.score_threshold:
        raise ValueError(f"score_threshold must be a number, got {args.score_threshold}")
    if args.top_k is not None:
        check_count("top_k", args.top_k)
    check_fraction("iou_threshold", args.iou_threshold)
    check_count("max_detections", args.max_detections)
    if args.max_detections > MAX_BOXES:
        raise limit_error("max_detections", args.max_detections, MAX_BOXES)
    if args.soft not in (None, "gaussian", "linear"):
        raise ValueError(f"soft must be None, 'gaussian' or 'linear', got {args.soft!r}")
    if not 1e-30 <= args.sigma <= 1e30:  # so that float32 can hold it
        raise ValueError(f"sigma must be between 1e-30 and 1e30, got {args.sigma}")


def _check_multiclass_nms(args: Arguments) -> None:
    head_shape("scores", args.scores, "boxes", args.boxes, None)
    _check_selection(args)


def _check_detect(args: Arguments) -> None:
    batch = head_shape("logits", args.logits, "offsets", args.offsets, args.priors)[0]
    if args.image_size is not None and args.image_size.shape != (batch, 2):
        raise shape_error("image_size", [batch, 2], args.image_size.shape)
    if args.activation not in ("softmax", "sigmoid"):
        raise ValueError(f"activation must be 'softmax' or 'sigmoid', got {args.activation!r}")
    check_variances(args.variances)
    _check_selection(args)


def _new_detections(rows: int, *inputs: Tensor) -> tuple[Tensor, ...]:
    batch, real, new = inputs[0].shape[0], result_type(*inputs), inputs[0].new_empty
    return (
        new(batch, rows, 4, dtype=real),
        new(batch, rows, dtype=real),
        new(batch, rows, dtype=torch.int64),
        new(batch, rows, dtype=torch.int64),
        new(batch, dtype=torch.int64),
    )


def _allocate_multiclass_nms(args: Arguments) -> tuple[Tensor, ...]:
    return _new_detections(args.max_detections, args.boxes, args.scores)


def _allocate_detect(args: Arguments) -> tuple[Tensor, ...]:
    return _new_detections(args.max_detections, args.logits, args.offsets, args.priors)


def _fill(kernel: Callable[..., None], args: Arguments, out: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    boxes, scores, labels, indices, counts = out
    kernel(args, out_boxes=boxes, out_scores=scores, labels=labels, indices=indices, counts=counts)
    return out


def _run_multiclass_nms(args: Arguments) -> tuple[Tensor, ...]:
    return _fill(kernels.multiclass_nms, args, _allocate_multiclass_nms(args))


def _run_detect(args: Arguments) -> tuple[Tensor, ...]:
    out = _allocate_detect(args)
    if args.image_size is not None and args.image_size.dtype not in FLOATING:
        args = args._replace(image_size=args.image_size.to(out[0].dtype))
    return _fill(kernels.detect, args, out)


def _detect_twin(image_size: Tensor | None, height: float | None, width: float | None, **rest: Any) -> Detections:
    return reference.detect(image_size=image_size if height is None or width is None else (height, width), **rest)


_SELECTION_AND_RESULT = (
    "float score_threshold, int? top_k, float iou_threshold, int max_detections, bool class_agnostic,"
    " bool best_class_only, str? soft, float sigma)"
    " -> (Tensor out_boxes, Tensor out_scores, Tensor labels, Tensor indices, Tensor counts)"
)
_multiclass_nms = define(
    f"multiclass_nms(Tensor boxes, Tensor scores, {_SELECTION_AND_RESULT}",
    check=_check_multiclass_nms,
    allocate=_allocate_multiclass_nms,
    run=_run_multiclass_nms,
    twin=reference.multiclass_nms,
)
_detect = define(
    "detect(Tensor logits, Tensor offsets, Tensor priors, Tensor? image_size, Scalar? height, Scalar? width,"
    f" str activation, float[] variances, {_SELECTION_AND_RESULT}",
    check=_check_detect,
    allocate=_allocate_detect,
    run=_run_detect,
    twin=_detect_twin,
)
