"""``ssd priors``"""

import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from tyro.conf import OmitArgPrefixes, Positional

from ssd_detector.cli.tables import print_table
from ssd_detector.data import DataOptions
from ssd_detector.errors import printable
from ssd_detector.model.spec import Architecture


@dataclass(frozen=True, kw_only=True)
class Options:
    """Show how a model's priors cover a data set, beside the priors that `ssd train --priors fit` would use."""

    data: Positional[tuple[Path, ...]]
    """A folder of PASCAL VOC, COCO or YOLO data, or its .json, .yaml or .data file. Several are joined."""
    model: Architecture | None = None
    """The architecture. By default that of --weights, or else the one that `ssd train` uses."""
    weights: str | None = None
    """Take the priors of this trained model."""
    split: str | None = None
    """A split, several as train+val, or all. By default train."""
    out: Path = Path("runs/priors")
    """The folder for the pictures and priors.json."""
    threshold: float = 0.5
    """The IoU at which a prior matches a box."""
    compare: tuple[float, ...] = (0.4,)
    """More thresholds to draw the matches at."""
    image: str | None = None
    """The name or path of the image to draw the matches on. By default one with about five boxes."""
    input_size: tuple[int, ...] | None = None
    """A side, or a height and a width. By default what `ssd train` would choose."""
    priors: Literal["standard", "voc"] = "standard"
    """As in `ssd train`. Fitted priors are always shown too."""
    aspect_ratios: tuple[float, ...] = (2.0, 3.0)
    """As in `ssd train`."""
    sources: tuple[int, ...] | None = None
    """As in `ssd train`. By default all feature maps."""
    json: bool = False
    """Print the report as JSON."""
    reading: OmitArgPrefixes[DataOptions]


def run(options: Options) -> int:
    from ssd_detector.tools.analysis.priors import report_priors

    own = {name: value for name, value in vars(options).items() if name not in ("json", "reading")}
    report = report_priors(**own, **asdict(options.reading))
    if options.json:
        print(json.dumps(report))
    else:
        _print_report(report)
    print(f"The pictures and priors.json are in {printable(options.out)}", file=sys.stderr)
    return 0


def _print_report(report: dict[str, Any]) -> None:
    own, fitted = report["priors"].values()
    height, width = report["input_size"]
    print(f"{report['model']} has {own['count']:,} priors on a {width}x{height} input.")
    print(f"A box is covered if one of them reaches IoU {report['threshold']:g}. Split: {printable(report['split'])}.")
    for key, title in (("classes", "class"), ("sizes", "size, pixels")):
        pairs = [*((name, own[key][name], fitted[key][name]) for name in own[key]), ("all", own, fitted)]
        print()
        print_table(
            (title, "boxes", "covered", "positives", "covered if fitted", "positives if fitted"),
            [(name, before["boxes"], *_figures(before), *_figures(after)) for name, before, after in pairs],
        )
    print("\nFitted priors of each source map, as width x height (`ssd train --priors fit`):")
    for (rows, columns), shapes in zip(report["grids"], fitted["shapes"], strict=True):
        print(f"{f'{columns}x{rows}':>7} cells:", *(f"{width:.0f}x{height:.0f}" for width, height in shapes))


def _figures(group: dict[str, Any]) -> tuple[str, str]:
    return f"{group['covered']:.1%}", f"{group['positives']:.1f}"
