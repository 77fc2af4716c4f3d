"""The text files that divide VOC data into splits."""

import os
from collections import defaultdict

from ssd_detector.data.listing import UNLISTED, BrokenFileError, Entry, Listing, read_lines, split_by_file
from ssd_detector.data.names import file_stem, is_picture, name_key, path_parts, stem_key, suffix
from ssd_detector.data.splits import canonical_name, split_named_in
from ssd_detector.data.tree import Tree, is_under


def lists_by_year(tree: Tree, entries: list[Entry]) -> dict[str, list[str]]:
    """The lists in ImageSets/Main, or else in ImageSets, by the folder that they divide.

    Data that has neither these nor split folders is divided by any files such as train.txt that name its pictures.
    """
    main, loose, named = defaultdict(list), defaultdict(list), []
    for file in tree.files(".txt"):
        parts = file.split(os.sep)
        if [part.lower() for part in parts[-3:-1]] == ["imagesets", "main"]:
            main[os.sep.join(parts[:-3])].append(file)
        elif parts[-2].lower() == "imagesets":
            loose[os.sep.join(parts[:-2])].append(file)
        elif canonical_name(file_stem(file).removesuffix("_list").rpartition("_")[2]):
            named.append(file)
    folders = {entry.source.rpartition(os.sep)[0] for entry in entries}
    years = {year: own for year, own in (loose | main).items() if any(is_under(folder, year) for folder in folders)}
    if years or not named or any(split_named_in(*tree.parts(folder)) for folder in folders):
        return years
    by_stem = _by_stem(entries)
    named = [file for file in named if any(_named_by(line, by_stem) for line in read_lines(file) if line)]
    return {tree.root: named} if named else {}


def read_lists(tree: Tree, lists: list[str], entries: list[Entry], listing: Listing) -> dict[str, list[Entry]]:
    listing.described_by.update(lists)
    listing.left_out |= {file: UNLISTED for entry in entries for file in entry[:2]}
    by_stem = _by_stem(entries)
    splits: dict[str, list[Entry]] = defaultdict(list)
    for name, files in _by_split(tree, lists).items():
        for file in files:
            found = {line: _named_by(line, by_stem) for line in read_lines(file) if line}
            if found and not any(found.values()):
                listing.warn(file, f"none of its {len(found)} pictures has an XML file; left out")
                continue
            for line, own in found.items():
                if len({entry.image for entry in own}) > 1:
                    raise BrokenFileError(file, f"{line} could be {own[0].image} or {own[1].image}; add its folder")
                if not own:
                    listing.warn(file, f"{line} has no XML file and picture; left out")
                splits[name] += own
    return splits


def _by_split(tree: Tree, lists: list[str]) -> dict[str, list[str]]:
    """Lists such as cat_train.txt flag every picture of a split. They count only where it has no list of its own."""
    flagged = [file for file in lists if "_" in file_stem(file) and _has_flags(file)]
    splits = split_by_file(tree, [file for file in lists if file not in flagged])
    settled = {*splits, *(["train"] if "trainval" in splits else [])}
    for file in flagged:
        if (name := canonical_name(file_stem(file).rpartition("_")[2])) and name not in settled:
            splits.setdefault(name, []).append(file)
    return splits


def _has_flags(file: str) -> bool:
    return all(line.split()[1:][-1:] in (["-1"], ["0"], ["1"]) for line in read_lines(file)[:100] if line)


def _by_stem(entries: list[Entry]) -> dict[str, list[Entry]]:
    by_stem = defaultdict(list)
    for entry in entries:
        for stem in {stem_key(entry.source), stem_key(entry.image)}:
            by_stem[stem].append(entry)
    return by_stem


def _named_by(line: str, by_stem: dict[str, list[Entry]]) -> list[Entry]:
    for path in line, line.rsplit(maxsplit=1)[0], line.split()[0]:  # a flag or a second path may follow
        if found := by_stem.get(stem_key(path) if is_picture(path) or suffix(path) == ".xml" else name_key(path)):
            return _in_folders(found, [part for part in path_parts(path)[:-1] if part != ".."])
    return []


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
