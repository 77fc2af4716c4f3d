"""YOLO data sets, described by a ``data.yaml`` or laid out for Darknet."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import yaml

from ssd_detector.data.dataset import Problem
from ssd_detector.data.files import (
    IMAGE_FOLDERS,
    Folder,
    ImageFinder,
    file_stem,
    name_key,
    not_found,
    path_parts,
    stem_key,
)
from ssd_detector.data.listing import BrokenFileError, Entry, Listing, clean_name, read_lines, read_text
from ssd_detector.data.splits import canonical_name, split_named_in
from ssd_detector.data.yolo_labels import NAME_FILES, LabelFinder

_YAML_NULLS = ("", "~", "null", "None")


def find_yaml_files(folder: Folder) -> list[str]:
    """The descriptions of data sets, and not the settings that training runs leave about."""
    files = folder.files(".yaml", ".yml")
    return [file for file in files if file_stem(file).lower() in ("data", "dataset") or _describes_data(file)]


def list_yaml(path: str) -> Listing:
    settings = _read_yaml(path)
    base = os.path.dirname(path)
    names = _class_names(settings, path)
    listing = Listing("yolo", class_names=list((names or {}).values()))
    labels = LabelFinder(names, listing.problems, keypoints="kpt_shape" in settings)
    finder = cache(lambda: ImageFinder(Folder(base), listing.problems))

    def read_split(name: str, places: list[str]) -> list[Entry]:
        entries = []
        for place in places:
            found = _resolve(place, base, str(settings.get("path", "")))
            if found is None:
                # Exports often list a test folder that they do not include.
                problem = Problem(path, f"{name}: {place} was not found", "warning" if name == "test" else "error")
                listing.problems.append(problem)
            elif os.path.isdir(found):
                own = labels.entries(Folder(found).images)
                labels.report_unused(own)
                entries += _warn_if_unlabelled(own, found, listing.problems)
            else:
                entries += _read_list(found, finder, labels, listing.problems)
        return entries

    for key, value in settings.items():
        name = canonical_name(key)
        if name:
            places = [str(place) for place in (value if isinstance(value, list) else [value])]
            listing.splits[name] = cache(partial(read_split, name, places))
    if not listing.splits:
        listing.splits = _splits_by_folder(Folder(base), labels, listing.problems)
    return listing


def find_darknet_files(folder: Folder) -> list[str]:
    """The file that best describes Darknet data here: its settings, its class names, or failing those a label file."""
    settings = [file for file in folder.files(".data") if "names" in _read_darknet_settings(file)]
    texts = folder.files(".txt")
    names = folder.files(".names", ".labels") or [file for file in texts if name_key(file) in NAME_FILES]
    stems = set(map(stem_key, folder.images)) if texts else set()
    labelled = [file for file in texts if stem_key(file) in stems][:1]
    nearest_names = sorted(names, key=lambda file: file.count(os.sep))[:1]
    return settings or (nearest_names if labelled or len(texts) > 1 else []) or labelled


def list_darknet(folder: Folder, path: str) -> Listing:
    base = os.path.dirname(path)
    lists = {}
    names_file = path if not path.lower().endswith(".txt") or name_key(path) in NAME_FILES else None
    if path.lower().endswith(".data"):
        for key, place in _read_darknet_settings(path).items():
            found = _resolve(place, base) if key == "names" or canonical_name(key) else None
            if found is not None:
                lists[canonical_name(key) or key] = found
            elif key in ("names", "train", "valid"):
                raise BrokenFileError(Problem(path, f"{key}: {place} was not found", "error"))
        names_file = lists.pop("names", None)
    else:
        files = [file for file in folder.files(".txt") if os.path.dirname(file) in (base, folder.root)]
        lists = {
            name: file for file in files if file_stem(file).isalpha() and (name := canonical_name(file_stem(file)))
        }

    names = dict(enumerate(map(clean_name, read_lines(names_file)))) if names_file else None
    listing = Listing("yolo", class_names=list((names or {}).values()))
    labels = LabelFinder(names or None, listing.problems)
    finder = cache(lambda: ImageFinder(folder, listing.problems))
    for name, file in lists.items():
        listing.splits[name] = cache(partial(_read_list, file, finder, labels, listing.problems))
    if not lists:
        listing.splits = _splits_by_folder(finder().folder, labels, listing.problems)
    return listing


def _splits_by_folder(
    folder: Folder, labels: LabelFinder, problems: list[Problem]
) -> dict[str, Callable[[], list[Entry]]]:
    by_folder: dict[str, list[str]] = defaultdict(list)
    for image in folder.images:
        by_folder[os.path.dirname(image)].append(image)
    splits: dict[str, list[Entry]] = defaultdict(list)
    for place, images in by_folder.items():
        entries, parts = labels.entries(images), folder.parts(place)
        if any(entry.source != entry.image for entry in entries) or IMAGE_FOLDERS & {*map(str.lower, parts)}:
            splits[split_named_in(parts) or "train"] += _warn_if_unlabelled(entries, place, problems)
        else:  # previews or results, most likely, which are full of objects and would be taught as background
            problems.append(Problem(place, f"none of its {len(entries)} image(s) has a label file; left out"))
    labels.report_unused([entry for entries in splits.values() for entry in entries])
    return {name: entries.copy for name, entries in splits.items()}


def _warn_if_unlabelled(entries: list[Entry], place: str, problems: list[Problem]) -> list[Entry]:
    if entries and all(entry.source == entry.image for entry in entries):
        problems.append(
            Problem(place, f"none of its {len(entries)} image(s) has a label file; they count as background")
        )
    return entries


def _read_list(
    path: str, finder: Callable[[], ImageFinder], labels: LabelFinder, problems: list[Problem]
) -> list[Entry]:
    """A text file with an image on each line."""
    by_folder: dict[str, list[str]] = defaultdict(list)
    for line in read_lines(path):
        folder, _, name = line.replace("\\", "/").rpartition("/")
        by_folder[folder].append(name)
    entries = []
    for recorded, names in by_folder.items():
        folder = _resolve(recorded, os.path.dirname(path)) or ""
        images = [os.path.join(folder, name) for name in names]
        astray = [place for place, image in enumerate(images) if not (folder and os.path.isfile(image))]
        found = finder().find([f"{recorded}/{names[place]}" for place in astray], path) if astray else []
        if len(astray) < len(images):  # the folder is the right one, so a namesake elsewhere is another picture
            found = [[image for image in paths if os.path.dirname(image) == folder] for paths in found]
        for place, paths in zip(astray, found, strict=True):
            images[place] = paths[0] if len(paths) == 1 else ""
            if len(paths) != 1:
                problems.append(Problem(path, not_found(names[place], paths)))
        entries += labels.entries(filter(None, images), folder)
    return _warn_if_unlabelled(entries, path, problems)


def _resolve(place: str, base: str, root: str = "") -> str | None:
    """Find a path as it is written or, if it comes from another computer, by its longest end that lies in ``base``."""
    written = os.path.join(*(os.path.expanduser(part.strip().replace("\\", "/")) for part in (root, place)))
    parts = [part for part in path_parts(written) if part != ".."]
    # An end that has lost the split's name would lead to another split's images.
    split = split_named_in(parts[-2:])
    ends = [parts[start:] for start in range(len(parts)) if split is None or split_named_in(parts[start:])]
    beside = [os.path.join(base, *end) for end in ends]
    # Roboflow writes ../train/images for a folder that is beside the file.
    first = beside[:1] if written.startswith("..") else []
    above = [os.path.join(os.path.dirname(base), *end) for end in ends if len(end) > 1]
    candidates = (*first, os.path.join(base, written), *beside, *above)
    return next(filter(os.path.exists, map(os.path.normpath, candidates)), None)


def _read_yaml(path: str) -> dict[str, Any]:
    try:
        # Every value stays text, so that classes called "no", "on" or "007" keep their names.
        settings = yaml.load(read_text(path), yaml.BaseLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        message = f"is not valid YAML ({getattr(error, 'problem', None) or str(error).splitlines()[0]})"
        raise BrokenFileError(Problem(path, message, "error", mark and mark.line + 1)) from error
    if not isinstance(settings, dict):
        raise BrokenFileError(Problem(path, "does not describe a data set: expected train, val and names", "error"))
    return {key.lower(): value for key, value in settings.items() if value not in _YAML_NULLS}


def _describes_data(path: str) -> bool:
    try:
        return "names" in _read_yaml(path)
    except BrokenFileError:
        return False


def _class_names(settings: dict[str, Any], path: str) -> Mapping[int, str] | None:
    names = settings.get("names")
    if isinstance(names, str) and (file := _resolve(names, os.path.dirname(path))):
        names = read_lines(file)
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if not names:
        return None
    if not isinstance(names, dict) or not all(key.isdecimal() and isinstance(names[key], str) for key in names):
        raise BrokenFileError(Problem(path, "names must be a list, or a map from class index to name", "error"))
    return {int(key): clean_name(names[key]) or key for key in sorted(names, key=int)}


def _read_darknet_settings(path: str) -> dict[str, str]:
    with open(path, encoding="utf-8-sig", errors="replace") as file:  # .data is also a suffix of binary files
        rows = [line.partition("#")[0].partition("=") for line in file.read(1 << 16).splitlines()]
    return {key.strip(): value.strip() for key, _, value in rows if value.strip()}
