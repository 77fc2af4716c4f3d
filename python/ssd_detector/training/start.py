"""The model that a new run starts from."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from ssd_detector.data import Sample
from ssd_detector.errors import UserError
from ssd_detector.metrics.classes import match_classes
from ssd_detector.model.fitting import fit_priors
from ssd_detector.model.network import SSD
from ssd_detector.model.pretrained import load_backbone
from ssd_detector.model.spec import standard_spec
from ssd_detector.model.weights import load_weights
from ssd_detector.training.batches import training_targets
from ssd_detector.training.settings import Resolved, Settings, flag, resolve


def initial_model(asked: Settings, class_names: Sequence[str], samples: Sequence[Sample]) -> tuple[SSD, Resolved]:
    """Build the model, the same for the same seed, and resolve the settings for it."""
    size = (asked.input_size[0], asked.input_size[-1]) if asked.input_size else None
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(asked.seed)
        if asked.weights is not None:
            trained = load_weights(asked.weights)
            _refuse_reshaping(asked, trained)
            model = retarget(trained, class_names, size)
            return model, replace(resolve(asked, model.spec.architecture, len(samples)), priors=None)

        architecture = asked.model or "mobilenet"
        settings = resolve(asked, architecture, len(samples))
        spec = standard_spec(
            architecture,
            class_names,
            input_size=size,
            prior_sizes="voc" if settings.priors == "voc" else "standard",
            aspect_ratios=settings.aspect_ratios,
            sources=settings.sources,
            atrous=settings.atrous,
        )
        if settings.priors == "fit":
            boxes = np.concatenate([training_targets(sample)[0] for sample in samples])
            spec = fit_priors(spec, boxes[:, 2:] - boxes[:, :2])
        model = SSD(spec)
        if settings.backbone != "random":
            load_backbone(model, settings.backbone)
        return model, settings


def retarget(trained: SSD, class_names: Sequence[str], input_size: tuple[int, int] | None = None) -> SSD:
    """Copy a model for other classes. Only the score heads start afresh, and not even they if it knows every class."""
    old = trained.spec
    model = SSD(replace(old, class_names=tuple(class_names)).resized(input_size or old.input_size))
    state = trained.state_dict()
    known = match_classes(class_names, old.class_names)
    for name, fresh in model.score_heads.state_dict(prefix="score_heads.").items():
        kept = state[name].unflatten(0, (-1, old.columns))[:, known.tolist()].flatten(0, 1)
        state[name] = kept if known[1:].all() else fresh
    model.load_state_dict(state)
    return model


def _refuse_reshaping(asked: Settings, trained: SSD) -> None:
    if asked.model not in (None, trained.spec.architecture):
        raise UserError(f"--model is {asked.model}, but {asked.weights} holds {trained.spec.architecture}")
    for name in asked.chosen().keys() & {"backbone", "priors", "aspect_ratios", "sources", "atrous"}:
        raise UserError(f"{flag(name)} cannot be combined with --weights, which brings its own layers and priors")
