"""Image files as upright 8-bit RGB pictures."""

import hashlib
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from ssd_detector.errors import UserError

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".mpo", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
# Pillow goes by content, and would otherwise hand PostScript named ".jpg" to Ghostscript.
_DECODERS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_DECODING_ERRORS = (OSError, SyntaxError, ValueError, EOFError, struct.error, Image.DecompressionBombError)
# A JPEG's comment or a PNG's "Comment" text. It keeps a picture that we drew out of data sets, whatever its name.
DRAWN_COMMENT = "drawn by ssd-ext"
_HASHED_BYTES = 1 << 14
_JPEG_END = b"\xff\xd9"
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)


class UnreadableImageError(UserError):
    """A missing, truncated or unknown image file. ``reason`` is the message without the path."""

    reason = ""


def load_image(path: str | os.PathLike[str], *, at_least: tuple[int, int] | None = None) -> Image.Image:
    """Decode a file as an upright RGB picture, or raise :class:`UnreadableImageError`.

    Args:
        at_least: an upright (width, height). A JPEG is then decoded at 1/2, 1/4 or 1/8 of its size if that still
            covers it, which is faster.
    """
    with _opened(path) as image:
        if at_least is not None:
            width, height = _upright_size(at_least, image)
            image.draft(None, (max(width, 1), max(height, 1)))
        return upright_rgb(image)


def upright_rgb(image: Image.Image) -> Image.Image:
    """Apply a picture's EXIF orientation and bring it to 8-bit RGB. An alpha channel is dropped."""
    turn = _TURNS.get(_orientation(image))
    image.load()
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's own conversion clips at 255, which turns deep pictures white.
        pixels = np.nan_to_num(np.asarray(image, dtype=np.float32))
        peak = pixels.max(initial=0)
        white = 65535 if image.mode.startswith("I;16") or peak > 255 else 1 if image.mode == "F" and peak <= 1 else 255
        image = Image.fromarray((pixels * (255 / white)).round().clip(0, 255).astype(np.uint8))
    elif image.mode == "P":
        image = image.convert("RGBA")
    if image.mode != "RGB":
        image = image.convert("RGB")
    if turn is not None:
        image = image.transpose(turn)
        image.info = {}  # or a second call would turn it again
    return image


def probe_image(path: str | os.PathLike[str]) -> tuple[int, int]:
    """The upright (width, height) of a file that is whole, found without decoding where the format allows."""
    with _opened(path) as image:
        size = _upright_size(image.size, image)
        if image.format == "PNG":
            image.verify()
            return size
        if image.format in ("JPEG", "MPO"):
            file = image.fp  # type: ignore[attr-defined]
            file.seek(-len(_JPEG_END), os.SEEK_END)
            # Phones append data after the end marker, so its absence proves nothing.
            if file.read() != _JPEG_END:
                image.draft(None, (1, 1))
                image.load()
            return size
        return upright_rgb(image).size


def fingerprint(path: str | os.PathLike[str], pixels: int) -> str:
    """16 hexadecimal digits that are the same for a picture of ``pixels`` pixels and for its copies."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        digest = hashlib.sha256(str(size).encode())
        # In a compressed stream, a change anywhere moves all that follows it.
        if size > 4 * _HASHED_BYTES and file.read(2) in (b"\xff\xd8", b"\x89P"):
            for start in (size // 2, size - _HASHED_BYTES):
                file.seek(start)
                digest.update(file.read(_HASHED_BYTES))
        else:
            file.seek(0)
            while block := file.read(1 << 20):
                digest.update(block)
    # Blank frames are equal without being copies of one photograph, so their names tell them apart.
    if size < 1024 + pixels / 32 and load_image(path, at_least=(1, 1)).getcolors(1):
        digest.update(os.fsencode(os.path.basename(path)))
    return digest.hexdigest()[:16]


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[Image.Image]:
    try:
        with open(path, "rb") as file:
            yield Image.open(file, formats=_DECODERS)
    except (*_DECODING_ERRORS, KeyError) as cause:  # KeyError: a Pillow too old for the last decoder
        unknown = isinstance(cause, UnidentifiedImageError | KeyError)
        detail = "not a known image format" if unknown else getattr(cause, "strerror", None) or cause
        error = UnreadableImageError(f"{path}: cannot read the image ({detail})")
        error.reason = f"cannot read the image ({detail})"
        raise error from cause


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these itself
        return 1
    try:
        # The base method reads the header only; PNG's override decodes the whole picture first.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except _DECODING_ERRORS:
        return 1
    return orientation if isinstance(orientation, int) else 1


def _upright_size(size: tuple[int, int], image: Image.Image) -> tuple[int, int]:
    return (size[1], size[0]) if _orientation(image) in _SIDEWAYS else size
