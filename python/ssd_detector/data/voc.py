"""PASCAL VOC: an XML file for each image, and optional lists of splits under ImageSets."""

import os
from collections import defaultdict
from functools import partial
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from ssd_detector.data.dataset import Problem
from ssd_detector.data.files import Folder, ImageFinder, file_stem, is_image, name_key, not_found, stem_key
from ssd_detector.data.listing import Annotation, Box, BrokenFileError, Entry, Listing, clean_name, read_lines
from ssd_detector.data.splits import canonical_name, split_named_in


def is_voc_file(path: str) -> bool:
    try:
        return _parse(path).tag == "annotation"
    except BrokenFileError:
        return False


def list_voc(folder: Folder, files: list[str]) -> Listing:
    listing = Listing("voc")
    finder = ImageFinder(folder, listing.problems)
    entries = _pair_with_images(files, finder, listing.problems)
    splits: dict[str, list[Entry]] = defaultdict(list)

    # A VOCdevkit has a folder for each year, with lists of its own.
    lists = _split_lists(finder.folder)
    by_year: dict[str | None, list[str]] = defaultdict(list)
    for file in files:
        by_year[next((year for year in lists if file.startswith(year + os.sep)), None)].append(file)
    mentioned: set[str] = set()
    for year, own_files in by_year.items():
        if year is None:
            for file in filter(entries.__contains__, own_files):
                split = split_named_in(folder.parts(file)[:-1])
                splits[split or "train"].append(entries[file])
            continue
        for name, listed in _listed_files(lists[year], own_files, mentioned, listing.problems).items():
            chosen = [entries[file] for file in listed if file in entries]
            splits[name] += chosen
            if len(by_year) > 1:
                splits[f"{os.path.basename(year).removeprefix('VOC')}_{name}"] = chosen

    mentioned.update(map(stem_key, files), (stem_key(entry.image) for entry in entries.values()))
    _report_unlabelled(finder.folder.images, entries, mentioned, listing.problems)
    listing.splits = {name: chosen.copy for name, chosen in splits.items()}
    return listing


def read_annotation(path: str) -> Annotation:
    root = _parse(path)
    if root.tag != "annotation":
        raise BrokenFileError(Problem(path, f"is not a VOC annotation: it starts with <{root.tag}>; left out"))
    boxes = [_read_object(element, path) for element in root.iter("object")]
    try:
        size = float(root.findtext("size/width", "")), float(root.findtext("size/height", ""))
    except ValueError:
        return Annotation(boxes, "one_based_pixels")
    return Annotation(boxes, "one_based_pixels", size)


def _read_object(element: Element, path: str) -> Box:
    name = clean_name(element.findtext("name", ""))
    corners = element.find("bndbox")  # a direct child, so never that of a <part>
    if not name or corners is None:
        raise BrokenFileError(Problem(path, f"an object has no <{'bndbox' if name else 'name'}>; image left out"))
    text = corners.findtext
    values = text("xmin", ""), text("ymin", ""), text("xmax", ""), text("ymax", "")
    try:
        x1, y1, x2, y2 = map(float, values)
    except ValueError:
        message = f"the corners of a {name} box are not four numbers: {values}; image left out"
        raise BrokenFileError(Problem(path, message)) from None
    return Box(name, x1, y1, x2, y2, element.findtext("difficult", "").strip().lower() in ("1", "1.0", "true", "yes"))


def _parse(path: str) -> Element:
    try:
        with open(path, "rb") as file:
            return ElementTree.fromstring(file.read().lstrip())
    except (OSError, ElementTree.ParseError, ValueError, LookupError) as error:  # the last two: its encoding
        raise BrokenFileError(Problem(path, f"cannot be read as XML ({error}); image left out")) from error


def _pair_with_images(files: list[str], finder: ImageFinder, problems: list[Problem]) -> dict[str, Entry]:
    """Go by the XML file's own name, since <filename> goes stale when files are renamed."""
    by_folder: dict[str, list[str]] = defaultdict(list)
    for file in files:
        by_folder[os.path.dirname(file)].append(file)
    claims: dict[str, list[tuple[tuple[int, ...], str]]] = defaultdict(list)
    for folder, own_files in by_folder.items():
        near = os.path.join(folder, "_.xml")
        for file, images in zip(own_files, finder.find(list(map(file_stem, own_files)), near), strict=True):
            by_own_name = bool(images)
            if len(images) != 1:
                try:
                    recorded = _parse(file).findtext("filename", "")
                except BrokenFileError as error:
                    problems.append(error.problem)
                    continue
                narrowed = [image for image in images if name_key(image) == name_key(recorded)]
                images = (narrowed or images) if images else finder.find([recorded], near)[0]
            if len(images) == 1:
                claims[images[0]].append(((by_own_name, *finder.affinity(os.path.dirname(images[0]), near)), file))
            else:
                problems.append(Problem(file, not_found(file_stem(file), images)))

    entries = {}
    for image, claimants in claims.items():
        winner = max(claimants, key=lambda claim: claim[0])[1]
        entries[winner] = Entry(image, winner, partial(read_annotation, winner))
        losers = (file for _, file in claimants if file != winner)
        problems += [
            Problem(file, f"has no image of its own ({image} goes with {winner}); left out") for file in losers
        ]
    return entries


def _split_lists(folder: Folder) -> dict[str, list[str]]:
    """The files in ImageSets/Main, or else in ImageSets, by the folder that holds them. Deeper folders come first."""
    main: dict[str, list[str]] = defaultdict(list)
    loose: dict[str, list[str]] = defaultdict(list)
    for file in folder.files(".txt"):
        parts = file.split(os.sep)
        if [part.lower() for part in parts[-3:-1]] == ["imagesets", "main"]:
            main[os.sep.join(parts[:-3])].append(file)
        elif parts[-2].lower() == "imagesets":
            loose[os.sep.join(parts[:-2])].append(file)
    years = {year: [file for file in files if not _is_class_list(file)] for year, files in (loose | main).items()}
    return {year: years[year] for year in sorted(years, reverse=True) if years[year]}


def _is_class_list(file: str) -> bool:
    """Lists such as cat_train.txt give every image a flag, and are no splits."""
    if canonical_name(file_stem(file)):
        return False
    return all(" " in line and line.split()[-1] in ("-1", "0", "1") for line in read_lines(file)[:100])


def _listed_files(
    lists: list[str], files: list[str], mentioned: set[str], problems: list[Problem]
) -> dict[str, list[str]]:
    by_stem: dict[str, list[str]] = defaultdict(list)
    for file in files:
        by_stem[stem_key(file)].append(file)
    splits = {}
    for list_file in lists:
        stems = {
            line: stem_key(line) if is_image(line) or line.endswith(".xml") else name_key(line)
            for line in read_lines(list_file)
        }
        mentioned.update(stems.values())
        missing = [line for line, stem in stems.items() if stem not in by_stem]
        if missing and len(missing) == len(stems):
            problems.append(Problem(list_file, f"none of its {len(missing)} images has an XML file; split left out"))
            continue
        problems += [Problem(list_file, f"{line} has no XML file; left out") for line in missing]
        name = file_stem(list_file)
        name = name if name[-1].isdigit() else canonical_name(name) or name
        splits[name] = [file for stem in dict.fromkeys(stems.values()) for file in by_stem.get(stem, ())]
    unlisted = sorted(set(files).difference(*splits.values()))
    if unlisted:
        message = f"its lists omit {len(unlisted)} XML file(s), such as {unlisted[0]}; left out"
        problems.append(Problem(os.path.dirname(lists[0]), message))
    return splits


def _report_unlabelled(
    images: list[str], entries: dict[str, Entry], mentioned: set[str], problems: list[Problem]
) -> None:
    """An image without XML may be full of objects that nobody has labelled yet, so it is no background image."""
    folders = {os.path.dirname(entry.image) for entry in entries.values()}
    message = "has no XML file; left out (an XML file without objects makes a background image)"
    for image in images:
        if stem_key(image) not in mentioned and os.path.dirname(image) in folders:
            problems.append(Problem(image, message))
