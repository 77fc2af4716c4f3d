"""The Python call behind ``ssd analyze``."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ssd_detector.analysis.diagnosis import Report, diagnose
from ssd_detector.analysis.similarity import default_groups, named_groups
from ssd_detector.data import Data
from ssd_detector.drawing.fonts import class_caption
from ssd_detector.errors import UserError
from ssd_detector.inference.detector import Weights
from ssd_detector.inference.validation import detect_in_split, prepare_scoring
from ssd_detector.tools.analysis import error_charts
from ssd_detector.tools.analysis.close_ups import draw_worst
from ssd_detector.tools.analysis.report_folder import claim_folder, write_report

_REPORT = "analysis.json"
_PICTURES = {
    "thresholds.png": error_charts.draw_thresholds,
    "confusion.png": error_charts.draw_confusion,
    "detections.png": error_charts.draw_accumulation,
    "false_positives.png": error_charts.draw_false_positives,
    "size_and_shape.png": error_charts.draw_sensitivity,
    "worst.jpg": draw_worst,
}


def analyze(
    weights: Weights,
    data: Data,
    *,
    split: str | None = None,
    out: str | Path | None = None,
    similar: Sequence[str | Sequence[str]] = (),
    at: float | None = None,
    **options: Any,
) -> Report:
    """Find out what kinds of mistake a detector makes. Other arguments are as in :func:`~ssd_detector.validate`.

    Args:
        out: a folder for ``analysis.json`` and the pictures. Without it nothing is written.
        similar: groups of classes that are easily confused, such as ``[["cat", "dog"]]``, in place of the defaults.
        at: the score threshold of precision, recall, F1 and the confusion matrix. By default, that of best F1.
    """
    if at is not None and not 0 <= at <= 1:
        raise UserError(f"--at must be between 0 and 1, got {at}")
    detector, dataset = prepare_scoring(weights, data, split, **options)
    names = dataset.class_names
    groups = named_groups(names, similar) if similar else default_groups(names, dataset.supercategories)
    folder = None if out is None else claim_folder(out, _REPORT, {"depths", "worst_misses"}, _PICTURES)
    report = diagnose(*detect_in_split(detector, dataset), names, groups, at=at)
    if folder is not None:
        write_report(folder / _REPORT, report, _PICTURES)
        captions = {name: class_caption(name, label) for label, name in enumerate(names, 1)}
        for name, draw in _PICTURES.items():
            draw(report, captions, folder / name)
    return report
