"""Training augmentation. The geometry is drawn first, as one window on the picture, which is then resampled once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

import ssd_ext
from ssd_detector.model.spec import ModelSpec

Boxes = NDArray[np.floating]
Labels = NDArray[np.int64]

CROWD = 0  # the label of a region that is neither an object nor background

_WHOLE = np.array([0.0, 0.0, 1.0, 1.0])
_CROP_OVERLAPS = (None, 0.0, 0.1, 0.3, 0.5, 0.7, 0.9)  # the whole canvas, a free patch, or a least IoU with one object
_CROP_TRIES = 50
_MILD_SIDE, _PAPER_SIDE = 0.7, 0.3  # the smallest window, as a share of the picture's sides
_AIMED_SHARE = 0.7  # of the windows that are smaller than the input; the rest show the background in its true share
_MOST_OVERHANG = 1.3  # an aimed window zooms out if its object is larger than it by more than this
_LEAST_VISIBLE = 0.3  # the share of an object that a window must show
_NEARLY_WHOLE = 0.9  # the share below which it counts as cut
# Mode and antialiasing. People resize in all these ways, and a model that has seen only one depends on it.
_FILTERS = (("bilinear", True), ("bicubic", True), ("bilinear", False), ("bicubic", False), ("nearest-exact", False))
_RGB_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
_YIQ_TO_RGB = np.linalg.inv(_RGB_TO_YIQ)


class Source(NamedTuple):
    """A picture to make examples from."""

    pixels: Tensor  # [3, H, W] bytes
    boxes: Boxes  # [N, 4] as fractions of the picture
    labels: Labels  # [N]
    weights: NDArray | None = None  # [N], how often a small window is aimed at each box


@dataclass(frozen=True)
class Augmentation:
    """Turns a picture and its boxes into one training example.

    Attributes:
        style: ``"paper"`` is SSD's colour changes, zoom-out, crop and mirror. ``"mild"`` has half the colour
            changes and keeps near the picture's own scale, which short runs learn faster from. ``"mosaic"`` is
            ``"mild"``, with some examples made by :meth:`mosaic`.
        zoom_out: the largest canvas, as a multiple of the picture's sides. 1 turns zooming out off.
        crop_size: under those two, the height and width of an example that shows only a part of the input.
        ignore_cut: label an object that the window cuts as a crowd, so that it is neither object nor background.
    """

    spec: ModelSpec
    style: Literal["none", "mirror", "mild", "mosaic", "paper"] = "paper"
    zoom_out: float = 4.0
    mirror: bool = True
    crop_size: tuple[int, ...] | None = None
    ignore_cut: bool = False

    @property
    def useful_size(self) -> tuple[int, int]:
        """The width and height past which a larger picture adds no detail to any window."""
        height, width = self.spec.input_size
        side = {"mild": _MILD_SIDE, "mosaic": _MILD_SIDE, "paper": _PAPER_SIDE}.get(self.style, 1.0)
        return math.ceil(width / side), math.ceil(height / side)

    @property
    def size(self) -> tuple[int, int]:
        """An example's height and width."""
        sides = self.crop_size or self.spec.input_size
        return sides[0], sides[-1]

    def mosaic(self, sources: Sequence[Source], rng: Generator) -> tuple[Tensor, Boxes, Labels]:
        """One example from parts of four pictures, which meet at a random point."""
        height, width = self.size
        x, y = (rng.uniform(0.3, 0.7, 2) * (width, height)).astype(int).tolist()
        view, boxes, labels = torch.empty(height, width, 3, dtype=torch.uint8).permute(2, 0, 1), [], []
        quarters = ((0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height))
        for source, (left, top, right, bottom) in zip(sources, quarters, strict=True):
            part, own_boxes, own_labels = replace(self, crop_size=(bottom - top, right - left))(source, rng)
            view[:, top:bottom, left:right] = part
            boxes.append(own_boxes + np.array([left, top, left, top], np.float32))
            labels.append(own_labels)
        return view, np.concatenate(boxes), np.concatenate(labels)

    def __call__(self, source: Source, rng: Generator) -> tuple[Tensor, Boxes, Labels]:
        """Give an example's ``[3, h, w]`` bytes, the boxes that it shows, clipped and in pixels, and their labels."""
        (pixels, boxes, labels, weights), (height, width) = source, self.size
        window, colour, resampling = _WHOLE, None, ("bilinear", self.spec.preprocessing.antialias)
        if self.style == "paper":
            window, colour = _paper_window(boxes[labels != CROWD], self.zoom_out, rng), _colour_change(1.0, rng)
        elif self.style in ("mild", "mosaic"):
            share = np.array([width, height]) / self.spec.input_size[::-1]
            window, colour = _mild_window(boxes, weights, share, self.zoom_out, rng), _colour_change(0.5, rng)
        if colour is not None:
            resampling = _FILTERS[rng.integers(len(_FILTERS))]

        source_extent = np.tile([pixels.shape[2], pixels.shape[1]], 2)
        visible = window.clip(0, 1)
        cut = _whole_pixels(visible, source_extent)
        target = _whole_pixels(_relative(visible, window), np.tile([width, height], 2))
        patch = _resample(pixels[:, cut[1] : cut[3], cut[0] : cut[2]], target, *resampling)
        if colour is not None:
            patch = torch.addmm(colour[3], patch.reshape(-1, 3).float(), colour[:3]).clamp_(0, 255).view(patch.shape)
        row = torch.tensor(self.spec.preprocessing.mean).round().to(torch.uint8).repeat(width)
        view = row.expand(height, -1).clone().view(height, width, 3)
        view[target[1] : target[3], target[0] : target[2]] = patch

        boxes = _relative(boxes * source_extent, cut)
        if self.ignore_cut:
            labels = np.where(_area(boxes.clip(0, 1)) < _NEARLY_WHOLE * _area(boxes), CROWD, labels)
        boxes, labels = clip_boxes(boxes, labels, by_centre=self.style == "paper")
        boxes = _absolute(boxes, target).astype(np.float32)
        if self.mirror and self.style != "none" and rng.random() < 0.5:
            view = view.flip(1)
            boxes[:, [0, 2]] = width - boxes[:, [2, 0]]
        return view.permute(2, 0, 1), boxes, labels


def clip_boxes(boxes: Boxes, labels: Labels, *, by_centre: bool = False) -> tuple[Boxes, Labels]:
    """Clip boxes to the unit square. Keep the objects that show enough, or their centre, and any part of a crowd."""
    clipped = boxes.clip(0, 1)
    shown = _area(clipped)
    enough = _holds_centre(_WHOLE[None], boxes)[0] if by_centre else shown >= _LEAST_VISIBLE * _area(boxes)
    kept = np.where(labels == CROWD, shown > 0, enough)
    return clipped[kept], labels[kept]


def _resample(pixels: Tensor, target: NDArray[np.int64], mode: str, antialias: bool) -> Tensor:
    """Give ``[h, w, 3]`` bytes of the size of the rectangle ``target``."""
    size = (int(target[3] - target[1]), int(target[2] - target[0]))
    batch = pixels.permute(1, 2, 0).contiguous()[None].permute(0, 3, 1, 2)  # channels-last, which has fast kernels
    return functional.interpolate(batch, size, mode=mode, antialias=antialias)[0].permute(1, 2, 0)


def _paper_window(boxes: Boxes, zoom_out: float, rng: Generator) -> Boxes:
    canvas = _place(np.full(2, rng.uniform(1, zoom_out)), rng) if rng.random() < 0.5 else _WHOLE
    # A background picture stands in for its own object, so that no patch shows only canvas.
    objects = _relative(boxes if len(boxes) else _WHOLE[None], canvas)
    for choice in rng.permutation(len(_CROP_OVERLAPS)):
        least_overlap = _CROP_OVERLAPS[choice]
        if least_overlap is None:
            break
        sides = rng.uniform(_PAPER_SIDE, 1, (_CROP_TRIES, 2))
        patches = _place(sides[sides.max(axis=1) <= 2 * sides.min(axis=1)], rng)
        fits = (_holds_centre(patches, objects) & (_overlap(patches, objects) >= least_overlap)).any(axis=1)
        if fits.any():
            return _absolute(patches[fits.argmax()], canvas)
    return canvas


def _mild_window(boxes: Boxes, weights: NDArray | None, share: Boxes, zoom_out: float, rng: Generator) -> Boxes:
    """A window near ``share`` of the picture's sides. Most small ones are moved onto an object."""
    log_sides = rng.uniform(math.log(_MILD_SIDE), math.log(zoom_out)) + rng.uniform(-0.1, 0.1, 2)
    sides = np.exp(log_sides).clip(_MILD_SIDE, zoom_out) * share
    if weights is None or not weights.any() or share.min() == 1 or rng.random() >= _AIMED_SHARE:
        return _place(sides, rng)
    box = boxes[rng.choice(len(boxes), p=weights / weights.sum())]
    sides *= max(1, *((box[2:] - box[:2]) / sides / _MOST_OVERHANG))
    corner = box[:2] + rng.random(2) * (box[2:] - box[:2] - sides)
    corner = corner.clip(np.minimum(1 - sides, 0), np.maximum(1 - sides, 0))
    return np.concatenate([corner, corner + sides])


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


def _area(boxes: Boxes) -> NDArray[np.floating]:
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)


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
