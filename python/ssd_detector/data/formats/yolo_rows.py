"""The rows of a YOLO label file: a class index, and then a box or a polygon in fractions of the picture."""

import os
from collections.abc import Iterator, Mapping, Sequence

from ssd_detector.data.listing import Annotation, Box, BrokenFileError, read_lines

_MAX_FRACTION = 2  # boxes stick out of the picture a little; beyond this the numbers are pixels
_SAMPLED_FILES = 200


def read_rows(path: str) -> Iterator[tuple[int, list[float]]]:
    """Each row's line number and numbers."""
    for number, line in enumerate(read_lines(path), 1):
        text = line.partition("#")[0]
        if "," in text:  # they separate the numbers, or else they are decimal commas
            text = text.replace(",", " " if "." in text or len(text.split()) == 1 else ".")
        try:
            if numbers := list(map(float, text.split())):
                yield number, numbers
        except ValueError:
            raise BrokenFileError(path, f"expected numbers between spaces, got {line[:80]!r}", number) from None


def has_rows(path: str) -> bool:
    """Whether a text file starts as a label file does. One that is huge is not opened."""
    try:
        numbers = next(read_rows(path), (0, []))[1] if os.path.getsize(path) < 1 << 24 else []
    except BrokenFileError:
        return False
    return len(numbers) > 4 and max(numbers[1:5]) <= _MAX_FRACTION


def read_labels(path: str, names: Mapping[int, str] | None, long_rows: str | None) -> Annotation:
    """``names`` gives each class index its name; without it the index is the name."""
    boxes = []
    for line, (index, *values) in read_rows(path):
        try:
            if len(values) < 4:
                raise ValueError(f"expected a class with x, y, width and height, got {len(values) + 1} numbers")
            if not index.is_integer() or index < 0:
                raise ValueError(f"class index {index:g} is not a whole number from 0")
            if names is not None and index not in names:
                raise ValueError(f"class index {index:g} has no name; the {len(names)} names end at index {max(names)}")
            name = str(int(index)) if names is None else names[int(index)]
            is_box = len(values) == 4
            if not is_box:
                is_box = long_rows == "boxes" or _is_box(values, long_rows)
                del values[4 if is_box else len(values) // 2 * 2 :]
            if max(values) > _MAX_FRACTION:
                raise ValueError(f"coordinates must be fractions of the picture's size, got {max(values):g}")
        except ValueError as error:
            raise BrokenFileError(path, str(error), line) from None
        if is_box:
            x, y, width, height = values
            boxes.append(Box(name, x - width / 2, y - height / 2, x + width / 2, y + height / 2, line=line))
        else:
            xs, ys = values[::2], values[1::2]
            boxes.append(Box(name, min(xs), min(ys), max(xs), max(ys), line=line))
    return Annotation(boxes, "fractions")


def _is_box(values: list[float], long_rows: str | None) -> bool:
    """Whether a row of more than four values starts with a box."""
    if len(values) == 5:
        if not (0 <= values[4] <= 1 or values[4].is_integer()):
            raise ValueError(f"{values[4]:g} is no score or track, and may be an angle; --long-rows boxes ignores it")
        if not _fits(*values[:4]) and _fits(*values[1:]):
            raise ValueError(
                "the score seems to come before the box; remove it, or pass --long-rows boxes if it is last"
            )
        return True
    if long_rows is None and (len(values) - 4) % 3 == 0 and 2 in values[6::3] and set(values[6::3]) <= {0, 1, 2}:
        return True  # keypoints with their visibility
    if len(values) % 2 and long_rows is None:
        raise ValueError(f"{len(values) + 1} numbers {_EITHER}")
    return False


_EITHER = "can be a polygon, or a box followed by other numbers; pass --long-rows polygons or --long-rows boxes"


def refuse_doubtful_polygons(files: Sequence[str]) -> None:
    """Stop if the long rows all have one length, and nearly all also make sense as a box with points inside it."""
    sample = filter(has_rows, files[:: len(files) // _SAMPLED_FILES + 1])
    rows = [(file, line, row[1:]) for file in sample for line, row in read_rows(file) if len(row) > 6]
    if len({len(values) for _, _, values in rows}) == 1 and not any(2 in values[6::3] for _, _, values in rows):
        doubtful = [row for row in rows if _may_be_keypoints(row[2])]
        if len(doubtful) >= 0.8 * len(rows):
            raise BrokenFileError(doubtful[0][0], f"this row {_EITHER}", doubtful[0][1])


def _may_be_keypoints(values: list[float]) -> bool:
    if len(values) == 8 and all(abs(sum(values[axis::4]) - sum(values[axis + 2 :: 4])) < 0.004 for axis in (0, 1)):
        return False  # its diagonals halve each other, so it is an oriented box
    x, y, width, height = values[:4]
    if len(values) == 6 and any(value >= 1 and value.is_integer() for value in values[4:]):
        return _fits(x, y, width, height)  # a score and a track
    for step in (2, 3):
        points = [own for own in zip(values[4::step], values[5::step], strict=False) if min(own) > 0]  # the visible
        inside = sum(abs(px - x) <= 0.6 * width and abs(py - y) <= 0.6 * height for px, py in points)
        if (len(values) - 4) % step == 0 and inside >= 0.75 * len(points) and _fits(x, y, width, height):
            return True
    return False


def _fits(x: float, y: float, width: float, height: float) -> bool:
    return abs(x - 0.5) + width / 2 <= 0.52 and abs(y - 0.5) + height / 2 <= 0.52
