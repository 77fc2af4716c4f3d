"""What the names of files, folders and classes say, however they are spelled."""

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import takewhile

from ssd_detector.data.images import IMAGE_SUFFIXES

PICTURE_WORDS = {"data", "image", "images", "img", "imgs", "jpeg", "jpegimages", "photos", "pictures"}
LABEL_WORDS = {"ann", "annotation", "annotations", "annots", "instances", "label", "labels", "txt", "xml", "xmls"}
KIND_WORDS = PICTURE_WORDS | LABEL_WORDS  # they say what kind of file a folder holds, and nothing of its subject
MASK_WORDS = {"depth", "mask", "masks", "panoptic", "seg", "segmentation", "stuff", "trimaps"}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+|[^A-Za-z0-9\s_./\\()-]+")
_INVISIBLE = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1f\x7f\u200b\ufeff]")


@lru_cache(maxsize=1 << 16)
def words(name: str) -> tuple[str, ...]:
    """``TrainSet_02`` has the words train, set and 2."""
    return tuple(word.lower().lstrip("0") or "0" for word in _WORD.findall(name))


def path_parts(path: str) -> list[str]:
    """The parts of a path written on any system."""
    return [part for part in path.strip().replace("\\", "/").split("/") if part not in ("", ".")]


def shared_start(*paths: Sequence[str]) -> int:
    """How many parts all of the paths start with."""
    return sum(takewhile(bool, (len(set(parts)) == 1 for parts in zip(*paths, strict=False))))


def by_folder(paths: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for path in paths:
        groups.setdefault(path.rpartition(os.sep)[0], []).append(path)
    return groups


def suffix(path: str) -> str:
    return "." + path.rpartition(".")[2].rstrip().lower()


def is_picture(path: str) -> bool:
    return suffix(path) in IMAGE_SUFFIXES


def file_stem(path: str) -> str:
    return path.rpartition(os.sep)[2].rsplit(".", 1)[0]


def name_key(path: str) -> str:
    """A file's name without its folders, its case, or a particular encoding of its accents."""
    return unicodedata.normalize("NFC", path.replace("\\", "/").rpartition("/")[2].strip().lower())


def stem_key(path: str) -> str:
    return name_key(path).rpartition(".")[0].rstrip()


@lru_cache(maxsize=4096)
def clean_name(name: str) -> str:
    """One spelling for class names that differ only in spaces, invisible characters, or how accents are encoded."""
    return unicodedata.normalize("NFC", " ".join(_INVISIBLE.sub("", name).split()))
