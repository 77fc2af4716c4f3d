"""What a format's reader hands over, before any picture is opened."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import cos, nan, radians, sin
from typing import Literal, NamedTuple

from ssd_detector.data.dataset import Problem
from ssd_detector.data.names import KIND_WORDS, file_stem, words
from ssd_detector.data.splits import splits_of_paths
from ssd_detector.data.tree import Tree

UNLISTED = "is labelled, but no split names it"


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

    def rotated(self, degrees: float) -> "Box":
        """The bounds of this rectangle after a turn about its centre."""
        along, across = abs(cos(radians(degrees))), abs(sin(radians(degrees)))
        x, y = (self.x1 + self.x2) / 2, (self.y1 + self.y2) / 2
        width, height = abs(self.x2 - self.x1), abs(self.y2 - self.y1)
        dx, dy = (width * along + height * across) / 2, (width * across + height * along) / 2
        return self._replace(x1=x - dx, y1=y - dy, x2=x + dx, y2=y + dy)


class Annotation(NamedTuple):
    """What a file says about one picture. ``size`` is the recorded width and height."""

    boxes: list[Box]
    units: Literal["pixels", "one_based_pixels", "fractions"]
    size: tuple[float, float] | None = None


class Entry(NamedTuple):
    """A picture, the file that labels it (or else the picture again), and a call that gives those labels."""

    image: str
    source: str
    read: Callable[[], Annotation]
    image_id: int | str | None = None
    category_ids: Mapping[str, int | str] | None = None


class BrokenFileError(Exception):
    """An annotation that cannot be read, or that has two meanings. After a warning its picture is left out."""

    def __init__(
        self, file: str, message: str, line: int | None = None, severity: Literal["warning", "error"] = "error"
    ) -> None:
        self.problem = Problem(file, message, severity, line)
        super().__init__(str(self.problem))


@dataclass
class Listing:
    """A data set's splits, as calls so that scoring one need not parse the rest. They may add to the other fields.

    ``class_names`` holds the declared classes; any others that boxes use follow in sorted order.
    ``parent_classes`` are dropped unless a box uses them.
    """

    format: str
    splits: dict[str, Callable[[], list[Entry]]] = field(default_factory=dict)
    class_names: list[str] = field(default_factory=list)
    parent_classes: set[str] = field(default_factory=set)
    supercategories: dict[str, str] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    described_by: set[str] = field(default_factory=set)  # lists, class names and settings that were read
    states_train: bool = False  # whether a list or setting names the split, which outranks the folder's name
    left_out: dict[str, str] = field(default_factory=dict)  # the reason, by file

    def warn(self, file: str, message: str, leaving_out: Iterable[str] = ()) -> None:
        self.problems.append(Problem(file, message))
        self.left_out |= dict.fromkeys(leaving_out, message.removesuffix("; left out"))

    def only(self, file: str, name: str, pictures: list[str]) -> str | None:
        """The picture that ``file`` means by ``name``. None is a warning, and several are an error."""
        if len(pictures) > 1:
            message = f"{name} could be {pictures[0]} or {pictures[1]}; move or rename the one that is not meant"
            self.problems.append(Problem(file, message, "error"))
        elif not pictures:
            self.warn(file, f"the picture {name} was not found; left out")
        return pictures[0] if len(pictures) == 1 else None

    def split_by_folder(self, tree: Tree, entries: Sequence[Entry]) -> None:
        """Let folder names give the splits. Beside a ``train`` folder, any other is a split under its own name."""
        groups: dict[tuple[str, str], list[Entry]] = defaultdict(list)
        for entry in entries:
            groups[entry.source.rpartition(os.sep)[0], entry.image.rpartition(os.sep)[0]].append(entry)
        by_labels, by_pictures = (splits_of_paths([tree.parts(key[side]) for key in groups]) for side in (0, 1))
        if len(set(by_pictures)) > len(set(by_labels)):
            by_labels, by_pictures = by_pictures, by_labels
        names = [first or second for first, second in zip(by_labels, by_pictures, strict=True)]
        if set(names) == {"train", None} and _shows_trains(list(groups.values())[names.index("train")]):
            names = [None] * len(names)
        splits: dict[str, list[Entry]] = defaultdict(list)
        for ((_, folder), own), name in zip(groups.items(), names, strict=True):
            if name is None and "train" in names:
                telling = (part for part in tree.parts(folder) if set(words(part)) - KIND_WORDS)
                name = next(telling, "other")
                self.warn(folder, f"is not named for a split, so it is the split {name}, which is used only on request")
            splits[name or "train"] += own
        self.splits = {name: own.copy for name, own in splits.items()}


def _shows_trains(entries: list[Entry]) -> bool:
    """Whether a folder called ``train`` is that of a class."""
    try:
        return all("train" in {box.name.lower() for box in entry.read().boxes} for entry in entries[:5])
    except BrokenFileError:
        return False


def split_by_file(tree: Tree, files: Sequence[str]) -> dict[str, list[str]]:
    """Name the split of each file that holds a whole one. Rivals in one folder keep their own names."""
    groups: dict[str | None, list[str]] = defaultdict(list)
    names = splits_of_paths([tree.parts(os.path.splitext(file)[0]) for file in files])
    for file, name in zip(files, names, strict=True):
        groups[name].append(file)
    splits: dict[str, list[str]] = defaultdict(list)
    for name, group in groups.items():
        own_names = len(set(map(os.path.dirname, group))) < len(group) or (name is None and "train" in groups)
        for file in group:
            splits[file_stem(file).removeprefix("instances_") if own_names else name or "train"].append(file)
    return splits


def read_bytes(path: str, limit: int = -1) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(limit)
    except OSError as error:
        raise BrokenFileError(path, f"cannot be read ({error.strerror})") from error


def read_lines(path: str) -> list[str]:
    """A text file's lines, stripped. Blank ones are kept, so that the others keep their numbers."""
    try:
        return [line.strip() for line in read_bytes(path).decode("utf-8-sig").splitlines()]
    except UnicodeDecodeError as error:
        raise BrokenFileError(path, "is not UTF-8 text; save it as UTF-8") from error


def is_set(flag: object) -> bool:
    return bool(flag) and str(flag).strip().lower() not in ("", "0", "0.0", "false", "no", "none", "unspecified")
