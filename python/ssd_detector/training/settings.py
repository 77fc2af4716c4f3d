"""What a run can be told. Imports no torch."""

import math
from dataclasses import dataclass, fields, replace
from pathlib import PurePath
from typing import Any, Literal, get_args, get_origin

from ssd_detector.errors import UserError
from ssd_detector.model.spec import ARCHITECTURES, MIN_INPUT_SIDE, as_tuples

AugmentationStyle = Literal["none", "mirror", "mild", "mosaic", "paper"]
Precision = Literal["auto", "float32", "bfloat16", "float16"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Training settings. One that is not given follows from the recipe, the model and the data."""

    model: str | None = None
    """pyramid (the default), or a classic SSD: mobilenet, mobilenet-small, ssd300 or ssd512."""
    weights: str | None = None
    """Fine-tune this detector: a weights file, another project's SSD300 checkpoint, or `coco`. By default, none."""
    backbone: str | None = None
    """`imagenet` (the default; ConvNeXt-Atto for a pyramid), `random`, a classifier's file, or a timm model."""
    backbone_weights: str | None = None
    """Where a timm model starts: `imagenet` (the default), `random`, or a file."""
    pixel_scale: Literal["normalised", "0-255"] | None = None
    """What a VGG file of torchvision's takes: IMAGENET1K_V1 normalised, IMAGENET1K_FEATURES 0-255. No default."""
    epochs: int | None = None
    """Passes over the training split. By default, more for less data."""
    train_split: str | None = None
    """The split to learn from, or several as `a+b`. By default `train`."""
    val_split: str | None = None
    """The split that chooses the best weights. By default, one that shares no image with the training split."""
    val_every: int | None = None
    """Epochs between validations. By default there are about five in a run, or ten for a classic SSD."""
    input_size: tuple[int, ...] | None = None
    """The network's input in pixels: a side, or a height and a width. By default a pyramid's follows from the boxes."""
    crop_size: tuple[int, ...] | None = None
    """The part of the input that a pyramid's training example shows. By default, enough for the larger objects."""
    tile: int | None = None
    """Train on crops of this many pixels a side, for large pictures. By default, on whole pictures."""
    width: int | None = None
    """A pyramid's channels. By default 64."""
    recipe: Literal["default", "voc07", "voc0712", "coco"] | None = None
    """Defaults for all other settings: ours (the default), or the original SSD300's on one of its data sets."""
    batch_size: int | None = None
    """Images in a step, over all processes together. By default 8, or 32 from 2,000 images."""
    optimizer: Literal["muon", "adamw", "sgd"] | None = None
    """By default adamw, or for a pyramid muon, which is AdamW outside the pyramid's own layers."""
    learning_rate: float | None = None
    """The rate after warm-up. By default 0.002 for a pyramid, 0.001 for the MobileNets and 0.0002 for VGG."""
    rate_drops: tuple[float, ...] | None = None
    """Shares of the run at which the rate is divided by 10. By default it follows a cosine to zero."""
    weight_decay: float | None = None
    """Applied to kernels and matrices alone. By default 0.05, or 0.0005 with SGD."""
    freeze: int | None = None
    """Leave the backbone fixed until it has halved the picture this many times. By default 4, 3 or 2, by backbone."""
    augmentation: AugmentationStyle | None = None
    """By default `mild`, or for a pyramid `mosaic`, which adds mosaics to it. `paper` is the original SSD's."""
    zoom_out: float | None = None
    """The largest canvas, as a multiple of the picture's sides. By default 1.4, or 4 with `paper`."""
    mirror: bool | None = None
    """Mirror half of the pictures. By default yes, unless a mirror would change a class, such as `turn_left`."""
    priors: Literal["standard", "voc", "fit"] | None = None
    """A classic SSD's priors: `standard` (the default), the paper's larger `voc` set, or `fit` to the boxes."""
    aspect_ratios: tuple[float, ...] | None = None
    """Each adds a wide and a tall prior to a classic SSD's two squares. By default 2 and 3."""
    sources: tuple[int, ...] | None = None
    """The feature maps that a classic SSD predicts from; 0 is the finest, and VGG's conv7 is 1. By default all."""
    atrous: bool | None = None
    """VGG's fc6 and fc7 subsampled and dilated (the default), or at full size."""
    negative_ratio: float | None = None
    """Hard negatives that a classic SSD mines for each positive. By default 3."""
    min_negatives: int | None = None
    """The fewest negatives that a classic SSD mines in an image, even one without objects. By default 16."""
    localization_weight: float | None = None
    """The localisation loss's weight beside the classification loss. By default 4 for a pyramid, and otherwise 1."""
    seed: int | None = None
    """Fixes the new weights, the order of the images and their augmentation. By default 0."""
    device: str | None = None
    """A torch device. By default `auto`: CUDA if present, else the CPU."""
    precision: Precision | None = None
    """By default `auto`, which mixes in a 16-bit type where the hardware has instructions for it."""
    workers: int | None = None
    """Loader processes for each training process. By default nearly all cores for a GPU, and an eighth for a CPU."""

    def check(self) -> None:
        """Refuse values that no run can use."""
        for name, least in _LEAST.items():
            value = getattr(self, name)
            if value is not None and not least <= value < math.inf:
                raise UserError(f"{flag(name)} must be at least {least}, got {value}")
        for field in fields(self):  # the command line checks most of these itself; Python callers need it done here
            literals = [part for part in get_args(field.type) if get_origin(part) is Literal]
            choices = ARCHITECTURES if field.name == "model" else literals and get_args(literals[0])
            value = getattr(self, field.name)
            if choices and value not in (*choices, None):
                raise UserError(f"{flag(field.name)} must be one of {', '.join(choices)}, got {value!r}")
        if self.freeze is not None and self.freeze > 4:
            raise UserError(f"--freeze must be 0 to 4, got {self.freeze}")
        for name in _SIZES:
            sides = getattr(self, name)
            if sides is not None and not (len(sides) in (1, 2) and min(sides) >= MIN_INPUT_SIDE):
                raise UserError(
                    f"{flag(name)} takes a side, or a height and a width, from {MIN_INPUT_SIDE}, got {sides}"
                )
        if not all(0 < share < 1 for share in self.rate_drops or ()):
            raise UserError(f"--rate-drops takes shares of the run between 0 and 1, got {self.rate_drops}")

    @property
    def is_pretrained(self) -> bool:
        return "random" not in (self.backbone, self.backbone_weights)

    def given(self) -> dict[str, Any]:
        """The settings that have a value."""
        return {name: value for name, value in vars(self).items() if value is not None}

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> "Settings":
        """Check settings as Python callers write them, with paths, lists, or one number for the input size."""
        plain = {name: str(value) if isinstance(value, PurePath) else value for name, value in keywords.items()}
        plain |= {name: (plain[name],) for name in _SIZES if isinstance(plain.get(name), int)}
        settings = cls(**as_tuples(plain))
        settings.check()
        return settings


@dataclass(frozen=True, kw_only=True)
class Hyperparameters(Settings):
    """Settings with everything filled in that the training loop needs."""

    model: str
    epochs: int
    val_every: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    freeze: int
    augmentation: AugmentationStyle
    zoom_out: float
    negative_ratio: float
    min_negatives: int
    localization_weight: float
    seed: int
    precision: Precision


_LEAST = {
    **dict.fromkeys(("epochs", "val_every", "batch_size", "zoom_out"), 1),
    **dict.fromkeys(("learning_rate", "weight_decay", "negative_ratio", "localization_weight"), 0),
    **dict.fromkeys(("freeze", "min_negatives", "seed", "workers"), 0),
    "tile": MIN_INPUT_SIDE,
}
_SIZES = ("input_size", "crop_size")
_CHANGEABLE_ON_RESUME = ("epochs", "learning_rate", "val_every", "device", "precision", "workers")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def for_resuming(saved: Hyperparameters, asked: Settings, images: int) -> Hyperparameters:
    """A run's own settings, with the few changes that a resumed run accepts."""
    changes = asked.given()
    if "batch_size" in changes:
        changes["batch_size"] = min(changes["batch_size"], images)
    for name, value in changes.items():
        if name not in _CHANGEABLE_ON_RESUME and value != getattr(saved, name):
            raise UserError(f"cannot resume with {flag(name)} {value}: the run was started with {getattr(saved, name)}")
    return replace(saved, **changes)
