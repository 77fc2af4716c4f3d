"""Find the picture that an annotation means. Every format follows the same rules, in this order.

1. The home: the first place that holds any of the names which one file or folder gives.
2. For names that the home lacks, any other folder, unless it repeats names that are settled already. Such a folder
   holds masks, previews or another video's frames.
3. A picture in the home whose suffix differs, since pictures get converted.
4. If nothing was found at all, the folder of another split.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from ssd_detector.data.names import (
    LABEL_WORDS,
    PICTURE_WORDS,
    by_folder,
    is_picture,
    name_key,
    path_parts,
    shared_start,
    stem_key,
    words,
)
from ssd_detector.data.splits import split_named_in
from ssd_detector.data.tree import Tree


class _Group(NamedTuple):
    """Names of pictures, with or without a suffix, that should lie together."""

    folder: str  # of the files that give the names
    names: list[str]
    recorded: str = ""  # the folder that they state, perhaps on another computer
    title: str = ""  # the stem of the one file that gives them all


Matches = dict[str, list[str]]  # by name: one picture, or several that nothing tells apart


def _pair(
    tree: Tree, groups: Sequence[_Group], *, home_only: bool = False, reserved: Callable[[], Iterable[str]] = tuple
) -> list[Matches]:
    """Each group's pictures. ``reserved`` gives those that other files label; it is called for rule 4 alone."""
    homes = [_home(tree, group, name_key) for group in groups]
    matches = [_look_up(tree, home, group.names, name_key) for group, home in zip(groups, homes, strict=True)]
    taken = {picture for found in matches for pictures in found.values() for picture in pictures}
    for group, home, found in zip(groups, homes, matches, strict=True):
        if len(found) < len(group.names) and not home_only:
            converted = _converted(tree, group, home, found, taken)
            found |= _elsewhere(tree, group, found, taken, same_split=True)
            for name, pictures in converted.items():
                if name not in found or tree.says(os.path.dirname(pictures[0]), PICTURE_WORDS):
                    found[name] = found.get(name, []) + pictures
            if not found:
                found |= _elsewhere(tree, group, found, taken.union(reserved()), same_split=False)
    return matches


def pair_files(tree: Tree, names: dict[str, str], *, home_only: bool = False) -> dict[str, list[str]]:
    """The pictures for each file that labels one. ``names`` has the name that each file gives its picture."""
    folders = by_folder(names)
    groups = [_Group(folder, [names[file] for file in files]) for folder, files in folders.items()]
    matches = zip(folders.values(), _pair(tree, groups, home_only=home_only), strict=True)
    return {file: found.get(names[file], []) for files, found in matches for file in files}


def pair_paths(
    tree: Tree, file: str, paths: Sequence[str], reserved: Callable[[], Iterable[str]] = tuple
) -> list[list[str]]:
    """The pictures for each of the paths that one file states."""
    places = [path.strip().replace("\\", "/").rpartition("/")[::2] for path in paths]
    groups: dict[str, _Group] = {}
    folder, title = os.path.split(os.path.splitext(file)[0])
    for recorded, name in dict.fromkeys(places):
        groups.setdefault(recorded, _Group(folder, [], recorded, title)).names.append(name)
    found = dict(zip(groups, _pair(tree, list(groups.values()), reserved=reserved), strict=True))
    return [found[recorded].get(name, []) for recorded, name in places]


def _home(tree: Tree, group: _Group, key: Callable[[str], str]) -> list[str]:
    for folders in _places(tree, group):
        folders = [folder for folder in folders if folder in tree.named]
        if any(key(name) in tree.named[folder] for folder in folders for name in group.names):
            return folders
    return []


def _places(tree: Tree, group: _Group) -> Iterator[list[str]]:
    """The stated folder, then ever shorter ends of it under the folder itself and under its twins."""
    if group.recorded:
        stated = os.path.normpath(os.path.join(group.folder, group.recorded))
        if os.path.isfile(os.path.join(stated, group.names[0])):
            tree.include(stated)
        yield [stated]
    mirrors, twins = _twins(tree, group.folder)
    bases = [[group.folder], mirrors, twins]
    if tree.says(group.folder, LABEL_WORDS):
        holders = tree.folders_with.get(name_key(group.names[0]), []) if group.title else []
        has_rivals = not all(tree.says(folder, LABEL_WORDS) for folder in holders)
        # Pictures beside annotations/instances.json that have namesakes elsewhere are its masks.
        bases = [mirrors, [] if has_rivals and group.folder in holders else [group.folder], twins]
    if split_named_in(group.title):
        titled = tree.twins(os.path.join(group.folder, group.title))
        bases.insert(0, [folder for folder in titled if not tree.says(folder, LABEL_WORDS)])
    parts = [part for part in path_parts(group.recorded) if part != ".."]
    for start in range(len(parts)):
        for folders in (*bases, [tree.root]):
            yield [os.path.join(folder, *parts[start:]) for folder in folders]
    yield from bases


def _twins(tree: Tree, folder: str) -> tuple[list[str], list[str]]:
    """First those that differ in one part of their path, as images/val does from labels/val, and then the others."""
    mirrors, others = [], []
    for twin in tree.twins(folder):
        ours, theirs = folder.split(os.sep), twin.split(os.sep)
        changed = [part for own, part in zip(ours, theirs, strict=False) if own != part]
        if len(ours) == len(theirs) and len(changed) == 1 and LABEL_WORDS.isdisjoint(words(changed[0])):
            mirrors.append(twin)
        elif not tree.says(twin, LABEL_WORDS):
            others.append(twin)
    return mirrors, others


def _look_up(tree: Tree, folders: list[str], names: Iterable[str], key: Callable[[str], str]) -> Matches:
    indexes = [tree.named[folder] for folder in folders]
    found = {}
    for name in names:
        own = key(name)
        if pictures := [picture for index in indexes for picture in index.get(own, ())]:
            found[name] = pictures if len(pictures) == 1 else _spelled_like(name, pictures)
    return found


def _spelled_like(name: str, pictures: list[str]) -> list[str]:
    """Of files whose names differ in case, those that agree with ``name``."""
    return [picture for picture in pictures if os.path.basename(picture).startswith(name)] or pictures


def _converted(tree: Tree, group: _Group, home: list[str], found: Matches, taken: set[str]) -> Matches:
    home = home or _home(tree, group, stem_key)
    lacking = [name for name in group.names if name not in found and is_picture(name)]
    others = _look_up(tree, home, lacking, stem_key)
    return {name: own for name, own in others.items() if taken.isdisjoint(own) and not any(map(tree.may_be_mask, own))}


def _elsewhere(tree: Tree, group: _Group, found: Matches, taken: set[str], *, same_split: bool) -> Matches:
    source = os.path.join(group.folder, group.title)
    subject = set(tree.subject(source))
    last = path_parts(group.recorded)[-1:]
    stated = [folder for folder in tree.pictures if [os.path.basename(folder)] == last] if last else []

    @cache
    def splits(folder: str) -> set[str | None]:
        ours, theirs = source.split(os.sep), folder.split(os.sep)
        shared = shared_start(ours, theirs)
        return {split_named_in(*ours[shared:]), split_named_in(*theirs[shared:])}

    @cache
    def is_open(folder: str) -> bool:
        if (stated and folder not in stated) or (same_split and len(splits(folder) - {None, "trainval"}) > 1):
            return False
        held = _look_up(tree, [folder], group.names, name_key)
        if folder in tree.neighbours and not any(splits(folder)) and 2 * len(held) <= len(group.names):
            return False
        return found.keys().isdisjoint(held) and all(map(taken.isdisjoint, held.values()))

    preferences: list[Callable[[str], bool]] = [
        lambda folder: subject.issuperset(tree.subject(folder)),
        lambda folder: len(splits(folder)) == 1 and None not in splits(folder),
        lambda folder: tree.says(folder, PICTURE_WORDS),
    ]

    @cache
    def choose(*folders: str) -> list[str]:
        chosen = list(filter(is_open, folders))
        for preferred in preferences:
            chosen = list(filter(preferred, chosen)) or chosen
        return chosen

    more: Matches = {}
    for name in group.names:
        key = name_key(name)
        if name not in found:
            folders = (
                own for own in tree.folders_with.get(key, ()) if not all(map(tree.may_be_mask, tree.named[own][key]))
            )
            more |= _look_up(tree, choose(*folders), [name], name_key)
    return more
