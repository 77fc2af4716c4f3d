"""Find fonts for a user's text, and words to stand in for it where there is none."""

import re
import sys
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from ssd_detector.errors import printable

_STYLED = re.compile("bold|black|italic|oblique|light|thin|medium|condensed|mono|serif", re.IGNORECASE)
_PLACEHOLDERS = re.compile("last.?resort|blank", re.IGNORECASE)  # fonts that claim every character


def class_caption(name: str, label: int, limit: int = 30) -> str:
    """A class's name for a picture or chart; or ``class 3``, if no installed font can draw it."""
    if all(map(font_for, printable(name))):
        return legible(name, limit)
    _advise_once()
    return f"class {label}"


def legible(text: object, limit: int | None = None) -> str:
    """One line that can be drawn, with other characters spelled out. Past ``limit`` it loses its middle."""
    line = "".join(character if font_for(character) else ascii(character)[1:-1] for character in printable(text))
    if limit is None or len(line) <= limit:
        return line
    tail = (limit - 1) // 3
    return f"{line[: limit - 1 - tail]}…{line[len(line) - tail :]}"


@cache
def font_for(character: str) -> str | None:
    """The file of a font that has this character: matplotlib's own if it will do, or else one of the system's."""
    # Pillow's own font has no accents. Importing matplotlib to find its font would take half a second.
    own = str(distribution("matplotlib").locate_file("matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf"))
    if character.isascii() or character == "…" or ord(character) in _characters(own):
        return own
    return next((path for path in _system_fonts() if ord(character) in _characters(path)), None)


@cache
def _system_fonts() -> list[str]:
    """Plain faces first. The folders are searched anew, since matplotlib's list lacks fonts installed after it."""
    from matplotlib.font_manager import findSystemFonts

    paths = [path for path in findSystemFonts() if not _PLACEHOLDERS.search(Path(path).name)]
    return sorted(paths, key=lambda path: (len(_STYLED.findall(Path(path).name)), path))


@cache
def _characters(path: str) -> frozenset[int]:
    from matplotlib.ft2font import FT2Font

    try:
        font = FT2Font(path)
    except (OSError, RuntimeError):  # a broken font, which is no concern of ours
        return frozenset()
    return frozenset(font.get_charmap() if font.scalable else ())


@cache
def _advise_once() -> None:
    advice = "so pictures show their numbers, from 1; install a font that has them, such as Noto Sans CJK"
    print(f"note: no font has the letters of some class names, {advice}", file=sys.stderr)
