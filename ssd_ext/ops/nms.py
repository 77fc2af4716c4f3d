"""``nms`` and ``batched_nms``, with torchvision's signatures."""

import torch
from torch import Tensor

from ssd_ext import reference
from ssd_ext.checks import box_count, check_fraction, floating_shape, shape_error, tensor_shape
from ssd_ext.dispatch import Arguments, define, kernels


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Keep each box that no better kept box overlaps by more than the threshold.

    Args:
        boxes: ``[N, 4]``. One that is empty, inverted or not finite overlaps nothing. If there are no boxes,
            the tensors may have any shape without elements.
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
    try:
        _check_tensors(args)
    except (TypeError, ValueError):
        # Empty tensors pass in any shape and type, such as that of torch.tensor([]). Asking this last spares the
        # compiler a question about sizes that it may not know.
        if not all(isinstance(tensor, Tensor) and tensor.numel() == 0 for tensor in args[:-1]):
            raise
    check_fraction("iou_threshold", args.iou_threshold)


def _check_tensors(args: Arguments) -> None:
    count = box_count("boxes", args.boxes)
    if floating_shape("scores", args.scores) != (count,):
        raise shape_error("scores", [count], args.scores.shape)
    if "idxs" in args._fields:
        if tensor_shape("idxs", args.idxs) != (count,):
            raise shape_error("idxs", [count], args.idxs.shape)
        if args.idxs.is_complex():
            raise TypeError(f"idxs must be real numbers, got {args.idxs.dtype}")


def _allocate_unknown_count(args: Arguments) -> Tensor:
    return args.boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _run(args: Arguments) -> Tensor:
    return kernels.nms(args) if args.boxes.numel() else args.boxes.new_empty(0, dtype=torch.int64)


def _run_batched(args: Arguments) -> Tensor:
    if not args.boxes.numel():
        return _run(args)
    idxs = args.idxs
    if idxs.dtype is not torch.int64:
        # Equal floats have equal bits once adding 0 has turned -0 into 0.
        idxs = (idxs.detach().double() + 0).view(torch.int64) if idxs.is_floating_point() else idxs.long()
    return kernels.batched_nms(args, idxs=idxs)


_nms = define(
    "nms(Tensor boxes, Tensor scores, float iou_threshold) -> Tensor out",
    check=_check,
    allocate=_allocate_unknown_count,
    run=_run,
    twin=reference.nms,
)
_batched_nms = define(
    "batched_nms(Tensor boxes, Tensor scores, Tensor idxs, float iou_threshold) -> Tensor out",
    check=_check,
    allocate=_allocate_unknown_count,
    run=_run_batched,
    twin=reference.batched_nms,
)
