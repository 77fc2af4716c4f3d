"""Write detections as a YOLO data set, for a person to correct."""

import io
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch
import yaml

from ssd_detector.data.images import IMAGE_SUFFIXES
from ssd_detector.data.walk import walk
from ssd_detector.errors import UserError
from ssd_detector.inference.outputs import Names, Result, name_key, picture_of, with_failure
from ssd_detector.inference.sources import Item

_JPEG_QUALITY = 95  # of video frames and pictures in memory
_SMALLEST_SIDE = 0.5  # pixels; a box that was clipped to less is no label


class LabelFolder:
    """``data.yaml``, the pictures under ``images`` and their labels under ``labels``. Files are only ever added."""

    def __init__(self, folder: Path, class_names: Sequence[str]) -> None:
        self._images = folder / "images"
        self._class_numbers = _open_data_set(folder, class_names)
        self._names = Names()
        pictures = [Path(path) for path in walk(str(self._images)).files if Path(path).suffix.lower() in IMAGE_SUFFIXES]
        self._members = {os.path.realpath(path): path for path in pictures}
        self._namesakes = defaultdict(list)  # for NAME, the pictures NAME, NAME-2 and so on
        self._stems = {name_key(path.with_suffix("")) for path in pictures}
        for path in pictures:
            stem = name_key(path.with_suffix(""))
            for key in {stem, re.sub(r"-\d+$", "", stem)}:
                self._namesakes[key].append(path)

    def add(self, item: Item, result: Result) -> Result:
        """Give the result with the path of its new labels as ``label_file``, unless the picture already had some."""
        if item.error:
            return result
        try:
            picture = self._add_picture(item)
            label_file = _label_file(picture)
            if os.path.lexists(label_file) or picture.with_suffix(".txt").exists():
                return result
            _create(label_file, self._rows(result).encode())
        except (OSError, ValueError) as error:
            return with_failure(result, f"the labels of {item.path or item.stem}", error)
        return result | {"label_file": str(label_file)}

    def _add_picture(self, item: Item) -> Path:
        """The item's picture in the data set: the file itself, a copy from an earlier run, or a new copy."""
        suffix = Path(item.path or "").suffix
        if item.pixels is None and (member := self._members.get(os.path.realpath(str(item.path)))):
            return member
        if item.pixels is None and suffix.lower() in IMAGE_SUFFIXES:
            content = Path(str(item.path)).read_bytes()
        else:
            encoded = io.BytesIO()
            picture_of(item).save(encoded, "JPEG", quality=_JPEG_QUALITY)
            content, suffix = encoded.getvalue(), ".jpg"

        # YOLO tools go by the last folder named images, so a source's own folders of that name are left out.
        stem = self._images.joinpath(*(part for part in item.stem.parent.parts if part.lower() != "images"))
        stem /= f"{item.stem.name}_{item.frame.number:06}" if item.frame else item.stem.name
        for path in self._namesakes.get(name_key(stem), ()):
            if path.stat().st_size == len(content) and path.read_bytes() == content:
                return path

        def is_free(name: Path) -> bool:
            return name_key(name) not in self._stems and not os.path.lexists(_label_file(Path(f"{name}{suffix}")))

        _create(path := Path(f"{self._names.take(stem, is_free)}{suffix}"), content)
        return path

    def _rows(self, result: Result) -> str:
        first, second = result["boxes"].double().chunk(2, dim=1)
        extent = torch.tensor([result["width"], result["height"]] * 2)
        fractions = torch.cat([(first + second) / 2, second - first], dim=1) / extent
        has_area = (second - first >= _SMALLEST_SIDE).all(1)
        return "".join(
            f"{self._class_numbers[label - 1]} {x:.6f} {y:.6f} {width:.6f} {height:.6f}\n"
            for label, (x, y, width, height) in zip(
                result["labels"][has_area].tolist(), fractions[has_area].tolist(), strict=True
            )
        )


def _label_file(picture: Path) -> Path:
    images = next(folder for folder in picture.parents if folder.name == "images")
    return images.with_name("labels") / picture.relative_to(images).with_suffix(".txt")


def _open_data_set(folder: Path, class_names: Sequence[str]) -> list[int]:
    """Start a data set, or go on with one. Gives its number for each of the model's classes."""
    description = folder / "data.yaml"
    if not os.path.lexists(description):
        if walk(str(folder / "labels")).files:
            raise UserError(f"{folder} has labels, but no data.yaml to name their classes; choose another folder")
        fields = {"train": "images", "names": list(class_names)}
        _create(description, yaml.safe_dump(fields, allow_unicode=True, sort_keys=False, encoding="utf-8"))
        return list(range(len(class_names)))
    try:
        names = yaml.safe_load(description.read_bytes())["names"]
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        numbers = {str(name): int(number) for number, name in pairs if not isinstance(name, list | dict)}
    except (yaml.YAMLError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise UserError(f"{description} does not name a data set's classes; choose another folder") from error
    if missing := [name for name in class_names if name not in numbers]:
        raise UserError(f"{description} lacks the model's class {missing[0]!r}; add it, or choose another folder")
    return [numbers[name] for name in class_names]


def _create(path: Path, content: bytes) -> None:
    """Write a new file, or fail. A part of one would pass for somebody's work in the next run."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("xb")
    try:
        with file:
            file.write(content)
    except BaseException:
        path.unlink()
        raise
