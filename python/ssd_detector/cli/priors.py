"""``ssd priors``"""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from tyro.conf import OmitArgPrefixes, Positional

from ssd_detector.cli.tables import print_table
from ssd_detector.data import DataOptions
from ssd_detector.errors import printable


@dataclass(frozen=True, kw_only=True)
class Options:
    """Show whether a model's priors can reach a data set's boxes, and what fitting the model to them would gain."""

    data: Positional[tuple[Path, ...]]
    """A folder of PASCAL VOC, COCO or YOLO data, or its .json, .yaml or .data file. Several are joined."""
    model: str | None = None
    """As in `ssd train`. By default pyramid, or mobilenet if an option of the classic SSDs is given."""
    weights: str | None = None
    """Take the priors of this trained model."""
    split: str | None = None
    """A split, several as train+val, or all. By default train."""
    out: Path = Path("runs/priors")
    """The folder for the pictures and priors.json."""
    threshold: float | None = None
    """The IoU at which a classic SSD's prior matches a box. By default 0.5."""
    compare: tuple[float, ...] | None = None
    """More thresholds to draw a classic SSD's matches at. By default 0.4."""
    image: str | None = None
    """The name or path of the image to draw the matches on. By default one with about five boxes."""
    input_size: tuple[int, ...] | None = None
    """A side, or a height and a width. By default what `ssd train` would choose."""
    tile: int | None = None
    """Measure the boxes in tiles of this many pixels a side, as `ssd train --tile` shows them."""
    priors: Literal["standard", "voc"] | None = None
    """A classic SSD's prior sizes. By default standard; fitted priors are always shown too."""
    aspect_ratios: tuple[float, ...] | None = None
    """A classic SSD's aspect ratios. By default 2 3."""
    sources: tuple[int, ...] | None = None
    """The feature maps that a classic SSD predicts from. By default all."""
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
    rule = "it is wider and taller than the finest cells"
    if report["threshold"] is not None:
        rule = f"one of them reaches IoU {report['threshold']:g}"
    print(f"A box is covered if {rule}. Split: {printable(report['split'])}.")
    for key, title in (("classes", "class"), ("sizes", "size, pixels")):
        pairs = [*((name, own[key][name], fitted[key][name]) for name in own[key]), ("all", own, fitted)]
        print()
        print_table(
            (title, "boxes", "covered", "positives", "covered if fitted", "positives if fitted"),
            [(name, before["boxes"], *_figures(before), *_figures(after)) for name, before, after in pairs],
        )
    if report["threshold"] is None:
        print("", *_input_advice(own, fitted), sep="\n")
        return
    print("\nFitted priors of each source map, as width x height (`ssd train --priors fit`):")
    for (rows, columns), shapes in zip(report["grids"], fitted["shapes"], strict=True):
        print(f"{f'{columns}x{rows}':>7} cells:", *(f"{width:.0f}x{height:.0f}" for width, height in shapes))


def _input_advice(own: dict[str, Any], fitted: dict[str, Any]) -> Iterator[str]:
    from ssd_detector.tools.analysis.coverage import ENOUGH_COVERED

    if own["covered"] >= ENOUGH_COVERED:
        yield f"This input covers at least {ENOUGH_COVERED:.0%} of the boxes, so fitting leaves it as it is."
    if fitted["input_size"] != own["input_size"]:
        height, width = fitted["input_size"]
        cost = f"{fitted['count'] / own['count']:.1f} times the pixels"
        yield f"The fitted input has {cost}: `ssd train --input-size {height} {width}`. For large pictures, try --tile."
    if fitted["covered"] < ENOUGH_COVERED:
        yield "Some boxes stay narrower than a cell: fitting stops at the pictures' own size, or the largest input."


def _figures(group: dict[str, Any]) -> tuple[str, str]:
    return f"{group['covered']:.1%}", f"{group['positives']:.1f}"
