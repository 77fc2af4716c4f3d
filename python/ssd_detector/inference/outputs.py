"""What the writers of drawings and of labels share."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image

from ssd_detector.data.images import load_image
from ssd_detector.data.pixels import as_bytes
from ssd_detector.inference.sources import Item

Result = dict[str, Any]


class Names:
    """Gives each source a name of its own: ``NAME``, or else ``NAME-2``, ``NAME-3`` and so on."""

    def __init__(self) -> None:
        self._requests: Counter[str] = Counter()
        self._taken: set[str] = set()

    def take(self, stem: Path, is_free: Callable[[Path], bool]) -> Path:
        while True:
            self._requests[name_key(stem)] += 1
            number = self._requests[name_key(stem)]
            name = stem if number == 1 else stem.with_name(f"{stem.name}-{number}")
            if name_key(name) not in self._taken and is_free(name):
                self._taken.add(name_key(name))
                return name


def name_key(name: Path) -> str:
    """Some file systems ignore case."""
    return str(name).casefold()


def picture_of(item: Item) -> Image.Image:
    return load_image(str(item.path)) if item.pixels is None else Image.fromarray(as_bytes(item.pixels))


def with_failure(result: Result, output: object, error: Exception) -> Result:
    """The result of a picture whose output could not be written. The other pictures go on."""
    reason = getattr(error, "strerror", None) or error
    return {"error": f"cannot write {output} ({reason})"} | result
