"""RetinaNet's and FCOS's criterion on ``focal_loss``, and the tests for whether a head has the stock one."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models.detection import fcos, retinanet
from torchvision.models.detection._utils import BoxLinearCoder
from torchvision.ops import generalized_box_iou_loss, sigmoid_focal_loss

import ssd_ext
from ssd_ext.accelerated.overlay import is_stock
from ssd_ext.accelerated.settings import result_dtype

Targets = list[dict[str, Tensor]]


def has_retinanet_loss(head: Any) -> bool:
    return (
        is_stock(head, retinanet.RetinaNetHead, "compute_loss")
        and is_stock(head.classification_head, retinanet.RetinaNetClassificationHead, "compute_loss")
        and retinanet.sigmoid_focal_loss is sigmoid_focal_loss
    )


def retinanet_losses(
    head: Any, targets: Targets, outputs: dict[str, Tensor], anchors: list[Tensor], matches: Tensor
) -> dict[str, Tensor]:
    logits = outputs["cls_logits"]
    sums = ssd_ext.focal_loss(logits, [target["labels"] for target in targets], matches)
    positives = (matches >= 0).count_nonzero(1).clamp(min=1)
    return {
        "classification": (sums / positives).mean().to(result_dtype(logits)),
        "bbox_regression": head.regression_head.compute_loss(targets, outputs, anchors, list(matches)),
    }


def has_fcos_loss(head: Any) -> bool:
    return (
        is_stock(head, fcos.FCOSHead, "compute_loss")
        and type(head.box_coder) is BoxLinearCoder
        and head.box_coder.normalize_by_size
        and fcos.sigmoid_focal_loss is sigmoid_focal_loss
        and fcos.generalized_box_iou_loss is generalized_box_iou_loss
    )


def fcos_losses(
    targets: Targets, outputs: dict[str, Tensor], anchors: Tensor, level_sizes: list[int], radius: float
) -> dict[str, Tensor]:
    logits = outputs["cls_logits"]
    boxes, labels = (torch.cat([target[key] for target in targets]) for key in ("boxes", "labels"))
    real = torch.promote_types(boxes.dtype, torch.float32)
    boxes, anchors, row_count = boxes.to(real), anchors.to(real), logits.shape[:2].numel()
    starts = [image * len(anchors) for image, target in enumerate(targets) for _ in range(len(target["boxes"]))]
    box, anchor, distances = _fcos_candidates(boxes, anchors, level_sizes, radius)
    rows = box.new_tensor(starts)[box] + anchor  # among the batch's B x P
    # torchvision gives an anchor its smallest box, by areas rounded in just this way. A negative label is background.
    priority = 1e8 - (boxes[:, 2:] - boxes[:, :2]).prod(1)
    won = (_is_first_best(priority[box], rows, row_count) & (labels[box] >= 0)).nonzero()[:, 0]
    box, rows, chosen, distances = box[won], rows[won], anchors[anchor[won]], distances[won]

    matches = box.new_full((row_count,), -1).scatter_(0, rows, box).view(logits.shape[:2])
    offsets, centredness = (
        outputs[name].flatten(0, 1).index_select(0, rows).to(real) for name in ("bbox_regression", "bbox_ctrness")
    )
    size = (chosen[:, 2:] - chosen[:, :2])[:, None]
    wanted = (distances.amin(1) / distances.amax(1)).prod(1, keepdim=True).sqrt()
    sums = {
        "classification": ssd_ext.focal_loss(logits, labels.long().expand(len(logits), -1), matches).sum(),
        "bbox_regression": _giou_loss(offsets.unflatten(1, (2, 2)) * size, distances),
        "bbox_ctrness": functional.binary_cross_entropy_with_logits(centredness, wanted, reduction="sum"),
    }
    return {name: (total / max(1, len(rows))).to(result_dtype(logits)) for name, total in sums.items()}


def _giou_loss(predicted: Tensor, wanted: Tensor) -> Tensor:
    """Sum over pairs of boxes that are given as distances from one point: ``[[left, top], [right, bottom]]``."""
    shared = predicted.minimum(wanted).sum(1).relu()
    width, height = torch.stack([shared, predicted.maximum(wanted).sum(1), predicted.sum(1), wanted.sum(1)]).unbind(2)
    intersection, hull, predicted_area, wanted_area = width * height
    union = predicted_area + wanted_area - intersection
    return (1 - intersection / (union + 1e-7) + (hull - union) / (hull + 1e-7)).sum()


def _fcos_candidates(boxes: Tensor, anchors: Tensor, level_sizes: list[int], radius: float) -> tuple[Tensor, ...]:
    """List the pairs of a box and an anchor that is near its centre, inside it and on the level for its size.

    Each comes with the ``[2, 2]`` distances from the anchor's centre to the box's sides.
    """
    x1, y1, x2, y2 = anchors.T.contiguous()
    x, y, size = (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1
    centre_x, centre_y = ((boxes[:, :2] + boxes[:, 2:]) / 2).split(1, 1)
    gap = torch.maximum((x - centre_x).abs_(), (y - centre_y).abs_())  # [N, P]
    box, anchor = (gap < radius * size).nonzero().unbind(1)

    points, near, size = torch.stack([x[anchor], y[anchor]], 1), boxes[box], size[anchor]
    distances = torch.stack([points - near[:, :2], near[:, 2:] - points], 1)
    least, most = distances.flatten(1).aminmax(dim=1)
    large_enough = (most > 4 * size) | (anchor < level_sizes[0])
    small_enough = (most < 8 * size) | (anchor >= len(anchors) - level_sizes[-1])
    kept = ((least > 0) & large_enough & small_enough).nonzero()[:, 0]
    return box[kept], anchor[kept], distances[kept]


def _is_first_best(values: Tensor, groups: Tensor, group_count: int) -> Tensor:
    """Mark the first of each group's greatest values, if that is above 0."""
    is_best = (values > 0) & (
        values == values.new_zeros(group_count).scatter_reduce_(0, groups, values, "amax")[groups]
    )
    places = torch.arange(len(values), 0, -1, device=values.device) * is_best
    return is_best & (places == places.new_zeros(group_count).scatter_reduce_(0, groups, places, "amax")[groups])
