"""List a data set's files, and find the images that its annotations mean."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import takewhile

from ssd_detector.data.dataset import Problem
from ssd_detector.data.images import IMAGE_SUFFIXES
from ssd_detector.data.splits import split_named_in
from ssd_detector.errors import UserError

MAX_FILES = 5_000_000
# These hold files named like the images or labels that are neither.
_SKIPPED_FOLDERS = {"__macosx", "segmentationclass", "segmentationclassaug", "segmentationobject", "masks"}
IMAGE_FOLDERS = ("images", "jpegimages", "image", "imgs", "img")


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
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        for path in folder.images:
            self._by_stem[stem_key(path)].append(path)

    def find(self, names: Sequence[str], source: str) -> list[list[str]]:
        """For each name recorded in or near the file ``source``: no image, the one image, or several equally likely.

        A name may lack its suffix or have a wrong one, and may be a path from another computer.
        """
        keys = [stem_key(name) if is_image(name) else name_key(name) for name in names]
        found = [self._by_stem.get(key, []) for key in keys]
        if all(len(paths) <= 1 for paths in found):
            return found
        # Names repeat between folders. All must then come from the best place, so that a missing image
        # is not replaced by its namesake from another split.
        ranked = [self._best(paths, name, source) for name, paths in zip(names, found, strict=True)]
        top = max(affinity for affinity, _ in ranked)
        return [paths if affinity == top else [] for affinity, paths in ranked]

    def affinity(self, folder: str, source: str) -> tuple[int, ...]:
        """How likely a folder is to hold the images of ``source``; a greater tuple is likelier."""
        return _affinity(folder[len(self.folder.root) :], source[len(self.folder.root) :])

    def _best(self, paths: list[str], name: str, source: str) -> tuple[tuple[int, ...], list[str]]:
        *recorded, file_name = path_parts(name) or [""]
        merits = []
        for path in paths:
            *folders, own_name = path.split(os.sep)
            agreeing = _shared_start(folders[::-1], recorded[::-1])
            base = os.sep.join(folders[: len(folders) - agreeing])
            exact = own_name == file_name, name_key(own_name) == name_key(file_name)
            merits.append((agreeing, self.affinity(base, source), exact))
        best = max(merits, default=(0, (), ()))
        return best[1], [path for path, merit in zip(paths, merits, strict=True) if merit == best]


@lru_cache(maxsize=4096)
def _affinity(folder: str, source: str) -> tuple[int, ...]:
    theirs, ours = path_parts(folder.lower()), path_parts(source.lower())
    shared_start = _shared_start(theirs, ours[:-1])
    their_split, our_split = split_named_in(theirs), split_named_in(ours)
    same_split = 0 if their_split is None or our_split is None else 1 if their_split == our_split else -1
    words = {*ours, *re.split(r"[\W_]+", " ".join(ours))}
    named_for_images = any(part in IMAGE_FOLDERS for part in theirs)
    return shared_start, same_split, len(words.intersection(theirs)), named_for_images, theirs == ours[:-1]


def _shared_start(first: list[str], second: list[str]) -> int:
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
