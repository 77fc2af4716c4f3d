"""Count the CUDA kernels' instructions on the PTX runner, and print a model of their cost. It is not a timing.

Needs a build with the runner, and SSD_EXT_ISA=ptx: see docs/gpu.md.
"""

import argparse
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean

import ssd_ext
from benchmarks.cells import Cell, all_cells
from benchmarks.counting import Counts, Launch, count

MULTIPROCESSORS, INSTRUCTIONS_PER_CYCLE, CYCLES_PER_STEP = 132, 4, 4  # as on an H100
MAIN_OPS = ("match", "multibox_loss", "detect", "nms")


def limits(launch: Launch) -> dict[str, float]:
    """Three lower bounds on a launch's cycles. The model takes the greatest."""
    return {
        "grid": launch.instructions / MULTIPROCESSORS / INSTRUCTIONS_PER_CYCLE,
        "block": launch.block_instructions / INSTRUCTIONS_PER_CYCLE,
        "chain": launch.chain * CYCLES_PER_STEP,
    }


def summary(counts: Counts) -> dict[str, float]:
    return {
        "cycles": sum(max(limits(launch).values()) for launch in counts.launches),
        "launches": len(counts.launches),
        "instructions": sum(launch.instructions for launch in counts.launches),
        "sectors": sum(launch.sectors for launch in counts.launches),
        "waits": counts.waits,
    }


def by_kernel(counts: Counts) -> dict[str, list[Launch]]:
    groups = defaultdict(list)
    for launch in counts.launches:
        groups[launch.kernel].append(launch)
    return groups


def kernel_line(kernel: str, launches: list[Launch]) -> str:
    each = [limits(launch) for launch in launches]
    bounds = ", ".join(f"{name} {sum(one[name] for one in each):,.0f}" for name in each[0])
    return (
        f"  {len(launches)} x {kernel} <<<{launches[0].blocks}, {launches[0].threads}>>>: "
        f"{sum(max(one.values()) for one in each):,.0f} cycles ({bounds}), "
        f"{sum(launch.barriers for launch in launches):,} barriers, "
        f"{sum(launch.sectors for launch in launches):,} sectors"
    )


def profile_lines(launches: list[Launch], least_percent: float) -> Iterator[str]:
    """Each source line's share of the instructions, with the lines inlined into it indented below."""
    totals: Counter[tuple[str, ...]] = Counter()
    for launch in launches:
        for line, instructions in launch.lines.items():
            calls = tuple(line.split(" > "))
            for depth in range(len(calls) + 1):
                totals[calls[:depth]] += instructions

    def heaviest_first(calls: tuple[str, ...]) -> list[tuple[int, str]]:
        return [(-totals[calls[: depth + 1]], call) for depth, call in enumerate(calls)]

    for calls in sorted(filter(None, totals), key=heaviest_first):
        if (percent := 100 * totals[calls] / totals[()]) >= least_percent:
            yield f"    {percent:5.1f}% {'  ' * len(calls)}{calls[-1]}"


def counted(cell: Cell, data: str | None) -> Counts:
    args = cell.make(Path(data)) if cell.recorded and data else cell.make()
    return count(cell.op.bound(ssd_ext, tuple(args)).run)


def print_means(rows: dict[str, dict[str, float]], baseline: dict[str, dict[str, float]]) -> None:
    ratios = defaultdict(list)
    for name in rows.keys() & baseline.keys():
        ratios[name.partition("-")[0]].append(rows[name]["cycles"] / baseline[name]["cycles"])
    ratios[" + ".join(MAIN_OPS)] = [ratio for op in MAIN_OPS for ratio in ratios.get(op, [])]
    for op, values in sorted(ratios.items()):
        if values:
            print(
                f"{op}: {geometric_mean(values):.3f} of the baseline in {len(values)} cells, at worst {max(values):.3f}"
            )


def device_seconds(paths: list[Path]) -> dict[str, float]:
    """Our cells' times on a GPU, from pytest-benchmark's files."""
    entries = (entry for path in paths for entry in json.loads(path.read_text())["benchmarks"])
    return {
        entry["group"].removeprefix("cuda-"): entry["extra_info"]["device_seconds"]
        for entry in entries
        if entry["extra_info"].get("contender") == "ours" and "device_seconds" in entry["extra_info"]
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.instruction_model", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the start of OP-CELL")
    parser.add_argument("--kernels", action="store_true", help="show each kernel of a cell")
    parser.add_argument("--lines", type=float, metavar="PERCENT", help="and each source line with at least this share")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the figures as JSON")
    parser.add_argument("--baseline", type=Path, metavar="FILE", help="compare with figures saved earlier")
    parser.add_argument("--clock", type=Path, nargs="+", default=[], metavar="FILE", help="compare with GPU timings")
    options = parser.parse_args()
    if os.environ.get("SSD_EXT_ISA") != "ptx":
        parser.error("set SSD_EXT_ISA=ptx, with a build that has the PTX runner on PYTHONPATH")
    data = os.environ.get("SSD_TEST_DATA")
    baseline = json.loads(options.baseline.read_text()) if options.baseline else {}
    measured = device_seconds(options.clock)

    print(
        "A model from instruction counts, not a measurement. A sector is 32 bytes of global memory that a warp touched."
    )
    rows = {}
    for cell in all_cells():
        name = f"{cell.op.name}-{cell.name}"
        if not re.match(options.pattern, name) or cell.threads is not None or (cell.recorded and not data):
            continue
        counts = counted(cell, data)
        rows[name], before = summary(counts), baseline.get(name, {})
        figures = (
            f"{value:,.0f} {key}" + (f" ({value / before[key]:.2f}x)" if before.get(key) else "")
            for key, value in rows[name].items()
        )
        print(f"{name:30}", ", ".join(figures), flush=True)
        if name in measured:
            print(f"  measured on a GPU: {measured[name] * 1e9 / rows[name]['cycles']:.2f} ns for each modelled cycle")
        for kernel, launches in by_kernel(counts).items() if options.kernels or options.lines else ():
            print(kernel_line(kernel, launches), *profile_lines(launches, options.lines or 101), sep="\n")
    print_means(rows, baseline)
    if options.save:
        options.save.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
