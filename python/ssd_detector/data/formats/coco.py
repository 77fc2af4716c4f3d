"""COCO: a JSON file for each split."""

import json
import os
from collections.abc import Callable
from functools import cache, partial
from math import isclose, nan
from typing import Any

from ssd_detector.data.listing import (
    Annotation,
    Box,
    BrokenFileError,
    Entry,
    Listing,
    is_set,
    read_bytes,
    split_by_file,
)
from ssd_detector.data.names import clean_name, file_stem
from ssd_detector.data.options import DataOptions
from ssd_detector.data.pairing import pair_paths
from ssd_detector.data.splits import canonical_name, split_named_in
from ssd_detector.data.tree import Tree

_OTHER_TASKS = ("captions_", "person_keypoints_", "image_info_", "panoptic_", "stuff_")
_SNIFFED_BYTES = 1 << 16


def find(tree: Tree) -> list[str]:
    """The JSON files that look like box annotations, judged by their start so that a truncated one still counts."""
    verdicts = {file: _looks_like_coco(file) for file in tree.files(".json")}
    files = [file for file, verdict in verdicts.items() if verdict]
    # A failed export must not pass for a split that was never there.
    splits = {split_named_in(*tree.parts(file)[::-1]) for file in files}
    names = set(map(os.path.basename, files))
    for file, verdict in verdicts.items() if files else ():
        last = file_stem(file).rpartition("_")[2]
        if verdict is None and (os.path.basename(file) in names or canonical_name(last) not in {None, *splits}):
            files.append(file)
    return [file for file in files if not os.path.basename(file).startswith(_OTHER_TASKS)] or files


def _looks_like_coco(path: str) -> bool | None:
    """``None`` where the file is empty, cut off, or too long to tell."""
    start = read_bytes(path, _SNIFFED_BYTES).replace(b"\0", b"").strip(b"\xef\xbb\xbf\xfe\xff \t\r\n")
    if start.startswith(b"["):  # results
        return False
    if b'"images"' in start and (b'"file_name"' in start or b'"coco_url"' in start):
        return True
    is_long = os.path.getsize(path) > _SNIFFED_BYTES
    if b'"category_id"' in start or (is_long and b'"categories"' in start):
        return is_long or b'"annotations"' in start
    return None if is_long or not (start.startswith(b"{") and start.endswith(b"}")) else False


def read(tree: Tree, files: list[str], options: DataOptions) -> Listing:
    listing = Listing(
        "coco", described_by=set(files), states_train=any(split_named_in(*tree.parts(file)) for file in files)
    )
    tree.look_beside(".json")

    def labelled_by_others(path: str) -> list[str]:
        others = [file for file in files if file != path and split_named_in(file_stem(file)) != "trainval"]
        return [entry.image for file in others for entry in _read_file(file, tree, Listing("coco"), list)]

    def read_files(own: list[str]) -> list[Entry]:
        return [
            entry for file in own for entry in _read_file(file, tree, listing, cache(partial(labelled_by_others, file)))
        ]

    listing.splits = {name: cache(partial(read_files, own)) for name, own in split_by_file(tree, files).items()}
    return listing


def _read_file(path: str, tree: Tree, listing: Listing, reserved: Callable[[], list[str]]) -> list[Entry]:
    try:
        document = json.loads(read_bytes(path), object_hook=_without_outline)
    except json.JSONDecodeError as error:
        message = f"is not valid JSON, or is truncated ({error.msg}, column {error.colno})"
        raise BrokenFileError(path, message, error.lineno) from error
    except UnicodeDecodeError as error:
        raise BrokenFileError(path, "is not UTF-8 text; save it as UTF-8") from error
    except (RecursionError, ValueError) as error:
        raise BrokenFileError(path, f"is not valid JSON ({error})") from error
    try:
        return _read_document(document, path, tree, listing, reserved)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"a record has no {error}" if isinstance(error, KeyError) else error
        raise BrokenFileError(path, f"is not valid COCO: {cause}") from error


def _without_outline(record: dict[str, Any]) -> dict[str, Any]:
    """Outlines are most of a real file. Dropping each as it is parsed keeps them from ever being in memory together."""
    if "segmentation" in record and _has_box(record):
        del record["segmentation"]
    return record


def _read_document(
    document: Any, path: str, tree: Tree, listing: Listing, reserved: Callable[[], list[str]]
) -> list[Entry]:
    if "annotations" not in document and split_named_in(*tree.parts(path)[::-1]) == "test":
        listing.warn(path, "has no annotations; left out")
        return []
    for part in ("images", "categories", "annotations"):
        if not isinstance(document.get(part), list):
            raise ValueError(f"it has no list of {part}")
    categories, images = _by_id(document["categories"], "category"), _by_id(document["images"], "image")
    names = {key: _category_name(category) for key, category in categories.items()}

    boxes: dict[int | str, list[Box]] = {key: [] for key in images}
    used, strays = set(), []
    for record in document["annotations"]:
        image, category = _id_key(record["image_id"]), _id_key(record["category_id"])
        if category not in names:
            raise ValueError(f"annotation {record.get('id')} has category_id {category!r}, which is not a category")
        if image in boxes:
            used.add(category)
            boxes[image].append(_read_box(record, names[category]))
        else:
            strays.append(f"annotation {record.get('id')} has image_id {image!r}, which is not an image")
    if strays and not used:
        raise ValueError(strays[0])
    if strays:
        listing.warn(path, f"{strays[0]}; {len(strays)} such annotation(s) left out")
    if used and "bbox_mode" not in document["annotations"][0] and _has_corners(boxes, images):
        message = (
            'its boxes fit as [x1, y1, x2, y2], but COCO has [x, y, width, height]; convert them, or set "bbox_mode"'
        )
        raise BrokenFileError(path, f"{message} in each annotation to 0 for corners or 1 for sizes")

    _declare_classes(categories, names, listing)
    # Where two categories share a name, results go to the one in use.
    category_ids = {names[key]: categories[key]["id"] for key in sorted(categories, key=used.__contains__)}
    # LVIS and some exports of COCO give only an address.
    paths = [str(image.get("file_name") or image.get("coco_url") or image["file_name"]) for image in images.values()]
    found = pair_paths(tree, path, paths, reserved)
    if images and not any(found):
        listing.warn(path, f"none of its pictures, such as {paths[0]}, was found; left out")
        return []
    return [
        Entry(
            picture, path, partial(Annotation, boxes[key], "pixels", _recorded_size(image)), image["id"], category_ids
        )
        for (key, image), name, pictures in zip(images.items(), paths, found, strict=True)
        if (picture := listing.only(path, name, pictures))
    ]


def _category_name(category: dict[str, Any]) -> str:
    name = "" if category.get("name") is None else clean_name(str(category["name"]))
    if not name:
        raise ValueError(f"category {category['id']!r} has no name")
    return name


def _has_box(record: dict[str, Any]) -> bool:
    return record.get("bbox") not in (None, [], [0, 0, 0, 0])


def _read_box(record: dict[str, Any], name: str) -> Box:
    try:
        x, y, width, height = map(float, record["bbox"] if _has_box(record) else _polygon_bounds(record))
    except (TypeError, ValueError):
        raise ValueError(f"annotation {record.get('id')} has bbox {record.get('bbox')!r}, not four numbers") from None
    if record.get("bbox_mode") == 0:  # detectron2's mark for corners
        width, height = width - x, height - y
    difficult = is_set(record.get("ignore")) or is_set(record.get("difficult"))
    box = Box(
        name, x, y, x + width, y + height, difficult, is_set(record.get("iscrowd")), float(record.get("area") or nan)
    )
    attributes = record.get("attributes")  # CVAT
    degrees = attributes.get("rotation") if isinstance(attributes, dict) else None
    return box.rotated(degrees) if degrees and isinstance(degrees, int | float) else box


def _has_corners(boxes: dict[int | str, list[Box]], images: dict[int | str, Any]) -> bool:
    """Whether every bbox is sound as two corners, and the recorded areas or sizes speak for that reading."""
    count = by_area = by_size = 0
    for key, own in boxes.items():
        width, height = _recorded_size(images[key]) or (nan, nan)
        for box in own:
            right, bottom = box.x2 - box.x1, box.y2 - box.y1
            if not (box.x1 <= right and box.y1 <= bottom) or right > width + 1 or bottom > height + 1:
                return False
            count += 1
            by_area += box.x1 + box.y1 > 0 and isclose(box.area, (right - box.x1) * (bottom - box.y1), rel_tol=1e-3)
            by_size += box.x2 > 1.05 * width or box.y2 > 1.05 * height
    return by_area > count / 2 or by_size > 1


def _polygon_bounds(record: dict[str, Any]) -> tuple[float, ...]:
    """The bbox of a record that has none. Without a polygon either it is empty, and is named and left out later."""
    polygons = record.get("segmentation")
    if not isinstance(polygons, list) or not any(polygons):
        return (0,) * 4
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


def _recorded_size(image: dict[str, Any]) -> tuple[float, float] | None:
    try:
        return float(image["width"]), float(image["height"])
    except (KeyError, TypeError, ValueError):
        return None
