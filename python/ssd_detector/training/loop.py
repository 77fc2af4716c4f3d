"""Train a detector."""

import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch

from ssd_detector.data import Dataset, Sample, load_dataset, print_problems, training_splits
from ssd_detector.data.augmentation import Augmentation
from ssd_detector.errors import UserError
from ssd_detector.hardware import reusing_memory
from ssd_detector.inference.detector import Detector
from ssd_detector.inference.validation import detect_samples
from ssd_detector.metrics import Scores, score_detections
from ssd_detector.model.network import SSD
from ssd_detector.model.spec import as_tuples
from ssd_detector.model.weights import save_weights
from ssd_detector.training import plots
from ssd_detector.training.batches import Batch, Batches
from ssd_detector.training.distributed import Team, join_team
from ssd_detector.training.progress import TrainingProgress
from ssd_detector.training.run_folder import Row, RunFolder, State
from ssd_detector.training.settings import Resolved, Settings, for_resuming
from ssd_detector.training.start import initial_model
from ssd_detector.training.step import Learner

_STEPS_BETWEEN_CHECKS = 50  # of the loss, each of which waits for the device


@dataclass(frozen=True)
class Run:
    """A finished run. ``history`` has a row per epoch, as in ``metrics.csv``."""

    folder: Path
    last: Path
    best: Path
    history: list[Row]

    @property
    def best_row(self) -> Row:
        """The epoch in ``best``: the first with the highest validation AP, or the last if none was validated."""
        return max((row for row in self.history if "ap" in row), key=lambda row: row["ap"], default=self.history[-1])


@dataclass(frozen=True)
class _Plan:
    settings: Resolved
    state: State
    train_samples: Sequence[Sample]
    val_samples: Sequence[Sample]


def train(data: str | Path, out: str | Path, *, resume: bool = False, overwrite: bool = False, **settings: Any) -> Run:
    """Check a data set and train on it. Under ``torchrun``, call this in every process.

    Args:
        data: a VOC, COCO or YOLO folder or file.
        out: the run folder.
        resume: go on from the last finished epoch in ``out``, or start if there is none.
        overwrite: replace a run in ``out``.
        settings: any of the fields of :class:`~ssd_detector.training.settings.Settings`.

    Raises:
        UserError: for faulty data or settings, an existing run, or a loss that is not finite.
    """
    settings = {name: str(value) if isinstance(value, Path) else value for name, value in settings.items()}
    if isinstance(settings.get("input_size"), int):
        settings["input_size"] = (settings["input_size"],)
    asked = Settings(**as_tuples(settings))
    asked.check()
    folder = RunFolder(out)
    with join_team(asked.device) as team:
        plan = team.from_leader(lambda: _prepare(data, folder, asked, team, resume=resume, overwrite=overwrite))
        with reusing_memory():
            return _run_epochs(plan, folder, team)


def _prepare(
    data: str | Path, folder: RunFolder, asked: Settings, team: Team, *, resume: bool, overwrite: bool
) -> _Plan:
    """Everything that can fail on a user's mistake comes before the first write."""
    if resume and overwrite:
        raise UserError("--resume and --overwrite exclude each other")
    if folder.files() and not (resume or overwrite):
        raise UserError(f"{folder.path} already holds a run; pass --resume, --overwrite or another --out")
    state = folder.read_state() if resume and folder.state.exists() else None
    if resume and state is None and set(folder.files()) - {folder.settings}:
        raise UserError(f"cannot resume without {folder.state}; go on with --weights {folder.last} and another --out")
    saved = folder.read_settings() if resume and folder.files() else None

    dataset = load_dataset(data)
    print_problems(dataset.problems)
    train_samples, val_samples = _choose_samples(dataset, saved or asked)
    resumed = saved and for_resuming(saved, asked, len(train_samples))
    if state is None or resumed is None:
        model, settings = initial_model(resumed or asked, dataset.class_names, train_samples)
        state = State(model.spec, model.state_dict(), len(train_samples))
    elif (state.spec.class_names, state.train_images) != (tuple(dataset.class_names), len(train_samples)):
        raise UserError(f"cannot resume: {data} has other classes or images than {folder.path} was trained on")
    else:
        settings = resumed
    if settings.epochs < len(state.history):
        raise UserError(f"--epochs is {settings.epochs}, but {folder.path} has already finished {len(state.history)}")
    if settings.batch_size < team.size:
        raise UserError(f"a batch of {settings.batch_size} images cannot be shared by {team.size} processes")

    folder.begin(settings, dataset.path, afresh=overwrite)
    if not state.history:
        folder.write_state(state)
    start = f", from epoch {len(state.history) + 1}" if 0 < len(state.history) < settings.epochs else ""
    scoring = (
        f"{len(val_samples)} for validation" if val_samples else "none held out, so the last weights count as best"
    )
    print(f"{settings.model} on {team.device}{start}: {len(train_samples)} training images, {scoring}", file=sys.stderr)
    return _Plan(settings, state, train_samples, val_samples)


def _choose_samples(dataset: Dataset, settings: Settings) -> tuple[Sequence[Sample], Sequence[Sample]]:
    train_samples, val_samples = training_splits(dataset, settings.train_split, settings.val_split)
    if not any((~sample.crowd).any() for sample in train_samples):
        raise UserError(f"{dataset.path} has no boxes to train on")
    if shared := {sample.image for sample in train_samples} & {sample.image for sample in val_samples}:
        print(f"warning: {len(shared)} validation images are also trained on, so the scores flatter", file=sys.stderr)
    return train_samples, val_samples if any(len(sample.boxes) for sample in val_samples) else []


def _run_epochs(plan: _Plan, folder: RunFolder, team: Team) -> Run:
    settings, state = plan.settings, plan.state
    run = Run(folder.path, folder.last, folder.best, state.history)
    augmentation = Augmentation(state.spec, settings.augmentation, settings.zoom_out)
    batches = Batches(plan.train_samples, augmentation, settings.batch_size, settings.seed, team)
    steps = range(len(run.history) * batches.steps_per_epoch, settings.epochs * batches.steps_per_epoch)
    with torch.random.fork_rng(devices=[]):
        model = SSD(state.spec)
    model.load_state_dict(state.weights)
    learner = Learner(model, settings, steps.stop, team)
    learner.load_optimizer_state(state.optimizer)

    loaded = batches.load(steps, team.default_workers() if settings.workers is None else settings.workers, team.device)
    if steps.start == 0 and team.leads:
        first = next(loaded)
        plots.draw_batch(first, state.spec.class_names, folder.batch_picture)
        loaded = chain([first], loaded)
    numbered = zip(steps, loaded, strict=False)

    with TrainingProgress(steps, settings.epochs, silent=not team.leads) as progress:
        for epoch in range(len(run.history) + 1, settings.epochs + 1):
            started = time.perf_counter()
            row = _learn_epoch(learner, islice(numbered, batches.steps_per_epoch), epoch, progress)
            due = epoch % settings.val_every == 0 or epoch == settings.epochs
            scores = _validate(model, plan.val_samples, team) if due and plan.val_samples else None
            row["seconds"] = time.perf_counter() - started
            run.history.append(row | ({"voc07": scores.voc07, "ap50": scores.ap50, "ap": scores.ap} if scores else {}))
            team.from_leader(partial(_save_epoch, run, folder, learner, state, scores, with_plot=due))
            progress.epoch_done(run.history[-1])
    return run


def _learn_epoch(learner: Learner, batches: Iterator[tuple[int, Batch]], epoch: int, progress: TrainingProgress) -> Row:
    team = learner.team
    losses = torch.zeros(2, device=team.device)
    for count, (step, batch) in enumerate(batches, 1):
        losses += learner.step(batch, step)
        progress.step_done()
        if count % _STEPS_BETWEEN_CHECKS == 0:
            _stop_unless_finite([losses], epoch, team)
    _stop_unless_finite([losses, *learner.model.state_dict().values()], epoch, team)
    classification, localization = (team.sum(losses) / count).tolist()
    return {
        "epoch": epoch,
        "classification_loss": classification,
        "localization_loss": localization,
        "learning_rate": learner.rate(step),
    }


def _stop_unless_finite(tensors: list[torch.Tensor], epoch: int, team: Team) -> None:
    if not team.sum(torch.stack([tensor.sum().float() for tensor in tensors]).sum()).isfinite():
        kept = f"the weights of epoch {epoch - 1} are kept" if epoch > 1 else "no weights were saved"
        raise UserError(f"the loss is not finite in epoch {epoch}, and {kept}; --resume with a lower --learning-rate")


def _validate(model: SSD, samples: Sequence[Sample], team: Team) -> Scores:
    """Each process detects in its own share of the images, with the leader's statistics, which are the ones saved."""
    team.copy_from_leader(model.buffers())
    shares = team.gather(list(detect_samples(Detector(model, device=team.device), samples[team.rank :: team.size])))
    detections = [shares[index % team.size][index // team.size] for index in range(len(samples))]
    return score_detections(samples, detections, model.spec.class_names)


def _save_epoch(
    run: Run, folder: RunFolder, learner: Learner, state: State, scores: Scores | None, *, with_plot: bool
) -> None:
    save_weights(learner.model, folder.last)
    if run.best_row is run.history[-1]:
        save_weights(learner.model, folder.best)
        if scores is not None:
            plots.plot_precision_recall(scores, len(run.history), folder.precision_recall_plot)
    folder.write_metrics(run.history)
    if with_plot:
        plots.plot_history(run.history, folder.loss_plot)
    state.weights, state.optimizer = learner.model.state_dict(), learner.optimizer_state()
    folder.write_state(state)
