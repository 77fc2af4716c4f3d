"""Recognise a data set's format, and settle its splits."""

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path

from ssd_detector.data import coco, voc, yolo
from ssd_detector.data.dataset import Problem
from ssd_detector.data.files import Folder, file_stem
from ssd_detector.data.listing import Entry, Listing, Splits
from ssd_detector.data.splits import STANDARD_NAMES, hold_out
from ssd_detector.errors import UserError


def discover(path: Path) -> Listing:
    """List the data set at a folder or annotation file."""
    if not path.exists():
        raise UserError(f"{path}: no such file or folder")
    location = os.path.abspath(path)
    listing = _list_folder(Folder(location)) if path.is_dir() else _list_file(location)
    splits = complete(listing.splits)
    listing.splits = {name: splits[name] for name in (*STANDARD_NAMES, *splits) if name in splits}
    return listing


def _list_file(path: str) -> Listing:
    suffix = os.path.splitext(path)[1].lower()
    if suffix in (".yaml", ".yml"):
        return yolo.list_yaml(path)
    if suffix == ".json":
        return coco.list_coco(Folder(os.path.dirname(path)), [path])
    if suffix in (".data", ".names"):
        return yolo.list_darknet(Folder(os.path.dirname(path)), path)
    raise UserError(f"{path} is not a data set; name its folder, or a .json, .yaml or .data file")


def _list_folder(folder: Folder) -> Listing:
    descriptions = _only_one(yolo.find_yaml_files(folder))
    xml_files = folder.files(".xml")
    xml_files = xml_files if any(map(voc.is_voc_file, xml_files)) else []
    json_files = coco.find_coco_files(folder)
    if descriptions and (folder.files(".txt") or not (xml_files or json_files)):
        listing, others = yolo.list_yaml(descriptions[0]), [*xml_files[:1], *json_files[:1]]
    elif xml_files:
        listing, others = voc.list_voc(folder, xml_files), json_files[:1]
    elif json_files:
        listing, others = coco.list_coco(folder, json_files), []
    elif darknet := _only_one(yolo.find_darknet_files(folder)):
        listing, others = yolo.list_darknet(folder, darknet[0]), []
    elif folder.files(".xml") and folder.images:  # reading them will say what is wrong with each
        listing, others = voc.list_voc(folder, folder.files(".xml")), []
    else:
        raise UserError(f"{folder.root} holds no PASCAL VOC XML, COCO JSON or YOLO labels")
    for other in others:
        place = os.path.dirname(other) if other in xml_files else other
        message = f"not read, since the folder also has {listing.format.upper()} labels; name this path to use it"
        listing.problems.append(Problem(place, message))
    return listing


def _only_one(files: list[str]) -> list[str]:
    nearest = [file for file in files if file.count(os.sep) == min(other.count(os.sep) for other in files)]
    if len(nearest) > 1:
        raise UserError(f"found several data sets; name one of {', '.join(nearest[:5])}")
    return nearest


def complete(splits: Splits) -> Splits:
    """Give data that has nothing to validate on, or only ``trainval`` to train on, both ``train`` and ``val``."""
    if "train" not in splits and "trainval" in splits:
        if "val" not in splits:
            return splits | _divide(splits["trainval"])

        def rest() -> list[Entry]:
            held_out = {entry.image for entry in splits["val"]()}
            return [entry for entry in splits["trainval"]() if entry.image not in held_out]

        return splits | {"train": rest}
    if len(splits) == 1 and not splits.keys() & {"val", "test"}:
        return _divide(*splits.values())
    return splits


def _divide(entries: Callable[[], list[Entry]]) -> Splits:
    sides = cache(lambda: hold_out(entries(), lambda entry: file_stem(entry.image)))
    return {"train": lambda: sides()[0], "val": lambda: sides()[1]}
