"""RetinaNet and FCOS, which take the best candidates of each pyramid level and then run NMS over all levels."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models.detection import FCOS, RetinaNet

import ssd_ext
from ssd_ext.accelerated.dense_losses import Targets, fcos_losses, has_fcos_loss, has_retinanet_loss, retinanet_losses
from ssd_ext.accelerated.detections import ImageShapes, clip, detect_with_gradient, source_rows, suppress
from ssd_ext.accelerated.overlay import Overlay, is_stock
from ssd_ext.accelerated.settings import match_options, result_dtype, shared_anchors, variances
from ssd_ext.results import Detections


class AcceleratedRetinaNet(Overlay, RetinaNet):
    stock_class = RetinaNet

    def compute_loss(
        self, targets: Targets, head_outputs: dict[str, Tensor], anchors: list[Tensor]
    ) -> dict[str, Tensor]:
        priors = shared_anchors(self.anchor_generator, anchors)
        boxes = [target["boxes"] for target in targets]
        matches = ssd_ext.match(priors, boxes, **match_options(self.proposal_matcher))
        if has_retinanet_loss(self.head):
            return retinanet_losses(self.head, targets, head_outputs, anchors, matches)
        return self.head.compute_loss(targets, head_outputs, anchors, list(matches))

    def postprocess_detections(
        self, head_outputs: dict[str, list[Tensor]], anchors: list[list[Tensor]], image_shapes: ImageShapes
    ) -> list[dict[str, Tensor]]:
        logits, offsets = head_outputs["cls_logits"], head_outputs["bbox_regression"]
        levels = [
            detect_with_gradient(
                logits[level],
                offsets[level],
                shared_anchors(self.anchor_generator, [per_image[level] for per_image in anchors]),
                image_shapes,
                activation="sigmoid",
                variances=variances(self.box_coder),
                **_selection_options(self),
            )
            for level in range(len(logits))
        ]
        return _suppress_each(self, *_join(levels), result_dtype(logits[0]))


class AcceleratedFCOS(Overlay, FCOS):
    stock_class = FCOS
    yielding_methods = ("compute_loss",)

    @classmethod
    def check_settings(cls, module: Any) -> None:
        """Any will do: it has no matcher, and its own box coder is used."""

    def compute_loss(
        self, targets: Targets, head_outputs: dict[str, Tensor], anchors: list[Tensor], num_anchors_per_level: list[int]
    ) -> dict[str, Tensor]:
        if not (is_stock(super(), FCOS, "compute_loss") and has_fcos_loss(self.head)):
            return super().compute_loss(targets, head_outputs, anchors, num_anchors_per_level)
        priors = shared_anchors(self.anchor_generator, anchors)
        return fcos_losses(targets, head_outputs, priors, num_anchors_per_level, self.center_sampling_radius)

    def postprocess_detections(
        self, head_outputs: dict[str, list[Tensor]], anchors: list[list[Tensor]], image_shapes: ImageShapes
    ) -> list[dict[str, Tensor]]:
        dtype = result_dtype(head_outputs["cls_logits"][0])
        levels, chosen_anchors = [], []
        for level in range(len(anchors[0])):
            logits, centredness, offsets = (
                head_outputs[name][level].to(dtype) for name in ("cls_logits", "bbox_ctrness", "bbox_regression")
            )
            scores = (logits.sigmoid() * centredness.sigmoid()).sqrt()
            # Selection ignores the boxes, so the offsets ride in their place and only the chosen get decoded.
            found = ssd_ext.multiclass_nms(offsets, scores, **_selection_options(self))
            if scores.requires_grad or offsets.requires_grad:
                rows = source_rows(found)
                found = found._replace(boxes=offsets[rows], scores=scores[(*rows, found.labels)])
            levels.append(found)
            priors = shared_anchors(self.anchor_generator, [per_image[level] for per_image in anchors])
            chosen_anchors.append(functional.embedding(found.indices.clamp(min=0), priors))  # a fast priors[indices]
        offsets, scores, labels = _join(levels)
        boxes = clip(self.box_coder.decode(offsets, torch.cat(chosen_anchors, 1)), image_shapes)
        return _suppress_each(self, boxes, scores, labels, dtype)


def _selection_options(model: Any) -> dict[str, Any]:
    """No IoU exceeds 1, so with these options the NMS ops only threshold and take the best over all classes."""
    return {
        "score_threshold": model.score_thresh,
        "top_k": None,
        "iou_threshold": 1.0,
        "max_detections": model.topk_candidates,
    }


def _join(levels: list[Detections]) -> tuple[Tensor, Tensor, Tensor]:
    boxes, scores, labels, _, _ = zip(*levels, strict=True)
    return torch.cat(boxes, 1), torch.cat(scores, 1), torch.cat(labels, 1)


def _suppress_each(
    model: Any, all_boxes: Tensor, all_scores: Tensor, all_labels: Tensor, dtype: torch.dtype
) -> list[dict[str, Tensor]]:
    detections = []
    for boxes, scores, labels in zip(all_boxes, all_scores, all_labels, strict=True):
        boxes, scores, labels = suppress(boxes, scores, labels, labels >= 0, model.nms_thresh, model.detections_per_img)
        detections.append({"boxes": boxes.to(dtype), "scores": scores.to(dtype), "labels": labels})
    return detections
