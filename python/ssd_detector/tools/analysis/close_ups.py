"""The sheet of a detector's worst mistakes."""

import math
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from ssd_detector.analysis.diagnosis import Report
from ssd_detector.data.images import UnreadableImageError, load_image
from ssd_detector.drawing.boxes import draw_outlines, render_text
from ssd_detector.drawing.sheets import WHITE, contact_sheet, save_picture
from ssd_detector.errors import printable

_COLUMNS = 6
_SIDE = 250
_FALSE, _TRUE, _GROUND = (255, 60, 60), (0, 230, 118), (225, 225, 225)
_SECTIONS = {
    "worst_false_positives": "Most confident false positives (red), with the object that each overlaps (green)",
    "worst_misses": "Worst misses (green)",
}


def draw_worst(report: Report, captions: Mapping[str, str], path: Path) -> None:
    """Close-ups of the most confident false positives, above those of the worst misses."""
    parts = []
    for key, title in _SECTIONS.items():
        cases = report[key]
        parts.append(render_text(title if cases else f"{title}: none", WHITE, 18))
        if cases:
            texts = [[*_describe(case, captions), Path(case["image"]).name] for case in cases]
            parts.append(contact_sheet(map(_close_up, cases), texts, columns=_COLUMNS))
    save_picture(contact_sheet(parts, columns=1), path)


def _describe(case: Report, captions: Mapping[str, str]) -> tuple[str, str]:
    name = captions[case["class"]]
    if "kind" not in case:
        return name, "never found" if case["score"] is None else f"found at score {case['score']:.2f}"
    verdict = "background"
    if case["kind"] == "Loc":
        verdict = f"{'duplicate' if case['iou'] >= 0.5 else 'poorly placed'}, IoU {case['iou']:.2f}"
    elif "object" in case:
        verdict = f"on {captions[case['object']['class']]}, IoU {case['iou']:.2f}"
    return f"{name} {case['score']:.2f}", f"{case['kind']}: {verdict}"


def _close_up(case: Report) -> Image.Image:
    """A square around the case's boxes. It stays blank if the picture can no longer be read."""
    boxes = np.array([case["box"], *([case["object"]["box"]] if "object" in case else [])])
    size = np.array([case["width"], case["height"]])
    low, high = boxes[:, :2].min(0), boxes[:, 2:].max(0)
    side = min(max(1.8 * (high - low).max(), 48), size.max())
    slack = size - side  # negative along a side that the square overhangs
    corner = np.where(slack < 0, slack / 2, ((low + high - side) / 2).clip(0, slack.clip(0)))
    scale = _SIDE / side

    tile = Image.new("RGB", (_SIDE, _SIDE), _GROUND)
    try:
        image = load_image(case["image"], at_least=(math.ceil(size[0] * scale), math.ceil(size[1] * scale)))
    except UnreadableImageError as error:
        print(f"warning: {printable(error)}", file=sys.stderr)
    else:
        start, stop = corner.clip(0), np.minimum(corner + side, size)
        region = (np.array([start, stop]) / size * image.size).ravel().tolist()
        shown = image.resize(((stop - start) * scale).round().clip(1).astype(int).tolist(), box=region, reducing_gap=2)
        tile.paste(shown, ((start - corner) * scale).round().astype(int).tolist())
    colours = [_FALSE, _TRUE][: len(boxes)] if "kind" in case else [_TRUE]
    draw_outlines(tile, (boxes - np.tile(corner, 2)) * scale, colours)
    return tile
