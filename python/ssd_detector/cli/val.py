"""``ssd val``"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import FlagCreatePairsOff, Positional, arg

from ssd_detector.cli.tables import print_table


@dataclass
class ScoringOptions:
    weights: Annotated[Positional[str], arg(metavar="WEIGHTS")]
    """A weights file, or coco for torchvision's published SSD300."""
    data: Annotated[Positional[Path], arg(metavar="DATA")]
    """A folder of PASCAL VOC, COCO or YOLO data, or its .json, .yaml or .data file."""
    split: str | None = None
    """A split, several as val+test, or all. By default val, or else test."""
    score_threshold: float = 0.01
    """Detections must score above this. Raising it lowers AP."""
    iou_threshold: float = 0.45
    """NMS drops a box that overlaps a better one by more than this."""
    max_detections: int = 200
    """The most detections for one image."""
    batch_size: int | None = None
    """By default 8 on a CPU and 32 on a GPU."""
    device: str | None = None
    """By default cuda if there is a GPU, or else cpu."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "float32"
    """Of the network. auto takes a 16-bit type where that is faster."""
    json: FlagCreatePairsOff[bool] = False
    """Print the results as JSON."""


@dataclass
class Options(ScoringOptions):
    """Score a detector on labelled pictures, by the VOC and COCO rules."""

    coco_json: Path | None = None
    """Also write the detections to this file, in COCO's results format."""


def run(options: Options) -> int:
    from ssd_detector.inference.validation import validate

    scores = validate(**{name: value for name, value in vars(options).items() if name != "json"})
    if options.json:
        print(json.dumps(scores.to_dict()))
        return 0
    rows = [(name, s.objects, s.detections, s.voc07, s.voc_area, s.ap50, s.ap) for name, s in scores.classes.items()]
    totals = sum(row[1] for row in rows), sum(row[2] for row in rows)
    rows.append(("all", *totals, scores.voc07, scores.voc_area, scores.ap50, scores.ap))
    print_table(("class", "objects", "detections", "VOC07", "VOC area", "AP50", "AP"), rows)
    names, values = list(scores.coco), list(scores.coco.values())
    for half in (slice(6), slice(6, 12)):
        print()
        print_table(names[half], [values[half]])
    return 0
