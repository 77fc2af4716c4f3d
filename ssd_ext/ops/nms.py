"""``nms`` and ``batched_nms``, with torchvision's signatures."""

import torch
from torch import Tensor

from ssd_ext import reference
from ssd_ext.checks import box_count, check_fraction, floating_shape, shape_error, tensor_shape
from ssd_ext.dispatch import define, is_direct, kernels, lacks_kernels


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Keep each box that no better kept box overlaps by more than the threshold.

    Args:
        boxes: ``[N, 4]``. One that is empty, inverted or not finite overlaps nothing.
        scores: ``[N]``. Equal scores go to the lower index, and NaN is never kept.
        iou_threshold: a box is suppressed at IoU > this.

    Returns:
        int64 indices of the kept boxes, best first. On CUDA, learning how many there are waits for the device.
    """
    if is_direct(boxes, scores):
        return _run(boxes, scores, iou_threshold)
    _check(boxes, scores, iou_threshold)
    if lacks_kernels(boxes=boxes, scores=scores):
        return reference.nms(boxes, scores, iou_threshold)
    return _nms_op(boxes, scores, iou_threshold)


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """Run :func:`nms` within each class.

    Args:
        boxes, scores, iou_threshold: as in :func:`nms`.
        idxs: ``[N]`` class ids of any value and type. Boxes with different ids never suppress each other.

    Returns:
        int64 indices of the kept boxes of all classes, best first.
    """
    if is_direct(boxes, scores, idxs):
        return _run_batched(boxes, scores, idxs, iou_threshold)
    _check_ids(idxs, _check(boxes, scores, iou_threshold))
    if lacks_kernels(boxes=boxes, scores=scores, idxs=idxs):
        return reference.batched_nms(boxes, scores, idxs, iou_threshold)
    return _batched_op(boxes, scores, idxs, iou_threshold)


def _check(boxes: Tensor, scores: Tensor, iou_threshold: float) -> int:
    count = box_count("boxes", boxes)
    if floating_shape("scores", scores) != (count,):
        raise shape_error("scores", [count], scores.shape)
    check_fraction("iou_threshold", iou_threshold)
    return count


def _check_ids(idxs: Tensor, count: int) -> None:
    if tensor_shape("idxs", idxs) != (count,):
        raise shape_error("idxs", [count], idxs.shape)
    if idxs.is_complex():
        raise TypeError(f"idxs must be real numbers, got {idxs.dtype}")


def _run(boxes: Tensor, scores: Tensor, iou_threshold: float, idxs: Tensor | None = None) -> Tensor:
    count = _check(boxes, scores, iou_threshold)
    if idxs is not None:
        _check_ids(idxs, count)
        if idxs.dtype is not torch.int64:
            # Equal floats have equal bits once adding 0 has turned -0 into 0.
            idxs = (idxs.detach().double() + 0).view(torch.int64) if idxs.is_floating_point() else idxs.long()
    return kernels.nms(boxes, scores, idxs, iou_threshold)


def _run_batched(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    return _run(boxes, scores, iou_threshold, idxs)


def _allocate_unknown_count(boxes: Tensor, *rest: object) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


_nms_op = define("nms(Tensor boxes, Tensor scores, float iou_threshold) -> Tensor", _run, _allocate_unknown_count)
_batched_op = define(
    "batched_nms(Tensor boxes, Tensor scores, Tensor idxs, float iou_threshold) -> Tensor",
    _run_batched,
    _allocate_unknown_count,
)
