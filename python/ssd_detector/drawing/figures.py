"""Draw charts into files."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager, get_font
from matplotlib.text import Text
from PIL import Image

from ssd_detector.drawing.fonts import font_for
from ssd_detector.drawing.sheets import save_picture


@contextmanager
def figure_at(path: Path, width: float, height: float) -> Iterator[Figure]:
    """A figure of this many inches, saved on leaving. Its text is never read as mathematics.

    Pass class names through :func:`~ssd_detector.drawing.fonts.class_caption`, and other users' text through
    :func:`~ssd_detector.drawing.fonts.legible`.
    """
    with rc_context({"text.parse_math": False, "text.usetex": False}):
        figure = Figure((width, height), layout="constrained")
        yield figure
        for text in figure.findobj(Text):
            if not text.get_text().isascii():
                fonts = dict.fromkeys(map(font_for, "a" + text.get_text()))
                text.set_fontfamily([_family(font) for font in fonts if font])
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
    save_picture(Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB"), path)


@cache
def _family(path: str) -> str:
    """The name by which matplotlib finds this font. Only a list of names gives it a fallback for each letter."""
    fontManager.addfont(path)
    return get_font(path).family_name
