"""What a format's reader hands over, before any image is opened."""

import re
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from math import nan
from typing import Literal, NamedTuple

from ssd_detector.data.dataset import Problem

_INVISIBLE = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1f\x7f\u200b\ufeff]")


class Box(NamedTuple):
    """An object as its file records it."""

    name: str
    x1: float
    y1: float
    x2: float
    y2: float
    difficult: bool = False
    crowd: bool = False
    area: float = nan
    line: int | None = None


class Annotation(NamedTuple):
    """What a file says about one image. ``size`` is the recorded width and height."""

    boxes: list[Box]
    units: Literal["pixels", "one_based_pixels", "fractions"]
    size: tuple[float, float] | None = None


class Entry(NamedTuple):
    """An image, the file that labels it, and a call that gives those labels or raises :class:`BrokenFileError`."""

    image: str
    source: str
    read: Callable[[], Annotation]
    image_id: int | str | None = None
    category_ids: Mapping[str, int | str] | None = None


Splits = dict[str, Callable[[], list[Entry]]]


@dataclass
class Listing:
    """A data set's splits, as calls so that scoring one need not parse the rest. They may add to the other fields.

    ``class_names`` holds the declared classes; any others that boxes use follow in sorted order.
    ``parent_classes`` are dropped unless a box uses them.
    """

    format: str
    splits: Splits = field(default_factory=dict)
    class_names: list[str] = field(default_factory=list)
    parent_classes: set[str] = field(default_factory=set)
    supercategories: dict[str, str] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)


class BrokenFileError(Exception):
    """An annotation that cannot be read."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(str(problem))
        self.problem = problem


@lru_cache(maxsize=4096)
def clean_name(name: str) -> str:
    """One spelling for class names that differ only in spaces, invisible characters, or how accents are encoded."""
    return unicodedata.normalize("NFC", " ".join(_INVISIBLE.sub("", name).split()))


def read_text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            text = file.read().decode("utf-8-sig")
    except OSError as error:
        raise BrokenFileError(Problem(path, f"cannot be read ({error.strerror})", "error")) from error
    except UnicodeDecodeError as error:
        raise BrokenFileError(Problem(path, "is not UTF-8 text; save it as UTF-8", "error")) from error
    return text


def read_lines(path: str) -> list[str]:
    """A list of names or paths: its lines that are not blank, stripped."""
    return [line for line in map(str.strip, read_text(path).splitlines()) if line]
