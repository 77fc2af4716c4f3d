"""Detection metrics on NumPy alone."""

from ssd_detector.metrics.scores import ClassScores, Scores, score_detections

__all__ = ["ClassScores", "Scores", "score_detections"]
