"""From a reader's listing to a checked data set that accounts for every file."""

import os
import re
from collections.abc import Callable, Collection
from functools import cache
from pathlib import Path

import numpy as np

from ssd_detector.data.dataset import Dataset, Problem, Sample
from ssd_detector.data.images import has_drawn_comment
from ssd_detector.data.inspection import Inspected, inspect_all
from ssd_detector.data.listing import UNLISTED, BrokenFileError, Entry, Listing
from ssd_detector.data.names import is_picture
from ssd_detector.data.options import DataOptions
from ssd_detector.data.splits import STANDARD_NAMES, canonical_name, copies, hold_out
from ssd_detector.data.tree import Tree, is_under

_OTHER_PICTURES = (".dcm", ".dng", ".heic", ".heif", ".jp2", ".jxl")
_ANNOTATIONS = (".csv", ".data", ".json", ".labels", ".names", ".txt", ".xml", ".yaml", ".yml")


def assemble(
    listing: Listing,
    path: Path,
    options: DataOptions,
    choose: Callable[[list[str], Path], list[str]],
    tree: Tree | None = None,
    annotations: Collection[str] = (),
) -> Dataset:
    """Open the pictures and labels of the splits that ``choose`` picks from those that there are."""
    problems = listing.problems
    is_given = len(listing.splits) > 1  # splits that we make ourselves cannot overlap
    _complete(listing, canonical_name(os.path.basename(tree.root)) if tree else None)
    splits = {
        name: _entries_of(listing, name) for name in (choose(list(listing.splits), path) if listing.splits else [])
    }
    is_whole = len(splits) == len(listing.splits)

    wanted = {entry[:2]: entry for own in splits.values() for entry in own}
    # VOC declares no classes. Its other splits are read too, so that a label means the same whichever is asked for.
    others = [entry for read in listing.splits.values() for entry in read()] if listing.format == "voc" else []
    entries = wanted | {entry[:2]: entry for entry in others}
    sound: dict[tuple[str, str], Inspected] = {}
    for (inspected, own_problems), key in zip(inspect_all(list(entries.values()), options), entries, strict=True):
        if key in wanted:
            problems += own_problems
        if inspected is not None:
            sound[key] = inspected
        else:
            listing.left_out |= dict.fromkeys(key, "its picture or its labels cannot be read")
    class_names = _class_names(listing, {name for inspected in sound.values() for name in inspected.names}, path)
    labels = {name: label for label, name in enumerate(class_names, 1)}
    samples = {key: _sample(entry, sound[key], labels) for key, entry in wanted.items() if key in sound}

    _refuse_misfits({key: sound[key] for key in samples}, options, problems)
    if is_given and "train" in splits:
        _report_overlap(splits, path, problems)
    if not samples and not any(problem.severity == "error" for problem in problems):
        cause = f" ({problems[-1]})" if problems else ""
        problems.append(
            Problem(str(path), f"has no usable images in {', '.join(splits) or 'any split'}{cause}", "error")
        )
    kept = {name: [samples[entry[:2]] for entry in own if entry[:2] in samples] for name, own in splits.items()}
    used = listing.described_by.union(*samples)
    left_out = _account(tree, listing, used) if tree and is_whole else {}
    files = frozenset().union(used, annotations, *entries, *(tree.pictures.values() if tree else ()))
    kept = {name: own for name, own in kept.items() if own}
    problems = list(dict.fromkeys(problems))
    return Dataset(path, listing.format, class_names, kept, problems, listing.supercategories, files, left_out)


def _complete(listing: Listing, folder_name: str | None) -> None:
    """Give data that has nothing to validate on, or only ``trainval`` to train on, both ``train`` and ``val``."""
    splits = listing.splits

    def divided(whole: Callable[[], list[Entry]]) -> dict[str, Callable[[], list[Entry]]]:
        sides = cache(lambda: hold_out(whole(), lambda entry: entry.image))
        return {"train": lambda: sides()[0], "val": lambda: sides()[1]}

    def beyond_val() -> list[Entry]:
        held_out = {entry.image for entry in splits["val"]()}
        return [entry for entry in splits["trainval"]() if entry.image not in held_out]

    if "train" not in splits and "trainval" in splits:
        splits = splits | ({"train": beyond_val} if "val" in splits else divided(splits["trainval"]))
    elif len(splits) == 1 and not splits.keys() & {"val", "test"}:
        (whole,) = splits.values()
        splits = {folder_name: whole} if folder_name in ("val", "test") and not listing.states_train else divided(whole)
    listing.splits = {name: splits[name] for name in (*STANDARD_NAMES, *splits) if name in splits}


def _entries_of(listing: Listing, split: str) -> list[Entry]:
    by_image: dict[str, Entry] = {}
    try:
        for entry in listing.splits[split]():
            first = by_image.setdefault(entry.image, entry)
            if first is not entry and {box[:7] for box in first.read().boxes} != {
                box[:7] for box in entry.read().boxes
            }:
                also = "an earlier record" if first.source == entry.source else first.source
                raise BrokenFileError(entry.source, f"labels {entry.image} otherwise than {also} does; remove one")
            if first.source != entry.source:
                listing.left_out[entry.source] = "repeats another annotation"
    except BrokenFileError as error:
        listing.problems.append(Problem(error.problem.file, error.problem.message, "error", error.problem.line))
        return []
    return list(by_image.values())


def _class_names(listing: Listing, used: set[str], path: Path) -> list[str]:
    declared = [name for name in listing.class_names if name in used or name not in listing.parent_classes]
    names = list(dict.fromkeys([*declared, *sorted(used, key=_natural_order)]))
    spellings: dict[str, str] = {}
    for name in names:
        other = spellings.setdefault(name.casefold(), name)
        if other != name:
            listing.problems.append(Problem(str(path), f"{other!r} and {name!r} are two classes; is one a slip?"))
    return names


def _natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name) + "\0" + name


def _sample(entry: Entry, inspected: Inspected, labels: dict[str, int]) -> Sample:
    rows = inspected.rows
    return Sample(
        image=Path(entry.image),
        width=inspected.width,
        height=inspected.height,
        boxes=rows[:, :4].astype(np.float32),
        labels=np.array([labels[name] for name in inspected.names], dtype=np.int64),
        difficult=rows[:, 4].astype(bool),
        crowd=rows[:, 5].astype(bool),
        exact_boxes=rows[:, :4],
        areas=rows[:, 6],
        image_id=entry.image_id,
        category_ids=entry.category_ids,
    )


def _refuse_misfits(sound: dict[tuple[str, str], Inspected], options: DataOptions, problems: list[Problem]) -> None:
    """A few boxes outside their pictures are slips. Many mean that those inside are wrong as well."""
    count, total = sum(own.misfits for own in sound.values()), sum(len(own.names) for own in sound.values())
    if count >= max(5, total / 5) and options.wrong_size != "ignore":
        source = next(source for (_, source), own in sound.items() if own.misfits)
        message = f"{count} boxes here and in other files lie well outside their pictures, as after a resize; "
        problems.append(Problem(source, message + "correct them, or pass --wrong-size ignore to clip them", "error"))


def _report_overlap(splits: dict[str, list[Entry]], path: Path, problems: list[Problem]) -> None:
    pictures = {name: [entry.image for entry in splits.get(name, [])] for name in ("train", "val", "test")}
    same = copies(set().union(*pictures.values()))
    training = {same.get(picture, picture) for picture in pictures.pop("train")}
    for name, own in pictures.items():
        if shared := [picture for picture in own if same.get(picture, picture) in training]:
            message = (
                f"{len(shared)} picture(s), such as {shared[0]}, are in both train and {name}, or have copies there"
            )
            problems.append(Problem(str(path), f"{message}; none is both trained on and scored"))


def _account(tree: Tree, listing: Listing, used: set[str]) -> dict[str, str]:
    """Why each picture or annotation that no split uses was left out."""
    for file, reason in tree.unreadable.items():
        listing.warn(file, f"{reason}; left out")
    reasons = dict.fromkeys(tree.files(*_ANNOTATIONS), "is no annotation of a picture in this data set")
    pictures = (file for folder, own in tree.pictures.items() if is_under(folder, tree.root) for file in own)
    reasons |= dict.fromkeys(pictures, "no annotation or split names it")
    reasons |= dict.fromkeys(tree.files(*_OTHER_PICTURES), "is in a picture format that is not read")
    reasons |= tree.unreadable | listing.left_out
    named = (own for own in listing.problems if own.file in reasons and own.message.endswith("; left out"))
    reasons |= {problem.file: problem.message.removesuffix("; left out") for problem in named}
    left_out = {file: reasons[file] for file in sorted(reasons.keys() - used)}
    left_out |= dict.fromkeys(
        [*tree.drawings, *filter(has_drawn_comment, filter(is_picture, left_out))], "is a drawing by ssd"
    )
    if unlisted := [file for file, reason in left_out.items() if reason == UNLISTED and is_picture(file)]:
        listing.warn(unlisted[0], f"is labelled but in no split, like {len(unlisted) - 1} other picture(s); left out")
    return left_out
