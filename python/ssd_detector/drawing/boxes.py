"""Draw labelled boxes on pictures."""

import colorsys
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from ssd_detector.drawing.fonts import class_caption, font_for

Colour = tuple[int, int, int]

_MOST_HIDDEN = 0.1  # the share of an object's box that all captions together may cover
_SHADES = ((0.55, 0.9), (0.7, 1), (0.35, 1))  # saturation and value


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

    A caption that would hide an object or another caption is left out. Each class keeps one, as the key to its colour.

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
    corners, labels = np.array(boxes.tolist()).reshape(-1, 4).round(), labels.tolist()
    colours = [colour or class_colour(label) for label in labels]
    draw_outlines(picture, corners, colours)
    if captions:  # last, so that no line crosses one
        font_size = max(10, round(max(picture.size) / 60))
        suffixes = [""] * len(labels) if scores is None else [f" {score:.2f}" for score in scores.tolist()]
        names = {label: class_caption(class_names[label - 1], label) for label in set(labels)}
        rows = zip(labels, suffixes, colours, strict=True)
        tags = [render_text(names[label] + suffix, background, font_size) for label, suffix, background in rows]
        _paste_captions(picture, corners, labels, tags)
    return picture


def draw_outlines(picture: Image.Image, boxes: NDArray[np.floating], colours: Sequence[Colour]) -> None:
    """Outline boxes in place, the first on top. A dark edge makes a light line show on any ground."""
    pen = ImageDraw.Draw(picture)
    width = max(1 if max(picture.size) < 200 else 2, round(max(picture.size) / 400))
    edge = max(1, width // 3)
    for (x1, y1, x2, y2), colour in zip(boxes[::-1].tolist(), colours[::-1], strict=True):
        # The lines grow outwards, so that they do not fill a small box.
        for reach, thickness, fill in ((width - 1 + edge, edge, (0, 0, 0)), (width - 1, width, colour)):
            pen.rectangle((x1 - reach, y1 - reach, x2 + reach, y2 + reach), outline=fill, width=thickness)


def class_colour(label: int) -> Colour:
    """A light colour that black text reads on. Golden-ratio steps spread the hues, and shades part close ones."""
    red, green, blue = colorsys.hsv_to_rgb((0.7 + label * 0.618034) % 1, *_SHADES[label % len(_SHADES)])
    return round(255 * red), round(255 * green), round(255 * blue)


@lru_cache(maxsize=1024)  # Setting text costs more than all other drawing, and captions repeat.
def render_text(text: str, background: Colour, font_size: int) -> Image.Image:
    """One line of black text, which has been through :func:`~ssd_detector.drawing.fonts.legible`."""
    runs = [("".join(run), _load_font(path, font_size)) for path, run in groupby(text, font_for)]
    margin = font_size // 4
    starts = np.cumsum([margin, *(font.getlength(run) for run, font in runs)]).tolist()
    line = Image.new("RGB", (round(starts[-1]) + margin, round(1.25 * font_size)), background)
    for (run, font), start in zip(runs, starts, strict=False):
        ImageDraw.Draw(line).text((start, round(0.95 * font_size)), run, fill="black", font=font, anchor="ls")
    return line


def _paste_captions(
    picture: Image.Image, boxes: NDArray[np.float64], labels: list[int], captions: list[Image.Image]
) -> None:
    """Put each caption at the corner of its box where it hides least."""
    obstacles = np.concatenate([boxes, np.zeros_like(boxes)])  # the boxes, then the captions as they are placed
    allowances = np.concatenate([_MOST_HIDDEN * (boxes[:, 2:] - boxes[:, :2]).prod(1), np.zeros(len(boxes))])
    named = set()
    for index, ((x1, y1, x2, y2), label, caption) in enumerate(zip(boxes, labels, captions, strict=True)):
        width, height = caption.size
        starts = np.array([(x1, y1 - height), (x1, y1), (x1, y2), (x2 - width, y1 - height), (x2 - width, y2)])
        starts = np.minimum(starts, (picture.width - width, picture.height - height)).clip(0)
        places = np.hstack([starts, starts + caption.size])[:, None]
        shared = np.minimum(places[..., 2:], obstacles[:, 2:]) - np.maximum(places[..., :2], obstacles[:, :2])
        hidden = shared.clip(0).prod(2)
        excess = (hidden - allowances).clip(0).sum(1)
        best = excess.argmin()
        if not excess[best] or label not in named:
            picture.paste(caption, (int(starts[best, 0]), int(starts[best, 1])))
            obstacles[len(boxes) + index] = places[best, 0]
            allowances = (allowances - hidden[best]).clip(0)
            named.add(label)


@cache
def _load_font(path: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size)
