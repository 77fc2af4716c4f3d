"""A data set in memory, whatever format it was read from."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ssd_detector.data.images import fingerprint, has_drawn_comment
from ssd_detector.data.options import DataOptions
from ssd_detector.data.splits import canonical_name
from ssd_detector.errors import UserError, printable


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

    def fingerprint(self) -> str:
        """16 hexadecimal digits that identify the picture's file even after it is moved, renamed or copied."""
        return fingerprint(self.image)


_PER_OBJECT = ("boxes", "labels", "difficult", "crowd", "exact_boxes", "areas")


def _relabelled(sample: Sample, labels: NDArray[np.int64]) -> Sample:
    """Give each object the label ``labels[its label]``, and drop those that get 0."""
    sample = replace(sample, labels=labels[sample.labels])
    return sample if sample.labels.all() else _with_objects(sample, sample.labels > 0)


def _with_objects(sample: Sample, chosen: NDArray[Any]) -> Sample:
    arrays = {name: getattr(sample, name) for name in _PER_OBJECT}
    return replace(sample, **{name: array[chosen] for name, array in arrays.items() if array is not None})


def _merged(first: Sample, second: Sample) -> Sample:
    """One picture with the objects that either sample gives it. An object that both give counts once."""
    if first is second:
        return first
    pairs = {name: (getattr(first, name), getattr(second, name)) for name in _PER_OBJECT}
    arrays: dict[str, Any] = {
        name: None if a is None or b is None else np.concatenate([a, b]) for name, (a, b) in pairs.items()
    }
    both = replace(first, **arrays)
    firsts = np.unique(np.column_stack([both.boxes, both.labels]), axis=0, return_index=True)[1]
    return _with_objects(both, np.sort(firsts))


@dataclass(frozen=True)
class Problem:
    """A fault in one file. After a warning the rest of the data is sound; after an error it cannot be trusted."""

    file: str
    message: str
    severity: Literal["warning", "error"] = "warning"
    line: int | None = None

    def __str__(self) -> str:
        place = self.file if self.line is None else f"{self.file}:{self.line}"
        return printable(f"{place}: {self.message}")


@dataclass(frozen=True, eq=False)
class Dataset:
    """Class names (without background), the samples of each split, and what was wrong with the files."""

    path: Path
    format: str
    class_names: list[str]
    splits: dict[str, list[Sample]]
    problems: list[Problem] = field(default_factory=list)
    supercategories: dict[str, str] = field(default_factory=dict)
    files: frozenset[str] = frozenset()  # every picture, annotation and list, whether in use or left out
    left_out: dict[str, str] = field(default_factory=dict)  # why a picture or annotation is in no split, by file

    @staticmethod
    def from_boxes(
        images: Sequence[str | os.PathLike[str]],
        boxes: Sequence[Any],
        names: Sequence[Sequence[str]],
        *,
        class_names: Sequence[str] = (),
        split: str | Sequence[str] | None = None,
    ) -> "Dataset":
        """Build a data set, and check it as :func:`load_dataset` checks files.

        Args:
            images: the picture files.
            boxes: for each picture, ``[N, 4]`` as x1, y1, x2, y2 in pixels of the upright picture.
            names: for each picture, the class name of each box.
            class_names: the order of the classes. Any that are not listed follow, sorted.
            split: the split of all pictures, or of each. By default a fifth is held out as ``val``.
        """
        from ssd_detector.data.assembly import assemble  # both import this module
        from ssd_detector.data.formats import memory

        listing = memory.read(images, boxes, names, class_names, split)
        return assemble(listing, Path("data"), DataOptions(), lambda available, path: available).without_errors()

    def filter(
        self, keep: Callable[[Sample], object] | None = None, *, classes: Sequence[str] | None = None
    ) -> "Dataset":
        """A data set with only ``classes``, labelled in that order, and then only the samples that ``keep`` accepts."""
        dataset = self
        if classes is not None:
            names = list(dict.fromkeys([classes] if isinstance(classes, str) else classes))
            unknown = [name for name in names if name not in self.class_names]
            if unknown or not names:
                asked = repr(unknown[0]) if unknown else "among none"
                raise UserError(f"{self.path} has no class {asked}; it has {', '.join(self.class_names)}")
            dataset = self._with_classes(names)
        splits = {name: list(filter(keep, own)) for name, own in dataset.splits.items()}
        return replace(dataset, splits={name: own for name, own in splits.items() if own})

    def join(self, *others: "Dataset") -> "Dataset":
        """Join splits and classes by name. A picture that several data sets label gets the objects of all."""
        parts = (self, *others)
        names = list(dict.fromkeys(name for part in parts for name in part.class_names))
        samples: dict[Path, Sample] = {}
        splits: dict[str, dict[Path, None]] = defaultdict(dict)
        for part in parts:
            for name, own in part._with_classes(names).splits.items():
                for sample in own:
                    samples[sample.image] = _merged(samples.get(sample.image, sample), sample)
                    splits[name][sample.image] = None
        return Dataset(
            self.path,
            "+".join(dict.fromkeys(part.format for part in parts)),
            names,
            {name: [samples[image] for image in images] for name, images in splits.items()},
            list(dict.fromkeys(problem for part in parts for problem in part.problems)),
            {name: parent for part in parts for name, parent in part.supercategories.items()},
            frozenset().union(*(part.files for part in parts)),
            {file: why for part in parts for file, why in part.left_out.items() if Path(file) not in samples},
        )

    def _with_classes(self, names: list[str]) -> "Dataset":
        by_name = {name: label for label, name in enumerate(names, 1)}
        labels = np.array([0, *(by_name.get(name, 0) for name in self.class_names)], dtype=np.int64)
        relabel = cache(partial(_relabelled, labels=labels))  # a sample in two splits stays one sample
        splits = {name: list(map(relabel, own)) for name, own in self.splits.items()}
        return replace(self, class_names=names, splits=splits)

    def holds(self, path: str | os.PathLike[str]) -> bool:
        """Whether writing to ``path`` would replace one of the data set's files, under whatever name."""
        if not os.path.isfile(path) or has_drawn_comment(path):
            return False
        target = os.stat(path)
        images = (sample.image for own in self.splits.values() for sample in own)
        files: Iterable[str | Path] = self.files or images
        return any(os.path.exists(file) and os.path.samestat(os.stat(file), target) for file in files)

    def split(self, name: str) -> list[Sample]:
        """The samples of a split, of several joined as ``train+val``, or of ``all``. No image comes twice."""
        parts = resolve_split(name, list(self.splits), self.path)
        return list({sample.image: sample for part in parts for sample in self.splits[part]}.values())

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.severity == "error"]

    def without_errors(self) -> "Dataset":
        """This data set, or :class:`UserError` with the first of its errors."""
        if self.errors:
            more = len(self.errors) - 1
            raise UserError(f"{self.errors[0]}" + (f" (`ssd check` lists {more} more error(s))" if more else ""))
        return self

    def to_dict(self) -> dict[str, Any]:
        """What ``ssd check --json`` prints. Difficult objects count as boxes, and crowd regions do not."""
        counts = {name: self.box_counts(name) for name in self.splits}
        return {
            "format": self.format,
            "splits": {name: {"images": len(own), "boxes": sum(counts[name])} for name, own in self.splits.items()},
            "background": {name: sum(not len(sample.labels) for sample in own) for name, own in self.splits.items()},
            "classes": self.class_names,
            "class_boxes": {name: dict(zip(self.class_names, own, strict=True)) for name, own in counts.items()},
            "sizes": _sizes(self.split("all")),
            "left_out": [{"file": file, "reason": reason} for file, reason in self.left_out.items()],
            "problems": [asdict(problem) for problem in self.problems],
        }

    def box_counts(self, split: str) -> list[int]:
        """How many boxes of each class a split has."""
        labels = np.concatenate([sample.labels[~sample.crowd] for sample in self.splits[split]])
        return np.bincount(labels, minlength=len(self.class_names) + 1)[1:].tolist()


def _sizes(samples: list[Sample]) -> dict[str, dict[str, float]]:
    """The spread of the sides of pictures and boxes in pixels, and of a box's side as a percentage of its picture's."""
    if not samples:
        return {}
    pictures = np.array([(sample.width, sample.height) for sample in samples], dtype=float)
    objects = ~np.concatenate([sample.crowd for sample in samples])
    corners = np.concatenate([sample.boxes for sample in samples])[objects]
    sides = corners[:, 2:] - corners[:, :2]
    areas = np.repeat(pictures.prod(1), [len(sample.labels) for sample in samples])[objects]
    columns = {
        "image_width": pictures[:, 0],
        "image_height": pictures[:, 1],
        "box_width": sides[:, 0],
        "box_height": sides[:, 1],
        "box_percent": 100 * np.sqrt(sides.prod(1) / areas),
    }
    points = {"min": 0, "5%": 5, "median": 50, "95%": 95, "max": 100}
    return {
        name: dict(zip(points, np.percentile(own, list(points.values())).round(1).tolist(), strict=True))
        for name, own in columns.items()
        if len(own)
    }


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
