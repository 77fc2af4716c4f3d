"""Build, test, sanitise and time the CUDA kernels: ``python -m benchmarks.gpu``, from the checkout.

It downloads and installs nothing. Each step has a time limit, and the whole run ends within eight minutes. The output
folder gets a log for each step, the timings as JSON, and ``summary.json``, which says how each step ended.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pybind11
import torch

ROOT = Path(__file__).parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
SANITIZERS = ("memcheck", "racecheck", "initcheck", "synccheck")
# Every typical cell, and the hard ones that show batch 1, SSD512, bfloat16 and 100,000 boxes.
GPU_CELLS = "cuda- and (not hard or 100000 or ssd512 or bfloat16 or b1_c21)"
# The cells that need torch.compile, in parts that compile side by side.
COMPILED_PARTS = ("-match-", "-multibox_loss-", "-detect-b", "-detect- and not -detect-b")
SECONDS_IN_ALL, SECONDS_TO_WIND_UP = 460, 8


@dataclass
class Step:
    name: str
    seconds: float
    command: list[Any]
    environment: dict[str, str] = field(default_factory=dict)
    required: bool = True


def build_stages(build: Path) -> list[list[Step]]:
    configure = ["cmake", "-S", ROOT, "-B", build, "-DSSD_EXT_CUDA=ON", "-DCMAKE_CUDA_FLAGS=-lineinfo -Xptxas=-v"]
    configure += [f"-DPython_EXECUTABLE={sys.executable}", f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"]
    configure += ["-GNinja"] if shutil.which("ninja") else []
    return [
        [Step("configure", 60, configure)],
        [Step("build", 120, ["cmake", "--build", build, "--parallel", os.cpu_count() or 1])],
    ]


def sanitizer_step(tool: str, program: str, seconds: float) -> Step:
    # initcheck has to see torch's kernels too, since they write our inputs.
    ours = [] if tool == "initcheck" else ["--kernel-name", "kns=3ssd4cuda"]
    tests = ["tests/ops/test_on_a_gpu.py", "tests/ops/test_cuda_paths.py"]
    chosen = "equals_the_cpu or ([cuda and (one_cell or growing or 385 or alike_within_a_prior-700))"
    command = [program, "--tool", tool, "--error-exitcode", 1, *ours, *PYTEST, *tests, "-k", chosen]
    return Step(tool, seconds, command, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})  # or tensors hide in torch's pools


def gpu_stages(out: Path, sanitizer: str | None) -> list[list[Step]]:
    """The steps of a stage run side by side. Those that are timed have the GPU to themselves."""
    seconds, on_gpu = 140, "not [cpu and not [twin"
    parts = [*COMPILED_PARTS, " and ".join(f"not ({part})" for part in COMPILED_PARTS)]
    warm = [[*PYTEST, "benchmarks", "--benchmark-disable", "-k", f"{GPU_CELLS} and compiled and {p}"] for p in parts]
    return [
        [
            Step("tests", seconds, [*PYTEST, "tests/ops", "-m", "not slow", "-k", on_gpu]),
            Step("compile-tests", seconds, [*PYTEST, "tests/ops", "-m", "slow", "-k", on_gpu]),
            *(sanitizer_step(tool, sanitizer, seconds) for tool in SANITIZERS if sanitizer),
            *(Step(f"compile-peers-{i}", seconds, command, required=False) for i, command in enumerate(warm, 1)),
        ],
        *timing_stages(out, GPU_CELLS, []),
    ]


def timing_stages(out: Path, cells: str, model_options: list[Any]) -> list[list[Step]]:
    models = [sys.executable, "-m", "benchmarks.end_to_end", "--json", out / "end_to_end.json", *model_options]
    return [
        [Step("benchmarks", 190, [*PYTEST, "benchmarks", "-k", cells, f"--benchmark-json={out / 'benchmarks.json'}"])],
        [Step("end_to_end", 120, models)],
    ]


def rehearsal_stages(out: Path) -> list[list[Step]]:
    tests = Step("tests", 140, [*PYTEST, "tests/ops/test_every_op.py"])
    return [[tests], *timing_stages(out, "cpu- and headline and ours", ["--batch-sizes", 1, "--steps", 1])]


def run(step: Step, out: Path, limit: float) -> dict[str, Any]:
    start, log = time.monotonic(), out / f"{step.name}.log"
    with log.open("w") as file:
        process = subprocess.Popen(
            [str(word) for word in step.command],
            cwd=ROOT,
            env=os.environ | step.environment,
            stdout=file,
            stderr=subprocess.STDOUT,
        )
        try:
            outcome = "failed" if process.wait(limit) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "out of time"
            process.send_signal(signal.SIGINT)  # pytest then reports, and saves, what it has
            try:
                process.wait(SECONDS_TO_WIND_UP)
            except subprocess.TimeoutExpired:
                process.kill()
    seconds, lines = round(time.monotonic() - start), log.read_text(errors="replace").splitlines() or [""]
    print(f"{step.name:16} {outcome:11} {seconds:3} s  {lines[-1][:100]}", flush=True)
    return {"outcome": outcome, "seconds": seconds, "required": step.required, "last_line": lines[-1]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "runs/gpu", help="for results (default: runs/gpu)")
    parser.add_argument("--build", type=Path, default=ROOT / "build/gpu", help="for the build (default: build/gpu)")
    parser.add_argument("--only", nargs="+", metavar="STEP", help="after the build, run just these steps")
    parser.add_argument("--stretch", type=float, default=1, help="multiply the time limits, for a slower machine")
    parser.add_argument("--rehearse", action="store_true", help="without a GPU: build, then run a little on the CPU")
    options = parser.parse_args()
    if not options.rehearse and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device; --rehearse tries the steps on the CPU")

    out, build, toolkit = options.out.resolve(), options.build.resolve(), os.environ.get("CUDA_HOME", "/usr/local/cuda")
    os.environ["PATH"] = os.pathsep.join([os.environ["PATH"], str(Path(sys.executable).parent), f"{toolkit}/bin"])
    os.environ["PYTHONPATH"] = os.pathsep.join([str(build), str(ROOT / "python"), *sys.path[1:]])
    if not shutil.which("cmake"):
        parser.error("cmake is not on PATH: pip install cmake")
    sanitizer = None if options.rehearse else shutil.which("compute-sanitizer")
    stages = rehearsal_stages(out) if options.rehearse else gpu_stages(out, sanitizer)
    names = [step.name for stage in stages for step in stage]
    if unknown := set(options.only or ()) - set(names):
        parser.error(f"no step is called {', '.join(sorted(unknown))}; there are {', '.join(names)}")
    stages = [[step for step in stage if step.name in (options.only or names)] for stage in stages]

    out.mkdir(parents=True, exist_ok=True)
    steps: dict[str, Any] = {}
    gpu = None if options.rehearse else torch.cuda.get_device_name()
    summary = {"gpu": gpu, "torch": torch.__version__, "has_sanitizer": bool(sanitizer), "steps": steps}
    if not sanitizer:
        print("compute-sanitizer will not run")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # or steps started from a background job would ignore it
    deadline = time.monotonic() + SECONDS_IN_ALL * options.stretch
    building = build_stages(build)
    for stage in filter(None, [*building, *stages]):
        left = deadline - time.monotonic()
        with ThreadPoolExecutor(len(stage)) as pool:
            runs = {step.name: pool.submit(run, step, out, min(step.seconds * options.stretch, left)) for step in stage}
        steps.update({name: finished.result() for name, finished in runs.items()})
        (out / "summary.json").write_text(json.dumps(summary, indent=2))
        if stage in building and steps[stage[0].name]["outcome"] != "passed":
            break
    print(f"Logs and results are in {out}")
    return any(step["required"] and step["outcome"] != "passed" for step in steps.values())


if __name__ == "__main__":
    sys.exit(main())
