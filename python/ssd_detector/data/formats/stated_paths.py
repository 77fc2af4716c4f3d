"""Follow the paths that ``data.yaml`` or ``obj.data`` state, which were often written for another place."""

import os
from collections.abc import Sequence

from ssd_detector.data.names import PICTURE_WORDS, path_parts, shared_start, words
from ssd_detector.data.splits import split_named_in
from ssd_detector.data.tree import Tree


def follow(paths: Sequence[str], bases: Sequence[str], *, leading: int) -> list[str | None]:
    """Find each path under one base, as it is written or without a start that the ``leading`` first ones share.

    All paths move together. A missing folder is therefore never replaced by another that ends in the same way.
    """
    written = [os.path.expanduser(path.strip().replace("\\", "/")) for path in paths]
    parts = [path_parts(path) for path in written]
    shared = parts[0][: shared_start(*(own[:-1] for own in parts[:leading]))] if parts else []
    counts = list(range(len(shared) + 1))
    if shared[:1] == [".."]:
        counts.insert(0, 1)  # Roboflow writes ../train/images for a folder that is beside the file

    def under(base: str, index: int, count: int) -> str | None:
        own = parts[index]
        if count and split_named_in(*own[-2:]) and not split_named_in(*own[count:]):
            return None  # without its split's name, the path would lead to another split
        path = os.path.normpath(os.path.join(base, *own[count:]) if count else os.path.join(base, written[index]))
        return path if os.path.exists(path) else None

    def alone(index: int) -> str | None:
        """A path from another computer that shares no start with the rest can still end in its split's folder."""
        own = parts[index]
        if not (written[index].startswith(("/", "../")) or ":" in written[index]) or not split_named_in(*own[-2:]):
            return None
        return next(filter(None, (under(bases[0], index, count) for count in range(1, len(own)))), None)

    found: list[str | None] = [None] * len(paths)
    for base, count in ((base, count) for count in counts for base in bases):
        moved = [under(base, index, count if own[:count] == shared[:count] else 0) for index, own in enumerate(parts)]
        if any(moved[:leading]):
            found = moved
            break
    return [path or alone(index) for index, path in enumerate(found)]


def include_with_labels(tree: Tree, folder: str) -> None:
    """Add a folder of pictures, and the folder where YOLO keeps their labels."""
    tree.include(folder)
    parts = folder.split(os.sep)
    for place in reversed(range(len(parts))):
        if names := PICTURE_WORDS.intersection(words(parts[place])):
            labels = (
                "labels"
                if PICTURE_WORDS.issuperset(words(parts[place]))
                else parts[place].replace(min(names), "labels")
            )
            tree.include(os.sep.join([*parts[:place], labels, *parts[place + 1 :]]))
            return
