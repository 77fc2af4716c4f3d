"""Pictures and boxes that a program hands over."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ssd_detector.data.listing import Annotation, Box, Entry, Listing
from ssd_detector.data.names import clean_name
from ssd_detector.data.splits import canonical_name
from ssd_detector.errors import UserError


def read(
    images: Sequence[str | os.PathLike[str]],
    boxes: Sequence[Any],
    names: Sequence[Sequence[str]],
    class_names: Sequence[str],
    split: str | Sequence[str] | None,
) -> Listing:
    """The arguments are those of :meth:`Dataset.from_boxes`."""
    own_splits = [split or "train"] * len(images) if split is None or isinstance(split, str) else split
    for what, values in (("boxes", boxes), ("names", names), ("split", own_splits)):
        if len(values) != len(images):
            raise UserError(f"{what} has {len(values)} item(s) for {len(images)} picture(s)")
    splits = defaultdict(list)
    for image, corners, own_names, name in zip(images, boxes, names, own_splits, strict=True):
        rows = np.array(corners.tolist() if hasattr(corners, "tolist") else corners, dtype=float)
        if isinstance(own_names, str) or not all(isinstance(own, str) for own in own_names):
            raise UserError(f"{image}: expected a list with a class name for each box, got {own_names!r}")
        if rows.shape != (len(own_names), 4) and (rows.size or len(own_names)):
            raise UserError(f"{image}: expected {len(own_names)} x 4 numbers for its names, got shape {rows.shape}")
        objects = [Box(clean_name(own), *row) for own, row in zip(own_names, rows.reshape(-1, 4).tolist(), strict=True)]
        path = os.path.abspath(os.path.expanduser(image))
        splits[canonical_name(name) or name].append(Entry(path, path, partial(Annotation, objects, "pixels")))
    return Listing("python", {name: own.copy for name, own in splits.items()}, list(map(clean_name, class_names)))
