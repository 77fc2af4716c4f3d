"""Recognise a data set's format. A reader has ``find``, which gives the files that are its own, and ``read``."""

import os
from collections.abc import Callable
from typing import NamedTuple

from ssd_detector.data.formats import coco, darknet, voc, yolo
from ssd_detector.data.listing import BrokenFileError, Entry, Listing
from ssd_detector.data.names import name_key, suffix
from ssd_detector.data.options import DataOptions
from ssd_detector.data.tree import Tree
from ssd_detector.errors import UserError


class Format(NamedTuple):
    name: str
    find: Callable[[Tree], list[str]]
    read: Callable[[Tree, list[str], DataOptions], Listing]
    suffixes: tuple[str, ...]  # of the files that can be given in place of a folder


# The first that finds files in a folder is read.
FORMATS = (
    Format("yolo", yolo.find, yolo.read, (".yaml", ".yml")),
    Format("voc", voc.find, voc.read, ()),
    Format("coco", coco.find, coco.read, (".json",)),
    Format("yolo", darknet.find, darknet.read, (".data", ".names")),
)


def list_data(path: str, options: DataOptions) -> tuple[Tree, Listing, set[str]]:
    """List the data set at a folder or file. The set has the annotation files of every format that is there."""
    if os.path.isfile(path):
        chosen = next((own for own in FORMATS if suffix(path) in own.suffixes), None)
        if chosen is None:
            raise UserError(f"{path} is not a data set; name its folder, or a .json, .yaml or .data file")
        tree = Tree(os.path.dirname(path))
        return tree, chosen.read(tree, [path], options), {file for own in FORMATS for file in own.find(tree)}

    tree = Tree(path)
    found = [(own, files) for own in FORMATS if (files := own.find(tree))]
    if not found and tree.pictures and tree.files(".xml"):  # reading them will say what is wrong with each
        found = [(FORMATS[1], tree.files(".xml"))]
    if not found:
        raise UserError(f"{path} holds no PASCAL VOC XML, COCO JSON or YOLO labels")
    if found[0][0] is FORMATS[0] and found[-1][0] is not FORMATS[-1] and not tree.files(".txt"):
        found.append(found.pop(0))  # a data.yaml without label files may be left over from a conversion
    asked = [(own, files) for own, files in found if own.name == options.data_format]
    chosen, files = (asked or found)[0]
    listing = chosen.read(tree, files, options)
    for other, own in found:
        if other.name != chosen.name:
            message = f"not read, since the folder also has {chosen.name.upper()} labels"
            listing.left_out |= dict.fromkeys(own, message)
            if not asked:
                whole = not (chosen is FORMATS[0] and os.path.dirname(files[0]) == path)
                _refuse_rival(listing, other, own, tree, options, beyond_splits=whole)
                listing.warn(own[0], f"{message}; --data-format {other.name} reads it")
    return tree, listing, {file for _, own in found for file in own}


def _refuse_rival(
    listing: Listing, rival: Format, files: list[str], tree: Tree, options: DataOptions, *, beyond_splits: bool
) -> None:
    """Stop if another format has objects for a picture that ``listing`` would take for background or leave out."""
    ours = _entries(listing)
    labelled = {entry.image for entry in ours if entry.source != entry.image}
    pictures = (picture for own in tree.pictures.values() for picture in own)
    open_to_doubt = set(pictures if beyond_splits else (entry.image for entry in ours)) - labelled
    if not open_to_doubt:
        return
    # Each format may have its own copy of the pictures.
    known = set(map(_name_and_size, labelled))
    try:
        entries = [entry for entry in _entries(rival.read(tree, files, options)) if entry.image in open_to_doubt]
        entry = next((own for own in entries if _name_and_size(own.image) not in known and own.read().boxes), None)
    except BrokenFileError:
        return
    if entry is not None:
        raise BrokenFileError(
            entry.source,
            f"labels {entry.image}, which the {listing.format.upper()} labels in this folder do not; choose with "
            f"--data-format {listing.format} or --data-format {rival.name}, or name a subfolder",
        )


def _entries(listing: Listing) -> list[Entry]:
    return [entry for read in listing.splits.values() for entry in read()]


def _name_and_size(picture: str) -> tuple[str, int]:
    return name_key(picture), os.path.getsize(picture)
