"""PASCAL VOC's matching rule and its two kinds of average precision."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ssd_detector.metrics.tables import Objects, Overlaps, Ranking
from ssd_detector.metrics.thresholds import ScoreCurve

IOU_THRESHOLD = 0.5


@dataclass(frozen=True, eq=False)
class Verdicts:
    """For each detection: is it correct, is it neutral, and the row of the object it took or -1. The rest are false."""

    correct: NDArray[np.bool_]
    neutral: NDArray[np.bool_]
    taken: NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Curve:
    """Precision at each correct detection, raised to the best precision at any higher recall."""

    recall: NDArray[np.float64]
    precision: NDArray[np.float64]

    @classmethod
    def through(cls, ranks: NDArray[np.number], object_count: int) -> "Curve":
        """The curve of a ranking whose correct detections stand at ``ranks``, counted from 1."""
        hits = np.arange(1, len(ranks) + 1)
        return cls(hits / max(object_count, 1), np.maximum.accumulate((hits / ranks)[::-1])[::-1])

    def mean_at(self, recalls: NDArray[np.float64]) -> float:
        return float(np.append(self.precision, 0.0)[np.searchsorted(self.recall, recalls)].mean())

    def eleven_point_ap(self) -> float:
        # Dividing gives the very floats that a recall of 3/10 or 7/10 has; steps of 0.1 land just above them.
        return self.mean_at(np.arange(11) / 10)

    def area_ap(self) -> float:
        return float(np.diff(self.recall, prepend=0.0) @ self.precision)


@dataclass(frozen=True, eq=False)
class ClassCurve(Curve):
    """A curve with the score of the detection at each of its points."""

    scores: NDArray[np.float64]


def judge(ranking: Ranking, objects: Objects, overlaps: Overlaps, threshold: float = IOU_THRESHOLD) -> Verdicts:
    """Give each detection the object of its class that it overlaps most, whether that is free or not.

    At IoU >= ``threshold`` a difficult object makes the detection neutral, and any other goes to its best-scored
    claimant. A detection that takes nothing and lies in a crowd is neutral too.
    """
    overlaps = overlaps.where(overlaps.ious >= threshold)
    in_crowd = objects.crowd[overlaps.objects]
    claims = overlaps.where(~in_crowd).best()
    on_difficult = objects.difficult[claims.objects]
    contested = claims.where(~on_difficult)
    winners = contested.where(np.unique(contested.objects, return_index=True)[1])

    taken = np.full(len(ranking.scores), -1)
    taken[winners.detections] = winners.objects
    neutral = np.zeros(len(taken), dtype=bool)
    neutral[claims.detections[on_difficult]] = True
    neutral[overlaps.detections[in_crowd]] = True
    return Verdicts(taken >= 0, neutral & (taken < 0), taken)


def class_curve(ranking: Ranking, verdicts: Verdicts, rows: slice, object_count: int) -> ClassCurve:
    """The curve of one class, whose detections are ``rows`` of the ranking."""
    correct = verdicts.correct[rows]
    curve = Curve.through(np.flatnonzero(correct[~verdicts.neutral[rows]]) + 1, object_count)
    return ClassCurve(curve.recall, curve.precision, ranking.scores[rows][correct])


def score_curve(ranking: Ranking, verdicts: Verdicts, rows: slice, object_count: int) -> ScoreCurve:
    """Precision, recall and F1 of these ``rows`` of the ranking, which may span classes."""
    judged = ~verdicts.neutral[rows]
    return ScoreCurve.of(ranking.scores[rows][judged], verdicts.correct[rows][judged], object_count)
