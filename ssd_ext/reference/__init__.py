"""The ops in plain PyTorch: the definition that the kernels are tested against, and the fallback on other devices.

Names, signatures and results are those of :mod:`ssd_ext`. Arguments are assumed to be valid.
"""

from ssd_ext.reference.box_coding import decode, encode
from ssd_ext.reference.box_iou import box_iou
from ssd_ext.reference.detect import detect, multiclass_nms
from ssd_ext.reference.focal_loss import focal_loss
from ssd_ext.reference.match import match
from ssd_ext.reference.match_aligned import match_aligned
from ssd_ext.reference.mine_hard_negatives import mine_hard_negatives
from ssd_ext.reference.multibox_loss import multibox_loss
from ssd_ext.reference.nms import batched_nms, nms

__all__ = [
    "batched_nms",
    "box_iou",
    "decode",
    "detect",
    "encode",
    "focal_loss",
    "match",
    "match_aligned",
    "mine_hard_negatives",
    "multibox_loss",
    "multiclass_nms",
    "nms",
]
