"""Hold each annotation against its image, on every core."""

import multiprocessing
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from math import inf, isfinite
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ssd_detector.data.dataset import Problem
from ssd_detector.data.images import SIDEWAYS, Header, UnreadableImageError, read_header
from ssd_detector.data.listing import Annotation, Box, BrokenFileError, Entry
from ssd_detector.data.options import DataOptions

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
    misfits: int  # boxes of which over a quarter lies outside the picture


Outcome = tuple[Inspected | None, list[Problem]]


def inspect_all(entries: Sequence[Entry], options: DataOptions) -> Iterator[Outcome]:
    """Inspect the entries in order. Parsing holds the GIL, so the work goes to processes where forking is safe."""
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    workers = min(len(os.sched_getaffinity(0)), len(entries) // _ENTRIES_PER_TASK, 16) if can_fork else 1
    if workers < 2:
        yield from (inspect(entry, options) for entry in entries)
        return
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _inherit, (entries,)) as pool:
        with warnings.catch_warnings():
            # Python warns of forking beside torch's threads, whose locks the workers never take.
            warnings.simplefilter("ignore", DeprecationWarning)
            outcomes = pool.map(partial(_inspect_inherited, options), range(len(entries)), chunksize=_ENTRIES_PER_TASK)
        yield from outcomes


def _inherit(entries: Sequence[Entry]) -> None:
    global _inherited
    _inherited = entries


def _inspect_inherited(options: DataOptions, index: int) -> Outcome:
    return inspect(_inherited[index], options)


def inspect(entry: Entry, options: DataOptions) -> Outcome:
    problems = []
    header = None
    try:
        header = read_header(entry.image)
    except UnreadableImageError as error:
        problems.append(Problem(entry.image, f"{error.reason}; left out"))
    try:
        annotation = entry.read()
        if header is None:
            return None, problems
        return _usable_boxes(entry, annotation, header, options, problems), problems
    except BrokenFileError as error:
        return None, [*problems, error.problem]


def _usable_boxes(
    entry: Entry, annotation: Annotation, header: Header, options: DataOptions, problems: list[Problem]
) -> Inspected:
    is_stored = header.orientation != 1 and _drawn_on_stored(entry, annotation, header, options)
    width, height = header[1::-1] if is_stored and header.orientation in SIDEWAYS else header[:2]
    if (
        annotation.size
        and header.orientation in SIDEWAYS
        and (annotation.size[0] > annotation.size[1]) != (width > height)
    ):
        annotation = annotation._replace(size=annotation.size[::-1])
    x_scale, y_scale = _scales(entry, annotation, width, height, options)
    shift = annotation.units == "one_based_pixels"  # pixel 1 spans 0 to 1
    rows: dict[tuple[object, ...], tuple[float, ...]] = {}  # a repeated box counts once
    misfits = 0
    for box in annotation.boxes:
        _, left, top, right, bottom, difficult, crowd, area, _ = box
        if not (left < right and top < bottom and isfinite(left + top + right + bottom)):
            if left == right or top == bottom or not isfinite(left + top + right + bottom):
                fault = "has no area" if isfinite(left + top + right + bottom) else "is not finite"
                problems.append(_box_problem(entry, box, f"{fault}; left out"))
                continue
            problems.append(_box_problem(entry, box, "is inverted; its corners are put in order"))
            (left, right), (top, bottom) = sorted((left, right)), sorted((top, bottom))
        x1, y1, x2, y2 = (left - shift) * x_scale, (top - shift) * y_scale, right * x_scale, bottom * y_scale
        overhang = 0.0
        if x1 < 0 or y1 < 0 or x2 > width or y2 > height:
            overhang = max((max(-x1, x2 - width) - 1) / width, (max(-y1, y2 - height) - 1) / height)
            whole = (x2 - x1) * (y2 - y1)
            x1, y1, x2, y2 = max(x1, 0), max(y1, 0), min(x2, width), min(y2, height)
            misfits += max(x2 - x1, 0) * max(y2 - y1, 0) < 0.75 * whole and overhang > _SILENT_OVERHANG
        if x2 - x1 < _MIN_SIDE or y2 - y1 < _MIN_SIDE:
            problems.append(_box_problem(entry, box, f"has no area within the {width}x{height} image; left out"))
            continue
        if overhang > _SILENT_OVERHANG:
            problems.append(_box_problem(entry, box, f"sticks out of the {width}x{height} image; clipped"))
        area = area * x_scale * y_scale if area > 0 else (x2 - x1) * (y2 - y1)
        rows[box[:7]] = x1, y1, x2, y2, difficult, crowd, area
    table = np.array(list(rows.values()), dtype=np.float64).reshape(-1, 7)
    if is_stored:
        _turn_upright(table, header)
    return Inspected(header.width, header.height, [str(key[0]) for key in rows], table, misfits)


def _drawn_on_stored(entry: Entry, annotation: Annotation, header: Header, options: DataOptions) -> bool:
    """Whether the boxes of a picture with an EXIF orientation refer to its pixels before they are turned."""
    is_wide = header.width > header.height
    if header.orientation not in SIDEWAYS or header.width == header.height or not annotation.boxes:
        return options.drawn_on == "stored"
    if annotation.size and all(side > 0 for side in annotation.size):
        if (annotation.size[0] > annotation.size[1]) == is_wide:
            return False
        clue = "records the size"
    else:
        reach = max(box.y2 if is_wide else box.x2 for box in annotation.boxes)
        if reach <= 1.05 * min(header[:2]):
            return options.drawn_on == "stored"
        clue = "has boxes that fit the size"
    if options.drawn_on is None:
        raise BrokenFileError(
            entry.source,
            f"{clue} of {os.path.basename(entry.image)} before EXIF turns it to {header.width}x{header.height}; pass "
            "--drawn-on stored if the labelling tool ignored EXIF, or --drawn-on upright if it turned the picture",
        )
    return options.drawn_on == "stored"


def _scales(entry: Entry, annotation: Annotation, width: int, height: int, options: DataOptions) -> tuple[float, float]:
    """What turns an annotation's units into pixels."""
    if annotation.units == "fractions":
        return width, height
    boxes, name = annotation.boxes, os.path.basename(entry.image)
    if boxes and all(0 < box.x2 < 2 and 0 < box.y2 < 2 for box in boxes) and any(box.x2 % 1 for box in boxes):
        raise BrokenFileError(
            entry.source, f"the boxes of {name} are fractions, where pixels belong; multiply them by its size"
        )
    if not boxes or not annotation.size or not all(0 < side < inf for side in annotation.size):
        return 1, 1
    recorded_width, recorded_height = annotation.size
    if options.wrong_size == "ignore" or max(abs(recorded_width - width), abs(recorded_height - height)) <= 1:
        return 1, 1
    if options.wrong_size is None:
        raise BrokenFileError(
            entry.source,
            f"records {name} as {recorded_width:g}x{recorded_height:g}, but it is {width}x{height}; pass "
            "--wrong-size rescale if it was resized after labelling, or --wrong-size ignore if the record is wrong",
        )
    return width / recorded_width, height / recorded_height


def _turn_upright(table: NDArray[np.float64], header: Header) -> None:
    """Every orientation is a transposition or none, followed by mirroring."""
    if header.orientation in SIDEWAYS:
        table[:, :4] = table[:, [1, 0, 3, 2]]
    if header.orientation in (2, 3, 6, 7):
        table[:, [0, 2]] = header.width - table[:, [2, 0]]
    if header.orientation in (3, 4, 7, 8):
        table[:, [1, 3]] = header.height - table[:, [3, 1]]


def _box_problem(entry: Entry, box: Box, fault: str) -> Problem:
    where = "" if entry.image_id is None else f" in {os.path.basename(entry.image)}"
    message = f"the {box.name} box from ({box.x1:g}, {box.y1:g}) to ({box.x2:g}, {box.y2:g}){where} {fault}"
    return Problem(entry.source, message, line=box.line)
