"""Draw labelled boxes on pictures."""

import colorsys
from collections.abc import Sequence
from functools import cache, lru_cache
from importlib.metadata import distribution
from typing import Any

from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, int, int]


def draw_detections(
    image: Image.Image,
    boxes: Any,
    labels: Any,
    class_names: Sequence[str],
    scores: Any = None,
    *,
    colour: Colour | None = None,
    captions: bool = True,
) -> Image.Image:
    """Draw boxes on an RGB copy of ``image``. Earlier boxes lie on top, so give the best first.

    Args:
        image: the picture that the boxes belong to.
        boxes: ``[N, 4]`` tensor or array of ``x1, y1, x2, y2`` in pixels.
        labels: ``[N]`` tensor or array, from 1.
        class_names: label 1's name first, with no entry for background.
        scores: ``[N]`` tensor or array, written after each name.
        colour: one colour for every box, instead of a colour per class.
        captions: whether to write names and scores.
    """
    picture = image.convert("RGB")
    pen = ImageDraw.Draw(picture)
    line_width = max(1, round(max(picture.size) / 350))
    font_size = max(9, round(max(picture.size) / 55))
    suffixes = [""] * len(boxes) if scores is None else [f" {score:.2f}" for score in scores.tolist()]
    rows = list(zip(boxes.tolist(), labels.tolist(), suffixes, strict=True))[::-1]

    for box, label, _ in rows:
        pen.rectangle(box, outline=colour or class_colour(label), width=line_width)
    # Captions come last, so that no line crosses one.
    for box, label, suffix in rows if captions else ():
        caption = _render_caption(class_names[label - 1] + suffix, colour or class_colour(label), font_size)
        left = min(int(box[0]), picture.width - caption.width)
        picture.paste(caption, (max(0, left), max(0, int(box[1]) - caption.height)))
    return picture


def class_colour(label: int) -> Colour:
    """A light colour that black text reads on. Golden-ratio steps keep any run of labels apart in hue."""
    red, green, blue = colorsys.hsv_to_rgb((0.7 + label * 0.618034) % 1, 0.6, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


@lru_cache(maxsize=1024)  # Setting text costs more than all other drawing, and captions repeat.
def _render_caption(text: str, background: Colour, font_size: int) -> Image.Image:
    font = _load_font(font_size)
    margin = font_size // 4
    caption = Image.new("RGB", (round(font.getlength(text)) + 2 * margin, sum(font.getmetrics())), background)
    ImageDraw.Draw(caption).text((margin, 0), text, fill="black", font=font)
    return caption


@cache
def _load_font(size: int) -> ImageFont.FreeTypeFont:
    # Pillow's own font has no accents. Importing matplotlib to find its font would take half a second.
    path = distribution("matplotlib").locate_file("matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf")
    return ImageFont.truetype(str(path), size)
