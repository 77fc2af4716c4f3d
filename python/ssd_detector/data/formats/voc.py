"""PASCAL VOC: an XML file for each picture, and optional lists of splits."""

import os
import re
from collections import defaultdict
from functools import partial
from typing import Any

from lxml import etree

from ssd_detector.data.listing import (
    Annotation,
    Box,
    BrokenFileError,
    Entry,
    Listing,
    is_set,
    read_bytes,
    read_lines,
    split_by_file,
)
from ssd_detector.data.names import clean_name, file_stem, is_picture, name_key, path_parts, stem_key, suffix, words
from ssd_detector.data.options import DataOptions
from ssd_detector.data.pairing import Group, pair
from ssd_detector.data.splits import canonical_name, split_named_in
from ssd_detector.data.tree import Tree, is_under

_PARSER = etree.XMLParser(remove_comments=True, remove_blank_text=True, collect_ids=False)
_DECIMAL_COMMA = re.compile(r",(?!\d{3}\b)")


def find(tree: Tree) -> list[str]:
    files = tree.files(".xml")
    return files if any(map(_is_voc, files)) else []


def read(tree: Tree, files: list[str], options: DataOptions) -> Listing:
    years = _lists_by_year(tree, files)
    listing = Listing("voc", states_train=bool(years))
    tree.look_beside(".xml")
    entries = _pair(tree, files, listing)
    listing.split_by_folder(tree, [own for own in entries if not any(is_under(own.source, year) for year in years)])
    splits = defaultdict(list, {name: own() for name, own in listing.splits.items()})
    for year, lists in years.items():
        for name, chosen in _listed(
            tree, lists, [own for own in entries if is_under(own.source, year)], listing
        ).items():
            splits[name] += chosen
            if len(years) > 1:
                splits[f"{os.path.basename(year).removeprefix('VOC')}_{name}"] = chosen
    listing.splits = {name: own.copy for name, own in splits.items()}

    # A picture without XML may be full of objects that nobody has labelled yet, so it is no background picture.
    known = {*map(stem_key, files), *(stem_key(entry.image) for entry in entries)}
    for folder in {entry.image.rpartition(os.sep)[0]: None for entry in entries}:
        for picture in tree.pictures[folder]:
            if stem_key(picture) not in known and name_key(picture) not in known:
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
    found = _pair_names(tree, names)
    for retry in (file_stem, partial(_recorded, tag="filename")):
        taken = {picture for own in found.values() for picture in own}
        lacking = {file: name for file in files if not found[file] and (name := retry(file)) != names[file]}
        free = _pair_names(tree, lacking).items()
        found |= {file: own for file, own in free if taken.isdisjoint(own) and not any(map(tree.is_mask, own))}

    entries = []
    for file, pictures in found.items():
        if len(pictures) > 1:
            folder = _recorded(file, "folder")
            pictures = [own for own in pictures if own.split(os.sep)[-2] == folder] or pictures
        if picture := listing.only(file, names[file], pictures):
            entries.append(Entry(picture, file, partial(read_annotation, file)))
    return entries


def _pair_names(tree: Tree, names: dict[str, str]) -> dict[str, list[str]]:
    by_folder: dict[str, list[str]] = defaultdict(list)
    for file in names:
        by_folder[file.rpartition(os.sep)[0]].append(file)
    matches = pair(tree, [Group(folder, [names[file] for file in own]) for folder, own in by_folder.items()])
    return {
        file: found.get(names[file], []) for own, found in zip(by_folder.values(), matches, strict=True) for file in own
    }


def _lists_by_year(tree: Tree, files: list[str]) -> dict[str, list[str]]:
    """The lists of splits, by the folder that they divide: ImageSets/Main, ImageSets, or else files like train.txt."""
    if not tree.pictures:
        tree.include(os.path.join(os.path.dirname(tree.root), "ImageSets"))
    main, loose, named = (defaultdict[str, list[str]](list) for _ in range(3))
    folders = {os.path.dirname(file) for file in files}
    for file in tree.files(".txt"):
        parts = file.split(os.sep)
        if [part.lower() for part in parts[-3:-1]] == ["imagesets", "main"]:
            main[os.sep.join(parts[:-3])].append(file)
        elif parts[-2].lower() == "imagesets":
            loose[os.sep.join(parts[:-2])].append(file)
        elif canonical_name("".join(word for word in words(file_stem(file)) if word != "list")):
            year = os.path.dirname(file)
            if stem_key(file) not in tree.named.get(year, ()) and "imagesets" not in map(str.lower, parts):
                named[year if any(is_under(own, year) for own in folders) else os.path.dirname(year)].append(file)
    return {year: lists for year, lists in (loose | main or named).items() if any(is_under(f, year) for f in folders)}


def _listed(tree: Tree, lists: list[str], entries: list[Entry], listing: Listing) -> dict[str, list[Entry]]:
    by_stem: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        for stem in {stem_key(entry.source), stem_key(entry.image)}:
            by_stem[stem].append(entry)

    def named_by(line: str, file: str) -> list[Entry]:
        for path in line, line.rsplit(maxsplit=1)[0], line.split()[0]:  # a flag or a second path may follow
            found = by_stem.get(stem_key(path) if is_picture(path) or suffix(path) == ".xml" else name_key(path), [])
            if found:
                break
        folders = [part for part in path_parts(path)[:-1] if part != ".."]
        if len(found) > 1 or (found and folders):
            found = _in_folders(found, folders)
        if len({entry.image for entry in found}) > 1:
            raise BrokenFileError(file, f"{line} could be {found[0].image} or {found[1].image}; add its folder")
        return found

    # Lists such as cat_train.txt flag every picture of a split. They count only where the split has no list itself.
    listing.described_by.update(lists)
    flagged = [file for file in lists if "_" in file_stem(file) and _has_flags(file)]
    by_name = split_by_file(tree, [file for file in lists if file not in flagged])
    plain = {*by_name, *(["train"] if "trainval" in by_name else [])}
    for file in flagged:
        if (name := split_named_in(file_stem(file).rpartition("_")[2])) and name not in plain:
            by_name.setdefault(name, []).append(file)
    splits: dict[str, list[Entry]] = defaultdict(list)
    for name, files in by_name.items():
        for file in files:
            found = {line: named_by(line, file) for line in read_lines(file) if line}
            if found and not any(found.values()):
                listing.warn(file, f"none of its {len(found)} pictures has an XML file; left out")
                continue
            for line, own in found.items():
                if own:
                    splits[name] += own
                else:
                    listing.warn(file, f"{line} has no XML file and picture; left out")
    listed = {entry.source for own in splits.values() for entry in own}
    if unlisted := [entry for entry in entries if entry.source not in listed]:
        message = f"its lists omit {len(unlisted)} XML file(s), such as {unlisted[0].source}; left out"
        listing.warn(os.path.dirname(lists[0]), message)
        listing.left_out |= {file: "is in no list of a split" for entry in unlisted for file in entry[:2]}
    return splits


def _in_folders(entries: list[Entry], folders: list[str]) -> list[Entry]:
    """The entries in the longest end of a listed path. A bare name means the one that is in no subfolder."""
    for start in range(len(folders)):
        end = os.sep + os.path.join(*folders[start:])
        if found := [own for own in entries if any(os.path.dirname(file).endswith(end) for file in own[:2])]:
            return found
    if folders and os.path.isdir(os.path.normpath(os.path.join(entries[0].source, "..", "..", folders[-1]))):
        return []  # the listed folder is there, and lacks this file
    depth = min(entry.source.count(os.sep) for entry in entries)
    return [entry for entry in entries if entry.source.count(os.sep) == depth]


def _has_flags(file: str) -> bool:
    return all(line.split()[1:][-1:] in (["-1"], ["0"], ["1"]) for line in read_lines(file)[:100] if line)
