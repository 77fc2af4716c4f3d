"""The two stages of Faster, Mask and Keypoint R-CNN on ``match``, ``encode``, ``decode`` and ``batched_nms``."""

from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork, concat_box_prediction_layers
from torchvision.ops import box_iou

import ssd_ext
from ssd_ext.accelerated.detections import ImageShapes, clip, has_sides, suppress
from ssd_ext.accelerated.overlay import Overlay
from ssd_ext.accelerated.settings import match_options, result_dtype, variances

MIN_DETECTION_SIDE = 0.01  # In pixels; fixed in torchvision's RoIHeads.


class AcceleratedRPN(Overlay, RegionProposalNetwork):
    stock_class = RegionProposalNetwork

    @classmethod
    def check_settings(cls, module: Any) -> None:
        if module.box_similarity is not box_iou:
            raise TypeError(f"accelerate needs box_similarity to be box_iou, got {module.box_similarity!r}")
        super().check_settings(module)

    def forward(
        self, images: Any, features: dict[str, Tensor], targets: list[dict[str, Tensor]] | None = None
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        self.check_settings(self)
        maps = list(features.values())
        level_logits, level_offsets = self.head(maps)
        anchors = self.anchor_generator(images, maps)
        logits, offsets = concat_box_prediction_layers(level_logits, level_offsets)  # [B * P, 1], [B * P, 4]
        coding = variances(self.box_coder)
        boxes = ssd_ext.decode(offsets.detach(), torch.cat(anchors), coding).to(result_dtype(offsets))
        level_sizes = [level[0].numel() for level in level_logits]
        proposals, _ = self.filter_proposals(boxes.view(len(anchors), -1, 4), logits, images.image_sizes, level_sizes)
        if not self.training:
            return proposals, {}
        if targets is None:
            raise ValueError("targets must be given in training mode, got None")
        labels, matched = self.assign_targets_to_anchors(anchors, targets)
        wanted = [ssd_ext.encode(*pair, coding).to(boxes.dtype) for pair in zip(matched, anchors, strict=True)]
        objectness_loss, box_loss = self.compute_loss(logits, offsets, labels, wanted)
        return proposals, {"loss_objectness": objectness_loss, "loss_rpn_box_reg": box_loss}

    def assign_targets_to_anchors(
        self, anchors: list[Tensor], targets: list[dict[str, Tensor]]
    ) -> tuple[list[Tensor], list[Tensor]]:
        labels, matched = [], []
        for priors, target in zip(anchors, targets, strict=True):
            boxes = target["boxes"]
            matches = ssd_ext.match(priors, [boxes], **match_options(self.proposal_matcher))[0]
            labels.append(matches.clamp(max=0).float().add_(1))  # 1 object, 0 background, -1 ignored
            matched.append(boxes.index_select(0, matches.clamp_(min=0)) if len(boxes) else torch.zeros_like(priors))
        return labels, matched

    def filter_proposals(
        self, proposals: Tensor, objectness: Tensor, image_shapes: ImageShapes, num_anchors_per_level: list[int]
    ) -> tuple[list[Tensor], list[Tensor]]:
        logits = objectness.detach().reshape(len(proposals), -1)
        best = self._get_top_n_idx(logits, num_anchors_per_level)  # [B, N]
        levels = torch.bucketize(best, best.new_tensor(num_anchors_per_level).cumsum(0), right=True)
        boxes = clip(proposals.gather(1, best[..., None].expand(-1, -1, 4)), image_shapes)
        scores = logits.gather(1, best).to(boxes.dtype).sigmoid()
        eligible = has_sides(boxes, self.min_size) & (scores >= self.score_thresh)
        kept = [
            suppress(boxes[i], scores[i], levels[i], eligible[i], self.nms_thresh, self.post_nms_top_n())
            for i in range(len(boxes))
        ]
        return [image[0] for image in kept], [image[1] for image in kept]


class AcceleratedRoIHeads(Overlay, RoIHeads):
    stock_class = RoIHeads

    def assign_targets_to_proposals(
        self, proposals: list[Tensor], gt_boxes: list[Tensor], gt_labels: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        indices, labels = [], []
        for regions, boxes, classes in zip(proposals, gt_boxes, gt_labels, strict=True):
            matches = ssd_ext.match(regions, [boxes], **match_options(self.proposal_matcher))[0]
            indices.append(matches.clamp(min=0))
            # Indexed from the end, ignored (-2) becomes label -1 and background (-1) label 0.
            labels.append(torch.cat([classes.long(), torch.arange(-1, 1, device=matches.device)])[matches])
        return indices, labels

    def postprocess_detections(
        self, class_logits: Tensor, box_regression: Tensor, proposals: list[Tensor], image_shapes: ImageShapes
    ) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        dtype = result_dtype(class_logits)
        counts = [len(regions) for regions in proposals]
        all_scores = class_logits.to(dtype).softmax(-1).split(counts)  # [R, C] each
        all_offsets = box_regression.unflatten(1, (-1, 4)).split(counts)  # [R, C, 4] each
        kept = []
        for scores, offsets, regions, shape in zip(all_scores, all_offsets, proposals, image_shapes, strict=True):
            # Threshold first: few of the R x C boxes are worth decoding.
            rows, columns = (scores[:, 1:] > self.score_thresh).nonzero(as_tuple=True)
            labels = columns + 1
            boxes = ssd_ext.decode(offsets[rows, labels], regions.index_select(0, rows), variances(self.box_coder))
            boxes = clip(boxes[None], [shape])[0].to(dtype)
            eligible = has_sides(boxes, MIN_DETECTION_SIDE)
            kept.append(
                suppress(boxes, scores[rows, labels], labels, eligible, self.nms_thresh, self.detections_per_img)
            )
        return [image[0] for image in kept], [image[1] for image in kept], [image[2] for image in kept]
