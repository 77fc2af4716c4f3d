"""``ssd check``"""

import json
import os
from collections import defaultdict
from dataclasses import asdict, dataclass
from itertools import zip_longest
from pathlib import Path
from random import Random
from typing import Any

from tyro.conf import OmitArgPrefixes, Positional

from ssd_detector.cli.tables import print_table
from ssd_detector.data import DataOptions, Dataset, Sample, check
from ssd_detector.data.images import has_drawn_comment, load_image
from ssd_detector.drawing.sheets import contact_sheet, labelled_tile, save_picture
from ssd_detector.errors import UserError, printable

_SHOWN = 100  # lines of each list; --json has them all
_TILES = 16
_TILE_SIDE = 480
_SIZES = {
    "image_width": "picture width",
    "image_height": "picture height",
    "box_width": "box width",
    "box_height": "box height",
    "box_percent": "box side, % of picture",
}


@dataclass
class Options:
    """Report a data set's splits, classes, sizes and problems. Exits with 1 if a problem would stop training."""

    data: Positional[tuple[Path, ...]]
    """Folders of PASCAL VOC, COCO or YOLO data, or their .json, .yaml or .data files. Several are joined."""
    reading: OmitArgPrefixes[DataOptions]
    sheet: Path | None = None
    """Draw 16 pictures with their labels into this .jpg or .png file."""
    json: bool = False
    """Print the report as JSON."""


def run(options: Options) -> int:
    sheet = options.sheet and options.sheet.expanduser()
    if sheet and sheet.suffix.lower() not in (".jpg", ".jpeg", ".png"):
        raise UserError(f"--sheet must name a .jpg or .png file, got {sheet}")
    if sheet and os.path.lexists(sheet) and not has_drawn_comment(sheet):
        raise UserError(f"{sheet} exists and was not drawn by ssd; name another file")
    dataset = check(options.data, **asdict(options.reading))
    if options.json:
        print(json.dumps(dataset.to_dict()))
    else:
        if dataset.splits:
            source = printable(" + ".join(map(str, options.data)))
            print(f"{source}: {dataset.format.upper()} format, {len(dataset.class_names)} class(es)\n")
            _print_tables(dataset.to_dict())
            _print_left_out(dataset)
        _print_problems(dataset)
    if sheet and dataset.splits:
        _draw_sheet(dataset, sheet)
    return 1 if dataset.errors else 0


def _print_tables(report: dict[str, Any]) -> None:
    splits, counts = report["splits"].values(), report["class_boxes"].values()
    rows = [
        ("images", *(split["images"] for split in splits)),
        ("  without objects", *report["background"].values()),
        ("boxes", *(split["boxes"] for split in splits)),
        *((f"  {name}", *(split[name] for split in counts)) for name in report["classes"]),
    ]
    print_table(("", *report["splits"]), rows)
    print()
    sizes = [(_SIZES[name], *(f"{value:,g}" for value in own.values())) for name, own in report["sizes"].items()]
    print_table(("sizes in pixels", *report["sizes"]["image_width"]), sizes)
    print()


def _print_left_out(dataset: Dataset) -> None:
    groups = defaultdict(list)
    for file, reason in dataset.left_out.items():
        groups[os.path.dirname(file), reason].append(file)
    print(f"{len(dataset.files - dataset.left_out.keys()):,} file(s) read, {len(dataset.left_out):,} left out")
    lines = [
        f"  {files[0]}{f' and {len(files) - 1:,} more' if len(files) > 1 else ''}: {reason}"
        for (_, reason), files in sorted(groups.items(), key=lambda group: -len(group[1]))
    ]
    _print_some(lines)
    print()


def _print_problems(dataset: Dataset) -> None:
    for severity in ("warning", "error"):
        _print_some([f"{severity}: {problem}" for problem in dataset.problems if problem.severity == severity])
    print(f"{len(dataset.errors)} error(s), {len(dataset.problems) - len(dataset.errors)} warning(s)")


def _print_some(lines: list[str]) -> None:
    for line in lines[:_SHOWN]:
        print(printable(line))
    if len(lines) > _SHOWN:
        print(f"--json lists {len(lines) - _SHOWN:,} more")


def _draw_sheet(dataset: Dataset, path: Path) -> None:
    """The classes take turns, rarest first, and background is one of them. The choice is the same each time."""
    samples = dataset.split("all")
    Random(0).shuffle(samples)
    by_class: dict[int, list[Sample]] = defaultdict(list)
    for sample in samples:
        for label in set(sample.labels.tolist()) or {0}:
            by_class[label].append(sample)
    turns = zip_longest(*sorted((own[:_TILES] for own in by_class.values()), key=len))
    chosen = list(dict.fromkeys(sample for turn in turns for sample in turn if sample))[:_TILES]
    tiles = []
    for sample in chosen:
        picture = load_image(sample.image, at_least=(_TILE_SIDE, _TILE_SIDE))
        boxes = sample.boxes * (picture.width / sample.width)
        tiles.append(labelled_tile(picture, boxes, sample.labels, dataset.class_names, side=_TILE_SIDE))
    path.parent.mkdir(parents=True, exist_ok=True)
    save_picture(contact_sheet(tiles, [sample.image.name for sample in chosen]), path)
