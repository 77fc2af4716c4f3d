"""The calls that every command reads its data with."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ssd_detector.data.assembly import assemble
from ssd_detector.data.dataset import Dataset, Sample, resolve_split
from ssd_detector.data.formats import list_data
from ssd_detector.data.listing import BrokenFileError
from ssd_detector.data.options import DataOptions
from ssd_detector.data.splits import copies, hold_out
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
    return check(data, **options).without_errors()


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

    dataset = _load(data, DataOptions(**options), choose).without_errors()
    name = "all" if split == "all" else "+".join(dict.fromkeys(chosen))
    return replace(dataset, splits={name: dataset.split("all")})


def training_splits(
    dataset: Dataset, train: str | None = None, val: str | None = None
) -> tuple[list[Sample], list[Sample]]:
    """The samples to train and to validate on. No picture or copy of one is in both, unless both names are the same.

    A picture in both is kept for validation, as one of ``test`` is for testing, unless that would cost most of the
    training pictures. If nothing is left to validate on, a part of ``train`` is held out. Any other split, such as
    ``trainval``, is a request to train on all of it, unless ``val`` is named too.
    """
    training = dataset.split(train or "train")
    validation = dataset.splits.get("val", []) if val is None else dataset.split(val)
    if val is not None and validation == training:
        return training, validation
    test = dataset.splits.get("test", []) if train in (None, "train") else []
    same = copies({str(sample.image) for sample in training + validation + test}) if validation or test else {}

    def without(samples: list[Sample], others: list[Sample]) -> list[Sample]:
        known = {same.get(str(sample.image), sample.image) for sample in others}
        return [sample for sample in samples if same.get(str(sample.image), sample.image) not in known]

    if 2 * len(untested := without(training, test)) >= len(training):
        training = untested
    rest, unseen = without(training, validation), without(validation, training)
    if val is not None and not rest:
        raise UserError(f"every picture of {train or 'train'} is also in {val}; name another split to validate on")
    if val is None and train not in (None, "train"):
        return training, unseen
    if val is not None or (validation and 2 * len(rest) >= len(training)):
        return rest, validation
    return (training, unseen) if unseen else hold_out(training, lambda sample: str(sample.image))


def _load(data: Data, options: DataOptions, choose: Callable[[list[str], Path], list[str]]) -> Dataset:
    sources = [data] if isinstance(data, str | os.PathLike | Dataset) else list(data)
    if not sources:
        raise UserError("name a data set: a folder, or a .json, .yaml or .data file")
    first, *others = (_load_one(source, options, choose) for source in sources)
    dataset = first.join(*others) if others else first
    return dataset if options.classes is None or dataset.errors else dataset.filter(classes=options.classes)


def _load_one(
    source: DataPath | Dataset, options: DataOptions, choose: Callable[[list[str], Path], list[str]]
) -> Dataset:
    if isinstance(source, Dataset):
        if not source.splits and not source.errors:
            raise UserError(f"{source.path}: the data set has no pictures")
        names = choose(list(source.splits), source.path) if source.splits else []
        return replace(source, splits={name: source.splits[name] for name in names})
    path = Path(source).expanduser()
    if not path.is_file() and not path.is_dir():
        raise UserError(f"{path}: no such file or folder")
    try:
        tree, listing, annotations = list_data(os.path.abspath(path), options)
    except BrokenFileError as error:
        return Dataset(path, "unknown", [], {}, [error.problem])
    return assemble(listing, path, options, choose, tree, annotations)
