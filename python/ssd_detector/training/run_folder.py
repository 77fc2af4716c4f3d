"""The files of a run. ``state.safetensors`` is written last, so it marks the last epoch that finished."""

import csv
import io
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from torch import Tensor

from ssd_detector.atomic import write_atomically
from ssd_detector.errors import UserError
from ssd_detector.model.spec import ModelSpec, as_tuples
from ssd_detector.model.weights import FORMAT_VERSION, read_tensors, write_tensors
from ssd_detector.training.settings import Resolved

COLUMNS = ("epoch", "classification_loss", "localization_loss", "learning_rate", "seconds", "voc07", "ap50", "ap")
Row = dict[str, float]  # the last three columns are there only where the epoch was validated


@dataclass
class State:
    """All that a run needs to go on."""

    spec: ModelSpec
    weights: dict[str, Tensor]
    train_images: int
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
        """The run's own files that exist, the state first."""
        return [file for file in vars(self).values() if file != self.path and file.exists()]

    def begin(self, settings: Resolved, data: Path, *, afresh: bool) -> None:
        """Record the settings, after removing an earlier run's own files if this one starts afresh."""
        self.path.mkdir(parents=True, exist_ok=True)
        for file in self.files() if afresh else ():
            file.unlink()
        record = {"format_version": FORMAT_VERSION, "data": str(data), "settings": asdict(settings)}
        write_atomically(self.settings, json.dumps(record, indent=2).encode() + b"\n")

    def read_settings(self) -> Resolved:
        try:
            record = json.loads(self.settings.read_bytes())
            if record["format_version"] != FORMAT_VERSION:
                raise ValueError(f"format version {record['format_version']} is not {FORMAT_VERSION}")
            return Resolved(**as_tuples(record["settings"]))
        except (FileNotFoundError, ValueError, LookupError, TypeError) as error:
            raise UserError(f"cannot resume: {self.settings} is not a run's settings ({error})") from error

    def write_state(self, state: State) -> None:
        description = {"spec": state.spec.to_dict(), "train_images": state.train_images, "history": state.history}
        write_tensors(self.state, state.weights | state.optimizer, description)

    def read_state(self) -> State:
        tensors, description = read_tensors(self.state)
        optimizer = {name: tensors.pop(name) for name in list(tensors) if "/" in name}
        spec = ModelSpec.from_dict(description["spec"])
        return State(spec, tensors, description["train_images"], optimizer, description["history"])

    def write_metrics(self, history: list[Row]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows({name: f"{value:.6g}" for name, value in row.items()} for row in history)
        write_atomically(self.metrics, text.getvalue().encode())
