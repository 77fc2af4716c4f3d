"""The paper's ablation study on any data set: `python benchmarks/ablations.py DATA --out FOLDER`.

Each row is one `ssd train` run that differs from the baseline in one setting. Runs resume, so the study can be
stopped and started again. Prints a Markdown table and writes the figures to FOLDER/results.json.
"""

import json
import statistics
import timeit
from dataclasses import dataclass
from pathlib import Path

import torch
import tyro

from ssd_detector import Detector, UserError, train
from ssd_detector.model.network import SSD
from ssd_detector.model.spec import standard_spec


@dataclass(frozen=True)
class Options:
    """Train once per ablation and score the last weights."""

    data: tyro.conf.Positional[Path]
    out: Path
    """The folder for the runs."""
    model: str = "mobilenet"
    epochs: int | None = None
    """By default, as many as `ssd train` takes."""
    train_split: str | None = None
    val_split: str | None = None
    seeds: int = 3
    """Runs of the baseline. Their spread says how large a difference means anything."""
    only: tuple[str, ...] = ()
    """The rows to run beside the baseline. By default all."""


def ablations(model):
    """The settings of each row, by its name."""
    stride_16 = 0 if model == "mobilenet-small" else 1
    maps = len(standard_spec(model, ["object"]).sources)
    return {
        "no-augmentation": {"augmentation": "mirror"},
        "no-zoom-out": {"zoom_out": 1.0},
        "paper-augmentation": {"augmentation": "paper"},
        "paper-augmentation-no-zoom-out": {"augmentation": "paper", "zoom_out": 1.0},
        "no-ratio-3": {"aspect_ratios": (2.0,)},
        "squares-only": {"aspect_ratios": ()},
        "fitted-priors": {"priors": "fit"},
        "three-finest-maps": {"sources": (0, 1, 2)},
        "no-finest-map": {"sources": tuple(range(1, maps))},
        "conv7-alone": {"sources": (stride_16,)},
        "negative-ratio-1": {"negative_ratio": 1.0},
        "negative-ratio-10": {"negative_ratio": 10.0},
        "localization-weight-0.5": {"localization_weight": 0.5},
        "localization-weight-2": {"localization_weight": 2.0},
    }


def score(options, name, **settings):
    shared = {key: getattr(options, key) for key in ("model", "epochs", "train_split", "val_split")}
    # Only the last epoch is scored, so that no row gains from being picked on the validation split.
    last = train(options.data, options.out / name, resume=True, val_every=10**6, **shared, **settings).history[-1]
    if "ap" not in last:
        raise UserError("the study needs a validation split; name one with --val-split")
    return {"ap50": last["ap50"], "ap": last["ap"]}


def ssd300_milliseconds(*, atrous):
    detector = Detector(SSD(standard_spec("ssd300", [str(label) for label in range(20)], atrous=atrous)))
    image = torch.zeros(1, 3, 300, 300, device=detector.device).contiguous(memory_format=torch.channels_last)
    return 1e3 * min(timeit.repeat(lambda: detector.network(image)[0].cpu(), number=1, repeat=6))


def main(options):
    variants = ablations(options.model)
    if unknown := set(options.only) - set(variants):
        raise UserError(f"unknown rows {sorted(unknown)}; choose from {', '.join(variants)}")
    baseline = [score(options, f"baseline-{seed}", seed=seed) for seed in range(max(options.seeds, 1))]
    rows = {name: score(options, name, **variants[name]) for name in options.only or variants}
    speed = {"atrous": ssd300_milliseconds(atrous=True), "full": ssd300_milliseconds(atrous=False)}
    results = {"baseline": baseline, "ablations": rows, "ssd300_network_ms": speed}
    (options.out / "results.json").write_text(json.dumps(results, indent=2) + "\n")

    seeds = {metric: [run[metric] for run in baseline] for metric in ("ap50", "ap")}
    spread = (f"{statistics.mean(values):.3f} ({min(values):.3f} to {max(values):.3f})" for values in seeds.values())
    print(f"| Run | AP50 | AP |\n|---|---|---|\n| baseline, {len(baseline)} seeds | {' | '.join(spread)} |")
    for name, row in rows.items():
        print(f"| {name} | {row['ap50']:.3f} | {row['ap']:.3f} |")
    print(
        f"\nSSD300's network, one image: {speed['atrous']:.0f} ms atrous, {speed['full']:.0f} ms with full fc6 and fc7"
    )


if __name__ == "__main__":
    try:
        main(tyro.cli(Options))
    except UserError as error:
        raise SystemExit(f"ablations: {error}") from None
