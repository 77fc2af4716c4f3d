"""``ssd demo``."""

import json
from dataclasses import dataclass
from pathlib import Path

import tyro


@dataclass(frozen=True)
class Options:
    """Generate labelled scenes, train on them from scratch, score on unseen ones, and time the kernels."""

    out: Path | None = None
    """A new or empty folder. By default ssd-demo, numbered if that exists."""
    device: str = "auto"
    """A torch device. `auto` is CUDA if present, else the CPU."""
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print the result as JSON."""


def run(options: Options) -> int:
    from ssd_detector.tools.demo import demo

    result = demo(options.out, device=options.device)
    scores = result.scores
    if options.json:
        seconds = {name: {"kernels": ours, "pytorch": plain} for name, (ours, plain) in result.timings.items()}
        files = {"weights": str(result.weights), "picture": str(result.picture)}
        print(json.dumps({"ap50": scores.ap50, "ap": scores.ap, **files, "seconds": seconds}))
        return 0
    print(f"Held-out AP50 {scores.ap50:.3f}, AP {scores.ap:.3f}, on {scores.images} scenes")
    print(f"Detections: {result.picture}\nWeights:    {result.weights}\n")
    print(f"Kernels against plain PyTorch ({result.workload}):")
    for name, (ours, plain) in result.timings.items():
        print(f"  {name:<28}{ours * 1e3:7.2f} ms against {plain * 1e3:7.2f} ms {plain / ours:6.1f}x")
    return 0
