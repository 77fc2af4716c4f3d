"""torchvision's ops, and the methods of its SSD class, called without building a network."""

from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor
from torchvision import ops
from torchvision.models.detection._utils import BoxCoder, SSDMatcher
from torchvision.models.detection.ssd import SSD

from benchmarks.checks import DetectionList
from benchmarks.peers import IOU_THRESHOLD, MAX_DETECTIONS, SCORE_THRESHOLD, TOP_K, Contender, as_lists, with_backward

CODER, MATCHER = BoxCoder((10.0, 10.0, 5.0, 5.0)), SSDMatcher(0.5)
SSD_SETTINGS = SimpleNamespace(
    box_coder=CODER,
    neg_to_pos_ratio=3,
    score_thresh=SCORE_THRESHOLD,
    topk_candidates=TOP_K,
    nms_thresh=IOU_THRESHOLD,
    detections_per_img=MAX_DETECTIONS,
)


def ssd_match(priors: Tensor, boxes: list[Tensor]) -> list[Tensor]:
    return [MATCHER(ops.box_iou(image, priors)) for image in boxes]


def ssd_loss(
    logits: Tensor, offsets: Tensor, priors: Tensor, boxes: list[Tensor], labels: list[Tensor]
) -> tuple[Tensor, Tensor]:
    targets = [{"boxes": image, "labels": ids} for image, ids in zip(boxes, labels, strict=True)]
    head = {"cls_logits": logits.float().contiguous(), "bbox_regression": offsets.float()}
    losses = SSD.compute_loss(SSD_SETTINGS, targets, head, [priors] * len(logits), ssd_match(priors, boxes))
    return losses["classification"], losses["bbox_regression"]


def ssd_postprocess(logits: Tensor, offsets: Tensor, priors: Tensor, image_size: tuple[int, int]) -> DetectionList:
    head = {"cls_logits": logits, "bbox_regression": offsets}
    return SSD.postprocess_detections(SSD_SETTINGS, head, [priors] * len(logits), [image_size] * len(logits))


def best_survivors(boxes: Tensor, scores: Tensor, priors: Tensor, first_label: int = 0) -> dict[str, Tensor]:
    """One image's NMS, given each class's top ``[C, k]`` scores and their priors."""
    labels, rank = (scores > SCORE_THRESHOLD).nonzero().unbind(1)
    boxes, scores = boxes[priors[labels, rank]], scores[labels, rank]
    kept = ops.batched_nms(boxes, scores, labels, IOU_THRESHOLD)[:MAX_DETECTIONS]
    return {"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept] + first_label}


def box_iou(a: Tensor, b: Tensor) -> Contender:
    return Contender(partial(ops.box_iou, a, b))


def match(priors: Tensor, boxes: Tensor) -> Contender:
    return Contender(partial(ssd_match, priors, *as_lists(boxes)), torch.stack)


def encode(boxes: Tensor, priors: Tensor) -> Contender:
    flat = boxes.flatten(0, 1), priors.repeat(len(boxes), 1)
    return Contender(partial(CODER.encode_single, *flat), lambda offsets: offsets.view_as(boxes))


def decode(offsets: Tensor, priors: Tensor) -> Contender:
    flat = offsets.flatten(0, 1), priors.repeat(len(offsets), 1)
    return Contender(partial(CODER.decode_single, *flat), lambda boxes: boxes.view_as(offsets))


def multibox_loss(logits: Tensor, offsets: Tensor, priors: Tensor, boxes: Tensor, labels: Tensor) -> Contender:
    return with_backward(ssd_loss, logits, offsets, priors, *as_lists(boxes, labels))


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Contender:
    return Contender(partial(ops.nms, boxes, scores, iou_threshold))


def batched_nms_by_offset(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Contender:
    return Contender(partial(ops.boxes._batched_nms_coordinate_trick, boxes, scores, idxs, iou_threshold))


def batched_nms_by_loop(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Contender:
    return Contender(partial(ops.boxes._batched_nms_vanilla, boxes, scores, idxs, iou_threshold))


def multiclass_nms(boxes: Tensor, scores: Tensor) -> Contender:
    return Contender(lambda: list(map(best_survivors, boxes, *scores.transpose(1, 2).topk(TOP_K))))


def detect(logits: Tensor, offsets: Tensor, priors: Tensor, image_size: tuple[int, int]) -> Contender:
    return Contender(partial(ssd_postprocess, logits.float(), offsets.float(), priors, image_size))
