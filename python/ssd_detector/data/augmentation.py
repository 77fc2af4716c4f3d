"""Training augmentation. The geometry is drawn first, as one window on the picture, which is then resampled once."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

import ssd_ext
from ssd_detector.inference.detector import stretch
from ssd_detector.model.spec import ModelSpec

Boxes = NDArray[np.floating]

_WHOLE = np.array([0.0, 0.0, 1.0, 1.0])
_CROP_OVERLAPS = (None, 0.0, 0.1, 0.3, 0.5, 0.7, 0.9)  # the whole canvas, a free patch, or a least IoU with one object
_CROP_TRIES = 50
_SMALLEST_SIDE = {"none": 1.0, "mirror": 1.0, "mild": 0.7, "paper": 0.3}  # of a window, as a share of the picture's
_RGB_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
_YIQ_TO_RGB = np.linalg.inv(_RGB_TO_YIQ)


@dataclass(frozen=True)
class Augmentation:
    """Turns a picture and its boxes into one training example.

    Attributes:
        style: ``"paper"`` is SSD's colour changes, zoom-out, crop and mirror. ``"mild"`` has half the colour
            changes and a window near the picture's own size, which short runs learn faster from.
        zoom_out: the largest canvas, as a multiple of the picture's sides. 1 turns zooming out off.
    """

    spec: ModelSpec
    style: Literal["none", "mirror", "mild", "paper"] = "paper"
    zoom_out: float = 4.0

    @property
    def useful_size(self) -> tuple[int, int]:
        """The width and height past which a larger picture adds no detail to any crop."""
        height, width = self.spec.input_size
        return math.ceil(width / _SMALLEST_SIDE[self.style]), math.ceil(height / _SMALLEST_SIDE[self.style])

    def __call__(self, pixels: Tensor, boxes: Boxes, rng: Generator) -> tuple[Tensor, Boxes, NDArray[np.bool_]]:
        """Take ``[3, H, W]`` bytes and ``[N, 4]`` boxes as fractions of the picture.

        Returns:
            Bytes at the model's input size, the boxes whose centre is in view, clipped and in input pixels,
            and ``[N]`` which those are.
        """
        window, colour = _WHOLE, None
        if self.style == "paper":
            window, colour = _paper_window(boxes, self.zoom_out, rng), _colour_change(1.0, rng)
        elif self.style == "mild":
            window, colour = _mild_window(self.zoom_out, rng), _colour_change(0.5, rng)
        view, boxes, kept = self._render(pixels, boxes, window, colour)
        if self.style != "none" and rng.random() < 0.5:
            view = view.flip(2)
            boxes[:, [0, 2]] = view.shape[2] - boxes[:, [2, 0]]
        return view, boxes, kept

    def _render(
        self, pixels: Tensor, boxes: Boxes, window: Boxes, colour: Tensor | None
    ) -> tuple[Tensor, Boxes, NDArray[np.bool_]]:
        height, width = self.spec.input_size
        source_extent = np.tile([pixels.shape[2], pixels.shape[1]], 2)
        visible = window.clip(0, 1)
        source = _whole_pixels(visible, source_extent)
        target = _whole_pixels(_relative(visible, window), np.tile([width, height], 2))

        patch = pixels[:, source[1] : source[3], source[0] : source[2]]
        size = (int(target[3] - target[1]), int(target[2] - target[0]))
        patch = stretch(patch, size, antialias=self.spec.preprocessing.antialias).permute(1, 2, 0)
        if colour is not None:
            patch = torch.addmm(colour[3], patch.reshape(-1, 3).float(), colour[:3]).clamp_(0, 255).view(patch.shape)
        row = torch.tensor(self.spec.preprocessing.mean).round().to(torch.uint8).repeat(width)
        view = row.expand(height, -1).clone().view(height, width, 3)
        view[target[1] : target[3], target[0] : target[2]] = patch

        boxes = _relative(boxes * source_extent, source)
        kept = _holds_centre(_WHOLE[None], boxes)[0]
        return view.permute(2, 0, 1), _absolute(boxes[kept].clip(0, 1), target).astype(np.float32), kept


def _paper_window(boxes: Boxes, zoom_out: float, rng: Generator) -> Boxes:
    canvas = _place(np.full(2, rng.uniform(1, zoom_out)), rng) if rng.random() < 0.5 else _WHOLE
    # A background picture stands in for its own object, so that no patch shows only canvas.
    objects = _relative(boxes if len(boxes) else _WHOLE[None], canvas)
    for choice in rng.permutation(len(_CROP_OVERLAPS)):
        least_overlap = _CROP_OVERLAPS[choice]
        if least_overlap is None:
            break
        sides = rng.uniform(_SMALLEST_SIDE["paper"], 1, (_CROP_TRIES, 2))
        patches = _place(sides[sides.max(axis=1) <= 2 * sides.min(axis=1)], rng)
        fits = (_holds_centre(patches, objects) & (_overlap(patches, objects) >= least_overlap)).any(axis=1)
        if fits.any():
            return _absolute(patches[fits.argmax()], canvas)
    return canvas


def _mild_window(zoom_out: float, rng: Generator) -> Boxes:
    smallest = _SMALLEST_SIDE["mild"]
    log_sides = rng.uniform(math.log(smallest), math.log(zoom_out)) + rng.uniform(-0.1, 0.1, 2)
    return _place(np.exp(log_sides).clip(smallest, zoom_out), rng)


def _place(sides: Boxes, rng: Generator) -> Boxes:
    """Windows with these sides at random places: inside the unit square, or around it where they are larger."""
    corner = rng.random(sides.shape) * (1 - sides)
    return np.concatenate([corner, corner + sides], axis=-1)


def _colour_change(strength: float, rng: Generator) -> Tensor:
    """Brightness, contrast, saturation and hue, each at probability 0.5, as one ``[4, 3]`` affine map of RGB rows."""
    draws = rng.uniform(-strength, strength, 4) * (rng.random(4) < 0.5)
    brightness, contrast, saturation, hue = draws * (32, 0.5, 0.5, math.radians(18)) + (0, 1, 1, 0)
    cos, sin = saturation * math.cos(hue), saturation * math.sin(hue)
    matrix = contrast * _YIQ_TO_RGB @ np.array([[1, 0, 0], [0, cos, -sin], [0, sin, cos]]) @ _RGB_TO_YIQ
    offset = np.full(3, brightness * contrast + 0.5)  # the half rounds the later conversion to bytes
    return torch.from_numpy(np.vstack([matrix.T, offset])).float()


def _relative(boxes: Boxes, frame: NDArray) -> Boxes:
    return (boxes - frame[[0, 1, 0, 1]]) / (frame[[2, 3, 2, 3]] - frame[[0, 1, 0, 1]])


def _absolute(boxes: Boxes, frame: NDArray) -> Boxes:
    return boxes * (frame[[2, 3, 2, 3]] - frame[[0, 1, 0, 1]]) + frame[[0, 1, 0, 1]]


def _whole_pixels(box: Boxes, extent: NDArray) -> NDArray[np.int64]:
    """Round fractions of ``extent`` to a rectangle of at least one pixel."""
    corners = (box * extent).round().astype(np.int64)
    start = corners[:2].clip(0, extent[:2] - 1)
    return np.concatenate([start, corners[2:].clip(start + 1, extent[2:])])


def _holds_centre(windows: Boxes, boxes: Boxes) -> NDArray[np.bool_]:
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    return np.asarray(((windows[:, None, :2] < centres) & (centres < windows[:, None, 2:])).all(axis=2))


def _overlap(windows: Boxes, boxes: Boxes) -> Boxes:
    return ssd_ext.box_iou(torch.from_numpy(windows).float(), torch.from_numpy(boxes).float()).numpy()
