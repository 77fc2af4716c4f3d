from typing import Any

from ssd_ext.samples import Sample, Scene


def _arguments(scene: Scene) -> tuple[Any, ...]:
    centres = (scene.priors[:, :2] + scene.priors[:, 2:]) / 2
    return scene.scores, scene.predicted, centres, scene.boxes, scene.labels


def _options(scene: Scene) -> list[dict[str, Any]]:
    return [{"top_k": 3}, {"alpha": 1.0, "beta": 2.25}, {"overlap": "ciou"}, {"min_size": 0.5}]


SAMPLES = {"match_aligned": Sample(_arguments, _options, exact=False)}
