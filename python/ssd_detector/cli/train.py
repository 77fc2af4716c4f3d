"""``ssd train``."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

import tyro

from ssd_detector.training.settings import Settings


@dataclass(frozen=True)
class Options:
    """Check a data set and train on it. For several GPUs: torchrun --nproc-per-node N -m ssd_detector train."""

    data: tyro.conf.Positional[Path]
    """A VOC, COCO or YOLO folder or file."""
    out: Path
    """The run folder, for weights, metrics and plots."""
    settings: tyro.conf.OmitArgPrefixes[Settings]
    resume: tyro.conf.FlagCreatePairsOff[bool] = False
    """Go on from the last finished epoch in the run folder, with that run's settings."""
    overwrite: tyro.conf.FlagCreatePairsOff[bool] = False
    """Replace the run in the run folder."""
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print the result as JSON."""


def run(options: Options) -> int:
    from ssd_detector.training.loop import train

    result = train(
        options.data, options.out, resume=options.resume, overwrite=options.overwrite, **asdict(options.settings)
    )
    if int(os.environ.get("RANK", 0)) != 0:
        return 0
    outcomes = {"last": (result.last, result.history[-1]), "best": (result.best, result.best_row)}
    if options.json:
        print(json.dumps({name: {"weights": str(path), **row} for name, (path, row) in outcomes.items()}))
        return 0
    for path, row in outcomes.values():
        print(
            f"{path}: epoch {row['epoch']}" + (f", AP50 {row['ap50']:.3f}, AP {row['ap']:.3f}" if "ap" in row else "")
        )
    return 0
