"""YOLO's label files: one beside each image or under ``labels``, with a row for each object."""

import os
from collections.abc import Iterable, Mapping
from functools import partial

from ssd_detector.data.dataset import Problem
from ssd_detector.data.files import IMAGE_FOLDERS, name_key, stem_key, visible_entries
from ssd_detector.data.listing import Annotation, Box, BrokenFileError, Entry, read_text
from ssd_detector.data.splits import split_named_in

NAME_FILES = ("classes.txt", "labels.txt", "names.txt")
_MAX_FRACTION = 2  # boxes stick out of the image a little; beyond this the numbers are pixels


class LabelFinder:
    """Pairs images with label files, and remembers which files found no image.

    Args:
        names: the name of each class index, or ``None`` to name classes by their index.
        keypoints: whether the numbers after a row's box are keypoints, rather than the row being a polygon.
    """

    def __init__(self, names: Mapping[int, str] | None, problems: list[Problem], *, keypoints: bool = False) -> None:
        self._read = partial(read_labels, names=names, keypoints=keypoints)
        self._problems = problems
        self._indexes: dict[str, dict[str, str]] = {}

    def entries(self, images: Iterable[str], other_folder: str | None = None) -> list[Entry]:
        """Pair each image with its labels; one without a file is background. ``other_folder`` is searched last."""
        by_folder: dict[str, list[dict[str, str]]] = {}
        entries = []
        for image in images:
            folder, stem = os.path.dirname(image), stem_key(image)
            if folder not in by_folder:
                places = [*_label_folders(folder), *([other_folder] if other_folder else [])]
                by_folder[folder] = [index for index in map(self._index, places) if index]
            label = next((index[stem] for index in by_folder[folder] if stem in index), None)
            read = partial(self._read, label) if label else partial(Annotation, [], "fractions")
            entries.append(Entry(image, label or image, read))
        return entries

    def report_unused(self, entries: list[Entry]) -> None:
        """Name the label files that lie among those of ``entries`` but belong to none."""
        used = {entry.source for entry in entries if entry.source != entry.image}
        for folder in sorted({os.path.dirname(label) for label in used}):
            for label in sorted(set(self._index(folder).values()) - used):
                name = name_key(label)
                if not name.startswith(("readme", "license")) and not _is_image_list(label):
                    self._problems.append(Problem(label, "has no image; left out"))

    def _index(self, folder: str) -> dict[str, str]:
        if folder not in self._indexes:
            files = [entry.path for entry in visible_entries(folder) if entry.name.lower().endswith(".txt")]
            self._indexes[folder] = {stem_key(file): file for file in files if name_key(file) not in NAME_FILES}
        return self._indexes[folder]


def read_labels(path: str, names: Mapping[int, str] | None, keypoints: bool) -> Annotation:
    boxes = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        words = line.partition("#")[0].split()
        if words:
            try:
                boxes.append(_read_row(words[:5] if keypoints else words, names, number))
            except ValueError as error:
                raise BrokenFileError(Problem(path, str(error), "error", number)) from None
    return Annotation(boxes, "fractions")


def _read_row(words: list[str], names: Mapping[int, str] | None, line: int) -> Box:
    try:
        index, *values = map(float, words)
    except ValueError:
        raise ValueError(f"expected numbers between spaces, got {' '.join(words)[:80]!r}") from None
    if len(values) < 4 or len(values) % 2:
        raise ValueError(f"expected a class with x, y, width and height, or with a polygon, got {len(words)} numbers")
    if not index.is_integer() or index < 0:
        raise ValueError(f"class index {words[0]} is not a whole number from 0")
    if names is not None and index not in names:
        raise ValueError(f"class index {words[0]} has no name; the {len(names)} names end at index {max(names)}")
    if max(values) > _MAX_FRACTION:
        raise ValueError(f"coordinates must be fractions of the image's size, got {max(values):g}")
    name = str(int(index)) if names is None else names[int(index)]
    if len(values) > 4:
        xs, ys = values[::2], values[1::2]
        return Box(name, min(xs), min(ys), max(xs), max(ys), line=line)
    x, y, width, height = values
    return Box(name, x - width / 2, y - height / 2, x + width / 2, y + height / 2, line=line)


def _label_folders(image_folder: str) -> list[str]:
    """The places for a folder's labels, likeliest first."""
    parts = image_folder.split(os.sep)
    last = max((place for place, part in enumerate(parts) if part.lower() in IMAGE_FOLDERS), default=None)
    mirrors = []
    if last is not None:
        mirrors = [
            os.sep.join([*parts[:last], name, *parts[last + 1 :]]) for name in ("labels", "Labels", "annotations")
        ]
    renamed = os.sep.join([*parts[:-1], parts[-1].replace("images", "labels")])  # train_images, train_labels
    return [*mirrors, renamed, image_folder, os.path.join(image_folder, "labels")]


def _is_image_list(path: str) -> bool:
    stem = stem_key(path)
    return split_named_in([stem]) is not None and stem.isalpha()
