"""What a run can be told, and the values that it takes when it is not. Imports no torch."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, get_args, get_origin

from ssd_detector.errors import UserError
from ssd_detector.model.spec import Architecture

AugmentationStyle = Literal["none", "mirror", "mild", "paper"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Training settings. One left at ``None`` follows from the recipe, the model and the amount of data."""

    model: Architecture | None = None
    """The architecture: mobilenet, unless --weights brings its own."""
    weights: str | None = None
    """Fine-tune this detector: a weights file, a torchvision or ssd.pytorch SSD300 checkpoint, or `coco`."""
    backbone: str = "imagenet"
    """Where a new model's backbone starts: `imagenet` (downloaded once), `random`, or a classifier's file."""
    epochs: int | None = None
    """Passes over the training split. By default, more for less data."""
    train_split: str | None = None
    """The split to learn from, or several as `a+b`."""
    val_split: str | None = None
    """The split that chooses the best weights. By default, one that shares no image with the training split."""
    val_every: int | None = None
    """Epochs between validations. By default there are about ten in a run."""
    input_size: tuple[int, ...] | None = None
    """The network's input in pixels: a side, or a height and a width."""
    recipe: Literal["default", "voc07", "voc0712", "coco"] = "default"
    """Defaults for the settings below: ours, or the paper's for one of its data sets."""
    batch_size: int | None = None
    """Images in a step, over all processes together."""
    optimizer: Literal["adamw", "sgd"] | None = None
    """SGD has momentum 0.9."""
    learning_rate: float | None = None
    """The rate after warm-up."""
    rate_drops: tuple[float, ...] | None = None
    """Shares of the run at which the rate is divided by 10. With none, it follows a cosine to zero."""
    weight_decay: float | None = None
    """Applied to convolution kernels alone."""
    freeze: int | None = None
    """Leave the backbone fixed until it has halved the picture this many times. 0 trains all of it."""
    augmentation: AugmentationStyle | None = None
    """`paper` is SSD's whole recipe; `mild` has gentler colours and crops, for short runs."""
    zoom_out: float | None = None
    """The largest canvas, as a multiple of the picture's sides. 1 turns zooming out off."""
    priors: Literal["standard", "voc", "fit"] | None = None
    """`fit` moves sizes and aspect ratios to the training boxes; `voc` is the paper's larger set, for VGG."""
    aspect_ratios: tuple[float, ...] = (2.0, 3.0)
    """Each adds a wide and a tall prior to a cell's two squares."""
    sources: tuple[int, ...] | None = None
    """The feature maps to predict from; 0 is the finest, and VGG's conv7 is 1. By default all."""
    atrous: bool = True
    """VGG's fc6 and fc7 subsampled and dilated, rather than at full size."""
    negative_ratio: float = 3.0
    """Hard negatives mined for each positive."""
    min_negatives: int | None = None
    """The fewest negatives in an image, which is what a background picture teaches with."""
    localization_weight: float | None = None
    """The weight of the localisation loss beside the classification loss."""
    seed: int = 0
    """Fixes the new weights, the order of the images and their augmentation."""
    device: str = "auto"
    """A torch device. `auto` is CUDA if present, else the CPU."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` mixes in a 16-bit type where the hardware has instructions for it."""
    workers: int | None = None
    """Loader processes for each training process. 0 loads between steps."""

    def check(self) -> None:
        """Refuse values that no run can use."""
        for name, least in _LEAST.items():
            value = getattr(self, name)
            if value is not None and not least <= value < math.inf:
                raise UserError(f"{flag(name)} must be at least {least}, got {value}")
        for field in fields(self):  # the command line checks these itself; Python callers need it done here
            choices = [
                choice
                for part in (field.type, *get_args(field.type))
                if get_origin(part) is Literal
                for choice in get_args(part)
            ]
            value = getattr(self, field.name)
            if choices and value not in (*choices, field.default):
                raise UserError(f"{flag(field.name)} must be one of {', '.join(choices)}, got {value!r}")
        if self.freeze is not None and self.freeze > 4:
            raise UserError(f"--freeze must be 0 to 4, got {self.freeze}")
        if self.input_size is not None and len(self.input_size) not in (1, 2):
            raise UserError(f"--input-size takes a side, or a height and a width, got {self.input_size}")
        if not all(0 < share < 1 for share in self.rate_drops or ()):
            raise UserError(f"--rate-drops takes shares of the run between 0 and 1, got {self.rate_drops}")

    def chosen(self) -> dict[str, Any]:
        """The settings that differ from their defaults."""
        return {f.name: getattr(self, f.name) for f in fields(Settings) if getattr(self, f.name) != f.default}


@dataclass(frozen=True, kw_only=True)
class Resolved(Settings):
    """Settings with everything filled in that the training loop needs."""

    epochs: int
    val_every: int
    batch_size: int
    learning_rate: float
    freeze: int
    augmentation: AugmentationStyle
    zoom_out: float
    min_negatives: int
    localization_weight: float


_LEAST = {
    **dict.fromkeys(("epochs", "val_every", "batch_size", "zoom_out"), 1),
    **dict.fromkeys(("learning_rate", "weight_decay", "negative_ratio", "localization_weight"), 0),
    **dict.fromkeys(("freeze", "min_negatives", "seed", "workers"), 0),
}
_CHANGEABLE_ON_RESUME = ("epochs", "learning_rate", "val_every", "device", "precision", "workers")

# Steps in all, the steps at which the rate drops, the largest zoom-out, and VGG's prior sizes.
_PAPER_RECIPES = {
    "voc07": (60_000, (40_000, 50_000), 1.0, "voc"),
    "voc0712": (120_000, (80_000, 100_000), 4.0, "voc"),
    "coco": (400_000, (280_000, 360_000), 4.0, "standard"),
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def resolve(settings: Settings, architecture: Architecture, images: int) -> Resolved:
    """Fill in what was left open, for this architecture and this many training images."""
    vgg = architecture.startswith("ssd")
    pretrained = settings.weights is not None or settings.backbone != "random"
    if settings.recipe == "default":
        sgd = settings.optimizer == "sgd"
        shown = 5_800 if vgg else 16_000  # images in a run: VGG needs fewer, and each costs ten times as much
        values: dict[str, Any] = {
            "epochs": min(max(round(shown / images), 20), 200),
            "batch_size": 8 if images < 2_000 else 32,
            "optimizer": "adamw",
            "learning_rate": 2e-4 if vgg and not sgd else 1e-3,
            "rate_drops": (),
            "weight_decay": 5e-4 if sgd else 0.05,
            "freeze": 0 if not pretrained else 2 if vgg else 3,
            "augmentation": "mild",
            "zoom_out": 4.0 if settings.augmentation == "paper" else 1.4,
            "priors": "standard",
            "min_negatives": 16,
            "localization_weight": 1.0,
        }
    else:
        steps, drops, zoom_out, priors = _PAPER_RECIPES[settings.recipe]
        values = {
            "epochs": math.ceil(steps / math.ceil(images / (settings.batch_size or 32))),
            "batch_size": 32,
            "optimizer": "sgd",
            "learning_rate": 1e-3,
            "rate_drops": tuple(drop / steps for drop in drops),
            "weight_decay": 5e-4,
            "freeze": 0,
            "augmentation": "paper",
            "zoom_out": zoom_out,
            "priors": priors if vgg else "standard",
            "min_negatives": 0,
            "localization_weight": 1.0,
        }
    values |= {"model": architecture} | settings.chosen()
    values["batch_size"] = min(values["batch_size"], images)
    return Resolved(**{"val_every": math.ceil(values["epochs"] / 10)} | values)


def for_resuming(saved: Resolved, asked: Settings, images: int) -> Resolved:
    """A run's own settings, with the few changes that a resumed run accepts."""
    changes = asked.chosen()
    if "batch_size" in changes:
        changes["batch_size"] = min(changes["batch_size"], images)
    for name, value in changes.items():
        if name not in _CHANGEABLE_ON_RESUME and value != getattr(saved, name):
            raise UserError(f"cannot resume with {flag(name)} {value}: the run was started with {getattr(saved, name)}")
    return replace(saved, **changes)
