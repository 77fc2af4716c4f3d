"""Detection metrics on NumPy alone."""

from ssd_detector.metrics.caps import Caps
from ssd_detector.metrics.scores import ClassScores, Scores, score_detections
from ssd_detector.metrics.thresholds import OperatingPoint, ScoreCurve

__all__ = ["Caps", "ClassScores", "OperatingPoint", "ScoreCurve", "Scores", "score_detections"]
