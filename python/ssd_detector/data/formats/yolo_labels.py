"""Pair pictures with YOLO's label files, for ``data.yaml`` and Darknet alike."""

import os
import re
from collections.abc import Iterable, Mapping
from functools import cache, partial
from itertools import islice

from ssd_detector.data.formats.yolo_names import ClassNames, find_name_lists
from ssd_detector.data.formats.yolo_rows import has_rows, read_labels, refuse_doubtful_polygons
from ssd_detector.data.images import has_drawn_comment
from ssd_detector.data.listing import Annotation, BrokenFileError, Entry, Listing, read_bytes, read_lines
from ssd_detector.data.names import MASK_WORDS, by_folder, file_stem, stem_key, suffix, words
from ssd_detector.data.pairing import pair_files, pair_paths
from ssd_detector.data.tree import Tree

_NO_OBJECTS = partial(Annotation, [], "fractions")
_MASK_ENDING = re.compile(rf"[-_. ]({'|'.join(MASK_WORDS)})$")


def find_label_files(tree: Tree) -> list[str]:
    """The text files that are named after a picture, or that have rows."""
    lists = set(find_name_lists(tree))
    return [
        file
        for file in tree.files(".txt")
        if file not in lists and (stem_key(file) in tree.folders_with or has_rows(file))
    ]


class Labels:
    """The label file of each picture in a tree."""

    def __init__(self, tree: Tree, listing: Listing, names: Mapping[int, str] | None, long_rows: str | None) -> None:
        self.tree, self.listing = tree, listing
        self.files: dict[str, str] = {}  # by picture
        every = find_label_files(tree)
        stems = {file: file_stem(file) for file in every}
        # Once some labels lie where they belong, those that lie elsewhere are old versions or a model's predictions.
        found = pair_files(tree, stems, home_only=True)
        found = found if any(found.values()) else pair_files(tree, stems)
        # Captions and raw annotations count only for a folder that has nothing else, where reading them is an error.
        folders = by_folder(every)
        sound = [files for folder, files in folders.items() if self._holds_labels(folder, files)]
        for files in sound:
            self._take({file: found[file] for file in files})
        covered = by_folder(self.files)
        self._take({file: own for file, own in found.items() if own and own[0].rpartition(os.sep)[0] not in covered})

        self._in_use = by_folder(self.files.values())
        self._orphans = [file for files in sound for file in files if not found[file]]
        for file in self._orphans:
            if os.path.dirname(file) in self._in_use:
                listing.warn(file, "has no picture; left out")
        if long_rows is None:
            refuse_doubtful_polygons(list(self.files.values()))
        lists = ClassNames(tree, listing, names, every)
        self._reader = cache(
            lambda folder, pictures: partial(read_labels, names=lists.of(folder, pictures), long_rows=long_rows)
        )

    def _holds_labels(self, folder: str, files: list[str]) -> bool:
        if self._is_usual(folder):
            return True
        sample = list(islice((file for file in files if read_bytes(file, 64).strip()), 20))
        return not sample or any(map(has_rows, sample))

    def _is_usual(self, path: str) -> bool:
        return "labels" in map(str.lower, self.tree.parts(path))

    def _take(self, found: dict[str, list[str]]) -> None:
        for file, pictures in found.items():
            if len(pictures) > 1:
                self.listing.only(file, file_stem(file), pictures)
            if len(pictures) != 1 or (other := self.files.setdefault(picture := pictures[0], file)) == file:
                continue
            if self._is_usual(file) == self._is_usual(other) and read_bytes(file).split() != read_bytes(other).split():
                raise BrokenFileError(other, f"labels {picture}, and so does {file}; move the one that is not meant")
            self.files[picture], unused = (file, other) if self._is_usual(file) else (other, file)
            self.listing.left_out[unused] = "its picture has another label file"

    def entries(self, pictures: Iterable[str]) -> list[Entry]:
        """Pair pictures with their labels. One without a file is background, unless its file may have gone astray."""
        entries = []
        for folder, own in by_folder(pictures).items():
            bare = [picture for picture in own if picture not in self.files]
            unfit = self._derived(folder, bare).union(filter(has_drawn_comment, bare))
            self.listing.left_out |= dict.fromkeys(unfit, "is a mask or a copy of a labelled picture")
            for picture in filter(_has_labelme_shapes, bare):
                self.listing.warn(picture, "has LabelMe's JSON but no YOLO label file; left out")
                unfit.add(picture)
            if len(bare) > len(unfit):
                self._refuse_strays(folder, [picture for picture in bare if picture not in unfit], len(own) - len(bare))
                if len(bare) == len(own):
                    self.listing.warn(
                        folder, f"none of its {len(own)} picture(s) has a label file; they are background"
                    )
            for picture in own:
                if file := self.files.get(picture):
                    entries.append(
                        Entry(picture, file, partial(self._reader(file.rpartition(os.sep)[0], folder), file))
                    )
                elif picture not in unfit:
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

        def has_original(picture: str) -> bool:
            stem = _MASK_ENDING.sub("", stem_key(picture)) if suffix(picture) != ".jpg" else stem_key(picture)
            places = (self.tree.named.get(place, {}) for place in (folder, os.path.dirname(folder)))
            return any(other in self.files for named in places for other in named.get(stem, ()))

        if len(bare) < len(self.tree.pictures.get(folder, ())):
            return {picture for picture in bare if _MASK_ENDING.search(stem_key(picture)) and has_original(picture)}
        is_for_masks = not MASK_WORDS.isdisjoint(words(os.path.basename(folder)))
        return set(bare) if is_for_masks or all(map(has_original, bare)) else set()

    def _refuse_strays(self, folder: str, bare: list[str], labelled: int) -> None:
        """Stop if label files that found no picture look as if they belong to the pictures that found no file."""
        orphans = [file for file in self._orphans if os.path.dirname(file) in self._in_use]
        if not labelled:
            orphans = [file for file in self._orphans if "runs" not in self.tree.parts(file)]
        orphans += [file for file in self.tree.unreadable if suffix(file) == ".txt"]
        subject = self.tree.subject(folder)
        beside = [
            file for place, own in by_folder(orphans).items() if self.tree.subject(place) == subject for file in own
        ]
        stray = (beside[0], bare[0]) if min(len(beside), len(bare)) > labelled else _namesakes(orphans, bare)
        if stray:
            raise BrokenFileError(
                stray[0],
                f"{self.tree.unreadable.get(stray[0], 'has no picture')}, and {stray[1]} has no label file. "
                "If they belong together, make their paths agree; if it is background, give it an empty label file",
            )


def _has_labelme_shapes(picture: str) -> bool:
    file = os.path.splitext(picture)[0] + ".json"
    return os.path.isfile(file) and b'"points"' in read_bytes(file, 4096)


def _namesakes(files: list[str], pictures: list[str]) -> tuple[str, str] | None:
    """A file and a picture whose names agree but for punctuation, leading zeros, a prefix or a suffix."""
    whole: dict[tuple[str, ...], str] = {}
    ends: dict[tuple[str, ...], str] = {}
    for picture in pictures if files else ():
        whole[words(stem_key(picture))] = picture
        ends |= dict.fromkeys(_ends(words(stem_key(picture))), picture)
    for file in files:
        name = words(stem_key(file))
        if picture := ends.get(name) or next(filter(None, map(whole.get, _ends(name))), ""):
            return file, picture
    return None


def _ends(name: tuple[str, ...]) -> list[tuple[str, ...]]:
    """What may be left of a name that has lost a prefix or a suffix. A lone number is too common to tell anything."""
    parts = [part for count in range(1, len(name)) for part in (name[:count], name[count:])]
    return [name, *(part for part in parts if len(part) > 1 or not part[0].isdigit())]
