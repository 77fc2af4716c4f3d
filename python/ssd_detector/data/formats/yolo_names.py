"""The lists that give YOLO's class indices their names."""

import os
from collections.abc import Iterable, Mapping
from functools import cache, partial

from ssd_detector.data.formats.yolo_rows import has_rows, read_rows
from ssd_detector.data.listing import BrokenFileError, Listing, read_bytes, read_lines
from ssd_detector.data.names import clean_name
from ssd_detector.data.tree import Tree, is_under

_NAME_FILES = ("classes.txt", "_classes.txt", "class_names.txt", "labels.txt", "names.txt")


def find_name_lists(tree: Tree) -> list[str]:
    texts = [file for file in tree.files(".txt") if file.rpartition(os.sep)[2].lower() in _NAME_FILES]
    return tree.files(".names", ".labels") + [
        file for file in texts if read_bytes(file, 64).strip() and not has_rows(file)
    ]


def read_names(path: str, label_files: Iterable[str]) -> dict[int, str]:
    """A class name on each line. Darknet counts blank lines and other tools skip them, so the labels have to tell."""
    counted = {index: name for index, name in enumerate(map(clean_name, read_lines(path))) if name}
    skipped = dict(enumerate(counted.values()))
    if counted == skipped:
        return counted
    used = {row[0] for file in label_files if has_rows(file) for _, row in read_rows(file)}
    if not used <= counted.keys():
        return skipped
    if used <= skipped.keys() and any(skipped[index] != counted[index] for index in map(int, used)):
        raise BrokenFileError(path, "has a blank line, which may or may not count as a class; delete it or name it")
    return counted


class ClassNames:
    """The names for each folder of labels. ``declared`` comes from the data set's description, if it has one."""

    def __init__(
        self, tree: Tree, listing: Listing, declared: Mapping[int, str] | None, label_files: list[str]
    ) -> None:
        self._tree, self._listing, self._declared = tree, listing, declared
        self._read = cache(partial(read_names, label_files=label_files))
        self._lists = find_name_lists(tree)
        listing.class_names += (declared or {}).values()

    def of(self, folder: str, pictures: str) -> Mapping[int, str] | None:
        """Use the list that is nearest above the labels or their pictures, or else any, as long as they all agree."""
        if self._declared:
            # labelImg leaves the list that it numbered by among the labels.
            indexes = {name: index for index, name in self._declared.items()}
            for file in (own for own in self._lists if os.path.dirname(own) == folder != self._tree.root):
                if any(indexes.get(name, index) != index for index, name in self._read(file).items()):
                    raise BrokenFileError(file, "orders the classes otherwise than the data set; remove or correct it")
            return self._declared
        above = [
            own for own in self._lists if any(is_under(place, os.path.dirname(own)) for place in (folder, pictures))
        ]
        depth = max((own.count(os.sep) for own in above), default=0)
        nearest = [own for own in above if own.count(os.sep) == depth] or self._lists
        lists = {file: self._read(file) for file in nearest}
        if not lists:
            return None
        longest = max(lists, key=lambda file: len(lists[file]))
        for file, names in lists.items():
            if not names.items() <= lists[longest].items():
                raise BrokenFileError(
                    file, f"disagrees with {longest} on the classes of {folder}; put the right one there"
                )
        self._listing.described_by.update(lists)
        self._listing.class_names += lists[longest].values()
        return lists[longest] or None
