"""The model that a new run starts from."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ssd_detector.errors import UserError
from ssd_detector.metrics.classes import match_classes
from ssd_detector.model.backbones import BACKBONES, LAYOUTS
from ssd_detector.model.fitting import fit_priors
from ssd_detector.model.network import SSD
from ssd_detector.model.pretrained import parse_backbone, pretrained_model
from ssd_detector.model.spec import ModelSpec, pyramid_spec, standard_spec
from ssd_detector.model.weights import load_weights
from ssd_detector.training import recipes
from ssd_detector.training.crops import Crop, object_sizes
from ssd_detector.training.input_size import choose_input_size
from ssd_detector.training.settings import Settings, flag

_SHAPING = ("backbone_weights", "pixel_scale", "width", "priors", "aspect_ratios", "sources", "atrous")


def build_model(class_names: Sequence[str], **settings: Any) -> SSD:
    """Build the network that ``train`` would start from, for a training loop of your own.

    Args:
        class_names: label ``n`` is ``class_names[n - 1]``.
        settings: those of ``train`` that describe a model, such as ``model``, ``backbone`` and ``input_size``.
    """
    return initial_model(Settings.from_keywords(settings), class_names, [])


def initial_model(asked: Settings, class_names: Sequence[str], crops: Sequence[Crop], *, on_gpu: bool = False) -> SSD:
    """Build a new model, or adapt a trained one. The same seed gives the same weights."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(asked.seed or 0)
        if asked.weights is None:
            spec = initial_spec(asked, class_names, crops, on_gpu=on_gpu)
            return pretrained_model(spec, _backbone(asked, spec.architecture)[1], asked.pixel_scale)
        trained = load_weights(asked.weights)
        _refuse_reshaping(asked, trained)
        return retarget(trained, class_names, _given_size(asked), asked.tile)


def initial_spec(
    asked: Settings, class_names: Sequence[str], crops: Sequence[Crop], *, on_gpu: bool = False
) -> ModelSpec:
    """Describe the new model that these settings and training crops lead to."""
    architecture = recipes.choose_architecture(asked)
    timm_model, _ = _backbone(asked, architecture)
    if architecture == "pyramid":
        size = _given_size(asked) or choose_input_size(crops, on_gpu=on_gpu)
        spec = replace(pyramid_spec(class_names, size), timm_model=timm_model, tile=asked.tile)
        if timm_model is not None:
            spec = replace(spec, preprocessing=BACKBONES["timm"].module.preprocessing(timm_model))
        return spec if asked.width is None else replace(spec, width=asked.width)

    if timm_model is not None and timm_model == asked.backbone:
        raise UserError(f"--backbone {timm_model} is not a file, and only --model pyramid takes a timm model by name")
    priors = recipes.prior_sizes(asked, LAYOUTS[architecture].voc_sizes is not None)
    spec = standard_spec(
        architecture,
        class_names,
        input_size=_given_size(asked),
        prior_sizes="voc" if priors == "voc" else "standard",
        aspect_ratios=recipes.ASPECT_RATIOS if asked.aspect_ratios is None else asked.aspect_ratios,
        sources=asked.sources,
        atrous=asked.atrous is not False,
    )
    return replace(fit_priors(spec, object_sizes(crops)[0]) if priors == "fit" and crops else spec, tile=asked.tile)


def retarget(
    trained: SSD, class_names: Sequence[str], input_size: tuple[int, int] | None = None, tile: int | None = None
) -> SSD:
    """Copy a model for other classes. Only the score heads start afresh, and not even they if it knows every class."""
    old = trained.spec
    model = SSD(replace(old, class_names=tuple(class_names), tile=tile).resized(input_size or old.input_size))
    state = trained.state_dict()
    known = match_classes(class_names, old.class_names)
    columns = known if old.activation == "softmax" else known[1:] - 1
    for name, fresh in model.score_heads.state_dict(prefix="score_heads.").items():
        kept = state[name].unflatten(0, (-1, old.columns))[:, columns.tolist()].flatten(0, 1)
        state[name] = kept if known[1:].all() else fresh
    try:
        model.load_state_dict(state)
    except RuntimeError as error:  # as with a transformer's position embeddings
        raise UserError(f"{old.timm_model} cannot be fine-tuned at another --input-size than its own") from error
    model.provenance = trained.provenance
    return model


def _backbone(asked: Settings, architecture: str) -> tuple[str | None, str]:
    return parse_backbone(asked.backbone or "imagenet", asked.backbone_weights, for_pyramid=architecture == "pyramid")


def _given_size(asked: Settings) -> tuple[int, int] | None:
    return (asked.input_size[0], asked.input_size[-1]) if asked.input_size else None


def _refuse_reshaping(asked: Settings, trained: SSD) -> None:
    if asked.model not in (None, trained.spec.architecture):
        raise UserError(f"--model is {asked.model}, but {asked.weights} holds {trained.spec.architecture}")
    shaping = [name for name in _SHAPING if getattr(asked, name) is not None]
    for name in shaping + ["backbone"] * (asked.backbone not in (None, "imagenet")):
        raise UserError(f"{flag(name)} cannot be combined with --weights, which brings its own layers and priors")
    recipes.refuse_foreign_settings(asked, trained.spec.architecture)
