from typing import Any

from ssd_ext.samples import Sample, Scene


def _options(scene: Scene) -> list[dict[str, Any]]:
    return [
        {"threshold": 0.3, "force": "argmax"},
        {"ignore_threshold": 0.2, "force": "ties"},
        {"threshold": 0.75, "force": "none"},
        {"threshold": 0.75, "force": "argmax_all", "force_threshold": 0.3},
        {"ignore_regions": scene.boxes.flip(0)},
    ]


SAMPLES = {"match": Sample(lambda scene: (scene.priors, scene.boxes), _options)}
