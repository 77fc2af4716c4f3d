"""powerboxes: IoU and two kinds of NMS, in Rust."""

from collections.abc import Callable
from functools import partial

import powerboxes
import torch
from torch import Tensor

from benchmarks.peers import Contender, shifted_apart


def box_iou(a: Tensor, b: Tensor) -> Contender:
    distance = powerboxes.parallel_iou_distance if len(a) * len(b) > 10_000 else powerboxes.iou_distance
    return Contender(partial(distance, a.numpy(), b.numpy()), lambda result: 1 - torch.from_numpy(result).float())


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, route: Callable = powerboxes.nms) -> Contender:
    run = partial(route, boxes.numpy(), scores.double().numpy(), iou_threshold, 0.0)
    return Contender(run, lambda kept: torch.from_numpy(kept.astype("int64")))


nms_by_rtree = partial(nms, route=powerboxes.rtree_nms)


def batched_nms_by_rtree(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Contender:
    return nms_by_rtree(shifted_apart(boxes, idxs), scores, iou_threshold)
