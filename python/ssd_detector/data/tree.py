"""The files of one data set, indexed by suffix, folder and name."""

import os
from collections import defaultdict
from functools import cache
from pathlib import Path

from ssd_detector.data.images import IMAGE_SUFFIXES
from ssd_detector.data.names import (
    KIND_WORDS,
    LABEL_WORDS,
    MASK_WORDS,
    PICTURE_WORDS,
    name_key,
    path_parts,
    shared_start,
    suffix,
    words,
)
from ssd_detector.data.splits import canonical_name, split_named_in
from ssd_detector.data.walk import walk


class Tree:
    """What lies under ``root``, and under the other folders that a data set's files name. Paths are absolute."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.pictures: dict[str, list[str]] = {}  # by folder
        self.named: dict[str, dict[str, list[str]]] = {}  # the same by folder, and then by both name and stem
        self.folders_with: dict[str, list[str]] = defaultdict(list)  # by a picture's name or stem
        self.drawings: list[str] = []
        self.unreadable: dict[str, str] = {}
        self.neighbours: set[str] = set()  # picture folders outside root that no file has named
        self.parts = cache(self._parts)
        self._by_suffix: dict[str, set[str]] = defaultdict(set)
        self._by_subject: dict[tuple[str, ...], set[str]] = defaultdict(set)
        self._with_namesakes: set[str] = set()
        self._walked: set[str] = set()
        self.include(root)

    def include(self, folder: str) -> None:
        """Add the files under a folder, unless they are known already."""
        if folder in self._walked or folder in self.pictures or not os.path.isdir(folder):
            return
        found = walk(folder)
        files = found.files
        for link, target in found.aliases.items():  # a link called val says more than its target, batch_7
            if canonical_name(os.path.basename(link)) and not split_named_in(*self.parts(target)) and target != folder:
                files = [link + file[len(target) :] if is_under(file, target) else file for file in files]
        self.drawings += found.drawings
        self.unreadable |= found.unreadable
        self._walked.update(found.folders)
        self._add(files)

    def look_beside(self, annotation_suffix: str) -> None:
        """Where the root holds annotations but no photographs, add the pictures of its parent."""
        parent = os.path.dirname(self.root)
        if os.path.dirname(parent) == parent or not all(
            self.may_be_mask(file) for own in self.pictures.values() for file in own
        ):
            return
        files = [file for file in walk(parent).files if not is_under(file, self.root)]
        # A folder with annotations of its own is another data set.
        others = {self.parts(file)[0] for file in files if suffix(file) == annotation_suffix}
        others = {name for name in others if not PICTURE_WORDS.issuperset(words(name)) and not canonical_name(name)}
        known = set(self.pictures)
        self._add([file for file in files if suffix(file) in IMAGE_SUFFIXES and self.parts(file)[0] not in others])
        self.neighbours = self.pictures.keys() - known

    def _add(self, files: list[str]) -> None:
        for file in files:
            kind = suffix(file)
            if kind in IMAGE_SUFFIXES and file not in self._by_suffix[kind]:
                folder = file.rpartition(os.sep)[0]
                if folder not in self.pictures:
                    self.pictures[folder], self.named[folder] = [], {}
                    for place in (folder, *map(str, Path(folder).parents[: len(self.parts(folder))])):
                        self._by_subject[self.subject(place)].add(place)
                self.pictures[folder].append(file)
                name = name_key(file)
                for key in name, name.rpartition(".")[0].rstrip():
                    if key not in self.named[folder]:
                        self.folders_with[key].append(folder)
                    else:
                        self._with_namesakes.add(folder)
                    self.named[folder].setdefault(key, []).append(file)
            self._by_suffix[kind].add(file)

    def files(self, *suffixes: str) -> list[str]:
        return sorted(file for own in suffixes for file in self._by_suffix.get(own, ()))

    def _parts(self, path: str) -> list[str]:
        """The parts of a path from where it leaves the root's own path."""
        parts = path.split(os.sep)
        return parts[shared_start(parts, self.root.split(os.sep)) :]

    def says(self, path: str, vocabulary: set[str]) -> bool:
        return any(not vocabulary.isdisjoint(words(part)) for part in self.parts(path))

    def may_be_mask(self, picture: str) -> bool:
        """Masks are never JPEG files. They lie beside their namesakes, or in folders named for masks or labels."""
        folder = os.path.dirname(picture)
        is_class = os.path.dirname(folder).lower().endswith("images")  # as images/masks is
        is_named = not is_class and self.says(folder, MASK_WORDS | LABEL_WORDS)
        return suffix(picture) not in (".jpg", ".jpeg") and (is_named or folder in self._with_namesakes)

    def subject(self, path: str) -> tuple[str, ...]:
        """A path's words, without those that only say which kind of file it holds."""
        own = (word for part in path_parts(path) for word in words(part))
        return tuple(canonical_name(word) or word for word in own if word not in KIND_WORDS)

    def twins(self, path: str) -> list[str]:
        """The folders over pictures that have its subject, as ``images/val`` has that of ``labels/val``."""
        return sorted(self._by_subject.get(self.subject(path), set()) - {path})


def is_under(path: str, folder: str) -> bool:
    return (path + os.sep).startswith(folder.rstrip(os.sep) + os.sep)
