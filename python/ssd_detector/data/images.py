"""Image files as upright 8-bit RGB pictures."""

import hashlib
import os
import re
import stat
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from typing import IO, Any, NamedTuple, ParamSpec, TypeVar

import numpy as np
from PIL import ExifTags, Image

from ssd_detector.data.conversion import flatten, to_bytes
from ssd_detector.errors import UserError

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".mpo", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
MAX_PIXELS = 300_000_000  # the largest phone cameras have 200 million
# Pillow goes by content, and would otherwise hand PostScript named ".jpg" to Ghostscript.
_DECODERS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_PAST_PILLOWS_LIMIT = (Image.DecompressionBombError, Image.DecompressionBombWarning)
_DECODING_ERRORS = (
    OSError,
    SyntaxError,
    ValueError,
    EOFError,
    LookupError,
    TypeError,
    RuntimeError,
    struct.error,
    *_PAST_PILLOWS_LIMIT,
)
# A JPEG's comment or a PNG's "Comment" text. It keeps a picture that we drew out of data sets, whatever its name.
DRAWN_COMMENT = "drawn by ssd-ext"
_HASHED_BYTES = 1 << 14
_LATE_ORIENTATION = re.compile(rb"eXIf|[tzi][ET]Xt(exif|Raw profile type exif|XML:com.adobe.xmp)")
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
SIDEWAYS = (5, 6, 7, 8)
_limit_lock = threading.Lock()
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class UnreadableImageError(UserError):
    """A missing, truncated or unknown image file. ``reason`` is the message without the path."""

    reason = ""


class Header(NamedTuple):
    """A picture's upright size, and its EXIF orientation from 1 to 8."""

    width: int
    height: int
    orientation: int


def _up_to_our_limit(read: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Pillow's size limit is lower and holds for the whole process, so it is raised only for a file that it refuses."""

    @wraps(read)
    def retrying(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        try:
            return read(*args, **kwargs)
        except UnreadableImageError as error:
            if not isinstance(error.__cause__, _PAST_PILLOWS_LIMIT):
                raise
        with _limit_lock:
            hosts_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
            try:
                return read(*args, **kwargs)
            finally:
                Image.MAX_IMAGE_PIXELS = hosts_limit

    return retrying


@_up_to_our_limit
def load_image(path: str | os.PathLike[str], *, at_least: tuple[int, int] | None = None) -> Image.Image:
    """Decode a file as an upright RGB picture, or raise :class:`UnreadableImageError`.

    Args:
        at_least: an upright (width, height). A JPEG is then decoded at 1/2, 1/4 or 1/8 of its size if that still
            covers it, which is faster.
    """
    with _file(path) as file:
        image = _identify(file)
        if at_least is not None and image.format in ("JPEG", "MPO"):
            width, height = at_least[::-1] if _orientation(image) in SIDEWAYS else at_least
            image.draft(None, (max(width, 1), max(height, 1)))
        return _decode(image, file)


def upright_rgb(image: Image.Image) -> Image.Image:
    """Apply a picture's EXIF orientation and bring it to 8-bit RGB."""
    image.load()  # a PNG may give its orientation after its pixels, and Pillow turns a TIFF as it loads it
    return _turned(_rgb(image), image)


@_up_to_our_limit
def read_header(path: str | os.PathLike[str]) -> Header:
    """Describe a file that is whole, without decoding it where the format allows."""
    with _file(path) as file:
        if size := _plain_jpeg_size(file):
            return Header(*size, 1)
        image = _identify(file)
        if image.format == "TIFF":
            orientation = _orientation(image)
            return Header(*_decode(image, file).size, orientation)
        size = image.size
        if image.format in ("JPEG", "MPO"):
            file.seek(-len(_JPEG_END), os.SEEK_END)
            if file.read() != _JPEG_END:  # phones append data after the end marker, so its absence proves nothing
                image.draft(None, (1, 1))
                image.load()
        elif image.format == "PNG":
            file.seek(0)
            content = file.read()
            image.load() if _LATE_ORIENTATION.search(content, content.rfind(b"IDAT")) else image.verify()
        else:
            image.load()
        orientation = _orientation(image)
        width, height = size[::-1] if orientation in SIDEWAYS else size
        return Header(width, height, orientation)


def probe_image(path: str | os.PathLike[str]) -> tuple[int, int]:
    """The upright (width, height) of a file that is whole."""
    return read_header(path)[:2]


def has_drawn_comment(path: str | os.PathLike[str]) -> bool:
    """Whether we drew this file, so that it belongs to no data set and may be replaced."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return DRAWN_COMMENT.encode() in file.read(512)


def fingerprint(path: str | os.PathLike[str]) -> str:
    """16 hexadecimal digits that are the same for a picture's file and for its copies."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        digest = hashlib.sha256(str(size).encode())
        # In a compressed stream, a change anywhere moves all that follows it.
        is_sampled = size > 4 * _HASHED_BYTES and file.read(2) in (b"\xff\xd8", b"\x89P")
        if is_sampled:
            for start in (size // 2, size - _HASHED_BYTES):
                file.seek(start)
                digest.update(file.read(_HASHED_BYTES))
        else:
            file.seek(0)
            while block := file.read(1 << 20):
                digest.update(block)
    # Blank frames are equal without being copies of one photograph, so their names tell them apart.
    if size < _HASHED_BYTES and _is_blank(path, size):
        digest.update(os.fsencode(os.path.basename(path)))
    return digest.hexdigest()[:16]


def _is_blank(path: str | os.PathLike[str], size: int) -> bool:
    with suppress(UnreadableImageError), _file(path) as file:
        image = _identify(file)
        return size < 1024 + image.width * image.height / 32 and image.convert("RGB").getcolors(1) is not None
    return False


@contextmanager
def _file(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Open a picture's file, and turn whatever goes wrong in decoding it into :class:`UnreadableImageError`."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe would wait for ever
            raise OSError("not a regular file")
        with open(path, "rb") as file:
            yield file
    except _DECODING_ERRORS as cause:
        detail = getattr(cause, "strerror", None) or cause
        if isinstance(cause, _PAST_PILLOWS_LIMIT):
            detail = f"it is over the limit of {MAX_PIXELS:,} pixels"
        reason = f"cannot read the image ({detail})"
        error = UnreadableImageError(f"{path}: {reason}")
        error.reason = reason
        raise error from cause


def _plain_jpeg_size(file: IO[bytes]) -> tuple[int, int] | None:
    """The size of a whole JPEG without EXIF. Pillow's parser would take a third of the time of checking a data set."""
    start, place, size = file.read(4096), 2, None
    while start.startswith(b"\xff\xd8") and place + 10 < len(start):
        marker, length, bits, height, width, channels = struct.unpack_from(">HHBHHB", start, place)
        if marker in (0xFFC0, 0xFFC2) and bits == 8 and channels in (1, 3) and 0 < width * height <= MAX_PIXELS:
            size = width, height
        elif marker == 0xFFDA:  # the pixels start
            file.seek(-len(_JPEG_END), os.SEEK_END)
            return size if file.read() == _JPEG_END else None
        elif marker not in (0xFFC4, 0xFFDB, 0xFFDD, 0xFFE0, 0xFFE2, 0xFFFE):  # tables, JFIF, colour profile, comment
            break
        place += 2 + length
    return None


def _identify(file: IO[bytes]) -> Any:
    """As ``Image.open``, but with our decoders and our size limit."""
    file.seek(0)
    start = file.read(16)
    for name in _DECODERS:
        if name not in Image.OPEN:
            Image.preinit() if name in _DECODERS[:5] else Image.init()
        decoder, accepts = Image.OPEN.get(name, (None, None))
        if decoder and accepts and (verdict := accepts(start)) and not isinstance(verdict, str):
            file.seek(0)
            image: Any = decoder(file, "")
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"{image.width}x{image.height} is over the limit of {MAX_PIXELS:,} pixels")
            return image
    raise ValueError("not a known image format")


def _decode(image: Any, file: IO[bytes]) -> Image.Image:
    if image.format == "TIFF" and image.is_animated and len(image.getbands()) == 1 and image.mode != "P":
        bands = _tiff_bands(file)
        if len(bands) > 1:
            return Image.fromarray(np.dstack(bands)) if bands[0].dtype == np.uint8 else to_bytes(np.dstack(bands))
    if image.format in ("PNG", "TIFF") and re.search("RGB.?;16", str(image.tile[0].args)):
        high, low = (np.asarray(own)[..., :3] for own in (image, _low_bytes(_identify(file))))
        return _turned(to_bytes(high.astype(np.uint16) << 8 | low), image)
    if (
        image.format == "PPM"
        and image.mode == "RGB"
        and image.tile[0].codec_name == "ppm"
        and image.tile[0].args[1] > 255
    ):
        file.seek(image.tile[0].offset)
        return to_bytes(np.frombuffer(file.read(), ">u2").reshape(image.height, image.width, 3))
    return upright_rgb(image)


def _tiff_bands(file: IO[bytes]) -> list[Any]:
    """The pages that have the first one's size. Smaller ones are previews."""
    image = _identify(file)
    size, bands = image.size, []
    with suppress(EOFError):
        for page in range(4):
            image.seek(page)
            if image.size != size:
                break
            bands.append(np.asarray(image))
    if len(bands) not in (1, 3):
        raise ValueError("its pages are bands or frames, and only three bands make a picture; save one to three as RGB")
    return bands


def _low_bytes(image: Any) -> Any:
    """Pillow keeps only the high byte of 16-bit colour. Told the opposite byte order, it keeps the low one."""
    swaps = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

    def swapped(args: Any) -> Any:
        if isinstance(args, tuple):
            return (swapped(args[0]), *args[1:])
        return args[:-1] + swaps[args[-1]]

    image.tile = [tile._replace(args=swapped(tile.args)) for tile in image.tile]
    return image


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        image = to_bytes(np.asarray(image))
    elif image.has_transparency_data:
        image = flatten(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _turned(picture: Image.Image, original: Image.Image) -> Image.Image:
    turn = None if original.format == "TIFF" else _TURNS.get(_orientation(original))
    if turn is not None:
        picture = picture.transpose(turn)
        picture.info = {}  # or a second call would turn it again
    return picture


def _orientation(image: Image.Image) -> int:
    try:
        # The base method reads what is known so far; PNG's override decodes the whole picture first.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except _DECODING_ERRORS:
        return 1
    return orientation if isinstance(orientation, int) and orientation in _TURNS else 1
