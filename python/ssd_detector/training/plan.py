"""Decide what a run will do. Everything that can fail on a user's mistake happens here, before the first write."""

import hashlib
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ssd_detector.data import Data, DataOptions, Dataset, Sample, load_dataset, print_problems, training_splits
from ssd_detector.errors import UserError, printable
from ssd_detector.hardware import choose_device
from ssd_detector.model.provenance import Provenance
from ssd_detector.training import recipes
from ssd_detector.training.crops import Crop, training_crops
from ssd_detector.training.initial_model import initial_model
from ssd_detector.training.input_size import describe_input
from ssd_detector.training.run_folder import RunFolder, RunSettings, State
from ssd_detector.training.settings import Settings, flag, for_resuming


@dataclass(frozen=True)
class Plan:
    run: RunSettings
    state: State
    crops: Sequence[Crop]
    val_samples: Sequence[Sample]
    replaces_a_run: bool


def make_plan(
    data: Data | None, reading: dict[str, Any], asked: Settings, folder: RunFolder, *, resume: bool, overwrite: bool
) -> Plan:
    """Check the run folder and the data, and build or load the model."""
    saved, state = _earlier_run(folder, asked, resume=resume, overwrite=overwrite)
    reading = {name: value for name, value in vars(DataOptions(**reading)).items() if value is not None}
    if saved is not None:
        data, reading = saved.data if data is None else data, saved.reading | reading
    if data is None or data == ():
        cause = "was given a Dataset, so pass it again" if saved else "holds no run to resume, so name the DATA"
        raise UserError(f"{folder.path} {cause}")
    dataset = load_dataset(data, **reading)
    print_problems(dataset.problems)
    for file in filter(dataset.holds, folder.files()):
        raise UserError(f"{file} is part of the data, and a run would replace it; pass another --out")

    known = saved.settings if saved else asked
    train_split = known.train_split if saved else recipes.training_split(asked, dataset.splits)
    samples, val_samples = _choose_samples(dataset, train_split, known.val_split)
    crops = training_crops(samples, known.tile)
    fingerprints = [sample.fingerprint() for sample in samples]
    digest = _digest(samples, fingerprints)
    on_gpu = choose_device(asked.device or known.device).type == "cuda"

    if state is None:
        model = initial_model(asked, dataset.class_names, crops, on_gpu=on_gpu)
        state = State(model.spec, model.state_dict(), model.provenance, len(samples), digest)
    elif state.spec.class_names != tuple(dataset.class_names):
        raise UserError(f"cannot resume: {dataset.path} has other classes than {folder.path} was trained on")
    elif state.train_images != len(samples) or state.train_digest not in (None, digest):
        raise UserError(
            f"cannot resume: {dataset.path} has other images or boxes than {folder.path} was trained on; "
            f"to go on with them, pass --weights {folder.last} and another --out"
        )
    if saved:
        settings = for_resuming(saved.settings, asked, len(crops))
    else:
        settings = recipes.fill_in(replace(asked, train_split=train_split), state.spec, crops, on_gpu=on_gpu)
    if settings.epochs < len(state.history):
        raise UserError(f"--epochs is {settings.epochs}, but {folder.path} has already finished {len(state.history)}")

    most_objects = max(int((~sample.crowd).sum()) for sample in samples)
    state.provenance = Provenance(trained_on=state.provenance.trained_on.union(fingerprints), most_objects=most_objects)
    state.train_digest = digest
    plan = Plan(
        RunSettings(_paths(data), reading, settings), state, crops, val_samples, overwrite and bool(folder.files())
    )
    _announce(plan, asked)
    return plan


def _earlier_run(
    folder: RunFolder, asked: Settings, *, resume: bool, overwrite: bool
) -> tuple[RunSettings | None, State | None]:
    """The run to go on with, if there is one. Refuses whatever would cost the user a file."""
    if resume and overwrite:
        raise UserError("--resume and --overwrite exclude each other")
    if not folder.files():
        return None, None
    saved = folder.read_settings()
    if overwrite:
        for name in ("weights", "backbone", "backbone_weights"):
            source = Path(getattr(asked, name) or "").expanduser()
            if source.is_file() and any(source.samefile(file) for file in folder.files()):
                raise UserError(f"--overwrite would delete {source}, which {flag(name)} names; pass another --out")
        return None, None
    if not resume:
        raise UserError(f"{folder.path} already holds a run; pass --resume, --overwrite or another --out")
    if folder.state.exists():
        return saved, folder.read_state()
    if folder.files() != [folder.settings]:
        raise UserError(f"cannot resume without {folder.state}; go on with --weights {folder.last} and another --out")
    return None, None  # it was stopped before it began


def _choose_samples(dataset: Dataset, train: str | None, val: str | None) -> tuple[list[Sample], list[Sample]]:
    samples, val_samples = training_splits(dataset, train, val)
    if not any((~sample.crowd).any() for sample in samples):
        raise UserError(f"{dataset.path} has no boxes to train on")
    if shared := {sample.image for sample in samples} & {sample.image for sample in val_samples}:
        print(f"warning: {len(shared)} validation images are also trained on, so the scores flatter", file=sys.stderr)
    return samples, val_samples if any(len(sample.boxes) for sample in val_samples) else []


def _digest(samples: Sequence[Sample], fingerprints: Sequence[str]) -> str:
    """The same for the same pictures and boxes, wherever they are and whatever they are called."""
    pairs = zip(fingerprints, samples, strict=True)
    records = sorted(name.encode() + sample.boxes.tobytes() + sample.labels.tobytes() for name, sample in pairs)
    return hashlib.sha256(b"".join(records)).hexdigest()


def _paths(data: Data) -> tuple[str, ...]:
    sources = [data] if isinstance(data, str | os.PathLike | Dataset) else list(data)
    paths = tuple(str(Path(source).expanduser().absolute()) for source in sources if not isinstance(source, Dataset))
    return paths if len(paths) == len(sources) else ()


def _announce(plan: Plan, asked: Settings) -> None:
    """Say what was chosen, and why."""
    settings, spec, done = plan.run.settings, plan.state.spec, len(plan.state.history)
    name = f"pyramid on {spec.timm_model or 'MobileNetV2'}" if spec.is_pyramid else spec.architecture
    start = f", from epoch {done + 1}" if 0 < done < settings.epochs else ""
    scoring = f"{len(plan.val_samples):,} for validation"
    if not plan.val_samples:
        scoring = "none held out, so the last weights count as best"
    lines = [
        f"{name} on {choose_device(settings.device)}{start}: {plan.state.train_images:,} training images, {scoring}"
    ]
    if settings.tile:
        lines.append(
            f"tiles of {settings.tile} pixels: {len(plan.crops) - plan.state.train_images:,}, beside the whole pictures"
        )
    if not done:
        lines += describe_input(
            spec, plan.crops, settings.crop_size, chosen=spec.is_pyramid and not (asked.input_size or asked.weights)
        )
        shown = settings.epochs * len(plan.crops)
        lines.append(f"{settings.epochs} epochs in batches of {settings.batch_size}, which show {shown:,} examples")
        if asked.mirror is None and not settings.mirror:
            lines.append(f"no mirroring, which would change the class {recipes.directional_class(spec.class_names)}")
    print("\n".join(map(printable, lines)), file=sys.stderr)
