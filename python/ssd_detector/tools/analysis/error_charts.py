"""The charts of ``ssd analyze``, drawn from its report."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ssd_detector.analysis.diagnosis import Report
from ssd_detector.drawing.figures import figure_at
from ssd_detector.drawing.fonts import legible

Captions = Mapping[str, str]  # how each class's name is drawn

_KINDS = {
    "Cor": ("#e8eef2", "Cor: correct"),
    "Loc": ("#56b4e9", "Loc: poorly placed, or a duplicate"),
    "Sim": ("#e69f00", "Sim: a similar class"),
    "Oth": ("#009e73", "Oth: another class"),
    "BG": ("#8e6bb3", "BG: background"),
}
_PANELS = 4
_BARS = 25
_LINES = 10  # as many as there are colours


def _panels(report: Report, captions: Captions) -> list[tuple[str, Report]]:
    """All classes together; then each class if they are few, or else the largest groups, or the weakest classes."""
    classes = [(captions[name], own) for name, own in sorted(report["classes"].items(), key=_ap)]
    largest = sorted(report["groups"].items(), key=lambda item: -item[1]["objects"])
    groups = [(legible(name, 30), own) for name, own in largest]
    others = [] if len(classes) == 1 else classes if len(classes) < _PANELS else groups + classes
    return [("all classes", report), *others][:_PANELS]


def _ap(item: tuple[str, Report]) -> float:
    return item[1]["voc_area"]


def draw_thresholds(report: Report, captions: Captions, path: Path) -> None:
    """Precision, recall and F1 against the score. Of many classes the weakest are named, and the rest are grey."""
    weakest = sorted(report["classes"].items(), key=lambda item: item[1]["point"]["f1"])
    lines = [("all classes", report, "black", 2.5)]
    lines += [(captions[name], own, f"C{rank}", 1.3) for rank, (name, own) in enumerate(weakest[:_LINES])]
    with figure_at(path, 13, 4.4) as figure:
        panels = figure.subplots(1, 3, sharey=True)
        for axes, key, title in zip(panels, ("precision", "recall", "f1"), ("Precision", "Recall", "F1"), strict=True):
            handles = []
            for _, own in weakest[_LINES:]:
                axes.plot(report["thresholds"], own["by_score"][key], color="0.85", linewidth=0.8, zorder=1)
            for _, own, colour, width in lines:
                handles += axes.plot(report["thresholds"], own["by_score"][key], color=colour, lw=width, zorder=width)
                axes.plot([own["point"]["threshold"]], [own["point"][key]], "o", color=colour, zorder=3)
            axes.set(title=f"{title} at IoU 0.5", xlabel="score threshold", xlim=(0, 1), ylim=(0, 1.02))
            axes.grid(alpha=0.3)
        labels = [f"{name}: {_point_text(own['point'])}" for name, own, *_ in lines]
        figure.legend(handles, labels, loc="outside right upper", fontsize=9)


def _point_text(point: Report) -> str:
    return "never found" if point["threshold"] is None else f"F1 {point['f1']:.2f} at {point['threshold']}"


def draw_confusion(report: Report, captions: Captions, path: Path) -> None:
    """What each class's objects were taken for. Of many classes, those with the fewest errors share a row."""
    rows = report["confusion"]
    errors = {
        name: sum(row["found_as"].values()) - row["found_as"].get(name, 0) + row["missed"] + row["false_alarms"]
        for name, row in rows.items()
    }
    worst = set(sorted(rows, key=lambda name: -errors[name])[:_BARS])
    places = {name: place for place, name in enumerate(name for name in rows if name in worst)}
    names = [captions[name] for name in places] + ["other classes"] * (len(rows) > len(places))
    counts = np.zeros((len(names) + 1,) * 2, dtype=int)
    for name, row in rows.items():
        place = places.get(name, len(places))
        counts[place, -1] += row["missed"]
        counts[-1, place] += row["false_alarms"]
        for other, count in row["found_as"].items():
            counts[place, places.get(other, len(places))] += count
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    side = 0.5 * len(counts) + 0.07 * max(map(len, names), default=0)
    with figure_at(path, max(side + 3, 7), max(side + 2, 5)) as figure:
        axes = figure.subplots()
        shading = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        figure.colorbar(shading, label="share of the row", shrink=0.7)
        for y, x in zip(*counts.nonzero(), strict=True):
            colour = "white" if shares[y, x] > 0.6 else "black"
            axes.text(x, y, f"{counts[y, x]:,}", ha="center", va="center", color=colour, fontsize=9, in_layout=False)
        axes.set_xticks(range(len(counts)), [*names, "(missed)"], rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(counts)), [*names, "(false alarm)"])
        for rule in (axes.axhline, axes.axvline):
            rule(len(names) - 0.5, color="0.3", linewidth=1)
        threshold = report["point"]["threshold"]
        kept = "All detections" if threshold is None else f"Detections that score above {threshold}"
        axes.set(title=f"{kept}, at IoU 0.5", xlabel="detected as", ylabel="labelled as")


def draw_accumulation(report: Report, captions: Captions, path: Path) -> None:
    depths, panels = report["depths"], _panels(report, captions)
    with figure_at(path, max(3.3 * len(panels), 8), 6.8) as figure:
        grid = figure.subplots(2, len(panels), sharey=True, squeeze=False)
        for (upper, lower), (name, summary) in zip(grid.T, panels, strict=True):
            for axes, key, unit in (
                (upper, "shares", "detections"),
                (lower, "false_positive_shares", "false positives"),
            ):
                colours, labels = zip(*(_KINDS[kind] for kind in summary[key]), strict=True)
                axes.stackplot(np.log2(depths), *summary[key].values(), colors=colours, labels=labels)
                axes.set_xticks(range(-3, 4), ["1/8", "1/4", "1/2", "1", "2", "4", "8"])
                axes.set(xlabel=f"best {unit}, per object", xlim=(-3, 3), ylim=(0, 1))
            for (iou, recall), style in zip(summary["recall"].items(), ("-", "--"), strict=True):
                upper.plot(np.log2(depths), recall, style, color="#c00000", label=f"recall at IoU {iou}", clip_on=False)
            upper.set_title(f"{name} ({summary['objects']:,} objects)", fontsize=11)
        grid[0, 0].set_ylabel("share of detections; recall")
        grid[1, 0].set_ylabel("share of false positives")
        figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4, fontsize=9)


def draw_false_positives(report: Report, captions: Captions, path: Path) -> None:
    weakest = sorted(report["classes"].items(), key=lambda item: item[1]["correct"] / item[1]["objects"])[:_BARS]
    names, summaries = zip(("all classes", report), *((captions[name], own) for name, own in weakest), strict=True)
    with figure_at(path, 8, 1.7 + 0.28 * len(names)) as figure:
        axes = figure.subplots()
        left = np.zeros(len(names))
        for kind in report["false_positives"]:
            widths = np.array([s["false_positives"][kind] / max(s["objects"], 1) for s in summaries])
            axes.barh(range(len(names)), widths, left=left, color=_KINDS[kind][0], label=_KINDS[kind][1])
            left += widths
        axes.set_yticks(range(len(names)), names)
        axes.set(xlabel="false positives per object", xlim=(0, 1.05 * left.max() or 1), ylim=(len(names) - 0.4, -0.6))
        axes.set_title("Errors among a class's N best detections, where N is its number of objects", fontsize=11)
        figure.legend(loc="outside lower center", ncols=4, fontsize=8)


def draw_sensitivity(report: Report, captions: Captions, path: Path) -> None:
    panels = _panels(report, captions)
    measures = {"size": ("size in pixels (square root of the area)", ".0f"), "aspect_ratio": ("width / height", ".2g")}
    with figure_at(path, max(3.8 * len(panels), 6.5), 6.2) as figure:
        grid = figure.subplots(2, len(panels), sharey=True, squeeze=False)
        for column, (name, summary) in zip(grid.T, panels, strict=True):
            for axes, (measure, (label, digits)) in zip(column, measures.items(), strict=True):
                aps = summary[f"ap_by_{measure}"]
                ticks = [
                    f"{key}\n{ends[0]:{digits}}-{ends[1]:{digits}}" if ends else key
                    for key, ends in summary[f"{measure}_ranges"].items()
                ]
                bars = axes.bar(ticks, [ap or 0 for ap in aps.values()], color=_KINDS["Loc"][0])
                labels = ["none" if ap is None else f"{ap:.2f}" for ap in aps.values()]
                axes.bar_label(bars, labels, fontsize=9, padding=2, bbox={"color": "white", "pad": 0})
                axes.axhline(summary["voc_area"], color="0.3", linestyle="--", linewidth=1)
                axes.set(xlabel=label, ylim=(0, 1.12))
                axes.tick_params("x", labelsize=8)
            column[0].set_title(f"{name}\nAP50 {summary['voc_area']:.2f} (dashed)", fontsize=11)
        for axes in grid[:, 0]:
            axes.set_ylabel("normalised AP50")
        if len(report["classes"]) > 1:
            figure.supxlabel("Each class is binned on its own, so the ranges of several classes overlap.", fontsize=9)
