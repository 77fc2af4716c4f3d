from typing import Any

from ssd_ext.samples import Sample, Scene


def _options(scene: Scene) -> list[dict[str, Any]]:
    return [
        {"alpha": 0.5, "gamma": 1.5},
        {"alpha": None, "gamma": 0.0, "quality": scene.scores[..., 0]},
        {"label_smoothing": 0.125},
    ]


SAMPLES = {
    "focal_loss": Sample(
        lambda scene: (scene.logits, scene.labels, scene.matches), _options, differentiable=1, exact=False
    )
}
