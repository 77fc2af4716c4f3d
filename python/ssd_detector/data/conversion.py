"""Bring deep and transparent pixels to 8 bits a channel without losing what they show."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageStat

_WHITES = (1, 255, 1023, 4095, 16383, 65535)  # of fractions, and of sensors with 8 to 16 bits


def to_bytes(values: NDArray[Any]) -> Image.Image:
    """Scale ``[H, W]`` or ``[H, W, 3]`` values by their sensor's range, or stretch them if they use little of it."""
    pixels = values.astype(np.float32)
    known = np.isfinite(pixels)
    if not known.all():
        pixels[~known] = pixels[known].min() if known.any() else 0
    low, high = _range(pixels)
    white = next((white for white in _WHITES if high <= white and low >= 0), None)
    widened = white == 65535 and not (pixels % 257).any()  # 8-bit values saved as 16-bit ones
    if white is not None and (high - low >= white / 4 or high == low or widened):
        low, high = 0, white
    pixels = np.clip(pixels, low, high, out=pixels)
    pixels -= low
    pixels *= 255 / (high - low or 1)
    return Image.fromarray(pixels.round(out=pixels).astype(np.uint8))


def _range(pixels: NDArray[np.float32]) -> tuple[float, float]:
    """The values that a picture spans, without dead pixels and without a filler for missing data."""
    low, high = float(pixels.min()), float(pixels.max())
    if min(pixels.shape[:2]) > 1:  # a value counts once it fills 2x2 pixels
        low_block, high_block = (
            pick(rows[:, 1:], rows[:, :-1])
            for pick in (np.maximum, np.minimum)
            for rows in [pick(pixels[1:], pixels[:-1])]
        )
        inner = float(low_block.min()), float(high_block.max())
        if 0 < inner[1] - inner[0] < (high - low) / 4:
            low, high = inner
    second = float(pixels.min(where=pixels > low, initial=high))
    if low <= 0 and 0 < high - second < (second - low) / 4:
        low = second - (high - second) / 4
    return low, high


def flatten(image: Image.Image) -> Image.Image:
    """Lay a transparent picture on white, or on black if what it shows is itself nearly white."""
    image = image.convert("RGBA")
    alpha = image.getchannel("A")
    least, most = alpha.getextrema()
    if least == most:  # such a channel hides nothing in particular
        return image.convert("RGB")
    is_light = ImageStat.Stat(image.convert("L"), alpha).mean[0] > 200
    flat = Image.new("RGB", image.size, "black" if is_light else "white")
    flat.paste(image, mask=alpha)
    return flat
