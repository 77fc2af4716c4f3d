"""``box_iou``."""

import torch
from torch import Tensor

from ssd_ext import reference
from ssd_ext.checks import INTEGER, box_count, result_type
from ssd_ext.dispatch import define, is_direct, kernels, lacks_kernels


def box_iou(a: Tensor, b: Tensor) -> Tensor:
    """Compute the intersection over union of every pair of boxes.

    Args:
        a: ``[N, 4]`` boxes. Integer coordinates are converted.
        b: ``[M, 4]`` boxes.

    Returns:
        ``[N, M]`` IoU, 0 where either box is empty, inverted or not finite.

    Raises:
        RuntimeError: if a gradient is required. This op has none.
    """
    a, b = _without_gradient("a", a), _without_gradient("b", b)
    if is_direct(a, b):
        return _run(a, b)
    box_count("a", a), box_count("b", b)
    return reference.box_iou(a, b) if lacks_kernels(a=a, b=b) else _op(a, b)


def _without_gradient(name: str, boxes: Tensor) -> Tensor:
    if not isinstance(boxes, Tensor):
        return boxes
    if boxes.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(f"box_iou has no gradient, but {name} requires one: detach it, or use torchvision's box_iou")
    return boxes.float() if boxes.dtype in INTEGER else boxes


def _allocate(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(box_count("a", a), box_count("b", b), dtype=result_type(a, b))


def _run(a: Tensor, b: Tensor) -> Tensor:
    out = _allocate(a, b)
    kernels.box_iou(a, b, out)
    return out


_op = define("box_iou(Tensor a, Tensor b) -> Tensor", _run, _allocate)
