"""The Python call behind ``ssd priors``."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from ssd_detector.analysis.diagnosis import Report
from ssd_detector.data import Data, Sample, load_split, print_problems
from ssd_detector.errors import UserError
from ssd_detector.model.fitting import fit_priors
from ssd_detector.model.network import SSD
from ssd_detector.model.priors import tile_priors
from ssd_detector.model.spec import Architecture, standard_spec
from ssd_detector.model.weights import load_weights
from ssd_detector.tools.analysis.coverage import input_boxes, measure_coverage
from ssd_detector.tools.analysis.report_folder import claim_folder, write_report

_REPORT, _PICTURES = "priors.json", ("coverage.png", "shapes.png", "matches.jpg")
_LEGIBLE_BOXES = 5  # the picture drawn by default has about this many


def report_priors(
    data: Data,
    *,
    model: Architecture | None = None,
    weights: str | Path | None = None,
    split: str | None = None,
    out: str | Path | None = None,
    threshold: float = 0.5,
    compare: Sequence[float] = (0.4,),
    image: str | Path | None = None,
    input_size: Sequence[int] | None = None,
    priors: Literal["standard", "voc"] = "standard",
    aspect_ratios: Sequence[float] = (2.0, 3.0),
    sources: Sequence[int] | None = None,
    **reading: Any,
) -> Report:
    """Measure how a model's priors cover a split's boxes, beside priors fitted as ``train(priors="fit")`` fits them.

    Args:
        model: by default ``mobilenet``. It, ``input_size``, ``priors``, ``aspect_ratios`` and ``sources`` are as in
            training.
        weights: take the priors of this trained model instead.
        split: by default ``train``.
        out: a folder for ``priors.json`` and three pictures. Without it nothing is written.
        threshold: the IoU at which a prior matches a box.
        compare: more thresholds to draw the matches at.
        image: the name or path of the split's image to draw the matches on.
        reading: any of the fields of :class:`~ssd_detector.data.DataOptions`.
    """
    for value in (threshold, *compare):
        if not 0 < value <= 1:
            raise UserError(f"an IoU threshold must be above 0 and at most 1, got {value}")
    if input_size is not None and len(input_size) not in (1, 2):
        raise UserError(f"the input size is a side, or a height and a width, got {list(input_size)}")
    if weights is None:
        spec = standard_spec(
            model or "mobilenet",
            ["object"],
            input_size=(input_size[0], input_size[-1]) if input_size else None,
            prior_sizes=priors,
            aspect_ratios=aspect_ratios,
            sources=sources,
        )
        network = SSD(spec)
    elif model or input_size or sources or priors != "standard" or tuple(aspect_ratios) != (2, 3):
        raise UserError("weights bring their own priors, so they cannot be combined with options that shape priors")
    else:
        network = load_weights(weights)
        spec = network.spec

    dataset = load_split(data, split, prefer=("train",), **reading)
    print_problems(dataset.problems)
    ((split, samples),) = dataset.splits.items()
    shown = _choose_image(samples, image, split)
    boxes = [input_boxes(sample, spec.input_size) for sample in samples]
    labels = np.concatenate([sample.labels[~sample.crowd] for sample in samples])
    if not len(labels):
        raise UserError(f"{dataset.path} has no boxes in {split}")
    folder = None if out is None else claim_folder(out, _REPORT, {"grids", "priors"}, _PICTURES)

    corners = torch.cat(boxes).numpy()
    sizes = corners[:, 2:] - corners[:, :2]
    specs = {"trained" if weights else priors: spec, "fitted": fit_priors(spec, sizes / spec.input_size[::-1])}
    tiled = {name: tile_priors(own, network.grids) for name, own in specs.items()}
    layouts = {
        name: measure_coverage(tiled[name], boxes, labels, dataset.class_names, threshold)
        | {"count": len(tiled[name]), "shapes": [[list(shape) for shape in cell] for cell in own.priors.shapes]}
        for name, own in specs.items()
    }
    report = {
        "model": spec.architecture,
        "input_size": list(spec.input_size),
        "grids": [list(grid) for grid in network.grids],
        "split": split,
        "threshold": threshold,
        "priors": layouts,
    }
    if folder is not None:
        from ssd_detector.tools.analysis.prior_pictures import draw_coverage, draw_matches, draw_shapes

        write_report(folder / _REPORT, report, _PICTURES)
        draw_coverage(layouts, dataset.class_names, threshold, folder / "coverage.png")
        draw_shapes(layouts, sizes, folder / "shapes.png")
        draw_matches(shown, tiled, spec.input_size, list(dict.fromkeys((threshold, *compare))), folder / "matches.jpg")
    return report


def _choose_image(samples: list[Sample], name: str | Path | None, split: str) -> Sample:
    if name is None:
        return min(samples, key=lambda sample: (not len(sample.labels), abs(len(sample.labels) - _LEGIBLE_BOXES)))
    key, path = _folded(Path(name).name), Path(name).expanduser().resolve()
    namesakes = [sample for sample in samples if key in (_folded(sample.image.name), _folded(sample.image.stem))]
    chosen = [sample for sample in namesakes if sample.image.resolve() == path] if path.is_file() else namesakes
    if not chosen:
        raise UserError(f"{name} is not an image of {split}; name its split, or the split all")
    if len(chosen) > 1:
        raise UserError(f"{name} could be {chosen[0].image} or {chosen[1].image}; give its path")
    return chosen[0]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
