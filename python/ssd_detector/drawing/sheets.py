"""Contact sheets: many small pictures in one file. Imports no torch."""

import io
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

WHITE = (255, 255, 255)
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


def contact_sheet(
    tiles: Iterable[Image.Image], captions: Sequence[str | Sequence[str]] = (), *, columns: int = 4
) -> Image.Image:
    """Lay out one or more pictures of any shapes in rows. Each may have a caption: a line, or several lines."""
    cells = list(tiles)
    width = max(cell.width for cell in cells)
    if captions:
        cells = [_with_caption(cell, caption, width) for cell, caption in zip(cells, captions, strict=True)]
    rows = [cells[start : start + columns] for start in range(0, len(cells), columns)]
    heights = [max(cell.height for cell in row) + _GAP for row in rows]
    sheet = Image.new("RGB", (len(rows[0]) * (width + _GAP) + _GAP, sum(heights) + _GAP), WHITE)
    for index, cell in enumerate(cells):
        sheet.paste(cell, (_GAP + index % columns * (width + _GAP), _GAP + sum(heights[: index // columns])))
    return sheet


def _with_caption(tile: Image.Image, caption: str | Sequence[str], width: int) -> Image.Image:
    lines = [caption] if isinstance(caption, str) else caption
    cell = Image.new("RGB", (width, tile.height + _LINE * len(lines)), WHITE)
    cell.paste(tile)
    for index, line in enumerate(lines):
        shortened = (render_text(legible(line, limit), WHITE, _FONT_SIZE) for limit in range(width // 5 + 2, 1, -2))
        if fitting := next((text for text in shortened if text.width <= width), None):
            cell.paste(fitting, (0, tile.height + _LINE * index))
    return cell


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
