"""The pictures of ``ssd analyze``, drawn from its report."""

import math
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from ssd_detector.analysis.diagnosis import Report
from ssd_detector.data.images import load_image
from ssd_detector.drawing.figures import figure_at

_KINDS = {
    "Cor": ("#e8eef2", "Cor: correct"),
    "Loc": ("#56b4e9", "Loc: poorly placed, or a duplicate"),
    "Sim": ("#e69f00", "Sim: a similar class"),
    "Oth": ("#009e73", "Oth: another class"),
    "BG": ("#8e6bb3", "BG: background"),
}
_PANELS = 4
_BARS = 25
_SHEET_COLUMNS = 6
_CROP_PIXELS = 220
_FALSE, _TRUE = "#ff2d2d", "#00e676"


def draw_charts(report: Report, folder: Path) -> None:
    panels = _panels(report)
    _draw_accumulation(report["depths"], panels, folder / "detections.png")
    _draw_false_positives(report, folder / "false_positives.png")
    _draw_sensitivity(panels, folder / "size_and_shape.png")


def draw_worst(report: Report, path: Path) -> None:
    """Close-ups of the most confident false positives, above those of the worst misses."""
    sections = {
        "Most confident false positives (red), with the labelled object that each overlaps (green)": report[
            "worst_false_positives"
        ],
        "Worst misses (green)": report["worst_misses"],
    }
    rows = [math.ceil(len(cases) / _SHEET_COLUMNS) for cases in sections.values()]
    heights = [2.6 * count + 0.4 for count in rows]
    with figure_at(path, 2.2 * _SHEET_COLUMNS, sum(heights)) as figure:
        parts = figure.subfigures(2, height_ratios=heights, squeeze=False)[:, 0]
        for part, count, (title, cases) in zip(parts, rows, sections.items(), strict=True):
            part.suptitle(title if cases else f"{title}: none")
            for place, case in enumerate(cases, 1):
                _draw_case(part.add_subplot(count, _SHEET_COLUMNS, place), case)


def _panels(report: Report) -> list[tuple[str, Report]]:
    """All classes together; then each class if they are few, or else the largest groups, or the weakest classes."""
    classes = sorted(report["classes"].items(), key=lambda item: item[1]["voc_area"])
    groups = sorted(report["groups"].items(), key=lambda item: -item[1]["objects"])
    others = [] if len(classes) == 1 else classes if len(classes) < _PANELS else groups + classes
    return [("all classes", report), *((name[:30], summary) for name, summary in others)][:_PANELS]


def _draw_accumulation(depths: list[float], panels: list[tuple[str, Report]], path: Path) -> None:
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


def _draw_false_positives(report: Report, path: Path) -> None:
    weakest = sorted(report["classes"].items(), key=lambda item: item[1]["correct"] / item[1]["objects"])[:_BARS]
    names, summaries = zip(("all classes", report), *weakest, strict=True)
    with figure_at(path, 8, 1.7 + 0.28 * len(names)) as figure:
        axes = figure.subplots()
        left = np.zeros(len(names))
        for kind in report["false_positives"]:
            widths = np.array([s["false_positives"][kind] / max(s["objects"], 1) for s in summaries])
            axes.barh(range(len(names)), widths, left=left, color=_KINDS[kind][0], label=_KINDS[kind][1])
            left += widths
        axes.set_yticks(range(len(names)), [name[:30] for name in names])
        axes.set(xlabel="false positives per object", xlim=(0, 1.05 * left.max() or 1), ylim=(len(names) - 0.4, -0.6))
        axes.set_title("Errors among a class's N best detections, where N is its number of objects", fontsize=11)
        figure.legend(loc="outside lower center", ncols=4, fontsize=8)


def _draw_sensitivity(panels: list[tuple[str, Report]], path: Path) -> None:
    measures = {
        "ap_by_size": "area: extra small to extra large",
        "ap_by_aspect_ratio": "shape: extra tall to extra wide",
    }
    with figure_at(path, max(3.3 * len(panels), 6), 5.6) as figure:
        grid = figure.subplots(2, len(panels), sharey=True, squeeze=False)
        for column, (name, summary) in zip(grid.T, panels, strict=True):
            for axes, (key, label) in zip(column, measures.items(), strict=True):
                aps = summary[key]
                heights = [ap or 0 for ap in aps.values()]
                bars = axes.bar(list(aps), heights, color=_KINDS["Loc"][0])
                labels = ["none" if ap is None else f"{ap:.2f}" for ap in aps.values()]
                axes.bar_label(bars, labels, fontsize=9, label_type="center" if min(heights) > 0.1 else "edge")
                axes.axhline(summary["voc_area"], color="0.3", linestyle="--", linewidth=1)
                axes.set(xlabel=label, ylim=(0, 1.12))
            column[0].set_title(f"{name} (AP {summary['voc_area']:.2f}, dashed)", fontsize=11)
        for axes in grid[:, 0]:
            axes.set_ylabel("normalised AP at IoU 0.5")


def _draw_case(axes: Axes, case: Report) -> None:
    if "kind" in case:
        boxes = [(case["box"], _FALSE)]
        verdict = case["kind"]
        if "object" in case:
            boxes.insert(0, (case["object"]["box"], _TRUE))
            other = "duplicate" if case["iou"] >= 0.5 else "its class"
            verdict += f": {other if verdict == 'Loc' else case['object']['class'][:14]}, IoU {case['iou']:.2f}"
        caption = f"{case['class'][:20]} {case['score']:.2f}\n{verdict}"
    else:
        boxes = [(case["box"], _TRUE)]
        verdict = "never found" if case["score"] is None else f"found at score {case['score']:.2f}"
        caption = f"{case['class'][:20]}\n{verdict}"

    image = load_image(case["image"])
    corners = np.array([box for box, _ in boxes]).reshape(-1, 2)
    low, high = corners.min(0), corners.max(0)
    side = min(max(1.8 * (high - low).max(), 48), max(image.size))
    slack = np.array(image.size) - side  # negative along a side that the square overhangs
    left, top = np.where(slack < 0, slack / 2, ((low + high - side) / 2).clip(0, slack.clip(0))).round().astype(int)
    right, bottom = left + round(side), top + round(side)
    close_up = image.crop((left, top, right, bottom)).resize((_CROP_PIXELS, _CROP_PIXELS))
    axes.imshow(close_up, extent=(left, right, bottom, top), interpolation="nearest")
    for (x1, y1, x2, y2), colour in boxes:
        axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, edgecolor=colour, linewidth=2))
    axes.set_title(f"{caption}\n{Path(case['image']).name[-28:]}", fontsize=8.5)
    axes.set_axis_off()
