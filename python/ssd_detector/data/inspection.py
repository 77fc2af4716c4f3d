"""Hold each annotation against its image, on every core."""

import multiprocessing
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from math import isfinite
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ssd_detector.data.dataset import Problem
from ssd_detector.data.images import UnreadableImageError, probe_image
from ssd_detector.data.listing import Annotation, Box, BrokenFileError, Entry

_ENTRIES_PER_TASK = 500
_MIN_SIDE = 0.01  # pixels; a thinner box could lose its area in float32
_SILENT_OVERHANG = 0.01  # of the image's side, and a pixel more: rounding by labelling tools

_inherited: Sequence[Entry] = ()


class Inspected(NamedTuple):
    """A sound image's size and usable boxes. ``rows`` has x1, y1, x2, y2, difficult, crowd and area for each."""

    width: int
    height: int
    names: list[str]
    rows: NDArray[np.float64]


Outcome = tuple[Inspected | None, list[Problem]]


def inspect_all(entries: Sequence[Entry]) -> Iterator[Outcome]:
    """Inspect the entries in order. Parsing holds the GIL, so the work goes to processes where forking is safe."""
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    workers = min(len(os.sched_getaffinity(0)), len(entries) // _ENTRIES_PER_TASK, 16) if can_fork else 1
    if workers < 2:
        yield from map(inspect, entries)
        return
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _inherit, (entries,)) as pool:
        with warnings.catch_warnings():
            # Python warns of forking beside torch's threads, whose locks the workers never take.
            warnings.simplefilter("ignore", DeprecationWarning)
            outcomes = pool.map(_inspect_inherited, range(len(entries)), chunksize=_ENTRIES_PER_TASK)
        yield from outcomes


def _inherit(entries: Sequence[Entry]) -> None:
    global _inherited
    _inherited = entries


def _inspect_inherited(index: int) -> Outcome:
    return inspect(_inherited[index])


def inspect(entry: Entry) -> Outcome:
    problems = []
    annotation = size = None
    try:
        annotation = entry.read()
    except BrokenFileError as error:
        problems.append(error.problem)
    try:
        size = probe_image(entry.image)
    except UnreadableImageError as error:
        problems.append(Problem(entry.image, f"{error.reason}; left out"))
    if annotation is None or size is None:
        return None, problems

    if annotation.size and all(annotation.size) and annotation.size != size:
        recorded = "{:g}x{:g}".format(*annotation.size)
        message = f"records {os.path.basename(entry.image)} as {recorded}, but upright it is {size[0]}x{size[1]}"
        problems.append(Problem(entry.source, f"{message}; check that its boxes fit"))
    return _usable_boxes(entry, annotation, *size, problems), problems


def _usable_boxes(entry: Entry, annotation: Annotation, width: int, height: int, problems: list[Problem]) -> Inspected:
    x_scale, y_scale = (width, height) if annotation.units == "fractions" else (1, 1)
    shift = annotation.units == "one_based_pixels"  # pixel 1 spans 0 to 1
    names, rows = [], []
    for box in annotation.boxes:
        name, left, top, right, bottom, difficult, crowd, area, _ = box
        if not (left < right and top < bottom and isfinite(left + top + right + bottom)):
            fault = "is inverted" if left > right or top > bottom else "has no area"
            fault = fault if isfinite(left + top + right + bottom) else "is not finite"
            problems.append(_box_problem(entry, box, f"{fault}; left out"))
            continue
        x1, y1, x2, y2 = left * x_scale - shift, top * y_scale - shift, right * x_scale, bottom * y_scale
        overhang = 0.0
        if x1 < 0 or y1 < 0 or x2 > width or y2 > height:
            overhang = max((max(-x1, x2 - width) - 1) / width, (max(-y1, y2 - height) - 1) / height)
            x1, y1, x2, y2 = max(x1, 0), max(y1, 0), min(x2, width), min(y2, height)
        if x2 - x1 < _MIN_SIDE or y2 - y1 < _MIN_SIDE:
            problems.append(_box_problem(entry, box, f"has no area within the {width}x{height} image; left out"))
            continue
        if overhang > _SILENT_OVERHANG:
            problems.append(_box_problem(entry, box, f"sticks out of the {width}x{height} image; clipped"))
        names.append(name)
        rows.append((x1, y1, x2, y2, difficult, crowd, area if area > 0 else (x2 - x1) * (y2 - y1)))
    return Inspected(width, height, names, np.array(rows, dtype=np.float64).reshape(-1, 7))


def _box_problem(entry: Entry, box: Box, fault: str) -> Problem:
    where = "" if entry.image_id is None else f" in {os.path.basename(entry.image)}"
    message = f"the {box.name} box from ({box.x1:g}, {box.y1:g}) to ({box.x2:g}, {box.y2:g}){where} {fault}"
    return Problem(entry.source, message, line=box.line)
