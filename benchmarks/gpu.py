"""Build, test, sanitise and time the CUDA kernels: ``python -m benchmarks.gpu``, from the checkout.

It installs nothing. The steps come in order of value, and one starts only if its time limit ends before the deadline.
``--resume`` then goes on with the rest. The output folder gets a log for each step, the timings as JSON, and
``summary.json``, which says how each step ended.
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
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pybind11
import torch

ROOT = Path(__file__).parents[1]
PYTHON = [sys.executable, "-m"]
PYTEST = [*PYTHON, "pytest", "-q", "-p", "no:cacheprovider"]
CORES = torch.get_num_threads()  # which heeds OMP_NUM_THREADS
SANITIZERS = ("memcheck", "racecheck", "initcheck", "synccheck")
# The cells that need torch.compile, in parts that compile side by side.
COMPILED_PARTS = ("-match-", "-multibox_loss-", "-focal_loss-", "-match_aligned-", "-detect-")
SECONDS_TO_WIND_UP = 8


@dataclass
class Step:
    name: str
    command: list[Any]
    environment: dict[str, str] = field(default_factory=dict)
    required: bool = True
    probe: list[Any] | None = None  # if this fails, the step is skipped
    skip: str = ""  # or for this reason


@dataclass
class Stage:
    """Steps that run side by side and share the cores. One that is timed has a stage to itself."""

    seconds: float
    steps: list[Step]


def build_stages(build: Path, rehearse: bool) -> list[Stage]:
    configure = ["cmake", "-S", ROOT, "-B", build, f"-DPython_EXECUTABLE={sys.executable}"]
    configure += [f"-Dpybind11_DIR={pybind11.get_cmake_dir()}", *(["-GNinja"] if shutil.which("ninja") else [])]
    on_gpu = ["-DSSD_EXT_CUDA=ON", "-DCMAKE_CUDA_FLAGS=-lineinfo -Xptxas=-v --threads=4"]
    return [
        Stage(40, [Step("configure", [*configure, *(["-DSSD_EXT_PTX_RUNNER=ON"] if rehearse else on_gpu)])]),
        Stage(240, [Step("build", ["cmake", "--build", build, "--parallel", CORES])]),
    ]


def sanitizer_step(tool: str) -> Step:
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", 1]
    # initcheck has to see torch's kernels too, since they write our inputs.
    ours = [] if tool == "initcheck" else ["--kernel-name", "kns=3ssd4cuda"]
    return Step(
        tool,
        [*sanitizer, *ours, *PYTEST, "tests/ops/test_on_a_gpu.py", "-k", "equals_the_cpu"],
        {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # or tensors hide in torch's pools
        probe=[*sanitizer, sys.executable, "-c", "import torch; torch.ones(1, device='cuda').item()"],
    )


def later_stages(options: argparse.Namespace) -> list[Stage]:
    """A rehearsal has the same steps, on the CPU and with as little in them as will do."""

    def either(on_gpu: Any, in_rehearsal: Any) -> Any:
        return in_rehearsal if options.rehearse else on_gpu

    def tests(name: str, *arguments: str) -> Step:
        return Step(name, [*PYTEST, *arguments, *either([], ["--collect-only"])])

    def cells(marks: str, words: str = "") -> list[Any]:
        words = either(f"cuda- and {words}" if words else "cuda-", "cpu-box_iou-one_box and (ours or torchvision)")
        return [*PYTEST, "benchmarks/test_ops.py", "-m", either(marks, ""), "-k", words]

    def timed_cells(name: str, marks: str, words: str = "") -> list[Step]:
        return [Step(name, [*cells(marks, words), f"--benchmark-json={out / name}.json"])]

    out, on_gpu, gpu_tests = options.out, either("not [cpu and not [twin", ""), "tests/ops/test_on_a_gpu.py"
    parts = [*COMPILED_PARTS, " and ".join(f"not {part}" for part in COMPILED_PARTS)]
    right = [
        Step("self-check", [*PYTHON, "ssd_ext"], either({}, {"SSD_EXT_ISA": "ptx"})),
        tests("gpu-tests", gpu_tests, "-m", "not slow"),
        tests("op-tests", "tests/ops", "--ignore", gpu_tests, "-m", "not slow", "-k", on_gpu),
    ]
    thorough = [
        tests("compile-tests", "tests/ops", "-m", "slow", "-k", on_gpu),
        tests("detector-tests", "tests/ptx_runner/test_detector.py", "tests/accelerate"),
        *map(sanitizer_step, SANITIZERS),
        *(
            Step(
                f"compile-peers-{i}",
                [*cells("not hard", f"compiled and {part}"), "--benchmark-disable"],
                required=False,
            )
            for i, part in enumerate(either(parts, parts[:1]), 1)
        ),
    ]
    ssd300 = ["--json", out / "ssd300.json", *either([], ["--batch-sizes", 1, "--steps", 1])]
    retinanet = either(["retinanet", "--seconds", 1], ["--help"])
    detector = [options.data, "--json", out / "detector.json", "--backbone", options.backbone]
    detector += either([], ["--epochs", 1, "--input-size", 64])
    no_data = "" if options.data else "no --data"
    return [
        Stage(120, right),
        Stage(90, timed_cells("headline", "headline", "not compiled")),
        Stage(200, thorough),
        Stage(240, timed_cells("typical", "not hard")),
        Stage(150, [Step("ssd300", [*PYTHON, "benchmarks.end_to_end", *ssd300])]),
        Stage(60, [Step("retinanet", [*PYTHON, "benchmarks.accelerate", *retinanet])]),
        Stage(400, [Step("detector", [*PYTHON, "benchmarks.default_detector", *detector], skip=no_data)]),
        Stage(500, timed_cells("hard", "hard")),
    ]


def execute(command: list[Any], environment: dict[str, str], log: Path, deadline: float) -> str:
    with log.open("w") as file:
        try:
            process = subprocess.Popen(
                [str(word) for word in command],
                cwd=ROOT,
                env=os.environ | environment,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except FileNotFoundError as error:
            print(error.filename, "is not installed", file=file)
            return "failed"
    try:
        return "failed" if process.wait(deadline - time.monotonic()) else "passed"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)  # pytest then reports, and saves, what it has
        with suppress(subprocess.TimeoutExpired):
            process.wait(SECONDS_TO_WIND_UP)
        with suppress(ProcessLookupError):  # compilers and loaders that live on would disturb the next timing
            os.killpg(process.pid, signal.SIGKILL)
        return "out of time"


def run(step: Step, out: Path, seconds: float, threads: int) -> dict[str, Any]:
    start, log = time.monotonic(), out / f"{step.name}.log"
    caps = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"), str(threads))
    if step.skip:
        log.write_text(step.skip)
        outcome = "skipped"
    elif step.probe and execute(step.probe, caps, log, start + seconds) == "failed":
        outcome = "skipped"
    else:
        outcome = execute(step.command, caps | step.environment, log, start + seconds)
    taken, lines = round(time.monotonic() - start), log.read_text(errors="replace").splitlines() or [""]
    print(f"{step.name:16} {outcome:11} {taken:3} s  {lines[-1][:100]}", flush=True)
    return {"outcome": outcome, "seconds": taken, "required": step.required, "last_line": lines[-1]}


def run_stage(steps: list[Step], out: Path, seconds: float) -> dict[str, dict[str, Any]]:
    with ThreadPoolExecutor(len(steps)) as pool:
        results = pool.map(lambda step: run(step, out, seconds, max(1, CORES // len(steps))), steps)
        return dict(zip((step.name for step in steps), results, strict=True))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "runs/gpu", help="for results (default: runs/gpu)")
    parser.add_argument("--build", type=Path, help="for the build (default: build/gpu, or build/ptx in a rehearsal)")
    parser.add_argument("--data", type=Path, help="labelled photographs on which to train the default detector")
    parser.add_argument("--backbone", default="imagenet", help="as for ssd train; offline, name a file")
    parser.add_argument("--only", nargs="+", metavar="STEP", help="after the build, run just these steps")
    parser.add_argument("--resume", action="store_true", help="leave out the steps that an earlier run has started")
    parser.add_argument("--minutes", type=float, default=9.5, help="the deadline (default: 9.5)")
    parser.add_argument("--stretch", type=float, default=1, help="multiply all time limits, for a slower machine")
    parser.add_argument("--rehearse", action="store_true", help="without a GPU: try each step on the CPU")
    options = parser.parse_args()
    if not options.rehearse and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device; --rehearse tries the steps on the CPU")
    options.build = (options.build or ROOT / "build" / ("ptx" if options.rehearse else "gpu")).resolve()
    options.out, options.data = options.out.resolve(), options.data and options.data.resolve()
    names = [step.name for stage in later_stages(options) for step in stage.steps]
    if unknown := set(options.only or ()) - set(names):
        parser.error(f"no step is called {', '.join(sorted(unknown))}; there are {', '.join(names)}")
    options.only = options.only or names
    return options


def main() -> int:
    started, options = time.monotonic(), parse_options()
    deadline = started + options.minutes * 60 * options.stretch - SECONDS_TO_WIND_UP
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    os.environ["PATH"] = os.pathsep.join([os.environ["PATH"], str(Path(sys.executable).parent), f"{toolkit}/bin"])
    os.environ["PYTHONPATH"] = os.pathsep.join([str(options.build), str(ROOT / "python"), *sys.path[1:]])
    signal.signal(signal.SIGINT, signal.default_int_handler)  # or steps started from a background job would ignore it

    options.out.mkdir(parents=True, exist_ok=True)
    path = options.out / "summary.json"
    results = json.loads(path.read_text())["steps"] if options.resume and path.exists() else {}
    summary = {"gpu": None if options.rehearse else torch.cuda.get_device_name(), "torch": torch.__version__}
    building = build_stages(options.build, options.rehearse)
    for stage in [*building, *later_stages(options)]:
        steps = [step for step in stage.steps if stage in building or step.name in set(options.only) - set(results)]
        seconds = stage.seconds * options.stretch
        if not steps or time.monotonic() + seconds > deadline:
            continue
        results |= run_stage(steps, options.out, seconds)
        path.write_text(json.dumps(summary | {"steps": results}, indent=2))
        if stage in building and results[steps[0].name]["outcome"] != "passed":
            return 1

    print(f"Logs and results are in {options.out}")
    if left := [name for name in options.only if name not in results]:
        print(f"No time was left for {', '.join(left)}. Go on with --resume")
    failed = any(step["required"] and step["outcome"] not in ("passed", "skipped") for step in results.values())
    return 1 if failed else 3 if left else 0


if __name__ == "__main__":
    sys.exit(main())
