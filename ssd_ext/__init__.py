"""Exact, fast detection ops for PyTorch: matching, box coding, losses and NMS.

Boxes and priors are ``x1, y1, x2, y2`` in any one unit. B counts images, P priors, G ground-truth boxes, C score
columns and K detections.
"""

from typing import Any

from ssd_ext import reference
from ssd_ext.accelerated import accelerate
from ssd_ext.ops.box_coding import decode, encode
from ssd_ext.ops.box_iou import box_iou
from ssd_ext.ops.detect import detect, multiclass_nms
from ssd_ext.ops.focal_loss import focal_loss
from ssd_ext.ops.match import match
from ssd_ext.ops.match_aligned import match_aligned
from ssd_ext.ops.mine_hard_negatives import mine_hard_negatives
from ssd_ext.ops.multibox_loss import multibox_loss
from ssd_ext.ops.nms import batched_nms, nms
from ssd_ext.results import Detections, MultiboxLoss

__all__ = [
    "Detections",
    "MultiboxLoss",
    "accelerate",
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
    "onnx_translations",
    "reference",
]


def onnx_translations() -> dict[Any, Any]:
    """Give the ``custom_translation_table`` with which ``torch.onnx.export`` writes the ops as standard operators.

    It covers ``nms``, ``batched_nms``, ``decode``, ``multiclass_nms`` and ``detect``, and needs onnxscript.
    """
    from ssd_ext.onnx import translations

    return translations()
