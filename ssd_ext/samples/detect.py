from typing import Any

import torch

from ssd_ext.samples import Sample, Scene


def _selections(scene: Scene) -> list[dict[str, Any]]:
    return [
        {"score_threshold": 0.3, "iou_threshold": 0.7},
        {"top_k": 3, "max_detections": 20},
        {"class_agnostic": True},
        {"best_class_only": True},
        {"soft": "linear", "max_detections": 40},
        {"soft": "gaussian", "sigma": 1e30, "max_detections": 40},  # exp gives exactly 1, so the result stays exact
    ]


def _detect_options(scene: Scene) -> list[dict[str, Any]]:
    return [
        *_selections(scene),
        {"soft": "gaussian", "sigma": 0.3, "max_detections": 40},
        {"activation": "sigmoid", "max_detections": 20},
        {"image_size": (0.5, 0.75), "variances": (0.2, 0.1)},
        {"image_size": torch.tensor([[0.5, 0.75]]).repeat(len(scene.logits), 1)},
    ]


SAMPLES = {
    "multiclass_nms": Sample(lambda scene: (scene.predicted, scene.scores), _selections),
    "detect": Sample(lambda scene: (scene.logits, scene.offsets, scene.priors), _detect_options, exact=False),
}
