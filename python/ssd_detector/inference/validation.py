"""Run a detector over labelled pictures and score what it finds."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import track

from ssd_detector.atomic import write_atomically
from ssd_detector.data import Data, DataOptions, Dataset, Sample, load_split, print_problems
from ssd_detector.errors import UserError, printable
from ssd_detector.inference.detector import Detector, Weights, as_detector
from ssd_detector.inference.options import SCORING_THRESHOLD
from ssd_detector.inference.sources import Item
from ssd_detector.inference.stream import detect_items
from ssd_detector.metrics import Caps, Scores, score_detections
from ssd_detector.metrics.classes import match_classes
from ssd_detector.metrics.results import coco_results, image_ids
from ssd_detector.metrics.tables import ImageDetections

_RESULT_KEYS = {"image_id", "category_id", "bbox", "score"}


def validate(
    weights: Weights, data: Data, *, split: str | None = None, coco_json: str | Path | None = None, **options: Any
) -> Scores:
    """Score a detector on one split. Its classes are matched to the data's by name.

    Args:
        weights: anything that :class:`Detector` takes, or a ready detector.
        data: a data set's path, a :class:`Dataset`, or several of these, which are joined.
        split: by default ``val``, or else ``test``, without any pictures that the model was trained on.
        coco_json: a file for the detections, in COCO's results format.
        options: those of :class:`Detector` and of :class:`DataOptions`, and ``batch_size``. See :func:`for_scoring`.
    """
    results_path = None if coco_json is None else _results_path(coco_json)
    detector, dataset = prepare_scoring(weights, data, split, **options)
    if results_path is not None:
        image_ids(dataset.split("all"))  # refuses ids that collide
        if dataset.holds(results_path):
            raise UserError(f"{results_path} is a file of the data set; name another file")
    samples, detections = detect_in_split(detector, dataset)
    if results_path is not None:
        results_path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(results_path, json.dumps(coco_results(samples, detections, dataset.class_names)).encode())
    return score_detections(samples, detections, dataset.class_names)


def prepare_scoring(weights: Weights, data: Data, split: str | None, **options: Any) -> tuple[Detector, Dataset]:
    """The detector and the one split that the arguments of :func:`validate` stand for."""
    reading = {field.name: options.pop(field.name, None) for field in fields(DataOptions)}
    detector = as_detector(weights, **options)
    dataset = load_split(data, split, **reading)
    print_problems(dataset.problems)
    if detector.model.trained_on:
        dataset = _held_out(dataset, detector.model.trained_on, is_named=split is not None)
    else:
        _warn_of_overlap(dataset, data, reading)

    caps, detector = Caps.of(dataset.split("all")), for_scoring(detector, dataset.split("all"))
    if detector.options.max_detections == caps.max_detections > Caps.max_detections:
        _say(f"The pictures are crowded, so up to {caps.max_detections:,} detections are kept in each")
    if (exported := detector.model.defaults.get("score_threshold", 0)) > SCORING_THRESHOLD:
        _say(
            f"warning: this file was exported to keep only scores above {exported:g}, which lowers AP; "
            f"to compare it with its weights, export with --score-threshold {SCORING_THRESHOLD}"
        )
    return detector, dataset


def for_scoring(detector: Detector, samples: Sequence[Sample]) -> Detector:
    """The detector with the defaults that AP needs: a low threshold, and caps that leave room for these pictures."""
    caps = Caps.of(samples)
    return detector.with_defaults(
        score_threshold=SCORING_THRESHOLD, top_k=caps.top_k, max_detections=caps.max_detections
    )


def _held_out(dataset: Dataset, trained: frozenset[str], *, is_named: bool) -> Dataset:
    """Leave out the pictures that the model was trained on. A split that the user named is scored whole."""
    ((split, samples),) = dataset.splits.items()
    unseen = [sample for sample in samples if sample.fingerprint() not in trained]
    if len(unseen) == len(samples):
        return dataset
    overlap = f"the model was trained on {len(samples) - len(unseen):,} of the {len(samples):,} image(s) of {split}"
    if is_named:
        _say(f"warning: {overlap}, so its scores are higher than they will be on new ones")
        return dataset
    if not unseen:
        raise UserError(f"{overlap}; name another --split, or score them all the same with --split {split}")
    _say(f"warning: {overlap}, so these are left out; --split {split} scores them too")
    return replace(dataset, splits={split: unseen})


def _warn_of_overlap(dataset: Dataset, data: Data, reading: dict[str, Any]) -> None:
    """Weights that do not record their training pictures were most likely trained on the data's own ``train``."""
    ((split, samples),) = dataset.splits.items()
    try:
        training = {sample.fingerprint() for sample in load_split(data, "train", **reading).split("all")}
    except UserError:  # There is no such split, or none that could have been trained on.
        return
    if count := sum(sample.fingerprint() in training for sample in samples):
        _say(
            f"warning: {count:,} of the {len(samples):,} image(s) of {split} are training pictures of this data set; "
            "if the model was trained on them, its scores are higher than they will be on new ones"
        )


def detect_in_split(detector: Detector, dataset: Dataset) -> tuple[list[Sample], list[ImageDetections]]:
    """Detect in a data set's only split, with the data's labels. Classes that the data lacks are dropped."""
    ((split, samples),) = dataset.splits.items()
    labels = _data_labels(detector.class_names, dataset)
    classes = enumerate(zip(dataset.class_names, dataset.box_counts(split), strict=True), 1)
    if unknown := [name for label, (name, count) in classes if count and label not in labels]:
        _say(f"warning: the model has no class for {', '.join(unknown)}; each scores 0")
    _say(f"Detecting in the {len(samples):,} image(s) of {split}")

    detections: list[ImageDetections] = []
    console = Console(stderr=True)
    stream = detect_samples(detector, samples)
    for found in track(stream, "", len(samples), console=console, transient=True, disable=not console.is_terminal):
        relabelled = {**found, "labels": labels[found["labels"]]}
        detections.append({key: values[relabelled["labels"] > 0] for key, values in relabelled.items()})
    return samples, detections


def _data_labels(model_names: Sequence[str], dataset: Dataset) -> np.ndarray:
    labels = match_classes(model_names, dataset.class_names)
    if labels.any():
        return labels
    # A foreign checkpoint has no names, only these placeholders.
    if list(model_names) == [f"class_{label}" for label in range(1, len(dataset.class_names) + 1)]:
        _say(f"warning: the model has no class names; taking them to be {', '.join(dataset.class_names)}")
        return np.arange(len(labels))
    ours, theirs = (", ".join(names[:5]) or "none" for names in (model_names, dataset.class_names))
    raise UserError(f"the model's classes ({ours}) and those of {dataset.path} ({theirs}) have no name in common")


def detect_samples(detector: Detector, samples: Sequence[Sample]) -> Iterator[dict[str, np.ndarray]]:
    """Each sample's ``boxes``, ``scores`` and ``labels``, with the defaults of :func:`for_scoring`."""
    items = (Item(str(sample.image), size=(sample.height, sample.width)) for sample in samples)
    with closing(detect_items(for_scoring(detector, samples), items)) as stream:
        for item, found in stream:
            if item.error:
                raise UserError(item.error)
            yield {name: part.numpy() for name, part in found.items()}


def _results_path(name: str | Path) -> Path:
    """Fail before the long run. Results replace nothing but earlier results, or an empty file."""
    path = Path(name).expanduser()
    if os.path.lexists(path) and not (path.is_file() and _holds_results(path)):
        raise UserError(f"{path} exists and does not hold COCO results; name another file")
    return path


def _holds_results(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(1)
    try:
        return not start or (start == b"[" and all(row.keys() == _RESULT_KEYS for row in json.loads(path.read_bytes())))
    except (ValueError, AttributeError, RecursionError):
        return False


def _say(message: str) -> None:
    print(printable(message), file=sys.stderr)
