"""What splits are called, and how data without any is divided."""

import hashlib
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

Item = TypeVar("Item")

HELD_OUT_SHARE = 0.2
STANDARD_NAMES = ("train", "val", "trainval", "test")
_SPELLINGS = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
_SPLIT_WORD = re.compile(r"(?<![a-z])(trainval|train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?)(?![a-z])")


def _standard(word: str) -> str:
    return _SPELLINGS.get(word, word)


def canonical_name(name: str) -> str | None:
    """``val`` for ``Valid``, ``validation`` or ``val2017``, and so on; ``None`` for any other kind of name."""
    word = _standard(name.lower().rstrip("0123456789"))
    return word if word in STANDARD_NAMES else None


def split_named_in(parts: Iterable[str]) -> str | None:
    """The split that the last telling part of a path mentions, as ``train_images`` or ``instances_val2017`` do."""
    words = _SPLIT_WORD.findall("/".join(parts).lower())
    return _standard(words[-1]) if words else None


def hold_out(items: Sequence[Item], stem: Callable[[Item], str]) -> tuple[list[Item], list[Item]]:
    """Divide items into about four fifths to train on and one fifth to validate on.

    An item's side depends on its file stem alone, so it survives moving, converting or extending the data. The one
    exception keeps tiny data usable: of two or more stems, each side gets at least one.
    """
    draws = [_draw(stem(item)) for item in items]
    distinct = sorted(set(draws))
    limit = min(max(HELD_OUT_SHARE, distinct[0]), distinct[-2]) if len(distinct) > 1 else -1.0
    train = [item for item, draw in zip(items, draws, strict=True) if draw > limit]
    val = [item for item, draw in zip(items, draws, strict=True) if draw <= limit]
    return train, val


def _draw(stem: str) -> float:
    # macOS decomposes accents in file names, and other systems do not.
    digest = hashlib.sha256(unicodedata.normalize("NFC", stem).encode(errors="surrogateescape")).digest()
    return int.from_bytes(digest[:6], "big") / 2**48
