"""Relate one list of class names to another."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

# VOC's names for classes that COCO has too.
_SYNONYMS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}


def match_classes(ours: Sequence[str], theirs: Sequence[str]) -> NDArray[np.int64]:
    """A table from each of our labels to their label of the same name, or to 0. Labels run from 1."""
    exact = {name: label for label, name in enumerate(theirs, 1)}
    loose = {loose_name(name): label for name, label in exact.items() if name not in ours}
    return np.array([0, *(exact.get(name) or loose.get(loose_name(name), 0) for name in ours)], dtype=np.int64)


def loose_name(name: str) -> str:
    """A name without its case, spaces, hyphens and underscores, and in COCO's wording."""
    squeezed = re.sub(r"[\s_-]", "", name.casefold())
    return _SYNONYMS.get(squeezed, squeezed)
