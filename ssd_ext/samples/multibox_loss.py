from typing import Any

from ssd_ext import reference
from ssd_ext.samples import Sample, Scene


def _options(scene: Scene) -> list[dict[str, Any]]:
    return [
        {"matches": reference.match(scene.priors, scene.boxes, threshold=0.6, ignore_threshold=0.4)},
        {"ratio": 0.5, "variances": (0.5, 0.125)},
        {"min_negatives": 250},
        {"reduction": "image", "label_smoothing": 0.1, "beta": 0.25},
        {"reduction": "none", "class_weights": 0.5 + scene.logits[0, 0].abs()},
    ]


SAMPLES = {
    "multibox_loss": Sample(
        lambda scene: (scene.logits, scene.offsets, scene.priors, scene.boxes, scene.labels),
        _options,
        differentiable=2,
        exact=False,
        per_image=False,
    )
}
