"""``ssd val``."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import OmitArgPrefixes, Positional, arg

from ssd_detector.cli.detecting import RunningOptions
from ssd_detector.cli.tables import print_scores
from ssd_detector.data import DataOptions
from ssd_detector.errors import UserError
from ssd_detector.inference.options import SCORING_THRESHOLD
from ssd_detector.metrics import Caps


@dataclass(frozen=True, kw_only=True)
class ScoringOptions(RunningOptions):
    data: Positional[tuple[Path, ...]]
    """A folder of PASCAL VOC, COCO or YOLO data, or its .json, .yaml or .data file. Several are joined."""
    split: str | None = None
    """A split, several as val+test, or all. By default val, or else test, without any pictures that were trained on."""
    score_threshold: Annotated[
        float | None, arg(help=f"Detections must score above this. By default {SCORING_THRESHOLD}; more lowers AP.")
    ] = None
    max_detections: Annotated[
        int | None,
        arg(help=f"The most detections in one picture. By default {Caps.max_detections}, or more in crowds."),
    ] = None
    at: Annotated[float | None, arg(metavar="SCORE")] = None
    """Give precision, recall and F1 at this score. By default, at the threshold of best F1."""
    json: bool = False
    """Print the results as JSON."""
    reading: OmitArgPrefixes[DataOptions]


@dataclass(frozen=True, kw_only=True)
class Options(ScoringOptions):
    """Score a detector on labelled pictures, by the VOC and COCO rules."""

    coco_json: Path | None = None
    """Also write the detections to this file, in COCO's results format."""


def run(options: Options) -> int:
    if options.at is not None and not 0 <= options.at <= 1:
        raise UserError(f"--at must be between 0 and 1, got {options.at}")
    from ssd_detector.inference.validation import validate

    scores = validate(**options.arguments())
    if options.json:
        print(json.dumps(scores.to_dict(options.at)))
    else:
        print_scores(scores, options.at)
    return 0
