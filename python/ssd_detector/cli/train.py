"""``ssd train``."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path

from tyro.conf import OmitArgPrefixes, Positional

from ssd_detector.data import DataOptions
from ssd_detector.errors import printable
from ssd_detector.training.settings import Settings


@dataclass(frozen=True)
class Options:
    """Check a data set and train on it. For several GPUs: torchrun --nproc-per-node N -m ssd_detector train."""

    data: Positional[tuple[Path, ...]] = ()
    """VOC, COCO or YOLO folders or files, which are joined by class name. By default, those of the resumed run."""
    out: Path | None = None
    """The run folder, for weights, metrics and plots. It has no default."""
    settings: OmitArgPrefixes[Settings] = field(default_factory=Settings)
    reading: OmitArgPrefixes[DataOptions] = field(default_factory=DataOptions)
    resume: bool = False
    """Go on from the last finished epoch in the run folder, with that run's data and settings."""
    overwrite: bool = False
    """Replace the run in the run folder."""
    json: bool = False
    """Print the result as JSON."""


def run(options: Options) -> int:
    from ssd_detector.training.loop import train

    data = options.data[0] if len(options.data) == 1 else options.data or None
    settings = asdict(options.settings) | asdict(options.reading)
    result = train(data, options.out, resume=options.resume, overwrite=options.overwrite, **settings)
    if int(os.environ.get("RANK", 0)) != 0:
        return 0
    outcomes = {"last": (result.last, result.history[-1]), "best": (result.best, result.best_row)}
    if options.json:
        print(json.dumps({name: {"weights": str(path), **row} for name, (path, row) in outcomes.items()}))
        return 0
    for path, row in outcomes.values():
        scores = f", AP50 {row['ap50']:.3f}, AP {row['ap']:.3f}" if "ap" in row else ""
        print(f"{printable(path)}: epoch {row['epoch']}{scores}")
    return 0
