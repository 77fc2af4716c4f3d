"""Which detections are kept. Free of torch, so that a command's ``--help`` can show the defaults."""

from dataclasses import dataclass

# Scoring needs every faint detection; people who look at results want only the likely ones.
DISPLAY_SCORE_THRESHOLD = 0.3


@dataclass(frozen=True, kw_only=True)
class ThresholdOptions:
    score_threshold: float = DISPLAY_SCORE_THRESHOLD
    """Keep detections that score above this."""
    iou_threshold: float = 0.45
    """Drop a box that overlaps a better one of its class by more than this."""
    max_detections: int = 200
    """The most detections per picture."""
