"""``nms`` and ``batched_nms``, with torchvision's signatures."""

import torch
from torch import Tensor

from ssd_ext import reference
from ssd_ext.checks import box_count, check_fraction, floating_shape, shape_error, tensor_shape
from ssd_ext.dispatch import Arguments, define, kernels


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Keep each box that no better kept box overlaps by more than the threshold.

    Args:
        boxes: ``[N, 4]``. One that is empty, inverted or not finite overlaps nothing.
        scores: ``[N]``. Equal scores go to the lower index, and NaN is never kept.
        iou_threshold: a box is suppressed at IoU > this.

    Returns:
        int64 indices of the kept boxes, best first. On CUDA, learning how many there are waits for the device.
    """
    return _nms(boxes, scores, iou_threshold)


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """Run :func:`nms` within each class.

    Args:
        boxes, scores, iou_threshold: as in :func:`nms`.
        idxs: ``[N]`` class ids of any value and type. Boxes with different ids never suppress each other.

    Returns:
        int64 indices of the kept boxes of all classes, best first.
    """
    return _batched_nms(boxes, scores, idxs, iou_threshold)


def _check(args: Arguments) -> None:
    count = box_count("boxes", args.boxes)
    if floating_shape("scores", args.scores) != (count,):
        raise shape_error("scores", [count], args.scores.shape)
    check_fraction("iou_threshold", args.iou_threshold)


def _check_batched(args: Arguments) -> None:
    _check(args)
    if tensor_shape("idxs", args.idxs) != args.scores.shape:
        raise shape_error("idxs", args.scores.shape, args.idxs.shape)
    if args.idxs.is_complex():
        raise TypeError(f"idxs must be real numbers, got {args.idxs.dtype}")


def _allocate_unknown_count(args: Arguments) -> Tensor:
    return args.boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _run_batched(args: Arguments) -> Tensor:
    idxs = args.idxs
    if idxs.dtype is not torch.int64:
        # Equal floats have equal bits once adding 0 has turned -0 into 0.
        idxs = (idxs.detach().double() + 0).view(torch.int64) if idxs.is_floating_point() else idxs.long()
    return kernels.batched_nms(args, idxs=idxs)


_nms = define(
    "nms(Tensor boxes, Tensor scores, float iou_threshold) -> Tensor out",
    check=_check,
    allocate=_allocate_unknown_count,
    run=kernels.nms,
    twin=reference.nms,
)
_batched_nms = define(
    "batched_nms(Tensor boxes, Tensor scores, Tensor idxs, float iou_threshold) -> Tensor out",
    check=_check_batched,
    allocate=_allocate_unknown_count,
    run=_run_batched,
    twin=reference.batched_nms,
)
