"""Detect in pictures, folders and video, and write what was asked for."""

import warnings
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from torch import Tensor

from ssd_detector.errors import printable
from ssd_detector.inference.detector import Detector, Weights, as_detector
from ssd_detector.inference.drawings import Drawings
from ssd_detector.inference.labels import LabelFolder
from ssd_detector.inference.outputs import Result
from ssd_detector.inference.sources import Item, read_items
from ssd_detector.inference.stream import detect_items


def predict(weights: Weights, sources: Any, **options: Any) -> list[Result]:
    """All results of :func:`predict_stream` as a list, with a warning for each that has an ``error``."""
    results = list(predict_stream(weights, sources, **options))
    for result in results:
        if "error" in result:
            warnings.warn(printable(result["error"]), stacklevel=2)
    return results


def predict_stream(
    weights: Weights, sources: Any, *, out: str | Path | None = None, labels: str | Path | None = None, **options: Any
) -> Generator[Result, None, None]:
    """Detect objects, and give one dict per picture or video frame, in order, in constant memory.

    Args:
        weights: anything that :class:`Detector` takes, or a ready detector.
        sources: a picture or video file, a folder, a PIL image, an ``[H, W, 3]`` RGB array or a ``[3, H, W]`` tensor
            (uint8, or floating in 0-1), a batch of arrays or tensors, or any iterable of these.
        out: a folder for drawn pictures and video.
        labels: a folder for a YOLO data set of the pictures and their detections.
        options: those of :class:`Detector`, and ``batch_size``, the pictures per pass of the network.

    Yields:
        ``image``, the path or None; ``frame`` and ``time`` for video; the upright picture's ``width`` and ``height``;
        ``boxes`` in its pixels, ``scores``, ``labels`` from 1 and ``names``, best first; and the paths ``drawn`` and
        ``label_file``, if these were written. A source that cannot be read gives only ``image`` and ``error``. One
        whose drawing or labels cannot be written gives its detections and ``error``.
    """
    detector = as_detector(weights, **options)
    label_folder = None if labels is None else LabelFolder(Path(labels).expanduser(), detector.class_names)
    drawings = None if out is None else Drawings(Path(out).expanduser(), detector.class_names)
    return _results(detector, read_items(sources), drawings, label_folder)


def _results(
    detector: Detector, items: Iterator[Item], drawings: Drawings | None, label_folder: LabelFolder | None
) -> Generator[Result, None, None]:
    with closing(detect_items(detector, items, keep_pixels=bool(drawings or label_folder))) as stream:
        results = ((item, _describe(item, found, detector)) for item, found in stream)
        if label_folder:
            results = ((item, label_folder.add(item, result)) for item, result in results)
        yield from drawings.draw(results) if drawings else (result for _, result in results)


def _describe(item: Item, found: dict[str, Tensor], detector: Detector) -> Result:
    if item.error or item.size is None:
        return {"image": item.path, "error": item.error}
    return {
        "image": item.path,
        **({"frame": item.frame.number, "time": item.frame.time} if item.frame else {}),
        "width": item.size[1],
        "height": item.size[0],
        **found,
        "names": [detector.class_names[label - 1] for label in found["labels"].tolist()],
    }
