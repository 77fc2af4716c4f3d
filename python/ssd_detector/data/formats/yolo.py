"""YOLO data that a ``data.yaml`` describes."""

import os
from typing import Any

import yaml

from ssd_detector.data.formats.darknet import only_nearest, read_splits
from ssd_detector.data.formats.stated_paths import follow
from ssd_detector.data.formats.yolo_names import read_names
from ssd_detector.data.listing import BrokenFileError, Listing, read_bytes
from ssd_detector.data.names import clean_name, stem_key
from ssd_detector.data.options import DataOptions
from ssd_detector.data.splits import canonical_name
from ssd_detector.data.tree import Tree

_NULLS = ("", "~", "null", "None")


def find(tree: Tree) -> list[str]:
    """The descriptions of data sets, and not the settings that training runs leave about."""
    return [file for file in tree.files(".yaml", ".yml") if stem_key(file) in ("data", "dataset") or _has_names(file)]


def read(tree: Tree, files: list[str], options: DataOptions) -> Listing:
    path = only_nearest(files)
    settings = _read_settings(path)
    listing = Listing("yolo", described_by={path})
    names = _class_names(settings.get("names"), path, tree, listing)
    if names and settings.get("nc", str(len(names))) != str(len(names)):
        listing.warn(path, f"has {len(names)} name(s), which are used, but nc is {str(settings['nc'])[:20]}")
    start = settings.get("path", "")
    places = [
        (name, place)
        for key, value in settings.items()
        for place in (value if isinstance(value, list) else [value])
        if (name := canonical_name(key))
    ]
    if not all(isinstance(place, str) for place in (start, *(place for _, place in places))):
        raise BrokenFileError(path, "path, train, val and test must be paths or lists of paths")
    places = [(name, place if ":" in place else os.path.join(start, place)) for name, place in places]
    return read_splits(
        tree, listing, path, places, names, options.long_rows or ("boxes" if "kpt_shape" in settings else None)
    )


def _read_settings(path: str) -> dict[str, Any]:
    """Every value stays text, so that classes called "no", "on" or "007" keep their names."""
    try:
        document = yaml.compose(read_bytes(path), yaml.BaseLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        message = f"is not valid YAML ({getattr(error, 'problem', None) or str(error).splitlines()[0]})"
        raise BrokenFileError(path, message, mark and mark.line + 1) from error
    except RecursionError as error:
        raise BrokenFileError(path, "is nested too deeply") from error
    if not isinstance(document, yaml.MappingNode):
        raise BrokenFileError(path, "does not describe a data set: expected train, val and names")
    return {key.lower(): value for key, value in _value(document, path, 2).items() if value not in _NULLS}


def _value(node: yaml.Node, path: str, depth: int) -> Any:
    """Nothing of ours lies deeper than ``depth``, and aliases could make what does grow without bound."""
    if isinstance(node, yaml.ScalarNode):
        return node.value
    if depth == 0:
        return ...
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, path, depth - 1) for item in node.value]
    mapping: dict[str, Any] = {}
    for key, item in node.value:
        name, value = str(_value(key, path, 0)), _value(item, path, depth - 1)
        if mapping.setdefault(name, value) != value:
            raise BrokenFileError(path, f"gives {name} two values; delete one", key.start_mark.line + 1)
    return mapping


def _has_names(path: str) -> bool:
    try:
        return "names" in _read_settings(path)
    except BrokenFileError:  # a broken description must not pass for none
        return b"\nnames:" in b"\n" + read_bytes(path, 1 << 16)


def _class_names(names: Any, path: str, tree: Tree, listing: Listing) -> dict[int, str] | None:
    if isinstance(names, str) and (file := follow([names], [os.path.dirname(path)], leading=1)[0]):
        listing.described_by.add(file)
        return read_names(file, tree.files(".txt"))
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if not names:
        return None
    if not isinstance(names, dict) or not all(key.isdecimal() and isinstance(names[key], str) for key in names):
        raise BrokenFileError(path, "names must be a list, or a map from class index to name")
    return {int(key): clean_name(names[key]) or key for key in sorted(names, key=int)}
