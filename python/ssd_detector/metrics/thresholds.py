"""Precision, recall and F1 at each score threshold."""

from bisect import bisect_left
from dataclasses import dataclass
from operator import neg

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class OperatingPoint:
    """What the detections that score above ``threshold`` achieve. With no such detection, precision is 0.

    ``threshold`` is ``None`` for the best point of a curve that has no correct detection.
    """

    threshold: float | None
    precision: float
    recall: float
    f1: float


@dataclass(frozen=True, eq=False)
class ScoreCurve:
    """Running counts over the detections, at each distinct score from the highest down.

    Entry i of every array describes the detections that score at least ``scores[i]``.
    """

    scores: NDArray[np.float64]
    kept: NDArray[np.int64]
    correct: NDArray[np.int64]
    objects: int

    @classmethod
    def of(cls, scores: NDArray[np.float64], correct: NDArray[np.bool_], objects: int) -> "ScoreCurve":
        """From detections in any order, each of them right or wrong."""
        order = np.argsort(-scores, kind="stable")
        ends = np.flatnonzero(np.diff(scores[order], append=-np.inf))  # no threshold can part equal scores
        return cls(scores[order[ends]], ends + 1, np.cumsum(correct[order], dtype=np.int64)[ends], objects)

    @property
    def precision(self) -> NDArray[np.float64]:
        return self.correct / self.kept

    @property
    def recall(self) -> NDArray[np.float64]:
        return self.correct / max(self.objects, 1)

    @property
    def f1(self) -> NDArray[np.float64]:
        return 2 * self.correct / (self.kept + self.objects)

    def at(self, threshold: float) -> OperatingPoint:
        """The result of keeping the detections that score above ``threshold``, as ``score_threshold`` does."""
        last = bisect_left(self.scores, -threshold, key=neg) - 1
        if last < 0:
            return OperatingPoint(threshold, 0.0, 0.0, 0.0)
        kept, correct = int(self.kept[last]), int(self.correct[last])
        recall = correct / max(self.objects, 1)
        return OperatingPoint(threshold, correct / kept, recall, 2 * correct / (kept + self.objects))

    def best(self) -> OperatingPoint:
        """The point of highest F1. Of equal ones, that with the highest threshold."""
        if not self.correct.any():
            return OperatingPoint(None, 0.0, 0.0, 0.0)
        last = int(self.f1.argmax())
        kept = float(self.scores[last])
        # Nothing is known of the scores below the lowest, so the threshold then stays close to it.
        dropped = float(self.scores[last + 1]) if last + 1 < len(self.scores) else kept - (abs(kept) or 1) / 20
        return self.at(_short_decimal_between(dropped, kept))


def _short_decimal_between(low: float, high: float) -> float:
    """A number to type, which stays clear of both ends when it is rounded to float32."""
    middle = (low + high) / 2
    candidates = (round(middle, digits) for digits in range(2, 17))
    return next((value for value in candidates if abs(value - middle) < 0.49 * (high - low) and value < high), low)
