"""Contact sheets: many small pictures in one file. Imports no torch."""

import io
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from ssd_detector.atomic import write_atomically
from ssd_detector.data.images import DRAWN_COMMENT
from ssd_detector.drawing.boxes import draw_detections, render_text
from ssd_detector.drawing.fonts import legible

_WHITE = (255, 255, 255)
_GAP = 6
_FONT_SIZE = 13
_LINE = 17


def labelled_tile(
    image: Image.Image, boxes: Any, labels: Any, class_names: Sequence[str], scores: Any = None, *, side: int = 400
) -> Image.Image:
    """Scale a picture until its longer side is ``side``, and then draw its boxes, so that lines and text stay sharp.

    The other arguments are those of :func:`~ssd_detector.drawing.boxes.draw_detections`.
    """
    scale = side / max(image.size)
    scaled = image.resize((max(round(image.width * scale), 1), max(round(image.height * scale), 1)), reducing_gap=2)
    return draw_detections(scaled, np.array(boxes.tolist()) * scale, labels, class_names, scores)


def contact_sheet(tiles: Iterable[Image.Image], captions: Sequence[str] = (), *, columns: int = 4) -> Image.Image:
    """Lay out one or more pictures of any shapes in rows. Each may have a caption, such as its file name."""
    tiles = list(tiles)
    width = max(tile.width for tile in tiles)
    rows = [tiles[start : start + columns] for start in range(0, len(tiles), columns)]
    heights = [max(tile.height for tile in row) + _LINE * bool(captions) + _GAP for row in rows]
    sheet = Image.new("RGB", (len(rows[0]) * (width + _GAP) + _GAP, sum(heights) + _GAP), _WHITE)
    for index, tile in enumerate(tiles):
        left, top = _GAP + index % columns * (width + _GAP), _GAP + sum(heights[: index // columns])
        sheet.paste(tile, (left, top))
        if captions:
            line = render_text(legible(captions[index], math.floor(width / (0.62 * _FONT_SIZE))), _WHITE, _FONT_SIZE)
            sheet.paste(line.crop((0, 0, min(line.width, width), line.height)), (left, top + tile.height))
    return sheet


def save_picture(picture: Image.Image, path: Path) -> None:
    """Write a drawing in one step, marked so that no data set takes it in. It is a JPEG unless ``path`` says PNG."""
    content = io.BytesIO()
    if path.suffix.lower() == ".png":
        notes = PngInfo()
        notes.add_text("Comment", DRAWN_COMMENT)
        picture.save(content, "PNG", pnginfo=notes)
    else:
        picture.save(content, "JPEG", quality=92, subsampling=0, comment=DRAWN_COMMENT)
    write_atomically(path, content.getvalue())
