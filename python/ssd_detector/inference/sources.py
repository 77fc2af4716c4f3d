"""Turn whatever the user names into a flat run of pictures."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ssd_detector.data.images import IMAGE_SUFFIXES
from ssd_detector.errors import UserError
from ssd_detector.inference.detector import as_pixels
from ssd_detector.inference.video import VIDEO_SUFFIXES, VideoReader

# Drawn files carry this before their suffix, so that they can neither replace an original nor be taken for one.
DRAWN_MARK = ".detections"
# Pillow cannot read a phone's HEIC photographs, but a folder of them deserves a report, not silence.
_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES | {".heic", ".heif"}


@dataclass(frozen=True)
class Item:
    """One picture to detect in, or one source that could not be read."""

    name: str | None  # the path, or None for a picture in memory
    drawn_stem: Path = Path()  # where its drawing goes within the output folder
    pixels: Tensor | None = None  # [3, H, W] in 0-255; None for an image file, which is decoded later
    frame: int | None = None
    frame_rate: float = 0
    error: str | None = None


def read_items(sources: Any) -> Iterator[Item]:
    """Walk the sources in order. Every source gets a ``drawn_stem`` of its own."""
    taken: dict[str, int] = {}

    def unique(stem: Path) -> Path:
        key = str(stem).casefold()  # some file systems ignore case
        taken[key] = taken.get(key, 0) + 1
        return stem if taken[key] == 1 else unique(stem.with_name(f"{stem.name}-{taken[key]}"))

    for position, source in enumerate(_flatten(sources)):
        if not isinstance(source, str | os.PathLike):
            yield Item(None, unique(Path(str(position))), _copy_pixels(source))
            continue
        for entry in _list_files(os.path.expanduser(source)):
            if isinstance(entry, Item):
                yield entry
                continue
            path, relative = entry
            stem = unique(relative.with_suffix(""))
            yield from _frames(path, stem) if relative.suffix.lower() in VIDEO_SUFFIXES else [Item(path, stem)]


def _flatten(sources: Any) -> Iterator[Any]:
    is_array = isinstance(sources, np.ndarray | Tensor)
    if sources.ndim == 4 if is_array else isinstance(sources, Iterable) and not isinstance(sources, str):
        for source in sources:
            yield from _flatten(source)
    else:
        yield sources


def _copy_pixels(picture: Any) -> Tensor:
    """Copy at once, since a generator may reuse or close what it gave."""
    return as_pixels(picture.detach().to("cpu", copy=True) if isinstance(picture, Tensor) else picture)


def _list_files(source: str) -> list[tuple[str, Path] | Item]:
    """Each file's path and its name within the source, or an item that says what is wrong."""
    if not os.path.exists(source):
        return [Item(source, error=f"{source}: no such file or folder")]
    if not os.path.isdir(source):
        return [(source, Path(Path(source).name))]

    entries: list[tuple[str, Path] | Item] = []

    def report(error: OSError) -> None:
        entries.append(Item(error.filename, error=f"{error.filename}: cannot list the folder ({error.strerror})"))

    visited = set()  # links may lead in a circle
    for folder, subfolders, names in os.walk(source, onerror=report, followlinks=True):
        visited.add(os.path.realpath(folder))
        subfolders[:] = sorted(
            name for name in subfolders if name[0] != "." and os.path.realpath(Path(folder, name)) not in visited
        )
        within = Path(folder).relative_to(source)
        entries += [(os.path.join(folder, name), within / name) for name in sorted(names) if _is_original(name)]
    return entries or [Item(source, error=f"{source}: no pictures or video in this folder")]


def _is_original(name: str) -> bool:
    stem, suffix = os.path.splitext(name.lower())
    return suffix in _SUFFIXES and name[0] != "." and not stem.endswith(DRAWN_MARK)


def _frames(path: str, stem: Path) -> Iterator[Item]:
    try:
        video = VideoReader(path)
        for frame, pixels in enumerate(video):
            yield Item(path, stem, pixels, frame, video.frame_rate)
    except UserError as error:
        yield Item(path, error=str(error))
