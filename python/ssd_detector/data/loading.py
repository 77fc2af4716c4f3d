"""From a path to a checked data set."""

import gc
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ssd_detector.data.dataset import Dataset, Problem, Sample, resolve_split
from ssd_detector.data.discovery import complete, discover
from ssd_detector.data.inspection import Inspected, inspect_all
from ssd_detector.data.listing import Annotation, Box, BrokenFileError, Entry, Listing
from ssd_detector.data.options import DataOptions
from ssd_detector.data.splits import hold_out
from ssd_detector.errors import UserError

DataPath = str | os.PathLike[str]
Data = DataPath | Dataset | Sequence[DataPath | Dataset]


def check(data: Data, **options: Any) -> Dataset:
    """Read and check whole data sets, joined into one. Their faults, errors included, are in ``problems``.

    Args:
        data: a folder or file, a :class:`Dataset`, or several of these.
        options: any of the fields of :class:`DataOptions`.
    """
    return _load(data, DataOptions(**options), lambda available, path: available)


def load_dataset(data: Data, **options: Any) -> Dataset:
    """As :func:`check`, but raise :class:`UserError` if there is an error. Warnings are in ``problems``."""
    return _without_errors(check(data, **options))


def load_split(
    data: Data, split: str | None = None, *, prefer: Sequence[str] = ("val", "test"), **options: Any
) -> Dataset:
    """As :func:`load_dataset`, but read one split only: ``split``, or else the first of ``prefer`` that there is."""
    chosen: list[str] = []

    def choose(available: list[str], path: Path) -> list[str]:
        name = split or next((name for name in prefer if name in available), None)
        own = resolve_split(name or (available[0] if len(available) == 1 else prefer[0]), available, path)
        chosen.extend(own)
        return own

    dataset = _without_errors(_load(data, DataOptions(**options), choose))
    name = "all" if split == "all" else "+".join(dict.fromkeys(chosen))
    return replace(dataset, splits={name: dataset.split("all")})


def from_boxes(
    images: Sequence[DataPath],
    boxes: Sequence[Any],
    names: Sequence[Sequence[str]],
    class_names: Sequence[str],
    split: str | Sequence[str] | None,
) -> Dataset:
    splits: dict[str, list[Entry]] = {}
    own_splits = [split or "train"] * len(images) if split is None or isinstance(split, str) else split
    for image, corners, own_names, name in zip(images, boxes, names, own_splits, strict=True):
        rows = np.asarray(corners, dtype=float).reshape(-1, 4).tolist()
        objects = [Box(own, *row) for own, row in zip(own_names, rows, strict=True)]
        path = os.path.abspath(image)
        splits.setdefault(name, []).append(Entry(path, path, partial(Annotation, objects, "pixels")))
    listing = Listing("python", complete({name: own.copy for name, own in splits.items()}), list(class_names))
    return _without_errors(_assemble(listing, Path("data"), lambda available, path: available))


def _load(data: Data, options: DataOptions, choose: Callable[[list[str], Path], list[str]]) -> Dataset:
    parts = []
    for source in [data] if isinstance(data, str | os.PathLike | Dataset) else data:
        if isinstance(source, Dataset):
            names = choose(list(source.splits), source.path)
            parts.append(replace(source, splits={name: source.splits[name] for name in names}))
        else:
            parts.append(_read(Path(source).expanduser(), choose))
    dataset = parts[0].join(*parts[1:]) if len(parts) > 1 else parts[0]
    return dataset if options.classes is None or dataset.errors else dataset.filter(classes=options.classes)


def training_splits(
    dataset: Dataset, train: str | None = None, val: str | None = None
) -> tuple[list[Sample], list[Sample]]:
    """The samples to train and to validate on.

    Unless ``val`` is named, the two never overlap: it is what the split ``val`` has beyond the training images.
    If that is nothing, a part of ``train`` is held out. Any other split, such as ``trainval``, is a request to train
    on all of it, and leaves nothing to validate on.
    """
    training = dataset.split(train or "train")
    if val is not None:
        return training, dataset.split(val)
    seen = {sample.image for sample in training}
    unseen = [sample for sample in dataset.splits.get("val", []) if sample.image not in seen]
    if unseen or train not in (None, "train"):
        return training, unseen
    return hold_out(training, lambda sample: sample.image.stem)


def _without_errors(dataset: Dataset) -> Dataset:
    if dataset.errors:
        more = len(dataset.errors) - 1
        raise UserError(f"{dataset.errors[0]}" + (f" (`ssd check` lists {more} more error(s))" if more else ""))
    return dataset


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Reading makes millions of objects and no cycles, and the garbage collector would go over them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def _read(path: Path, choose: Callable[[list[str], Path], list[str]]) -> Dataset:
    try:
        listing = discover(path)
    except BrokenFileError as error:
        return Dataset(path, "unknown", [], {}, [error.problem])
    return _assemble(listing, path, choose)


def _assemble(listing: Listing, path: Path, choose: Callable[[list[str], Path], list[str]]) -> Dataset:
    problems = listing.problems
    splits = {name: _entries_of(listing, name) for name in (choose(list(listing.splits), path) if listing.splits else [])}

    wanted = {_identity(entry): entry for own in splits.values() for entry in own}
    # VOC declares no classes. Its other splits are read too, so that a label means the same whichever is asked for.
    others = [entry for read in listing.splits.values() for entry in read()] if listing.format == "voc" else []
    entries = wanted | {_identity(entry): entry for entry in others}
    sound: dict[tuple[str, str], Inspected] = {}
    for (inspected, own_problems), key in zip(inspect_all(list(entries.values())), entries, strict=True):
        if key in wanted:
            problems += own_problems
        if inspected is not None:
            sound[key] = inspected
    class_names = _class_names(listing, {name for inspected in sound.values() for name in inspected.names}, path)
    labels = {name: label for label, name in enumerate(class_names, 1)}
    samples = {key: _sample(entry, sound[key], labels) for key, entry in wanted.items() if key in sound}

    _report_overlap(splits, path, problems)
    if not samples and not any(problem.severity == "error" for problem in problems):
        cause = f" ({problems[-1]})" if problems else ""
        problems.append(
            Problem(str(path), f"has no usable images in {', '.join(splits) or 'any split'}{cause}", "error")
        )
    kept = {name: [samples[key] for key in map(_identity, own) if key in samples] for name, own in splits.items()}
    kept = {name: own for name, own in kept.items() if own}
    files = frozenset(file for key in entries for file in key)
    problems = list(dict.fromkeys(problems))
    return Dataset(path, listing.format, class_names, kept, problems, listing.supercategories, files)


def _identity(entry: Entry) -> tuple[str, str]:
    return entry.image, entry.source


def _entries_of(listing: Listing, split: str) -> list[Entry]:
    by_image: dict[str, Entry] = {}
    try:
        entries = listing.splits[split]()
    except BrokenFileError as error:
        listing.problems.append(error.problem)
        return []
    for entry in entries:
        first = by_image.setdefault(entry.image, entry)
        if (first.source, first.image_id) != (entry.source, entry.image_id):
            message = f"labels {entry.image} a second time in {split}; the first labels are used"
            listing.problems.append(Problem(entry.source, message))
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


def _report_overlap(splits: dict[str, list[Entry]], path: Path, problems: list[Problem]) -> None:
    training = {entry.image for entry in splits.get("train", [])}
    for name in ("val", "test"):
        shared = [entry.image for entry in splits.get(name, []) if entry.image in training]
        if shared:
            message = (
                f"{len(shared)} image(s), such as {shared[0]}, are in both train and {name}, which flatters scores"
            )
            problems.append(Problem(str(path), message))
