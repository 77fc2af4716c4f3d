from typing import Any

from ssd_ext.samples import Sample, Scene


def _options(scene: Scene) -> list[dict[str, Any]]:
    return [{"variances": (0.5, 0.125)}]


SAMPLES = {
    "encode": Sample(lambda scene: (scene.predicted, scene.priors), _options, differentiable=1, exact=False),
    "decode": Sample(lambda scene: (scene.offsets, scene.priors), _options, differentiable=1, exact=False),
}
