"""The Python call behind ``ssd priors``."""

import sys
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from ssd_detector.analysis.diagnosis import Report
from ssd_detector.data import Data, Sample, load_split, print_problems
from ssd_detector.errors import UserError
from ssd_detector.hardware import choose_device
from ssd_detector.model.fitting import fit_priors
from ssd_detector.model.network import SSD
from ssd_detector.model.priors import tile_priors
from ssd_detector.model.pyramid import pyramid_grids
from ssd_detector.model.weights import load_weights
from ssd_detector.tools.analysis import coverage
from ssd_detector.tools.analysis.report_folder import claim_folder, write_report
from ssd_detector.training.crops import Crop, object_sizes, training_crops
from ssd_detector.training.initial_model import initial_spec
from ssd_detector.training.settings import Settings

_REPORT, _PICTURES = "priors.json", ("coverage.png", "shapes.png", "matches.jpg")
_THRESHOLD, _COMPARE = 0.5, (0.4,)
_LEGIBLE_BOXES = 5  # the picture drawn by default has about this many


def report_priors(
    data: Data,
    *,
    model: str | None = None,
    weights: str | Path | None = None,
    split: str | None = None,
    out: str | Path | None = None,
    threshold: float | None = None,
    compare: Sequence[float] | None = None,
    image: str | Path | None = None,
    input_size: int | Sequence[int] | None = None,
    tile: int | None = None,
    priors: Literal["standard", "voc"] | None = None,
    aspect_ratios: Sequence[float] | None = None,
    sources: Sequence[int] | None = None,
    **reading: Any,
) -> Report:
    """Measure how a model's priors cover a split's boxes, beside a model that is fitted to them.

    For a classic SSD, fitting moves the priors as ``train(priors="fit")`` does. For a pyramid, it enlarges the input.

    Args:
        model, input_size, tile, priors, aspect_ratios, sources: as in training.
        weights: take the priors of this trained model instead.
        split: by default ``train``.
        out: a folder for ``priors.json`` and three pictures. Without it nothing is written.
        threshold: the IoU at which a classic SSD's prior matches a box; by default 0.5.
        compare: more thresholds to draw the matches at; by default 0.4.
        image: the name or path of the split's image to draw the matches on.
        reading: any of the fields of :class:`~ssd_detector.data.DataOptions`.
    """
    by_iou = threshold is not None or compare is not None
    thresholds = [_THRESHOLD if threshold is None else threshold, *(_COMPARE if compare is None else compare)]
    for value in thresholds:
        if not 0 < value <= 1:
            raise UserError(f"an IoU threshold must be above 0 and at most 1, got {value}")
    shaping = {"input_size": input_size, "priors": priors, "aspect_ratios": aspect_ratios, "sources": sources}
    if weights is not None and any(value is not None for value in (model, tile, *shaping.values())):
        raise UserError("weights bring their own priors, so they cannot be combined with options that shape priors")
    # Like a setting of training that only the classic SSDs have, a threshold chooses one.
    asked = Settings.from_keywords(shaping | {"model": model or ("mobilenet" if by_iou else None), "tile": tile})
    trained = None if weights is None else load_weights(weights).spec

    dataset = load_split(data, split, prefer=("train",), **reading)
    print_problems(dataset.problems)
    ((split, samples),) = dataset.splits.items()
    if not any(dataset.box_counts(split)):
        raise UserError(f"{dataset.path} has no boxes in {split}")
    crops = training_crops(samples, trained.tile if trained else tile)
    spec = trained or initial_spec(asked, dataset.class_names, crops, on_gpu=choose_device().type == "cuda")
    if spec.is_pyramid and by_iou:
        print("note: a pyramid does not match by IoU, so --threshold and --compare have no effect", file=sys.stderr)
    if spec.tile is not None:  # small objects are for the tiles to find, not for the whole picture
        crops = [crop for crop in crops if max(crop.size) <= spec.tile and crop.labels.any()] or crops
    shown = _choose_crop(crops, None if image is None else _choose_image(samples, image, split))
    folder = None if out is None else claim_folder(out, _REPORT, {"grids", "priors"}, _PICTURES)

    sizes, labels = object_sizes(crops)
    boxes = [coverage.input_boxes(crop, spec.input_size) for crop in crops]
    joined = torch.cat(boxes)
    if spec.is_pyramid:
        fitted = spec.resized(coverage.fit_input_size(joined, spec.input_size, crops))
    else:
        fitted = fit_priors(spec, sizes)
    specs = {"trained" if trained else priors or "standard": spec, "fitted": fitted}
    grids = pyramid_grids(*spec.input_size) if spec.is_pyramid else SSD(spec).grids
    tiled, layouts = {}, {}
    for name, own in specs.items():
        tiled[name] = tile_priors(own, pyramid_grids(*own.input_size) if spec.is_pyramid else grids)
        if spec.is_pyramid:
            scaled = coverage.rescaled(joined, spec.input_size, own.input_size)
            columns = coverage.cover_by_cells(tiled[name], scaled, own.input_size)
        else:
            columns = coverage.cover_by_iou(tiled[name], boxes, thresholds[0])
        layouts[name] = coverage.summarise(columns, joined, labels, dataset.class_names) | {
            "count": len(tiled[name]),
            "input_size": list(own.input_size),
            "shapes": [[list(shape) for shape in cell] for cell in own.priors.shapes],
        }
    report = {
        "model": spec.architecture,
        "input_size": list(spec.input_size),
        "grids": [list(grid) for grid in grids],
        "split": split,
        "threshold": None if spec.is_pyramid else thresholds[0],
        "priors": layouts,
    }
    if folder is not None:
        from ssd_detector.tools.analysis import prior_pictures

        write_report(folder / _REPORT, report, _PICTURES)
        prior_pictures.draw_coverage(report, dataset.class_names, folder / "coverage.png")
        prior_pictures.draw_shapes(report, sizes * spec.input_size[::-1], folder / "shapes.png")
        if spec.is_pyramid:
            by_size = {own.input_size: tiled[name] for name, own in specs.items()}
            prior_pictures.draw_cells(shown, by_size, folder / "matches.jpg")
        else:
            distinct = list(dict.fromkeys(thresholds))
            prior_pictures.draw_matches(shown, tiled, spec.input_size, distinct, folder / "matches.jpg")
    return report


def _choose_crop(crops: list[Crop], sample: Sample | None) -> Crop:
    own = crops if sample is None else [crop for crop in crops if crop.sample is sample] or training_crops([sample])
    return min(own, key=lambda crop: (not crop.labels.any(), abs(len(crop.labels) - _LEGIBLE_BOXES)))


def _choose_image(samples: list[Sample], name: str | Path, split: str) -> Sample:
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
