"""``ssd check``"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import FlagCreatePairsOff, Positional, arg

from ssd_detector.cli.tables import print_table


@dataclass
class Options:
    """Report a data set's splits, classes and problems. Exits with 1 if a problem would stop training."""

    data: Annotated[Positional[Path], arg(metavar="DATA")]
    """A folder of PASCAL VOC, COCO or YOLO data, or its .json, .yaml or .data file."""
    json: FlagCreatePairsOff[bool] = False
    """Print the report as JSON."""


def run(options: Options) -> int:
    from ssd_detector.data import check

    dataset = check(options.data)
    report = dataset.to_dict()
    if options.json:
        print(json.dumps(report))
        return 1 if dataset.errors else 0
    if dataset.splits:
        print(f"{dataset.path}: {dataset.format.upper()} format, {len(dataset.class_names)} class(es)\n")
        totals = [(key, *(split[key] for split in report["splits"].values())) for key in ("images", "boxes")]
        counts = report["class_boxes"].values()
        classes = [(f"  {name}", *(split[name] for split in counts)) for name in dataset.class_names]
        print_table(("", *dataset.splits), totals + classes)
        print()
    for problem in sorted(dataset.problems, key=lambda problem: problem.severity == "error"):
        print(f"{problem.severity}: {problem}")
    print(f"{len(dataset.errors)} error(s), {len(dataset.problems) - len(dataset.errors)} warning(s)")
    return 1 if dataset.errors else 0
