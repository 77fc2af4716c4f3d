"""Compare ways for idle OpenMP threads to wait, on a quiet and a busy machine: `python -m benchmarks.waiting DATA`.

Each figure is the second epoch of `ssd train` on all cores. The busy machine also runs one endless loop for each core.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import tyro

CANDIDATES = {
    "the command's own choice": {},
    "passive": {"OMP_WAIT_POLICY": "passive"},
    "1,000 spins": {"GOMP_SPINCOUNT": "1000"},
    "30,000 spins": {"GOMP_SPINCOUNT": "30000"},
    "300,000 spins, as libgomp chooses": {"GOMP_SPINCOUNT": "300000"},
    "one thread": {"OMP_NUM_THREADS": "1"},
}


def epoch_seconds(arguments, settings, busy):
    inherited = {name: value for name, value in os.environ.items() if "OMP_" not in name and "MKL_" not in name}
    with tempfile.TemporaryDirectory() as out, ExitStack() as stack:
        for _ in range(busy):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        command = [sys.executable, "-m", "ssd_detector", "train", *arguments, "--out", out, "--json"]
        done = subprocess.run(command, env=inherited | settings, capture_output=True, check=True)
    return json.loads(done.stdout)["last"]["seconds"]


def main(data: Path, /, input_size: int = 300) -> None:
    arguments = [str(data), *f"--model mobilenet --backbone random --epochs 2 --input-size {input_size}".split()]
    print("| Waiting | Quiet | Busy |\n|---|--:|--:|")
    for name, settings in CANDIDATES.items():
        quiet, busy = (epoch_seconds(arguments, settings, loops) for loops in (0, os.cpu_count()))
        print(f"| {name} | {quiet:.1f} s | {busy:.1f} s |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
