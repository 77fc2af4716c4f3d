"""Decode ahead in threads, detect in batches, and draw behind."""

import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ssd_detector.data.images import UnreadableImageError, load_image, probe_image
from ssd_detector.errors import UserError
from ssd_detector.hardware import reusing_memory
from ssd_detector.inference.detector import Detector, as_pixels, stretch
from ssd_detector.inference.options import DISPLAY_SCORE_THRESHOLD
from ssd_detector.inference.sources import Item, read_items
from ssd_detector.inference.writers import Gallery
from ssd_detector.model.network import SSD

Weights = str | Path | SSD | Detector

_BATCH_SIZES = {"cpu": 4, "other": 32}  # On the CPU, larger batches fall out of the cache.
_MAX_WORKERS = 16


class _Prepared(NamedTuple):
    item: Item
    pixels: Tensor | None = None  # at the network's size; None if the item has an error
    size: tuple[int, int] = (0, 0)  # the picture's own height and width


def predict(weights: Weights, sources: Any, **options: Any) -> list[dict[str, Any]]:
    """All results of :func:`predict_stream` as a list, with a warning for each source that could not be read."""
    results = list(predict_stream(weights, sources, **options))
    for result in results:
        if "error" in result:
            warnings.warn(result["error"], stacklevel=2)
    return results


def predict_stream(
    weights: Weights, sources: Any, *, out: str | Path | None = None, batch_size: int | None = None, **options: Any
) -> Generator[dict[str, Any], None, None]:
    """Detect objects, and give one dict per picture or video frame, in order, in constant memory.

    Args:
        weights: a weights file, a foreign SSD300 checkpoint, ``"coco"``, a model, or a ready :class:`Detector`.
        sources: a picture or video file, a folder, a PIL image, an ``[H, W, 3]`` RGB array or a ``[3, H, W]`` tensor
            (uint8, or floating in 0-1), a batch of arrays or tensors, or any iterable of these.
        out: a folder for drawn pictures and video.
        batch_size: pictures per pass of the network.
        options: those of :class:`Detector`, except that ``score_threshold`` defaults to 0.3.

    Yields:
        ``boxes`` in pixels of the upright picture, ``scores``, ``labels`` from 1 and ``names``, best first; ``image``,
        the path or None; ``frame`` for video; and ``drawn``, a path, if ``out`` is given. A source that cannot be
        read gives only ``image`` and ``error``.
    """
    if batch_size is not None and batch_size < 1:
        raise UserError(f"batch_size must be at least 1, got {batch_size}")
    if not isinstance(weights, Detector):
        detector = Detector(weights, **{"score_threshold": DISPLAY_SCORE_THRESHOLD, **options})
    elif options:
        raise UserError(f"a Detector has its own settings; give {', '.join(options)} when you create it")
    else:
        detector = weights
    batch_size = batch_size or _BATCH_SIZES["cpu" if detector.device.type == "cpu" else "other"]
    return _run(detector, read_items(sources), out, batch_size)


def _run(
    detector: Detector, items: Iterator[Item], out: str | Path | None, batch_size: int
) -> Generator[dict[str, Any], None, None]:
    workers = min(torch.get_num_threads(), _MAX_WORKERS)
    with ExitStack() as stack:
        stack.enter_context(reusing_memory())
        gallery = None
        if out is not None:
            gallery = stack.enter_context(closing(Gallery(Path(out).expanduser(), detector.class_names, workers)))
        prepare = partial(_prepare, detector, keep_pixels=gallery is not None)
        prepared = stack.enter_context(closing(_map_ahead(prepare, items, workers, depth=batch_size + workers)))

        while batch := list(islice(prepared, batch_size)):
            readable = [(pixels, size) for _, pixels, size in batch if pixels is not None]
            detections = iter(detector.run([pixels for pixels, _ in readable], [size for _, size in readable]))
            for item, _, _ in batch:
                if item.error is not None:
                    yield {"image": item.name, "error": item.error}
                    continue
                # Copies, or each result would keep its whole padded batch alive.
                found = {name: part.clone() for name, part in next(detections).items()}
                yield {
                    "image": item.name,
                    **({} if item.frame is None else {"frame": item.frame}),
                    **found,
                    "names": [detector.class_names[label - 1] for label in found["labels"].tolist()],
                    **({} if gallery is None else {"drawn": str(gallery.add(item, found))}),
                }


def _prepare(detector: Detector, item: Item, *, keep_pixels: bool) -> _Prepared:
    if item.error is not None:
        return _Prepared(item)
    height, width = detector.spec.input_size
    antialias = detector.spec.preprocessing.antialias
    if item.pixels is not None:
        pixels, size = item.pixels, (item.pixels.shape[1], item.pixels.shape[2])
    else:
        try:
            # JPEG's own reduction averages, as antialiasing does. Stopping at twice the input keeps the two alike.
            picture = load_image(str(item.name), at_least=(2 * width, 2 * height) if antialias else None)
            may_be_reduced = antialias and picture.width >= 2 * width and picture.height >= 2 * height
            full_width, full_height = probe_image(str(item.name)) if may_be_reduced else picture.size
        except UnreadableImageError as error:
            return _Prepared(replace(item, error=str(error)))
        pixels, size = as_pixels(picture), (full_height, full_width)
    kept = item if keep_pixels else replace(item, pixels=None)
    return _Prepared(kept, stretch(pixels, (height, width), antialias=antialias), size)


def _map_ahead(
    function: Callable[[Item], _Prepared], items: Iterator[Item], workers: int, depth: int
) -> Generator[_Prepared, None, None]:
    """An ordered ``map`` that stays ``depth`` items ahead. Items are drawn in a thread too: that decodes video."""
    with ThreadPoolExecutor(workers) as pool, ThreadPoolExecutor(1) as reader:

        def start_next() -> Future[_Prepared] | None:
            item = next(items, None)
            return None if item is None else pool.submit(function, item)

        pending = deque(reader.submit(start_next) for _ in range(depth))
        while (job := pending.popleft().result()) is not None:
            pending.append(reader.submit(start_next))
            yield job.result()
