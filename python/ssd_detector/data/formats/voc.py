"""PASCAL VOC: an XML file for each picture, and optional lists of splits."""

import os
import re
from collections import defaultdict
from functools import partial
from typing import Any

from lxml import etree

from ssd_detector.data.formats.voc_lists import lists_by_year, read_lists
from ssd_detector.data.images import has_drawn_comment
from ssd_detector.data.listing import (
    Annotation,
    Box,
    BrokenFileError,
    Entry,
    Listing,
    is_set,
    read_bytes,
)
from ssd_detector.data.names import (
    by_folder,
    clean_name,
    file_stem,
    is_picture,
    name_key,
    path_parts,
    stem_key,
    suffix,
)
from ssd_detector.data.options import DataOptions
from ssd_detector.data.pairing import pair_files
from ssd_detector.data.tree import Tree, is_under

_PARSER = etree.XMLParser(remove_comments=True, remove_blank_text=True, collect_ids=False)
_DECIMAL_COMMA = re.compile(r",(?!\d{3}\b)")


def find(tree: Tree) -> list[str]:
    files = tree.files(".xml")
    return files if any(map(_is_voc, files)) else []


def read(tree: Tree, files: list[str], options: DataOptions) -> Listing:
    listing = Listing("voc")
    if not tree.pictures:
        tree.include(os.path.join(os.path.dirname(tree.root), "ImageSets"))
    tree.look_beside(".xml")
    entries = _pair(tree, files, listing)
    years = lists_by_year(tree, entries)
    listing.states_train = bool(years)
    listing.split_by_folder(tree, [own for own in entries if not any(is_under(own.source, year) for year in years)])
    splits = defaultdict(list, {name: own() for name, own in listing.splits.items()})
    for year, lists in years.items():
        for name, chosen in read_lists(
            tree, lists, [own for own in entries if is_under(own.source, year)], listing
        ).items():
            splits[name] += chosen
            if len(years) > 1:
                splits[f"{os.path.basename(year).removeprefix('VOC')}_{name}"] = chosen
    listing.splits = {name: own.copy for name, own in splits.items()}

    # A picture without XML may be full of objects that nobody has labelled yet, so it is no background picture.
    known = {*map(stem_key, files), *(stem_key(entry.image) for entry in entries)}
    for folder in by_folder(entry.image for entry in entries):
        for picture in tree.pictures[folder]:
            if stem_key(picture) not in known and name_key(picture) not in known and not has_drawn_comment(picture):
                listing.warn(picture, "has no XML file (one without objects makes a background picture); left out")
    return listing


def read_annotation(path: str) -> Annotation:
    root = _parse(path)
    if root.tag != "annotation":
        raise _broken(path, f"is not a VOC annotation: it starts with <{root.tag}>")
    boxes = [box for element in root.iter("object") for box in _read_object(element, path)]
    if not boxes and any(str(element.tag).lower() in ("object", "bndbox", "xmin") for element in root.iter()):
        raise _broken(path, "has boxes outside any <object>")
    try:
        size = float(root.findtext("size/width", "")), float(root.findtext("size/height", ""))
    except ValueError:
        return Annotation(boxes, "one_based_pixels")
    return Annotation(boxes, "one_based_pixels", size)


def _read_object(element: Any, path: str) -> list[Box]:
    name, difficult, degrees, outlines = "", False, "", []
    for child in element:  # direct children only, so never the box of a <part>
        tag = child.tag
        if tag == "bndbox":
            outlines.append({corner.tag: corner.text for corner in child})
        elif tag == "name":
            name = clean_name(child.text or "")
        elif tag == "difficult":
            difficult = child.text != "0" and is_set(child.text)
        elif tag == "attributes":  # CVAT
            degrees = child.findtext("attribute[name='rotation']/value", "")
    if not name or not outlines:
        raise _broken(path, f"an object has no <{'bndbox' if name else 'name'}>")
    boxes = []
    for outline in outlines:
        texts: list[Any] = [outline.get("xmin"), outline.get("ymin"), outline.get("xmax"), outline.get("ymax")]
        try:
            x1, y1, x2, y2 = (float(_DECIMAL_COMMA.sub(".", text) if "," in text else text) for text in texts)
            box = Box(name, x1, y1, x2, y2, difficult)
            boxes.append(box.rotated(float(degrees)) if degrees and float(degrees) else box)
        except (TypeError, ValueError):
            raise _broken(path, f"the corners of a {name} box are not four numbers: {texts}") from None
    return boxes


def _parse(path: str) -> Any:
    try:
        return etree.fromstring(read_bytes(path).removeprefix(b"\xef\xbb\xbf").lstrip(), _PARSER)
    except etree.XMLSyntaxError as error:
        raise _broken(path, f"cannot be read as XML ({error.msg})") from error


def _broken(path: str, message: str) -> BrokenFileError:
    return BrokenFileError(path, f"{message}; left out", severity="warning")


def _is_voc(path: str) -> bool:
    try:
        return bool(_parse(path).tag == "annotation")
    except BrokenFileError:
        return False


def _recorded(path: str, tag: str) -> str:
    return (path_parts(_parse(path).findtext(tag, "")) or [""])[-1] if _is_voc(path) else ""


def _pair(tree: Tree, files: list[str], listing: Listing) -> list[Entry]:
    """Go by the XML file's own name, since <filename> goes stale when files are renamed."""
    suffixes = {suffix(picture) for own in tree.pictures.values() for picture in own}
    names = {file: file_stem(file) for file in files}
    for file, stem in names.items() if len(suffixes) > 1 else ():  # the recorded suffix tells a photograph from a mask
        key = name_key(stem)
        if any(suffix(own) != ".jpg" for folder in tree.folders_with.get(key, ()) for own in tree.named[folder][key]):
            recorded = _recorded(file, "filename")
            names[file] = stem + suffix(recorded) if is_picture(recorded) and not is_picture(stem) else stem
    found = pair_files(tree, names)
    for retry in (file_stem, partial(_recorded, tag="filename")):
        taken = {picture for own in found.values() for picture in own}
        lacking = {file: name for file in files if not found[file] and (name := retry(file)) != names[file]}
        free = pair_files(tree, lacking).items()
        found |= {file: own for file, own in free if taken.isdisjoint(own) and not any(map(tree.may_be_mask, own))}

    entries = []
    for file, pictures in found.items():
        if len(pictures) > 1:
            folder = _recorded(file, "folder")
            pictures = [own for own in pictures if own.split(os.sep)[-2] == folder] or pictures
        if picture := listing.only(file, names[file], pictures):
            entries.append(Entry(picture, file, partial(read_annotation, file)))
    return entries
