from typing import Any

import torch

from ssd_ext.samples import Sample, Scene


def _classed_candidates(scene: Scene) -> tuple[Any, ...]:
    return scene.candidates, scene.candidate_scores, torch.arange(len(scene.candidates)) % 7, 0.5


SAMPLES = {
    "nms": Sample(lambda scene: (scene.candidates, scene.candidate_scores, 0.5), per_image=False, fixed_shape=False),
    "batched_nms": Sample(_classed_candidates, per_image=False, fixed_shape=False),
}
