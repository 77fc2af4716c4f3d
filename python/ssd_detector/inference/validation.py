"""Run a detector over labelled images and score what it finds."""

import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.progress import track

from ssd_detector.atomic import write_atomically
from ssd_detector.data import Dataset, Sample, load_split, print_problems
from ssd_detector.data.images import load_image
from ssd_detector.data.loading import DataPath
from ssd_detector.errors import UserError
from ssd_detector.hardware import Precision, reusing_memory
from ssd_detector.inference.detector import Detector
from ssd_detector.metrics import Scores, score_detections
from ssd_detector.metrics.classes import match_classes
from ssd_detector.metrics.results import coco_results
from ssd_detector.metrics.tables import ImageDetections

Weights = str | Path | Detector


def validate(
    weights: Weights,
    data: DataPath,
    *,
    split: str | None = None,
    coco_json: str | Path | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    precision: Precision = "float32",
    **postprocessing: float,
) -> Scores:
    """Score a detector on one split. Its classes are matched to the data's by name.

    Args:
        weights: a weights file, ``"coco"``, or a :class:`Detector`, which keeps its own device and settings.
        split: by default ``val``, or else ``test``.
        coco_json: a file for the detections, in COCO's results format.
        postprocessing: any of the fields of :class:`~ssd_detector.inference.detector.Postprocessing`.
    """
    if coco_json is not None:
        coco_json = _results_path(coco_json)
    detector = as_detector(weights, device=device, precision=precision, **postprocessing)
    dataset = load_split(data, split)
    samples, detections = detect_in_split(detector, dataset, batch_size)
    if coco_json is not None:
        write_atomically(coco_json, json.dumps(coco_results(samples, detections, dataset.class_names)).encode())
    return score_detections(samples, detections, dataset.class_names)


def as_detector(weights: Weights, **settings: Any) -> Detector:
    return weights if isinstance(weights, Detector) else Detector(weights, **settings)


def detect_in_split(
    detector: Detector, dataset: Dataset, batch_size: int | None
) -> tuple[list[Sample], list[ImageDetections]]:
    """Detect in a data set's only split, with the data's labels. Classes that the data lacks are dropped."""
    ((split, samples),) = dataset.splits.items()
    print_problems(dataset.problems)
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    labels = _data_labels(detector.class_names, dataset, console)
    classes = enumerate(zip(dataset.class_names, dataset.box_counts(split), strict=True), 1)
    unknown = [name for label, (name, count) in classes if count and label not in labels]
    if unknown:
        console.print(f"warning: the model has no class for {', '.join(unknown)}; each scores 0")
    console.print(f"Detecting in the {len(samples):,} image(s) of {split}")

    detections: list[ImageDetections] = []
    stream = detect_samples(detector, samples, batch_size)
    for found in track(stream, "", len(samples), console=console, transient=True, disable=not console.is_terminal):
        relabelled = {**found, "labels": labels[found["labels"]]}
        detections.append({key: values[relabelled["labels"] > 0] for key, values in relabelled.items()})
    return samples, detections


def _data_labels(model_names: Sequence[str], dataset: Dataset, console: Console) -> np.ndarray:
    labels = match_classes(model_names, dataset.class_names)
    if labels.any():
        return labels
    # A foreign checkpoint has no names, only these placeholders.
    if list(model_names) == [f"class_{label}" for label in range(1, len(dataset.class_names) + 1)]:
        console.print(f"warning: the model has no class names; taking them to be {', '.join(dataset.class_names)}")
        return np.arange(len(labels))
    ours, theirs = (", ".join(names[:5]) or "none" for names in (model_names, dataset.class_names))
    raise UserError(f"the model's classes ({ours}) and those of {dataset.path} ({theirs}) have no name in common")


def detect_samples(
    detector: Detector, samples: Sequence[Sample], batch_size: int | None = None
) -> Iterator[dict[str, np.ndarray]]:
    """Each sample's ``boxes``, ``scores`` and ``labels``. The next batch is decoded while the network runs."""
    if batch_size is None:
        batch_size = 8 if detector.device.type == "cpu" else 32  # on a CPU, more costs memory and gains nothing
    if batch_size < 1:
        raise UserError(f"batch_size must be at least 1, got {batch_size}")

    # Large JPEGs are decoded at a reduced size, as in prediction, so that the scores are those of its results.
    height, width = detector.spec.input_size
    at_least = (2 * width, 2 * height) if detector.spec.preprocessing.antialias else None

    def prepare(sample: Sample) -> tuple[torch.Tensor, tuple[int, int]]:
        pixels, _ = detector.preprocess(load_image(sample.image, at_least=at_least))
        return pixels, (sample.height, sample.width)

    with ThreadPoolExecutor(min(torch.get_num_threads(), batch_size)) as pool, reusing_memory():
        upcoming = pool.map(prepare, samples[:batch_size])
        for start in range(0, len(samples), batch_size):
            pixels, sizes = zip(*upcoming, strict=True)
            upcoming = pool.map(prepare, samples[start + batch_size : start + 2 * batch_size])
            for found in detector.run(pixels, sizes):
                yield {key: found[key].numpy().copy() for key in ("boxes", "scores", "labels")}


def _results_path(name: str | Path) -> Path:
    """Fail before the long run, and never put results in the place of annotations."""
    path = Path(name).expanduser()
    if path.exists():
        with path.open("rb") as file:
            if file.read(1) not in (b"", b"["):
                raise UserError(f"{path} exists and does not hold COCO results; name another file")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
