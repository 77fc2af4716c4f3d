"""YOLO data as Darknet lays it out, and the splits of any YOLO data."""

import os
import re
from collections.abc import Mapping
from functools import cache, partial

from ssd_detector.data.formats.stated_paths import follow, include_with_labels
from ssd_detector.data.formats.yolo_labels import Labels, find_label_files
from ssd_detector.data.formats.yolo_names import find_name_lists, read_names
from ssd_detector.data.formats.yolo_rows import has_rows
from ssd_detector.data.images import has_drawn_comment
from ssd_detector.data.listing import UNLISTED, BrokenFileError, Entry, Listing, read_bytes, read_lines
from ssd_detector.data.names import by_folder, file_stem, is_picture, suffix
from ssd_detector.data.options import DataOptions
from ssd_detector.data.splits import canonical_name, split_named_in
from ssd_detector.data.tree import Tree, is_under
from ssd_detector.errors import UserError


def find(tree: Tree) -> list[str]:
    settings = [file for file in tree.files(".data") if "names" in _read_settings(file)]
    labels = find_label_files(tree)
    return settings + (labels + find_name_lists(tree) if labels else [])


def read(tree: Tree, files: list[str], options: DataOptions) -> Listing:
    listing = Listing("yolo")
    settings = [file for file in files if suffix(file) == ".data"]
    path = only_nearest(settings) if settings else files[0]
    names_file = path if len(files) == 1 and suffix(path) == ".names" else None
    if settings:
        stated = _read_settings(path)
        places = [(name, place) for key, place in stated.items() if (name := canonical_name(key))]
        if "names" in stated and not (names_file := follow([stated["names"]], _bases(tree, path), leading=1)[0]):
            raise BrokenFileError(path, f"names: {stated['names']} was not found")
        listing.described_by.add(path)
    else:
        lists = [file for file in tree.files(".txt") if canonical_name(file_stem(file)) and _lists_pictures(file)]
        places = [(canonical_name(file_stem(file)) or "", file) for file in lists]
        path = os.path.join(tree.root, "")
    if names_file:
        listing.described_by.add(names_file)
    names = read_names(names_file, tree.files(".txt")) if names_file else None
    return read_splits(tree, listing, path, places, names, options.long_rows)


def only_nearest(files: list[str]) -> str:
    depth = min(file.count(os.sep) for file in files)
    nearest = [file for file in files if file.count(os.sep) == depth]
    if len(nearest) > 1:
        raise UserError(f"found several data sets; name one of {', '.join(nearest[:5])}")
    return nearest[0]


def read_splits(
    tree: Tree,
    listing: Listing,
    path: str,
    places: list[tuple[str, str]],
    names: Mapping[int, str] | None,
    long_rows: str | None,
) -> Listing:
    """Fill a listing from the split and the folder, list or picture in each of ``places``, which ``path`` states."""
    places = sorted(places, key=lambda place: place[0] == "test")
    leading = sum(name != "test" for name, _ in places) or len(places)
    found = follow([place for _, place in places], _bases(tree, path), leading=leading)
    for place in filter(None, found):
        for folder in _picture_folders(place):
            include_with_labels(tree, folder)
    if not places or any(map(os.path.isfile, filter(None, found))):
        tree.look_beside(".txt")
    labels = Labels(tree, listing, names, long_rows)

    def read_split(name: str) -> list[Entry]:
        entries, pictures = [], []
        for (own, stated), place in zip(places, found, strict=True):
            if own != name:
                continue
            if place is None and name != "test":
                raise BrokenFileError(path, f"{name}: {stated} was not found")
            if place is None:  # exports often list a test folder that they do not include
                listing.warn(path, f"{name}: {stated} was not found")
            elif os.path.isdir(place):
                pictures += [
                    file for folder, files in tree.pictures.items() if is_under(folder, place) for file in files
                ]
            elif is_picture(place):
                pictures += [place] if place not in tree.drawings else []
            else:
                listing.described_by.add(place)
                entries += labels.listed(place)
        entries += labels.entries(pictures)
        if entries and all(entry.source == entry.image for entry in entries):
            if name != "test":
                raise BrokenFileError(path, f"no picture of {name}, such as {entries[0].image}, has a label file")
            listing.warn(path, "no picture of test has a label file; left out", (entry.image for entry in entries))
            return []
        return entries

    listing.splits = {name: cache(partial(read_split, name)) for name, _ in places}
    if not places:
        listing.split_by_folder(tree, labels.entries(_labelled_folders(labels)))
        return listing
    listing.states_train = True
    listing.left_out |= {file: UNLISTED for pair in labels.files.items() for file in pair}
    home = os.path.dirname(path)
    outside = [file for file in labels.files.values() if is_under(file, tree.root) and not is_under(file, home)]
    if outside and all(os.path.isdir(place) and is_under(place, home) for place in filter(None, found)):
        raise BrokenFileError(
            path, f"describes its own folder, but {outside[0]} labels a picture too; name one data set"
        )
    return listing


def _bases(tree: Tree, path: str) -> list[str]:
    """A description in a folder without pictures, such as cfg, was written to be used from the folder above."""
    folder = os.path.dirname(path)
    return [folder] if any(is_under(own, folder) for own in tree.pictures) else [folder, os.path.dirname(folder)]


def _picture_folders(place: str) -> set[str]:
    if os.path.isdir(place) or is_picture(place):
        return {place if os.path.isdir(place) else os.path.dirname(place)}
    stated = {os.path.dirname(line.replace("\\", "/")): line for line in read_lines(place) if line}
    paths = (
        os.path.normpath(os.path.join(os.path.dirname(place), line.replace("\\", "/"))) for line in stated.values()
    )
    return {os.path.dirname(path) for path in paths if os.path.isfile(path)}


def _labelled_folders(labels: Labels) -> list[str]:
    """The pictures of folders with labels. A folder without any may hold previews, which are full of objects."""
    tree, labelled = labels.tree, by_folder(labels.files)
    splits = {split_named_in(*tree.parts(folder)) for folder in labelled}
    kept = []
    for folder, pictures in tree.pictures.items():
        parts = tree.parts(folder)
        is_within_images = len(parts) > 1 and parts[0].lower() == "images" and split_named_in(*parts) in splits
        if folder in labelled or (is_within_images and not re.search("unlabel|todo", parts[-1], re.IGNORECASE)):
            kept += pictures
        elif folder not in tree.neighbours and not all(map(has_drawn_comment, pictures)):
            labels.listing.warn(folder, "has pictures but no label file; left out", pictures)
    return kept


def _lists_pictures(file: str) -> bool:
    return not has_rows(file) and is_picture(read_bytes(file, 4096).strip().decode(errors="replace").partition("\n")[0])


def _read_settings(path: str) -> dict[str, str]:
    text = read_bytes(path, 1 << 16).decode("utf-8-sig", errors="replace")  # .data is also a suffix of binary files
    rows = [line.partition("#")[0].partition("=") for line in text.splitlines()]
    return {key.strip(): value.strip() for key, _, value in rows if value.strip()}
