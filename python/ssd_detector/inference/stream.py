"""The one loop of inference: decode and resize ahead in threads, and detect in batches."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from ssd_detector.data.images import UnreadableImageError, load_image, probe_image
from ssd_detector.data.pixels import as_pixels
from ssd_detector.inference.detector import Detector
from ssd_detector.inference.sources import Item

_MAX_THREADS = 16

_Prepared = tuple[Item, Tensor | None]  # with the pixels that `Detector.run` takes, unless the item has an error


def detect_items(
    detector: Detector, items: Iterator[Item], *, keep_pixels: bool = False
) -> Generator[tuple[Item, dict[str, Tensor]], None, None]:
    """Give each item with its detections, in order. It now has its ``size``, or else an ``error`` and no detections."""
    # Pictures for tiling wait at their full size, and each fills batches by itself.
    count = 1 if detector.options.tile else detector.batch_size
    prepare = partial(_prepare, detector, keep_pixels=keep_pixels)
    depth = count + (1 if detector.options.tile else thread_count())
    with closing(_map_ahead(prepare, items, depth)) as prepared:
        while batch := list(islice(prepared, count)):
            readable = [(pixels, item.size) for item, pixels in batch if pixels is not None and item.size]
            detections = iter(detector.run([pixels for pixels, _ in readable], [size for _, size in readable]))
            for item, _ in batch:
                yield item, {} if item.error else next(detections)


def thread_count() -> int:
    """How many threads decode, and how many draw."""
    return min(torch.get_num_threads(), _MAX_THREADS)


def _prepare(detector: Detector, item: Item, *, keep_pixels: bool) -> _Prepared:
    if item.error:
        return item, None
    if item.pixels is not None:
        pixels, size = item.pixels, (item.pixels.shape[1], item.pixels.shape[2])
    else:
        try:
            pixels, size = _decode(item, None if detector.options.tile else detector.model.decode_size)
        except UnreadableImageError as error:
            return replace(item, error=str(error)), None
    return replace(item, size=size, pixels=item.pixels if keep_pixels else None), detector.resize(pixels)


def _decode(item: Item, at_least: tuple[int, int] | None) -> tuple[Tensor, tuple[int, int]]:
    """A file's pixels, perhaps reduced, and its full height and width."""
    picture = load_image(str(item.path), at_least=at_least)
    if item.size is not None:
        return as_pixels(picture), item.size
    may_be_reduced = at_least is not None and picture.width >= at_least[0] and picture.height >= at_least[1]
    width, height = probe_image(str(item.path)) if may_be_reduced else picture.size
    return as_pixels(picture), (height, width)


def _map_ahead(
    function: Callable[[Item], _Prepared], items: Iterator[Item], depth: int
) -> Generator[_Prepared, None, None]:
    """An ordered ``map`` that stays ``depth`` items ahead. Items are fetched in a thread too: that decodes video."""
    with ThreadPoolExecutor(thread_count()) as pool, ThreadPoolExecutor(1) as reader:

        def start_next() -> Future[_Prepared] | None:
            item = next(items, None)
            return None if item is None else pool.submit(function, item)

        pending = deque(reader.submit(start_next) for _ in range(depth))
        while (job := pending.popleft().result()) is not None:
            pending.append(reader.submit(start_next))
            yield job.result()
