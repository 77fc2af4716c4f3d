"""The files of a run. ``state.safetensors`` is written last, so it marks the last epoch that finished."""

import csv
import fcntl
import io
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from ssd_detector.atomic import write_atomically
from ssd_detector.errors import UserError
from ssd_detector.model.provenance import Provenance
from ssd_detector.model.spec import ModelSpec, as_tuples
from ssd_detector.model.weights import FORMAT_VERSION, check_version, read_tensors, write_tensors
from ssd_detector.training.settings import Hyperparameters

COLUMNS = ("epoch", "classification_loss", "localization_loss", "learning_rate", "seconds", "voc07", "ap50", "ap")
Row = dict[str, float]  # the last three columns are there only where the epoch was validated


@dataclass(frozen=True)
class RunSettings:
    """What ``settings.json`` holds."""

    data: tuple[str, ...]  # the paths that were given; none for a data set built in Python
    reading: dict[str, Any]  # the fields of DataOptions
    settings: Hyperparameters


@dataclass
class State:
    """All that a run needs to go on."""

    spec: ModelSpec
    weights: dict[str, Tensor]
    provenance: Provenance
    train_images: int
    train_digest: str | None  # of the training pictures and boxes; format version 1 has none
    optimizer: dict[str, Tensor] = field(default_factory=dict)
    history: list[Row] = field(default_factory=list)


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.state = self.path / "state.safetensors"
        self.last = self.path / "last.safetensors"
        self.best = self.path / "best.safetensors"
        self.metrics = self.path / "metrics.csv"
        self.loss_plot = self.path / "loss.png"
        self.precision_recall_plot = self.path / "precision_recall.png"
        self.batch_picture = self.path / "batch.jpg"
        self.settings = self.path / "settings.json"

    def files(self) -> list[Path]:
        """Those of a run's files that exist, the state first."""
        return [file for file in vars(self).values() if file != self.path and file.exists()]

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Make the folder and keep other runs out of it. The system lets go if this process is killed."""
        is_new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            with suppress(OSError):  # some network file systems lock no folders
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise UserError(f"another run is training in {self.path}; stop it or pass another --out") from None
            yield
        finally:
            with suppress(OSError):  # closing is not enough while a forked loader still has the descriptor
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)
            if is_new and not any(self.path.iterdir()):
                self.path.rmdir()

    @contextmanager
    def replacement(self) -> Iterator["RunFolder"]:
        """A hidden folder for the start of a new run. It takes this run's place only if the block succeeds."""
        new = RunFolder(self.path / ".new-run")
        shutil.rmtree(new.path, ignore_errors=True)
        new.path.mkdir()
        try:
            yield new
            for file in self.files():
                if not (new.path / file.name).exists() or file == self.state:
                    file.unlink()
            for file in reversed(new.files()):
                file.replace(self.path / file.name)
        finally:
            shutil.rmtree(new.path, ignore_errors=True)

    def write_settings(self, run: RunSettings) -> None:
        record = {"format_version": FORMAT_VERSION, **asdict(run)}
        write_atomically(self.settings, json.dumps(record, indent=2).encode() + b"\n")

    def read_settings(self) -> RunSettings:
        """Raise ``UserError`` unless a run of ours wrote them, which also shows that the other files are a run's."""
        try:
            record = as_tuples(json.loads(self.settings.read_bytes()))
            check_version(record["format_version"], self.settings)
            if record["format_version"] == 1:
                record |= {"data": (record["data"],), "reading": {}}
            return RunSettings(record["data"], record["reading"], Hyperparameters(**record["settings"]))
        except (FileNotFoundError, ValueError, LookupError, TypeError) as error:
            names = ", ".join(file.name for file in self.files())
            raise UserError(
                f"{self.path} holds {names}, but no run's settings.json, so they are left alone; pass another --out"
            ) from error

    def write_state(self, state: State) -> None:
        description = {
            "spec": state.spec.to_dict(),
            "provenance": state.provenance.to_dict(),
            "train_images": state.train_images,
            "train_digest": state.train_digest,
            "history": state.history,
        }
        write_tensors(self.state, state.weights | state.optimizer, description)

    def read_state(self) -> State:
        tensors, saved = read_tensors(self.state)
        optimizer = {name: tensors.pop(name) for name in list(tensors) if "/" in name}
        try:
            spec, provenance = ModelSpec.from_dict(saved["spec"]), Provenance.from_dict(saved.get("provenance", {}))
            images, digest = saved["train_images"], saved.get("train_digest")
            return State(spec, tensors, provenance, images, digest, optimizer, saved["history"])
        except (LookupError, TypeError, ValueError) as error:
            raise UserError(f"{self.state} does not hold the state of a run") from error

    def write_metrics(self, history: list[Row]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows({name: f"{value:.6g}" for name, value in row.items()} for row in history)
        write_atomically(self.metrics, text.getvalue().encode())
