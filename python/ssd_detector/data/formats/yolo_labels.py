"""YOLO's label files and class names, as ``data.yaml`` and Darknet share them."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache, partial

from ssd_detector.data.formats.yolo_rows import has_rows, read_labels, read_rows, refuse_doubtful_polygons
from ssd_detector.data.listing import Annotation, BrokenFileError, Entry, Listing, read_bytes, read_lines
from ssd_detector.data.names import MASK_WORDS, clean_name, file_stem, name_key, stem_key, suffix, words
from ssd_detector.data.pairing import Group, pair, pair_paths
from ssd_detector.data.tree import Tree, is_under

NAME_FILES = ("classes.txt", "_classes.txt", "class_names.txt", "labels.txt", "names.txt")
_NO_OBJECTS = partial(Annotation, [], "fractions")


def find_label_files(tree: Tree) -> dict[str, list[str]]:
    """By folder, the text files that have rows or are named after a picture, where a folder has any with rows."""
    by_folder: dict[str, list[str]] = defaultdict(list)
    for file in tree.files(".txt"):
        key = stem_key(file)
        if has_rows(file) if key not in tree.folders_with else key + ".txt" not in NAME_FILES or has_rows(file):
            by_folder[file.rpartition(os.sep)[0]].append(file)

    def holds_labels(folder: str, files: list[str]) -> bool:
        if "labels" in map(str.lower, tree.parts(folder)):
            return True
        written = (file for file in files if read_bytes(file, 64).strip())
        sample = [file for file, _ in zip(written, range(20), strict=False)]
        return not sample or any(map(has_rows, sample))

    sound = {folder: files for folder, files in by_folder.items() if holds_labels(folder, files)}
    return sound or by_folder  # reading them will say what is wrong


class Labels:
    """The label file of each picture in a tree. ``names`` overrides the lists of class names that lie among them."""

    def __init__(self, tree: Tree, listing: Listing, names: Mapping[int, str] | None, long_rows: str | None) -> None:
        self.tree, self.listing, self._names, self._long_rows = tree, listing, names, long_rows
        self.files: dict[str, str] = {}  # by picture
        self._orphans: list[str] = []
        self._folders = find_label_files(tree)
        self._reader = cache(self._make_reader)
        self._names_in = cache(self._read_names)
        self._lists = [file for file in tree.files(".txt") if name_key(file) in NAME_FILES and not has_rows(file)]
        self._lists = tree.files(".names", ".labels") + self._lists
        listing.class_names += (names or {}).values()

        groups = [Group(folder, list(map(file_stem, files))) for folder, files in self._folders.items()]
        # Once some labels lie where they belong, those that lie elsewhere are old versions or a model's predictions.
        matches = pair(tree, groups, home_only=True)
        matches = matches if any(matches) else pair(tree, groups)
        for group, files, found in zip(groups, self._folders.values(), matches, strict=True):
            for file, name in zip(files, group.names, strict=True):
                pictures = found.get(name, [])
                if not pictures:
                    self._orphans.append(file)
                elif picture := listing.only(file, name, pictures):
                    self.files[picture] = self._chosen(self.files.get(picture, file), file, picture)
        self._used_folders = {file.rpartition(os.sep)[0] for file in self.files.values()}
        for file in self._orphans:
            if os.path.dirname(file) in self._used_folders:
                listing.warn(file, "has no picture; left out")
        if long_rows is None:
            refuse_doubtful_polygons(list(self.files.values()))

    def _chosen(self, first: str, second: str, picture: str) -> str:
        if first == second or read_bytes(first).split() == read_bytes(second).split():
            return first
        usual = [file for file in (first, second) if "labels" in map(str.lower, self.tree.parts(file))]
        if len(usual) != 1:
            raise BrokenFileError(first, f"labels {picture}, and so does {second}; move the one that is not meant")
        self.listing.left_out[second if usual[0] == first else first] = "its picture has another file under labels"
        return usual[0]

    def entries(self, pictures: Iterable[str]) -> list[Entry]:
        """Pair pictures with their labels. One without a file is background, unless its file may have gone astray."""
        by_folder: dict[str, list[str]] = defaultdict(list)
        for picture in pictures:
            by_folder[picture.rpartition(os.sep)[0]].append(picture)
        entries = []
        for folder, own in by_folder.items():
            bare = [picture for picture in own if picture not in self.files]
            derived = self._derived(folder, bare)
            self.listing.left_out |= dict.fromkeys(derived, "is a mask or a copy of a labelled picture")
            self._refuse_strays([picture for picture in bare if picture not in derived], len(own) - len(bare))
            if len(bare) == len(own) > len(derived):
                self.listing.warn(folder, f"none of its {len(own)} picture(s) has a label file; they are background")
            for picture in own:
                if file := self.files.get(picture):
                    entries.append(
                        Entry(picture, file, partial(self._reader(file.rpartition(os.sep)[0], folder), file))
                    )
                elif picture not in derived:
                    entries.append(Entry(picture, picture, _NO_OBJECTS))
        return entries

    def listed(self, file: str) -> list[Entry]:
        """The entries of a text file that has a picture on each line."""
        paths = list(filter(None, read_lines(file)))
        found = pair_paths(self.tree, file, paths)
        if paths and not any(found):
            raise BrokenFileError(file, f"none of its pictures, such as {paths[0]}, was found")
        return self.entries(filter(None, map(partial(self.listing.only, file), paths, found)))

    def _derived(self, folder: str, bare: list[str]) -> set[str]:
        """Unlabelled files such as a_mask.png, masks/a.png or thumbs/a.jpg, which are no background pictures."""
        places = [self.tree.named.get(place, {}) for place in (folder, os.path.dirname(folder))]

        def is_labelled(stem: str) -> bool:
            return any(picture in self.files for named in places for picture in named.get(stem, ()))

        if len(bare) == len(self.tree.pictures[folder]) and all(is_labelled(stem_key(own)) for own in bare):
            return set(bare)
        lossless = [own for own in bare if suffix(own) not in (".jpg", ".jpeg")]
        if len(lossless) == len(self.tree.pictures[folder]) and MASK_WORDS.intersection(
            words(os.path.basename(folder))
        ):
            return set(bare)
        parts = {own: stem_key(own).replace("-", "_").replace(".", "_").rpartition("_") for own in lossless}
        return {
            own
            for own, (_, _, last) in parts.items()
            if last in MASK_WORDS and is_labelled(stem_key(own)[: -len(last) - 1])
        }

    def _refuse_strays(self, bare: list[str], labelled: int) -> None:
        """Stop if label files without a picture look as if they belong to the pictures without a label file."""
        orphans = [
            file
            for file in (self._orphans if bare else ())
            if os.path.dirname(file) in self._used_folders or not (labelled or "runs" in self.tree.parts(file))
        ]
        if not orphans:
            return
        whole = {words(stem_key(picture)): picture for picture in bare}
        ends = {end: picture for name, picture in whole.items() for end in _ends(name)}
        near = (
            (file, picture)
            for file in orphans
            for picture in (ends.get(words(stem_key(file))), *map(whole.get, _ends(words(stem_key(file)))))
            if picture
        )
        beside = [
            file
            for file in orphans
            if os.path.dirname(bare[0]) in (folder := os.path.dirname(file), *self.tree.twins(folder))
        ]
        if stray := next(near, (beside[0], bare[0]) if min(len(beside), len(bare)) > labelled else None):
            message = f"has no picture, while {stray[1]} has no label file. If they belong together, make their paths"
            raise BrokenFileError(
                stray[0], f"{message} agree; if the picture is background, give it an empty label file"
            )

    def _make_reader(self, folder: str, picture_folder: str) -> partial[Annotation]:
        """Use the list of names that is nearest above the labels or the pictures, or else any, if they all agree."""
        above = [own for own in self._lists if any(is_under(f, os.path.dirname(own)) for f in (folder, picture_folder))]
        depth = max((own.count(os.sep) for own in above), default=0)
        lists = [own for own in above if own.count(os.sep) == depth]
        names = self._names
        if names is not None:  # labelImg leaves the list that it numbered by among the labels
            lists = [own for own in lists if os.path.dirname(own) == folder != self.tree.root]
            indexes = {name: index for index, name in names.items()}
            for own in lists:
                if any(indexes.get(name, index) != index for index, name in self._names_in(own).items()):
                    raise BrokenFileError(
                        own, "orders the classes otherwise than the data set's names; remove or correct it"
                    )
        elif lists := lists or self._lists:
            longest = max(lists, key=lambda own: len(self._names_in(own)))
            names = self._names_in(longest)
            for own in lists:
                if not self._names_in(own).items() <= names.items():
                    raise BrokenFileError(
                        own, f"disagrees with {longest} on the classes of {folder}; put the right list there"
                    )
            self.listing.class_names += names.values()
        self.listing.described_by.update(lists)
        return partial(read_labels, names=names or None, long_rows=self._long_rows)

    def _read_names(self, path: str) -> dict[int, str]:
        return read_names(path, (file for own in self._folders.values() for file in own))


def _ends(name: tuple[str, ...]) -> list[tuple[str, ...]]:
    """What may be left of a name that has lost a prefix or a suffix. A lone number is too common to tell anything."""
    parts = [part for count in range(1, len(name)) for part in (name[:count], name[count:])]
    return [name, *(part for part in parts if len(part) > 1 or not part[0].isdigit())]


def read_names(path: str, label_files: Iterable[str]) -> dict[int, str]:
    """A class name on each line. Darknet counts blank lines and other tools skip them, so the labels have to tell."""
    counted = {index: name for index, name in enumerate(map(clean_name, read_lines(path))) if name}
    skipped = dict(enumerate(counted.values()))
    if counted == skipped:
        return counted
    used = {row[0] for file in label_files if has_rows(file) for _, row in read_rows(file)}
    if not used <= counted.keys():
        return skipped
    if (
        any(index in skipped and skipped[index] != counted[index] for index in map(int, used))
        and used <= skipped.keys()
    ):
        raise BrokenFileError(
            path, "has a blank line, which may or may not count as a class; delete it or put a name on it"
        )
    return counted
