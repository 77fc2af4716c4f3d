"""Generated scenes of coloured shapes, written as a YOLO data set."""

import colorsys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import yaml
from numpy.random import Generator
from PIL import Image, ImageDraw

CLASS_NAMES = ("disc", "square", "triangle")
_SIDE = 256
_MAX_SHAPES = 5


def write_scenes(folder: Path, counts: Mapping[str, int], seed: int = 0) -> Path:
    """Write this many scenes for each split, some of them empty, and give the path of their ``data.yaml``."""
    rng = np.random.default_rng(seed)
    for split, count in counts.items():
        images, labels = folder / "images" / split, folder / "labels" / split
        images.mkdir(parents=True)
        labels.mkdir(parents=True)
        for index in range(count):
            picture, rows = _scene(rng)
            picture.save(images / f"{index:04}.jpg", quality=90)
            (labels / f"{index:04}.txt").write_text("".join(rows))
    description = folder / "data.yaml"
    description.write_text(
        yaml.safe_dump({split: f"images/{split}" for split in counts} | {"names": list(CLASS_NAMES)})
    )
    return description


def _scene(rng: Generator) -> tuple[Image.Image, list[str]]:
    picture = Image.fromarray(rng.integers(0, 110, (5, 5, 3), np.uint8)).resize(
        (_SIDE, _SIDE), Image.Resampling.BICUBIC
    )
    pen = ImageDraw.Draw(picture)
    for _ in range(6):  # clutter that belongs to no class
        pen.line(rng.uniform(0, _SIDE, 4).tolist(), _bright_colour(rng), width=2)

    placed, rows = np.empty((0, 4)), []
    for _ in range(rng.integers(_MAX_SHAPES + 1)):
        size = _SIDE * rng.uniform(0.15, 0.45) * rng.uniform(0.9, 1.1, 2)
        corner = rng.uniform(0, _SIDE - size)
        box = np.concatenate([corner, corner + size]).round()
        if (np.minimum(placed[:, 2:], box[2:]) - np.maximum(placed[:, :2], box[:2]) > 0.2 * size).all(axis=1).any():
            continue
        placed = np.vstack([placed, box])
        label = rng.integers(len(CLASS_NAMES))
        left, top, right, bottom = (box - (0, 0, 1, 1)).tolist()  # Pillow's corners are inclusive
        if CLASS_NAMES[label] == "triangle":
            pen.polygon([(left, bottom), ((left + right) / 2, top), (right, bottom)], _bright_colour(rng))
        else:
            draw = pen.ellipse if CLASS_NAMES[label] == "disc" else pen.rectangle
            draw((left, top, right, bottom), _bright_colour(rng))
        centre_and_size = np.concatenate([(box[:2] + box[2:]) / 2, box[2:] - box[:2]]) / _SIDE
        rows.append(f"{label} {' '.join(f'{value:.6f}' for value in centre_and_size)}\n")
    return picture, rows


def _bright_colour(rng: Generator) -> tuple[int, ...]:
    return tuple(
        int(255 * part) for part in colorsys.hsv_to_rgb(rng.random(), rng.uniform(0.2, 0.9), rng.uniform(0.8, 1))
    )
