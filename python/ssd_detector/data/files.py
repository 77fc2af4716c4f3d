"""List a data set's files, and find the images that its annotations mean."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache
from itertools import takewhile

from ssd_detector.data.dataset import Problem
from ssd_detector.data.images import IMAGE_SUFFIXES
from ssd_detector.data.splits import split_named_in
from ssd_detector.errors import UserError

MAX_FILES = 5_000_000
# These hold files named like the images or labels that are neither.
_SKIPPED_FOLDERS = {"__macosx", "segmentationclass", "segmentationclassaug", "segmentationobject", "masks"}
IMAGE_FOLDERS = frozenset({"images", "jpegimages", "image", "imgs", "img"})


class Folder:
    """Every visible file under a folder, through links too."""

    def __init__(self, root: str) -> None:
        self.root = root
        self._by_suffix: dict[str, list[str]] = defaultdict(list)
        pending, count = [(root, frozenset[str]())], 0
        while pending:
            folder, ancestors = pending.pop()
            real = os.path.realpath(folder)
            if real in ancestors:
                continue
            for entry in visible_entries(folder):
                count += 1
                if not entry.is_dir():
                    self._by_suffix["." + entry.name.rpartition(".")[2].lower()].append(entry.path)
                elif entry.name.lower() not in _SKIPPED_FOLDERS:
                    pending.append((entry.path, ancestors | {real}))
            if count > MAX_FILES:
                raise UserError(f"{root} holds over {MAX_FILES:,} files; name the data set's own folder")

    def files(self, *suffixes: str) -> list[str]:
        return sorted(path for suffix in suffixes for path in self._by_suffix.get(suffix, ()))

    @cached_property
    def images(self) -> list[str]:
        return self.files(*IMAGE_SUFFIXES)

    def parts(self, path: str) -> list[str]:
        """The parts of a path that lie below the root."""
        return path[len(self.root) :].strip(os.sep).split(os.sep)


class ImageFinder:
    """Finds images by name, wherever the annotation's writer believed them to be.

    A folder of annotations alone has its images looked for beside it.
    """

    def __init__(self, folder: Folder, problems: list[Problem]) -> None:
        parent, name = os.path.split(folder.root)
        expected = name.lower().startswith(("annot", "label"))
        if (expected or not folder.images) and os.path.dirname(parent) != parent:
            folder = Folder(parent)
            if folder.images and not expected:
                problems.append(Problem(os.path.join(parent, name), f"holds no images, so they are sought in {parent}"))
        self.folder = folder
        self._by_stem: dict[str, dict[str, list[str]]] = defaultdict(dict)  # and then by folder
        for path in folder.images:
            self._by_stem[stem_key(path)].setdefault(path.rpartition(os.sep)[0], []).append(path)
        self._folders = {place for places in self._by_stem.values() for place in places}

    def find(self, names: Sequence[str], source: str) -> list[list[str]]:
        """For each name recorded in or near the file ``source``: no image, the one image, or several equally likely.

        A name may lack its suffix or have a wrong one, and may be a path from another computer.
        """
        keys = [stem_key(name) if is_image(name) else name_key(name) for name in names]
        found = [self._by_stem.get(key, {}) for key in keys]
        if all(len(places) <= 1 for places in found):
            return [_closest(name, *places.values()) for name, places in zip(names, found, strict=True)]

        # Names repeat between folders. All must then come from the best place, so that a missing image
        # is not replaced by its namesake from another split.
        rank = cache(lambda recorded: self._rank_folders(recorded, source))
        choices = []
        for name, places in zip(names, found, strict=True):
            tiers = ((affinity, places.keys() & tier) for affinity, tier in rank(tuple(path_parts(name)[:-1])))
            affinity, best = next((choice for choice in tiers if choice[1]), ((), set()))
            choices.append((affinity, _closest(name, *(places[place] for place in sorted(best)))))
        top = max(affinity for affinity, _ in choices)
        return [paths if affinity == top or len(paths) > 1 else [] for affinity, paths in choices]

    def affinity(self, folder: str, source: str) -> tuple[int, ...]:
        """How likely a folder is to hold the images of ``source``; a greater tuple is likelier."""
        return _affinity(folder[len(self.folder.root) :], source[len(self.folder.root) :])

    def _rank_folders(self, recorded: tuple[str, ...], source: str) -> list[tuple[tuple[int, ...], set[str]]]:
        """Tiers of folders, best first: by how much of the recorded path they end in, then by the rest's affinity."""
        tiers = defaultdict(set)
        for place in self._folders:
            parts = place.split(os.sep)
            agreeing = _shared_start(parts[::-1], recorded[::-1])
            tiers[agreeing, self.affinity(os.sep.join(parts[: len(parts) - agreeing]), source)].add(place)
        return [(merit[1], tiers[merit]) for merit in sorted(tiers, reverse=True)]


def _closest(name: str, *groups: list[str]) -> list[str]:
    """Of images with the right stem, those whose suffix and case agree too, if any do."""
    paths = [path for group in groups for path in group]
    if len(paths) <= 1:
        return paths
    same = [path for path in paths if name_key(path) == name_key(name)]
    return [path for path in same if name.endswith(os.path.basename(path))] or same or paths


def _affinity(folder: str, source: str) -> tuple[int, ...]:
    (theirs, their_split, _), (ours, our_split, words) = _clues(folder), _clues(source)
    same_split = 0 if their_split is None or our_split is None else 1 if their_split == our_split else -1
    named_for_images = not IMAGE_FOLDERS.isdisjoint(theirs)
    return (
        _shared_start(theirs, ours[:-1]),
        same_split,
        len(words.intersection(theirs)),
        named_for_images,
        theirs == ours[:-1],
    )


@lru_cache(maxsize=1 << 16)
def _clues(path: str) -> tuple[list[str], str | None, set[str]]:
    parts = path_parts(path.lower())
    return parts, split_named_in(parts), {*parts, *re.split(r"[\W_]+", " ".join(parts))}


def _shared_start(first: Sequence[str], second: Sequence[str]) -> int:
    return sum(takewhile(bool, map(str.__eq__, first, second)))


def not_found(name: str, candidates: list[str]) -> str:
    """Why an image that :meth:`ImageFinder.find` did not settle is left out."""
    if candidates:
        return f"image {name} could be {candidates[0]} or {candidates[1]}; left out"
    return f"image {name} was not found; left out"


def visible_entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return [entry for entry in entries if not entry.name.startswith(".")]
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


def path_parts(path: str) -> list[str]:
    """The parts of a path written on any system."""
    return [part for part in path.strip().replace("\\", "/").split("/") if part not in ("", ".")]


def is_image(path: str) -> bool:
    return "." + path.rstrip().rpartition(".")[2].lower() in IMAGE_SUFFIXES


def name_key(path: str) -> str:
    """A file's name without its folders, its case, or a particular encoding of its accents."""
    return unicodedata.normalize("NFC", path.replace("\\", "/").rpartition("/")[2].strip().lower())


def stem_key(path: str) -> str:
    return name_key(path).rpartition(".")[0]


def file_stem(path: str) -> str:
    return os.path.basename(path).rpartition(".")[0]
