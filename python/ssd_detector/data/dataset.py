"""A data set in memory, whatever format it was read from."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ssd_detector.data.splits import canonical_name
from ssd_detector.errors import UserError


@dataclass(frozen=True, eq=False, slots=True)
class Sample:
    """One image and its N objects. A background image has N = 0.

    Attributes:
        image: a file that :func:`~ssd_detector.data.images.load_image` can read.
        width, height: the size of the upright image.
        boxes: ``[N, 4]`` as x1, y1, x2, y2 in pixels of the upright image. Each lies inside it and has area.
        labels: ``[N]``, from 1. Label k is ``Dataset.class_names[k - 1]``.
        difficult: ``[N]``. Real objects that scoring neither demands nor penalises.
        crowd: ``[N]``. Regions that hold many objects; they are no target to train on.
        exact_boxes: ``boxes`` before rounding to float32, which can tip an IoU that lies on a threshold.
        areas: ``[N]`` in square pixels, for COCO's size ranges. ``None`` stands for the boxes' own areas.
        image_id: the id in a COCO file.
        category_ids: that file's id for each class name.
    """

    image: Path
    width: int
    height: int
    boxes: NDArray[np.float32]
    labels: NDArray[np.int64]
    difficult: NDArray[np.bool_]
    crowd: NDArray[np.bool_]
    exact_boxes: NDArray[np.float64] | None = None
    areas: NDArray[np.float64] | None = None
    image_id: int | str | None = None
    category_ids: Mapping[str, int | str] | None = None


@dataclass(frozen=True)
class Problem:
    """A fault in one file. After a warning the rest of the data is sound; after an error it cannot be trusted."""

    file: str
    message: str
    severity: Literal["warning", "error"] = "warning"
    line: int | None = None

    def __str__(self) -> str:
        place = self.file if self.line is None else f"{self.file}:{self.line}"
        return f"{place}: {self.message}"


@dataclass(frozen=True, eq=False)
class Dataset:
    """Class names (without background), the samples of each split, and what was wrong with the files."""

    path: Path
    format: str
    class_names: list[str]
    splits: dict[str, list[Sample]]
    problems: list[Problem] = field(default_factory=list)
    supercategories: dict[str, str] = field(default_factory=dict)

    def split(self, name: str) -> list[Sample]:
        """The samples of a split, of several joined as ``train+val``, or of ``all``. No image comes twice."""
        parts = resolve_split(name, list(self.splits), self.path)
        return list({sample.image: sample for part in parts for sample in self.splits[part]}.values())

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.severity == "error"]

    def to_dict(self) -> dict[str, Any]:
        """What ``ssd check --json`` prints. Difficult objects count as boxes, and crowd regions do not."""
        counts = {name: self.box_counts(name) for name in self.splits}
        return {
            "format": self.format,
            "splits": {name: {"images": len(own), "boxes": sum(counts[name])} for name, own in self.splits.items()},
            "classes": self.class_names,
            "class_boxes": {name: dict(zip(self.class_names, own, strict=True)) for name, own in counts.items()},
            "problems": [asdict(problem) for problem in self.problems],
        }

    def box_counts(self, split: str) -> list[int]:
        """How many boxes of each class a split has."""
        labels = np.concatenate([sample.labels[~sample.crowd] for sample in self.splits[split]])
        return np.bincount(labels, minlength=len(self.class_names) + 1)[1:].tolist()


def print_problems(problems: Sequence[Problem], limit: int = 20) -> None:
    """Name the first problems on stderr, for commands that go on in spite of them."""
    for problem in problems[:limit]:
        print(f"{problem.severity}: {problem}", file=sys.stderr)
    if len(problems) > limit:
        print(f"`ssd check` lists {len(problems) - limit} more", file=sys.stderr)


def resolve_split(name: str, available: list[str], path: Path) -> list[str]:
    """The available splits that a name typed by the user stands for."""
    if name == "all" and name not in available:
        return available
    parts = [part if part in available else canonical_name(part) or part for part in map(str.strip, name.split("+"))]
    for part in parts:
        if part not in available:
            raise UserError(f"{path} has no split {part!r}; it has {', '.join(available)}")
    return parts
