"""The options of inference and their defaults. Free of torch, so that ``--help`` can show them at once."""

from dataclasses import dataclass

from ssd_detector.errors import UserError

SCORING_THRESHOLD = 0.01  # AP needs every faint detection; people who look at results want only the likely ones
CPU_BATCH_SIZE, GPU_BATCH_SIZE = 4, 32  # on the CPU, larger batches fall out of the cache
MAX_BATCH_SIZE = 1024
MIN_TILE = 32


@dataclass(frozen=True)
class DetectionOptions:
    """Which detections are kept. The first four are those of :func:`ssd_ext.detect`, and ``None`` is no limit.

    Attributes:
        tile: the longer side of the tiles in which larger pictures are also searched, or 0 for none.
    """

    score_threshold: float = 0.3
    iou_threshold: float = 0.45
    top_k: int | None = None
    max_detections: int | None = None
    tile: int = 0

    def __post_init__(self) -> None:
        for name in ("score_threshold", "iou_threshold"):
            if not 0 <= getattr(self, name) <= 1:
                raise UserError(f"{name} must be between 0 and 1, got {getattr(self, name)}")
        for name in ("top_k", "max_detections"):
            if getattr(self, name) is not None and getattr(self, name) < 1:
                raise UserError(f"{name} must be at least 1, got {getattr(self, name)}")
        if self.tile and self.tile < MIN_TILE:
            raise UserError(f"tile must be at least {MIN_TILE} pixels, or 0 for no tiles, got {self.tile}")
