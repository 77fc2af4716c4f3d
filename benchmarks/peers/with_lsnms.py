"""lsnms: NMS on an R-tree, with its default Rust backend."""

from functools import partial

import lsnms
import torch
from torch import Tensor

from benchmarks.peers import Contender


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor | None, iou_threshold: float) -> Contender:
    class_ids = None if idxs is None else idxs.numpy()
    return Contender(
        partial(lsnms.nms, boxes.numpy(), scores.numpy(), iou_threshold, class_ids=class_ids), torch.tensor
    )


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Contender:
    return batched_nms(boxes, scores, None, iou_threshold)
