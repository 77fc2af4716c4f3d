"""The twin of ``box_iou``."""

from torch import Tensor

from ssd_ext.reference.boxes import pairwise_iou
from ssd_ext.reference.tensors import real_type


def box_iou(a: Tensor, b: Tensor) -> Tensor:
    """Twin of :func:`ssd_ext.box_iou`."""
    real = real_type(a, b)
    return pairwise_iou(a.to(real), b.to(real))
