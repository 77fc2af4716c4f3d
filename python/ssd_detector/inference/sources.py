"""Turn whatever the user names into a flat run of pictures."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ssd_detector.data.images import IMAGE_SUFFIXES
from ssd_detector.data.pixels import as_pixels
from ssd_detector.data.walk import walk
from ssd_detector.errors import UserError
from ssd_detector.inference.video import VIDEO_SUFFIXES, Frame, read_video

# Pillow cannot read a phone's HEIC photographs, but a folder of them deserves a report, not silence.
_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES | {".heic", ".heif"}


@dataclass(frozen=True)
class Item:
    """One picture to detect in, or one source that could not be read."""

    path: str | None  # None for a picture in memory
    stem: Path = Path()  # its subfolder within the source and its name, after which outputs are named
    pixels: Tensor | None = None  # [3, H, W] in 0-255; None for an image file, which is decoded later
    size: tuple[int, int] | None = None  # height and width, once known
    frame: Frame | None = None
    is_last_frame: bool = False
    error: str | None = None


def read_items(sources: Any) -> Iterator[Item]:
    """Go through the sources in order."""
    for position, source in enumerate(_flatten(sources)):
        if not isinstance(source, str | os.PathLike):
            yield Item(None, Path(str(position)), _copy_pixels(source))
            continue
        for item in _list_files(os.path.expanduser(source)):
            is_video = item.error is None and _suffix(str(item.path)) in VIDEO_SUFFIXES
            yield from _frames(item) if is_video else [item]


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


def _list_files(source: str) -> list[Item]:
    if os.path.isfile(source):
        return [Item(source, Path(Path(source).stem))]
    if not os.path.isdir(source):
        reason = "is not a regular file" if os.path.exists(source) else "no such file or folder"
        return [Item(source, error=f"{source}: {reason}")]
    found = walk(source)
    items = [
        Item(path, Path(path).relative_to(source).with_suffix("")) for path in found.files if _suffix(path) in _SUFFIXES
    ]
    items += [
        Item(path, error=f"{path}: {reason}")
        for path, reason in found.unreadable.items()
        if _suffix(path) in _SUFFIXES or os.path.isdir(path)
    ]
    return items or [Item(source, error=f"{source}: no pictures or video in this folder")]


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def _frames(video: Item) -> Iterator[Item]:
    """Each frame waits for the next, so that the last one can be marked."""
    waiting, damage = None, None
    try:
        for frame, pixels in read_video(str(video.path)):
            if waiting is not None:
                yield waiting
            waiting = replace(video, pixels=pixels, frame=frame)
    except UserError as error:
        damage = replace(video, error=str(error))
    if waiting is not None:
        yield replace(waiting, is_last_frame=True)
    if damage is not None:
        yield damage
