"""COCO: a JSON file for each split."""

import json
import os
from collections import defaultdict
from functools import cache, partial
from math import isfinite, nan
from typing import Any

from ssd_detector.data.dataset import Problem
from ssd_detector.data.files import Folder, ImageFinder, file_stem, not_found
from ssd_detector.data.listing import Annotation, Box, BrokenFileError, Entry, Listing, clean_name, read_text
from ssd_detector.data.splits import canonical_name, split_named_in

_OTHER_TASKS = ("captions_", "person_keypoints_", "image_info_", "panoptic_", "stuff_")
_SNIFFED_BYTES = 1 << 16


def find_coco_files(folder: Folder) -> list[str]:
    """The JSON files that look like box annotations, judged by their start so that a truncated one still counts."""
    files = list(filter(_looks_like_coco, folder.files(".json")))
    return [file for file in files if not os.path.basename(file).startswith(_OTHER_TASKS)] or files


def list_coco(folder: Folder, files: list[str]) -> Listing:
    listing = Listing("coco")
    finder = ImageFinder(folder, listing.problems)

    def read_files(own_files: list[str]) -> list[Entry]:
        return [entry for file in own_files for entry in _read_file(file, finder, listing)]

    listing.splits = {name: cache(partial(read_files, own)) for name, own in _name_splits(folder, files).items()}
    return listing


def _looks_like_coco(path: str) -> bool:
    with open(path, "rb") as file:
        start = file.read(_SNIFFED_BYTES)
    if not start:  # a failed export, which must not pass for a split that was never there
        return split_named_in(path.split(os.sep)[-2:]) is not None
    is_results = start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"[")
    return not is_results and any(key in start for key in (b'"file_name"', b'"category_id"', b'"categories"'))


def _name_splits(folder: Folder, files: list[str]) -> dict[str, list[str]]:
    groups: dict[str | None, list[str]] = defaultdict(list)
    for file in files:
        groups[split_named_in(folder.parts(file)) or canonical_name(os.path.basename(folder.root))].append(file)
    splits: dict[str, list[str]] = defaultdict(list)
    for name, group in groups.items():
        # Two files in one folder (train2014 and train2017, say) are alternatives, for the user to choose between.
        rivals = len({os.path.dirname(file) for file in group}) < len(group)
        for file in group:
            own_name = file_stem(file).removeprefix("instances_")
            splits[own_name if rivals or (name is None and len(groups) > 1) else name or "train"].append(file)
    return splits


def _read_file(path: str, finder: ImageFinder, listing: Listing) -> list[Entry]:
    try:
        document = json.loads(read_text(path), object_hook=_without_outline)
    except json.JSONDecodeError as error:
        message = f"is not valid JSON, or is truncated ({error.msg}, column {error.colno})"
        raise BrokenFileError(Problem(path, message, "error", error.lineno)) from error
    try:
        return _read_document(document, path, finder, listing)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"a record has no {error}" if isinstance(error, KeyError) else error
        raise BrokenFileError(Problem(path, f"is not valid COCO: {cause}", "error")) from error


def _without_outline(record: dict[str, Any]) -> dict[str, Any]:
    """Outlines are most of a real file. Dropping each as it is parsed keeps them from ever being in memory together."""
    if "segmentation" in record and record.get("bbox"):
        del record["segmentation"]
    return record


def _read_document(document: Any, path: str, finder: ImageFinder, listing: Listing) -> list[Entry]:
    for part in ("images", "categories", "annotations"):
        if not isinstance(document, dict) or not isinstance(document.get(part), list):
            raise ValueError(f"it has no list of {part}")
    categories, images = _by_id(document["categories"], "category"), _by_id(document["images"], "image")
    names = {key: _category_name(category) for key, category in categories.items()}

    boxes: dict[int | str, list[Box]] = {key: [] for key in images}
    used = set()
    for record in document["annotations"]:
        image, category = _id_key(record["image_id"]), _id_key(record["category_id"])
        if category not in names:
            raise ValueError(f"annotation {record.get('id')} has category_id {category!r}, which is not a category")
        if image not in boxes:
            message = f"annotation {record.get('id')} has image_id {image!r}, which is not an image; left out"
            listing.problems.append(Problem(path, message))
            continue
        used.add(category)
        boxes[image].append(_read_box(record, names[category]))

    _declare_classes(categories, names, listing)
    # Where two categories share a name, results go to the one in use.
    category_ids = {names[key]: categories[key]["id"] for key in sorted(categories, key=used.__contains__)}
    # LVIS and some exports of COCO give only an address.
    file_names = [
        str(image.get("file_name") or image.get("coco_url") or image["file_name"]) for image in images.values()
    ]
    found = finder.find(file_names, path)
    if images and not any(found):
        listing.problems.append(Problem(path, f"none of its images, such as {file_names[0]}, was found; left out"))
        return []
    entries = []
    for (key, image), name, paths in zip(images.items(), file_names, found, strict=True):
        if len(paths) == 1:
            read = partial(Annotation, boxes[key], "pixels", _recorded_size(image))
            entries.append(Entry(paths[0], path, read, image["id"], category_ids))
        else:
            listing.problems.append(Problem(path, not_found(name, paths)))
    return entries


def _category_name(category: dict[str, Any]) -> str:
    name = "" if category.get("name") is None else clean_name(str(category["name"]))
    if not name:
        raise ValueError(f"category {category['id']!r} has no name")
    return name


def _read_box(record: dict[str, Any], name: str) -> Box:
    try:
        x, y, width, height = map(float, record.get("bbox") or _polygon_bounds(record))
    except (TypeError, ValueError):
        raise ValueError(f"annotation {record.get('id')} has bbox {record.get('bbox')!r}, not four numbers") from None
    area = float(record.get("area") or nan)
    difficult = _is_set(record.get("ignore")) or _is_set(record.get("difficult"))
    return Box(name, x, y, x + width, y + height, difficult, _is_set(record.get("iscrowd")), area)


def _polygon_bounds(record: dict[str, Any]) -> tuple[float, ...]:
    """The bbox of a record that has none. Without a polygon either it is NaN, and is named and left out later."""
    polygons = record.get("segmentation")
    if not isinstance(polygons, list) or not any(polygons):
        return (nan,) * 4
    xs, ys = ([value for polygon in polygons for value in polygon[axis::2]] for axis in (0, 1))
    return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)


def _declare_classes(categories: dict[int | str, Any], names: dict[int | str, str], listing: Listing) -> None:
    for key, category in categories.items():
        name, parent = names[key], clean_name(str(category.get("supercategory") or ""))
        if parent and parent.lower() != "none":
            listing.supercategories[name] = parent
            if parent != name:
                listing.parent_classes.add(parent)
    listing.class_names += names.values()


def _by_id(records: list[Any], kind: str) -> dict[int | str, Any]:
    """In the order of their ids, which is how pycocotools breaks ties between equal scores."""
    by_id: dict[int | str, Any] = {}
    for record in records:
        if by_id.setdefault(_id_key(record["id"]), record) != record:
            raise ValueError(f"{kind} id {record['id']!r} is used twice")
    return dict(sorted(by_id.items(), key=lambda item: (isinstance(item[0], str), item[0])))


def _id_key(value: Any) -> int | str:
    """Let 7, 7.0 and "7" name the same record."""
    if isinstance(value, int):
        return value
    text = str(value).strip()
    return int(value) if text.isdecimal() or (isinstance(value, float) and value.is_integer()) else text


def _is_set(flag: Any) -> bool:
    return bool(flag) and str(flag).lower() not in ("0", "false")


def _recorded_size(image: dict[str, Any]) -> tuple[float, float] | None:
    try:
        size = float(image["width"]), float(image["height"])
    except (KeyError, TypeError, ValueError):
        return None
    return size if all(map(isfinite, size)) else None
