"""How many detections a picture may have. The usual caps suit COCO, and would cut a crowded scene short."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ssd_detector.data.dataset import Sample

COCO_CAP = 100
_CANDIDATES_PER_OBJECT = 10  # about as many priors as training teaches to find one object


@dataclass(frozen=True)
class Caps:
    """The caps on one picture's detections. The defaults are the usual ones.

    Attributes:
        top_k: the candidates of one class that enter NMS.
        max_detections: the detections of all classes that leave it.
        scored: the detections of one class that count towards COCO's AP.
    """

    top_k: int = 400
    max_detections: int = 200
    scored: int = COCO_CAP

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> "Caps":
        """Caps that leave room for the most crowded of these pictures."""
        counts = [np.bincount(sample.labels[~sample.crowd], minlength=1) for sample in samples]
        in_all = max((int(count.sum()) for count in counts), default=0)
        of_one_class = max((int(count.max()) for count in counts), default=0)
        return cls(
            top_k=max(cls.top_k, _round_up(_CANDIDATES_PER_OBJECT * of_one_class)),
            max_detections=max(cls.max_detections, _round_up(2 * in_all)),
            # While COCO's cap can hold every object it stays, so that AP can be compared with other tools'.
            scored=COCO_CAP if of_one_class <= COCO_CAP else _round_up(2 * of_one_class),
        )


def _round_up(count: int) -> int:
    return 100 * math.ceil(count / 100)
