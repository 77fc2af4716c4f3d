"""The parts of RetinaNet's and FCOS's criterion that take the time: the focal loss, and FCOS's matching."""

from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection import fcos, retinanet
from torchvision.ops import sigmoid_focal_loss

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
    return is_stock(head, fcos.FCOSHead, "compute_loss") and fcos.sigmoid_focal_loss is sigmoid_focal_loss


def fcos_losses(
    model: Any, targets: Targets, outputs: dict[str, Tensor], anchors: Tensor, level_sizes: list[int]
) -> dict[str, Tensor]:
    logits = outputs["cls_logits"]
    boxes, labels = (torch.cat([target[key] for target in targets]) for key in ("boxes", "labels"))
    images = torch.tensor(
        [i for i, target in enumerate(targets) for _ in range(len(target["boxes"]))], dtype=torch.long
    )
    box, anchor = _fcos_candidates(boxes, anchors, level_sizes, model.center_sampling_radius)
    rows = images.to(box.device)[box] * len(anchors) + anchor  # among the batch's B x P
    # torchvision gives an anchor its smallest box, by areas rounded in just this way. A negative label is background.
    priority = 1e8 - (boxes[:, 2:] - boxes[:, :2]).prod(1).to(torch.promote_types(boxes.dtype, torch.float32))
    won = (_is_first_best(priority[box], rows, logits.shape[:2].numel()) & (labels[box] >= 0)).nonzero()[:, 0]
    box, anchor, rows = box[won], anchor[won], rows[won]

    # The head computes its other two terms from the positives alone, as one image with one dummy class.
    positives = {
        name: outputs[name].flatten(0, 1).index_select(0, rows)[None] for name in ("bbox_regression", "bbox_ctrness")
    }
    positives["cls_logits"] = logits.new_zeros(1, len(rows), 1)
    losses = model.head.compute_loss(
        [{"boxes": boxes, "labels": torch.zeros_like(labels)}], positives, [anchors[anchor]], [box]
    )
    matches = box.new_full((logits.shape[:2].numel(),), -1).scatter_(0, rows, box).view(logits.shape[:2])
    total = ssd_ext.focal_loss(logits, labels.long().expand(len(logits), -1), matches).sum()
    return losses | {"classification": (total / max(1, len(rows))).to(result_dtype(logits))}


def _fcos_candidates(boxes: Tensor, anchors: Tensor, level_sizes: list[int], radius: float) -> tuple[Tensor, Tensor]:
    """List the pairs of a box and an anchor that is near its centre, inside it and on the level for its size."""
    x1, y1, x2, y2 = anchors.T.contiguous()
    x, y, size = (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1
    centre_x, centre_y = ((boxes[:, :2] + boxes[:, 2:]) / 2).split(1, 1)
    distance = torch.maximum((x - centre_x).abs_(), (y - centre_y).abs_())  # [N, P]
    box, anchor = (distance < radius * size).nonzero().unbind(1)

    points, near, size = torch.stack([x[anchor], y[anchor]], 1), boxes[box], size[anchor]
    least, most = torch.cat([points - near[:, :2], near[:, 2:] - points], 1).aminmax(dim=1)
    large_enough = (most > 4 * size) | (anchor < level_sizes[0])
    small_enough = (most < 8 * size) | (anchor >= len(anchors) - level_sizes[-1])
    kept = ((least > 0) & large_enough & small_enough).nonzero()[:, 0]
    return box[kept], anchor[kept]


def _is_first_best(values: Tensor, groups: Tensor, group_count: int) -> Tensor:
    """Mark the first of each group's greatest values, if that is above 0."""
    is_best = (values > 0) & (
        values == values.new_zeros(group_count).scatter_reduce_(0, groups, values, "amax")[groups]
    )
    places = torch.arange(len(values), 0, -1, device=values.device) * is_best
    return is_best & (places == places.new_zeros(group_count).scatter_reduce_(0, groups, places, "amax")[groups])
