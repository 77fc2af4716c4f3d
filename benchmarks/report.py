"""Turn ``pytest benchmarks --benchmark-json=RUN.json`` into the tables of docs/performance.md and the README's chart.

Files from the same setup are parts of one run, in which a cell that was measured again takes its later result. A file
from another setup, such as a GPU or another SSD_EXT_ISA, gets tables of its own. The chart shows the first setup.
"""

import argparse
import json
import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parents[1] / "docs"
BEGIN, END = "<!-- benchmarks: begin -->", "<!-- benchmarks: end -->"
NAMES = {
    "twin": "plain PyTorch",
    "compiled": "torch.compile",
    "compiled_topk": "torch.compile (top-k)",
    "compiled_front": "torch.compile + torchvision",
    "torchvision_offset": "torchvision (offsets)",
    "torchvision_loop": "torchvision (loop)",
    "loop": "PyTorch loop",
    "dali": "DALI",
    "openvino": "OpenVINO",
    "powerboxes_rtree": "powerboxes (R-tree)",
}


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    value, unit = next(
        (seconds / scale, unit) for scale, unit in [(1e-6, "µs"), (1e-3, "ms"), (1, "s")] if seconds < 999.5 * scale
    )
    return f"{value:.3g} {unit}"


def factor(ratio: float) -> str:
    """Rounded down, so that a near miss never reads as a goal met."""
    return f"{math.floor(ratio * 10) / 10:.1f}x" if ratio < 10 else f"{math.floor(ratio):,}x"


@dataclass
class Row:
    group: str
    ours: float
    floor: float | None
    peers: dict[str, float]
    infos: dict[str, dict[str, Any]]  # by contender

    @property
    def info(self) -> dict[str, Any]:
        return self.infos["ours"]

    @property
    def rival(self) -> str:
        return min(self.peers, key=self.peers.__getitem__)

    @property
    def ratio(self) -> float:
        return self.peers[self.rival] / self.ours

    @property
    def peak(self) -> str:
        peak = self.info["peak_bytes"]
        return "-" if peak is None else "< 1 MB" if peak < 1e6 else f"{peak / 1e6:.0f} MB"

    def on_the_gpu(self, measure: str) -> str:
        """Compare with the peer that is best by this measure, of those that have it."""
        ours = self.info.get(measure)
        peers = [self.infos[name][measure] for name in self.peers if measure in self.infos[name]]
        if ours is None or not peers:
            return duration(ours)
        return f"{duration(ours)} against {duration(min(peers))}, {factor(min(peers) / ours)}"

    def as_line(self) -> str:
        line = f"{self.group:40} {duration(self.ours):>8}  floor {duration(self.floor):>8}  {self.peak:>7}"
        if not self.peers:
            return line
        peers = ", ".join(f"{name} {duration(time)}" for name, time in sorted(self.peers.items(), key=lambda p: p[1]))
        goal = "" if self.ratio >= self.info["goal"] else f" (under {self.info['goal']}x)"
        return f"{line} {factor(self.ratio):>7}{goal}  {peers}"

    def as_columns(self) -> dict[str, str]:
        columns = {"Op": f"`{self.info['op']}`", "Input": self.info["title"], "ssd_ext": duration(self.ours)}
        if self.peers:
            note = " †" if self.info["too_slow"] else ""
            columns["Fastest peer"] = f"{duration(self.peers[self.rival])}, {NAMES.get(self.rival, self.rival)}{note}"
            columns["Ratio"] = factor(self.ratio)
        if self.info["device"] == "cuda":
            columns["As a graph"] = self.on_the_gpu("graph_seconds")
            columns["Device time"] = self.on_the_gpu("device_seconds")
        if self.floor is not None:
            columns["Memory floor"] = duration(self.infos["floor"].get("device_seconds", self.floor))
        return columns | {"Peak memory": self.peak}


def rows_of(benchmarks: list[dict[str, Any]]) -> list[Row]:
    """One row for each cell in which ssd_ext ran. Times are medians."""
    groups: dict[str, dict[str, Any]] = defaultdict(dict)
    for entry in benchmarks:
        if "contender" in entry["extra_info"]:
            groups[entry["group"]][entry["extra_info"]["contender"]] = entry
    rows = []
    for group, entries in groups.items():
        if "ours" in entries:
            times = {name: entry["stats"]["median"] for name, entry in entries.items()}
            infos = {name: entry["extra_info"] for name, entry in entries.items()}
            rows.append(Row(group, times.pop("ours"), times.pop("floor", None), times, infos))
    return rows


def join_parts(files: list[dict[str, Any]]) -> list[dict[str, Any]]:
    runs: dict[str, dict[str, Any]] = {}
    for file in files:
        machine = file["machine_info"]
        setup = json.dumps([machine["cpu"].get("brand_raw"), machine["ssd_ext"]])
        runs.setdefault(setup, {"machine_info": machine, "benchmarks": []})["benchmarks"] += file["benchmarks"]
    return list(runs.values())


def hardware(machine: dict[str, Any], device: str) -> str:
    setup = machine["ssd_ext"]
    isa = f", with ssd_ext held to {setup['isa']}" if setup["isa"] else ""
    threads = "one thread" if setup["threads"] == 1 else f"{setup['threads']} threads"
    return setup["gpu"] if device == "cuda" else f"{machine['cpu'].get('brand_raw', 'CPU')}, {threads}{isa}"


def table(rows: list[Row]) -> str:
    cells = [row.as_columns() for row in rows]
    heads = list(max(cells, key=len))
    rule = ["---" if head in ("Op", "Input", "Fastest peer") else "--:" for head in heads]
    lines = [heads, rule, *([cell.get(head, "-") for head in heads] for cell in cells)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def sections(run: dict[str, Any]) -> list[str]:
    machine, parts = run["machine_info"], []
    libraries = ", ".join(f"{name} {version}" for name, version in machine["ssd_ext"]["versions"].items())
    tables: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in rows_of(run["benchmarks"]):
        kind = "Scale" if row.info.get("scale") else "Hard cases" if row.info["hard"] else "Typical inputs"
        tables[row.info["device"], kind].append(row)
    for (device, kind), rows in tables.items():
        parts += [f"### {kind}: {hardware(machine, device)}", table(rows)]
        if left_out := [row for row in rows if row.info.get("too_slow")]:
            notes = (
                f"{row.info['title']}: {', '.join(NAMES.get(n, n) for n in row.info['too_slow'])}" for row in left_out
            )
            parts.append(f"† Quadratic peers that would take seconds were not run. {'. '.join(notes)}.")
    return [*parts, f"Libraries: {libraries}."]


def write_tables(page: Path, runs: list[dict[str, Any]]) -> None:
    text = page.read_text(encoding="utf-8") if page.exists() else "# Performance\n"
    if BEGIN not in text:
        text += f"\n{BEGIN}\n{END}\n"
    parts = [part for run in runs for part in sections(run)]
    body = "\n\n".join(reversed(dict.fromkeys(reversed(parts))))  # runs with the same libraries name them once
    page.write_text(f"{text[: text.index(BEGIN)]}{BEGIN}\n\n{body}\n\n{text[text.index(END) :]}", encoding="utf-8")


def draw_chart(path: Path, run: dict[str, Any]) -> None:
    """Each op's range over its typical inputs, so that the chart picks no favourites."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rows = [row for row in rows_of(run["benchmarks"]) if row.peers and not row.info["hard"]]
    device = rows[-1].info["device"]
    by_op = defaultdict(list)
    for row in rows:
        if row.info["device"] == device:
            by_op[row.info["op"]].append(row)

    figure = Figure(figsize=(8.5, 1.2 + 0.32 * len(by_op)), layout="constrained")
    axes = figure.subplots()
    for place, cells in enumerate(by_op.values()):
        ratios = [row.ratio for row in cells]
        axes.barh(place, min(ratios) - 1, left=1, height=0.6, color="#1f6feb")
        axes.barh(place, max(ratios) - min(ratios), left=min(ratios), height=0.6, color="#b6d4fe")
        span = " to ".join(dict.fromkeys(factor(ratio) for ratio in (min(ratios), max(ratios))))
        rivals = ", ".join(dict.fromkeys(NAMES.get(row.rival, row.rival).split(" (")[0] for row in cells))
        label = f"{span}  {rivals}"
        axes.annotate(label, (max(1, *ratios), place), xytext=(5, 0), textcoords="offset points", va="center", size=9)
    axes.set_xscale("log")
    ticks = [1, 2, 5, 10, 20, 50, 100, 200]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_xticks([], minor=True)
    axes.set_xlim(min(1, *(0.9 * row.ratio for row in rows)), 15 * max(row.ratio for row in rows))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(by_op)), list(by_op), family="monospace")
    axes.tick_params(axis="y", length=0)
    axes.invert_yaxis()
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.set_title("Speed-up over the fastest peer, from the worst typical input to the best", loc="left", size=11)
    axes.set_xlabel(hardware(run["machine_info"], device), size=9)
    with rc_context({"svg.hashsalt": "ssd_ext"}):  # the same run gives the same file
        figure.savefig(path, dpi=130, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN.json")
    parser.add_argument("--page", type=Path, default=DOCS / "performance.md")
    parser.add_argument("--chart", type=Path, default=DOCS / "speed.svg")
    options = parser.parse_args()
    runs = join_parts([json.loads(path.read_text(encoding="utf-8")) for path in options.runs])
    write_tables(options.page, runs)
    draw_chart(options.chart, runs[0])


if __name__ == "__main__":
    main()
