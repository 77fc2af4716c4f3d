"""The values that settings take when they are not given."""

import math
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from ssd_detector.errors import UserError
from ssd_detector.model.spec import ModelSpec
from ssd_detector.training.crops import Crop
from ssd_detector.training.input_size import choose_crop_size
from ssd_detector.training.settings import Hyperparameters, Settings, flag

# Pixels that a pyramid is shown in a run on a CPU: so many for each class, within bounds.
_CLASS_PIXELS, _LEAST_PIXELS, _MOST_PIXELS = 0.4e9, 1.25e9, 2.5e9
_GPU_FACTOR = 5
_EPOCHS = ((10, 200), (20, 300))  # the bounds on a CPU and on a GPU
_CROPPING = (None, "mild", "mosaic")  # the augmentations that can show a part of the input
ASPECT_RATIOS = (2.0, 3.0)

_CLASSIC_ONLY = ("priors", "aspect_ratios", "sources", "atrous", "negative_ratio", "min_negatives", "pixel_scale")


class _Schedule(NamedTuple):
    steps: int
    drops: tuple[int, int]
    zoom_out: float
    priors: str
    splits: tuple[str, ...]  # to train on: the first that the data has


# voc07 is the paper's schedule, and the others are those of its authors' Caffe scripts.
_SCHEDULES = {
    "voc07": _Schedule(60_000, (40_000, 50_000), 1.0, "voc", ("2007_trainval", "trainval", "train+val")),
    "voc0712": _Schedule(120_000, (80_000, 100_000), 4.0, "voc", ("trainval", "train+val")),
    "coco": _Schedule(400_000, (280_000, 360_000), 4.0, "standard", ("trainval",)),  # train2017 is its trainval35k
}

_DIRECTION = re.compile(
    r"left|(?<!up)(?<!copy)(?<!b)right|clockwise|[左右]|(?<![a-z])"
    r"(links|rechts|gauche|droite?|izquierd[ao]|derech[ao]|esquerd[ao]|direit[ao]|sinistr[ao]|destr[ao]|c?cw)(?![a-z])"
    r"|[ _-][lr]$|^[lr][ _-]"
)


def choose_architecture(asked: Settings) -> str:
    """The pyramid, unless the settings name another model or include one that only the classic SSDs have."""
    classic = [name for name in _CLASSIC_ONLY if getattr(asked, name) is not None]
    architecture = asked.model or ("ssd300" if asked.recipe in _SCHEDULES else "mobilenet" if classic else "pyramid")
    refuse_foreign_settings(asked, architecture)
    return architecture


def refuse_foreign_settings(asked: Settings, architecture: str) -> None:
    for name in _CLASSIC_ONLY if architecture == "pyramid" else ("width", "crop_size"):
        if getattr(asked, name) is not None:
            raise UserError(f"{flag(name)} is not a setting of the {architecture} model")
    if asked.optimizer == "muon" and architecture != "pyramid":
        raise UserError(f"--optimizer muon is for the pyramid, not {architecture}")


def training_split(asked: Settings, available: Collection[str]) -> str | None:
    """The split to learn from, or ``None`` for the data's own training split."""
    if asked.train_split is not None or asked.recipe not in _SCHEDULES:
        return asked.train_split
    splits = _SCHEDULES[asked.recipe].splits
    return next((name for name in splits if all(part in available for part in name.split("+"))), None)


def prior_sizes(asked: Settings, has_voc_sizes: bool) -> str:
    default = _SCHEDULES[asked.recipe].priors if asked.recipe in _SCHEDULES and has_voc_sizes else "standard"
    return asked.priors or default


def directional_class(class_names: Sequence[str]) -> str | None:
    """A class that a mirror would change: one named for a side, or a letter or digit among several."""
    characters = [name for name in class_names if len(name) == 1 and name.isalnum() and name.isascii()]
    # Unnamed classes are numbered from 0, so digits count only beside letters or as the full ten.
    is_text = any(map(str.isalpha, characters)) or len(characters) == len(class_names) == 10
    sided = (name for name in class_names if _DIRECTION.search(name.casefold()))
    return next(sided, characters[0] if is_text and len(characters) >= 4 else None)


def fill_in(asked: Settings, spec: ModelSpec, crops: Sequence[Crop], *, on_gpu: bool = False) -> Hyperparameters:
    """Give every setting its value, for this model and these training crops."""
    sgd, backbone, images = asked.optimizer == "sgd", spec.backbone, len(crops)
    values: dict[str, Any] = {
        "model": spec.architecture,
        "recipe": "default",
        "backbone": "imagenet",
        "tile": spec.tile,
        "epochs": min(max(round(backbone.images / images), 20), 200),
        "batch_size": 8 if images < 2_000 else 32,
        "optimizer": "adamw",
        "learning_rate": 1e-3 if sgd else backbone.learning_rate,
        "rate_drops": (),
        "weight_decay": 5e-4 if sgd else 0.05,
        "freeze": backbone.freeze if asked.is_pretrained else 0,
        "augmentation": "mild",
        "zoom_out": 4.0 if asked.augmentation == "paper" else 1.4,
        "mirror": directional_class(spec.class_names) is None,
        "negative_ratio": 3.0,
        "min_negatives": 16,
        "localization_weight": 1.0,
        "seed": 0,
        "device": "auto",
        "precision": "auto",
    }
    if spec.is_pyramid:
        values |= _pyramid_values(asked, spec, crops, on_gpu)
    else:
        values |= {"aspect_ratios": ASPECT_RATIOS, "atrous": spec.atrous}
        if asked.weights is None:
            values["priors"] = prior_sizes(asked, backbone.layouts[spec.architecture].voc_sizes is not None)
    if asked.recipe in _SCHEDULES:
        schedule = _SCHEDULES[asked.recipe]
        values |= {
            "epochs": math.ceil(schedule.steps / math.ceil(images / (asked.batch_size or 32))),
            "batch_size": 32,
            "optimizer": "sgd",
            "learning_rate": 1e-3,
            "rate_drops": tuple(drop / schedule.steps for drop in schedule.drops),
            "weight_decay": 5e-4,
            "freeze": 0,
            "augmentation": "paper",
            "zoom_out": schedule.zoom_out,
            "min_negatives": 0,
        }
    values |= asked.given()
    if asked.crop_size is not None and values["augmentation"] not in _CROPPING:
        raise UserError("--crop-size goes with --augmentation mild or mosaic")
    values["batch_size"] = min(values["batch_size"], images)
    return Hyperparameters(**{"val_every": math.ceil(values["epochs"] / (5 if spec.is_pyramid else 10))} | values)


def _pyramid_values(asked: Settings, spec: ModelSpec, crops: Sequence[Crop], on_gpu: bool) -> dict[str, Any]:
    is_cropped = asked.augmentation in _CROPPING and asked.recipe not in _SCHEDULES
    crop_size = asked.crop_size or choose_crop_size(spec, crops) if is_cropped else None
    sides = crop_size or spec.input_size
    pixels = min(max(_CLASS_PIXELS * len(spec.class_names), _LEAST_PIXELS), _MOST_PIXELS)
    shown = pixels * (_GPU_FACTOR if on_gpu else 1) / (sides[0] * sides[-1])
    fewest, most = _EPOCHS[on_gpu]
    return {
        "width": spec.width,
        "crop_size": crop_size,
        "epochs": min(max(round(shown / len(crops)), fewest), most),
        "optimizer": "muon",
        "learning_rate": 2e-3,
        "augmentation": "mosaic",
        "localization_weight": 4.0,
    }
