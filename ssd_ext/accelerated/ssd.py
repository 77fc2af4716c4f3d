"""SSD and SSDLite on ``match``, ``multibox_loss`` and ``detect``."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection.ssd import SSD

import ssd_ext
from ssd_ext.accelerated.detections import ImageShapes, detect_with_gradient
from ssd_ext.accelerated.overlay import Overlay
from ssd_ext.accelerated.settings import match_options, result_dtype, shared_anchors, variances

Targets = list[dict[str, Tensor]]


class AcceleratedSSD(Overlay, SSD):
    stock_class = SSD

    def forward(self, images: list[Tensor], targets: Targets | None = None) -> Any:
        if not self.training:
            return super().forward(images, targets)
        # The stock method builds its IoU matrices inline, so training cannot go through it.
        _check_shapes(targets)
        batch, resized = self.transform(images, targets)
        boxes = [target["boxes"] for target in resized]
        _check_areas(boxes)
        features = self.backbone(batch.tensors)
        features = [features] if isinstance(features, Tensor) else list(features.values())
        head_outputs = self.head(features)
        anchors = self.anchor_generator(batch, features)
        priors = shared_anchors(self.anchor_generator, anchors)
        matches = ssd_ext.match(priors, boxes, **match_options(self.proposal_matcher))
        return self.eager_outputs(self.compute_loss(resized, head_outputs, anchors, matches), [])

    def compute_loss(
        self,
        targets: Targets,
        head_outputs: dict[str, Tensor],
        anchors: list[Tensor],
        matched_idxs: Tensor | Sequence[Tensor],
    ) -> dict[str, Tensor]:
        matches = matched_idxs if isinstance(matched_idxs, Tensor) else torch.stack(list(matched_idxs))
        loss = ssd_ext.multibox_loss(
            head_outputs["cls_logits"],
            head_outputs["bbox_regression"],
            shared_anchors(self.anchor_generator, anchors),
            [target["boxes"] for target in targets],
            [target["labels"] for target in targets],
            matches=matches.clamp(min=-1),  # torchvision's SSD mines ignored anchors too
            ratio=self.neg_to_pos_ratio * (1 - 1e-12),  # 0.4 / 0.6 x 3 positives must round up to 2, not 3
            variances=variances(self.box_coder),
        )
        return {"bbox_regression": loss.localization, "classification": loss.classification}

    def postprocess_detections(
        self, head_outputs: dict[str, Tensor], image_anchors: list[Tensor], image_shapes: ImageShapes
    ) -> list[dict[str, Tensor]]:
        logits = head_outputs["cls_logits"]
        found = detect_with_gradient(
            logits,
            head_outputs["bbox_regression"],
            shared_anchors(self.anchor_generator, image_anchors),
            image_shapes,
            activation="softmax",
            variances=variances(self.box_coder),
            score_threshold=self.score_thresh,
            top_k=self.topk_candidates,
            iou_threshold=self.nms_thresh,
            max_detections=self.detections_per_img,
        )
        dtype = result_dtype(logits)
        return found._replace(boxes=found.boxes.to(dtype), scores=found.scores.to(dtype)).to_list()


# These two raise AssertionError because the stock model does, and training loops catch it to skip a batch.
def _check_shapes(targets: Targets | None) -> None:
    if targets is None:
        raise AssertionError("targets must be given in training mode, got None")
    for index, target in enumerate(targets):
        boxes = target["boxes"]
        if not isinstance(boxes, Tensor) or boxes.ndim != 2 or boxes.shape[1] != 4:
            got = tuple(boxes.shape) if isinstance(boxes, Tensor) else type(boxes).__name__
            raise AssertionError(f"the boxes of target {index} must be a tensor of shape [N, 4], got {got}")


def _check_areas(boxes: list[Tensor]) -> None:
    def without_area(boxes: Tensor) -> Tensor:
        return boxes[(boxes[:, 2:] <= boxes[:, :2]).any(1)]

    if len(without_area(torch.cat(boxes))):  # One wait for the device, not one per image.
        index, bad = next((index, bad) for index, bad in enumerate(map(without_area, boxes)) if len(bad))
        raise AssertionError(f"boxes must have positive height and width, got {bad[0].tolist()} in target {index}")
