"""``ssd analyze``"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from tyro.conf import arg

from ssd_detector.cli.tables import POINT_COLUMNS, point_cells, print_table
from ssd_detector.cli.val import ScoringOptions
from ssd_detector.errors import printable


@dataclass(frozen=True, kw_only=True)
class Options(ScoringOptions):
    """Show what kinds of mistake a detector makes, and which objects it finds hard."""

    out: Path = Path("runs/analysis")
    """The folder for the pictures and analysis.json."""
    similar: Annotated[tuple[str, ...], arg(metavar="GROUP...")] = ()
    """Groups of similar classes, as in `--similar cat,dog car,bus`. By default VOC's groups or COCO's."""


def run(options: Options) -> int:
    from ssd_detector.tools.analysis.mistakes import analyze

    report = analyze(**options.arguments(), at=options.at)
    if options.json:
        print(json.dumps(report))
    else:
        _print_report(report)
    print(f"The pictures and analysis.json are in {printable(options.out)}", file=sys.stderr)
    return 0


def _print_report(report: dict[str, Any]) -> None:
    summaries = [*report["classes"].items(), ("all", report)]
    print("Each class's N best detections, where N is its number of objects:")
    print_table(
        ("class", "N", "Cor", *report["false_positives"]),
        [(name, s["objects"], s["correct"], *s["false_positives"].values()) for name, s in summaries],
    )
    print("\nPrecision, recall and F1 at IoU 0.5:")
    print_table(("class", *POINT_COLUMNS), [(name, *point_cells(s["point"])) for name, s in summaries])
    for key, title in (("ap_by_size", "area, small to large"), ("ap_by_aspect_ratio", "shape, tall to wide")):
        print(f"\nNormalised AP50 by {title}:")
        print_table(("class", *report[key], "all"), [(name, *s[key].values(), s["voc_area"]) for name, s in summaries])
