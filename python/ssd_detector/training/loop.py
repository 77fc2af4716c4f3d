"""Train a detector."""

import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch

from ssd_detector.data import Data, DataOptions, Sample
from ssd_detector.data.augmentation import Augmentation
from ssd_detector.errors import UserError
from ssd_detector.inference.detector import Detector
from ssd_detector.inference.validation import detect_samples, for_scoring
from ssd_detector.metrics import Scores, score_detections
from ssd_detector.model.weights import restore, save_weights
from ssd_detector.training import plots
from ssd_detector.training.batches import Batch, Batches
from ssd_detector.training.distributed import ProcessGroup, default_workers, join_process_group
from ssd_detector.training.plan import Plan, make_plan
from ssd_detector.training.progress import TrainingProgress
from ssd_detector.training.run_folder import Row, RunFolder, State
from ssd_detector.training.settings import Settings
from ssd_detector.training.step import Trainer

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
        return _best_row(self.history)


def train(
    data: Data | None = None,
    out: str | Path | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    on_epoch: Callable[[Row], object] | None = None,
    **settings: Any,
) -> Run:
    """Check a data set and train on it. Under ``torchrun``, call this in every process.

    Args:
        data: a VOC, COCO or YOLO folder or file, a ``Dataset``, or several of these. A resumed run knows its own.
        out: the run folder. To resume, it is enough to give this alone, or in the place of ``data``.
        resume: go on from the last finished epoch in ``out``, or start if there is none.
        overwrite: replace a run in ``out``, once the new one has finished an epoch.
        on_epoch: is given each epoch's row of ``metrics.csv`` once that epoch is saved, in the process of rank 0.
        settings: any of the fields of :class:`~ssd_detector.training.settings.Settings` and ``DataOptions``.

    Raises:
        UserError: for faulty data or settings, an existing run, or a loss that is not finite.
    """
    if out is None and resume and isinstance(data, str | Path):
        data, out = None, data
    if out is None:
        raise UserError("name the run folder with --out")
    reading = {field.name: settings.pop(field.name) for field in fields(DataOptions) if field.name in settings}
    asked, folder = Settings.from_keywords(settings), RunFolder(out)

    with join_process_group() as group, ExitStack() as lock:

        def lock_and_plan() -> Plan:
            lock.enter_context(folder.locked())
            return make_plan(data, reading, asked, folder, resume=resume, overwrite=overwrite)

        plan = group.on_rank_0(lock_and_plan)
        if plan.run.settings.batch_size < group.size:
            raise UserError(f"a batch of {plan.run.settings.batch_size} cannot be shared by {group.size} processes")
        try:
            _run_epochs(plan, folder, group, on_epoch)
        except KeyboardInterrupt:
            if plan.replaces_a_run and not plan.state.history:
                raise
            raise KeyboardInterrupt(f"go on with: ssd train --resume --out {shlex.quote(str(folder.path))}") from None
    return Run(folder.path, folder.last, folder.best, plan.state.history)


def _run_epochs(plan: Plan, folder: RunFolder, group: ProcessGroup, on_epoch: Callable[[Row], object] | None) -> None:
    settings, state, history = plan.run.settings, plan.state, plan.state.history
    device = group.device(settings.device)
    augmentation = Augmentation(
        state.spec, settings.augmentation, settings.zoom_out, settings.mirror is not False, settings.crop_size
    )
    batches = Batches(plan.crops, augmentation, settings.batch_size, settings.seed, group, settings.epochs)
    steps = range(len(history) * batches.steps_per_epoch, settings.epochs * batches.steps_per_epoch)
    trainer = Trainer(restore(state.spec, state.weights), settings, steps.stop, device, group)
    trainer.load_optimizer_state(state.optimizer)
    workers = default_workers(device) if settings.workers is None else settings.workers

    with (
        batches.load(steps, workers, device) as loaded,
        TrainingProgress(steps, settings.epochs, silent=group.rank != 0) as progress,
        ExitStack() as replacing,
    ):
        first = list(islice(loaded, 1))
        target = replacing.enter_context(folder.replacement()) if plan.replaces_a_run and group.rank == 0 else folder
        group.on_rank_0(partial(_begin, target, plan, first))
        numbered = zip(steps, chain(first, loaded), strict=False)
        for epoch in range(len(history) + 1, settings.epochs + 1):
            started = time.perf_counter()
            row = _learn_epoch(trainer, islice(numbered, batches.steps_per_epoch), epoch, progress)
            due = epoch % settings.val_every == 0 or epoch == settings.epochs
            scores = _validate(trainer, plan.val_samples) if due and plan.val_samples else None
            row["seconds"] = time.perf_counter() - started
            history.append(row | ({"voc07": scores.voc07, "ap50": scores.ap50, "ap": scores.ap} if scores else {}))
            group.on_rank_0(partial(_save_epoch, target, trainer, state, scores, with_plot=due))
            replacing.close()
            target = folder
            progress.epoch_done(history[-1])
            if on_epoch is not None and group.rank == 0:
                on_epoch(dict(history[-1]))


def _begin(folder: RunFolder, plan: Plan, first_batch: list[Batch]) -> None:
    folder.write_settings(plan.run)
    if not plan.state.history:
        folder.write_state(plan.state)
        plots.draw_batch(first_batch[0], plan.state.spec.class_names, folder.batch_picture)


def _learn_epoch(trainer: Trainer, batches: Iterator[tuple[int, Batch]], epoch: int, progress: TrainingProgress) -> Row:
    losses = torch.zeros(2, device=trainer.device)
    for count, (step, batch) in enumerate(batches, 1):
        losses += trainer.step(batch, step)
        progress.step_done()
        if count % _STEPS_BETWEEN_CHECKS == 0:
            _stop_unless_finite([losses], epoch, trainer.group)
    _stop_unless_finite([losses, *trainer.model.state_dict().values()], epoch, trainer.group)
    classification, localization = (trainer.group.sum(losses) / count).tolist()
    return {
        "epoch": epoch,
        "classification_loss": classification,
        "localization_loss": localization,
        "learning_rate": trainer.rate(step),
    }


def _stop_unless_finite(tensors: list[torch.Tensor], epoch: int, group: ProcessGroup) -> None:
    if not group.sum(torch.stack([tensor.sum().float() for tensor in tensors]).sum()).isfinite():
        advice = f"the weights of epoch {epoch - 1} are kept; --resume" if epoch > 1 else "no weights were saved; start"
        raise UserError(f"the loss is not finite in epoch {epoch}, and {advice} with a lower --learning-rate")


def _validate(trainer: Trainer, samples: Sequence[Sample]) -> Scores:
    """Each process detects in its own share of the images, with rank 0's statistics, which are the ones saved."""
    model, group = trainer.model, trainer.group
    group.broadcast(model.buffers())
    detector = for_scoring(Detector(model, device=trainer.device), samples)
    shares = group.gather(list(detect_samples(detector, samples[group.rank :: group.size])))
    detections = [shares[index % group.size][index // group.size] for index in range(len(samples))]
    return score_detections(samples, detections, model.spec.class_names)


def _best_row(history: Sequence[Row]) -> Row:
    return max((row for row in history if "ap" in row), key=lambda row: row["ap"], default=history[-1])


def _save_epoch(folder: RunFolder, trainer: Trainer, state: State, scores: Scores | None, *, with_plot: bool) -> None:
    model, row, epoch = trainer.model, state.history[-1], len(state.history)
    model.provenance = replace(state.provenance, epoch=epoch, ap50=row.get("ap50"), ap=row.get("ap"))
    save_weights(model, folder.last)
    if _best_row(state.history) is row:
        save_weights(model, folder.best)
        if scores is not None:
            plots.plot_precision_recall(scores, model.spec.class_names, epoch, folder.precision_recall_plot)
    folder.write_metrics(state.history)
    if with_plot:
        plots.plot_history(state.history, folder.loss_plot)
    state.weights, state.optimizer = model.state_dict(), trainer.optimizer_state()
    folder.write_state(state)
