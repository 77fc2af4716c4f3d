"""What splits are called, and how data without any is divided."""

import hashlib
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TypeVar

from ssd_detector.data.images import fingerprint
from ssd_detector.data.names import file_stem, shared_start, words

Item = TypeVar("Item")

HELD_OUT_SHARE = 0.2
STANDARD_NAMES = ("train", "val", "trainval", "test")
_SPLIT_WORD = re.compile(r"(trainval|train|val|test)(?:ing|id|idation)?(?:set|data|dataset|images|imgs|labels)?")
_ROBOFLOW_COPY = re.compile(r"(_[A-Za-z]{3,4})?\.rf\.[0-9a-f]+$")
_EDITED_COPY = re.compile(r"([ _-]+(aug|augmented|copy|[hv]?flip|flipped|rot|rotated)[ _()\d-]*)+$", re.IGNORECASE)


def canonical_name(name: str) -> str | None:
    """``val`` for ``Valid``, ``validation`` or ``val2017``, and so on; ``None`` for any other kind of name."""
    found = _SPLIT_WORD.fullmatch(name.lower().rstrip("0123456789"))
    return found[1] if found else None


def split_named_in(*parts: str) -> str | None:
    """The split that the first telling part of a path mentions, as ``TrainSet`` or ``instances_val2017`` do."""
    for part in parts:
        names = set(filter(None, map(canonical_name, words(part))))
        if len(names) == 1 or names == {"train", "val"}:
            return "".join(sorted(names))
    return None


def splits_of_paths(paths: Sequence[Sequence[str]]) -> list[str | None]:
    """The split that each path, given as its parts, stands for.

    Splits are told apart at one depth. A class folder named ``train`` at another depth therefore changes nothing.
    """
    for parts in zip(*paths, strict=False):
        names = [split_named_in(part) for part in parts]
        if all(names) and len(set(names)) > 1:
            return names
    shared = shared_start(*paths)
    names = [split_named_in(*path[shared:]) for path in paths]
    return names if any(names) else [split_named_in(*path[:shared][::-1]) for path in paths]


def copies(paths: Iterable[str]) -> dict[str, str]:
    """For each file that has the same content as others among ``paths``, the one of them with the first stem."""
    links = defaultdict(list)  # a file is read once, however many links it has
    sizes = {}
    for path in paths:
        with suppress(OSError):
            status = os.stat(path)
            links[(status.st_dev, status.st_ino) if status.st_ino else path].append(path)
            sizes[path] = status.st_size
    groups = [list(links.values())]
    settled = []
    for key in (sizes.get, _last_bytes, fingerprint):  # each costs more, and is asked of fewer files
        alike = defaultdict(list)
        for index, group in enumerate(groups):
            for names in group:
                with suppress(OSError):  # such a file is named when it is read
                    alike[index, key(names[0])].append(names)
        settled += [group[0] for group in alike.values() if len(group) == 1]
        groups = [group for group in alike.values() if len(group) > 1]
    settled += [[path for names in group for path in names] for group in groups]
    return {path: first for same in settled if len(same) > 1 for first in [min(same, key=file_stem)] for path in same}


def _last_bytes(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 32, 0))
        return file.read(32)


def hold_out(items: Sequence[Item], path: Callable[[Item], str]) -> tuple[list[Item], list[Item]]:
    """Divide pictures into about four fifths to train on and one fifth to validate on.

    A picture's side depends on the stem of its original alone, so it survives moving, converting or extending the
    data, and copies stay together. The one exception keeps tiny data usable: each side gets at least one stem.
    """
    paths = list(map(path, items))
    same = copies(paths)
    stems = [_ROBOFLOW_COPY.sub("", file_stem(same.get(own, own))) for own in paths]
    known = set(stems)
    stems = [original if (original := _EDITED_COPY.sub("", stem)) in known else stem for stem in stems]
    draws = list(map(_draw, stems if len(set(stems)) > 1 else map(file_stem, paths)))
    distinct = sorted(set(draws))
    limit = min(max(HELD_OUT_SHARE, distinct[0]), distinct[-2]) if len(distinct) > 1 else -1.0
    train = [item for item, draw in zip(items, draws, strict=True) if draw > limit]
    val = [item for item, draw in zip(items, draws, strict=True) if draw <= limit]
    return train, val


def _draw(stem: str) -> float:
    # macOS decomposes accents in file names, and other systems do not.
    digest = hashlib.sha256(unicodedata.normalize("NFC", stem).encode(errors="surrogateescape")).digest()
    return int.from_bytes(digest[:6], "big") / 2**48
