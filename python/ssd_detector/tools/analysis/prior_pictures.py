"""The pictures of ``ssd priors``."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.patheffects import withStroke
from matplotlib.ticker import NullLocator
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

import ssd_ext
from ssd_detector.analysis.diagnosis import Report
from ssd_detector.data.images import UnreadableImageError, load_image
from ssd_detector.drawing.figures import figure_at
from ssd_detector.drawing.fonts import class_caption, legible
from ssd_detector.errors import printable
from ssd_detector.model.spec import PYRAMID_STRIDES
from ssd_detector.tools.analysis.coverage import SIZES, input_boxes, spans_a_cell, widened
from ssd_detector.training.crops import Crop

_CLASS_ROWS = 25
_DOTS = 5000
_OUTLIERS = 0.01
_PICTURE_PIXELS = 640
_BOX, _MATCHED, _FORCED = "#00e676", "#ffe14d", "#ff2d2d"


def draw_coverage(report: Report, class_names: Sequence[str], path: Path) -> None:
    """For each layout of priors, a table of the least covered classes by size."""
    layouts, threshold = report["priors"], report["threshold"]
    first = next(iter(layouts.values()))
    names = sorted(first["classes"], key=lambda name: first["classes"][name]["covered"])[:_CLASS_ROWS]
    captions = [class_caption(name, class_names.index(name) + 1) for name in names]
    with figure_at(path, 1.5 + 5.2 * len(layouts), 2 + 0.36 * len(names)) as figure:
        rule = "span a cell" if threshold is None else f"reach IoU {threshold:g}"
        figure.suptitle(f"Share of boxes that {rule}, and positives per box")
        panels = figure.subplots(1, len(layouts), sharey=True, squeeze=False)[0]
        for axes, (title, layout) in zip(panels, layouts.items(), strict=True):
            rows = [layout, *(layout["classes"][name] for name in names)]
            shares = np.full((len(rows), len(SIZES) + 1), np.nan)
            for y, row in enumerate(rows):
                for x, cell in enumerate([*map(row["sizes"].get, SIZES), row]):
                    if cell is not None:
                        shares[y, x] = cell["covered"]
                        text = f"{cell['covered']:.0%}  {cell['positives']:.1f}"
                        axes.text(x, y, text, ha="center", va="center", fontsize=8.5, in_layout=False)
            axes.imshow(shares, cmap="RdYlBu", vmin=-0.25, vmax=1.25, aspect="auto")  # its ends are too dark for text
            axes.set_xticks(range(len(SIZES) + 1), [*SIZES, "all"])
            axes.set_yticks(range(len(rows)), ["all classes", *captions])
            axes.set_title(f"{title} input, {_sides(layout['input_size'])}" if threshold is None else f"{title} priors")
            axes.set_xlabel(f"size of the box, in pixels of the {_sides(report['input_size'])} input")


def draw_shapes(report: Report, sizes: NDArray[np.floating], path: Path) -> None:
    """The widths and heights of the boxes, under those of each layout's priors, or of a pyramid's cells."""
    marks = {f"{title} priors": np.concatenate(layout["shapes"]) for title, layout in report["priors"].items()}
    if report["threshold"] is None:
        marks = {"a cell of each level": np.array([PYRAMID_STRIDES] * 2).T}
    dots = sizes[:: len(sizes) // _DOTS + 1]
    # The axes hold the priors and all but the most extreme boxes, which are drawn on the edge.
    prior_sides = np.concatenate(list(marks.values()))
    shortest = np.quantile(sizes.min(1), _OUTLIERS, method="higher")
    longest = np.quantile(sizes.max(1), 1 - _OUTLIERS, method="lower")
    low, high = min(shortest, prior_sides.min()) / 1.4, max(longest, prior_sides.max()) * 1.4
    beyond = sizes[((sizes < low) | (sizes > high)).any(1)]
    with figure_at(path, 6.5, 6.8) as figure:
        axes = figure.subplots()
        axes.plot(*dots.T, ".", color="0.45", alpha=0.4, markersize=5, markeredgewidth=0, label="boxes")
        if len(beyond):
            label = f"{len(beyond):,} beyond the axes"
            axes.plot(*beyond[:_DOTS].clip(low, high).T, "d", color="black", markersize=4, clip_on=False, label=label)
        for (label, shapes), marker, colour in zip(marks.items(), "sx", ("#1565ff", _FORCED), strict=False):
            axes.plot(*shapes.T, marker, color=colour, fillstyle="none", markeredgewidth=1.5, label=label)
        axes.set(xscale="log", yscale="log", xlabel="width, in pixels of the input", ylabel="height", aspect="equal")
        ticks = [2**power for power in range(14) if low <= 2**power <= high]
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_ticks(ticks, list(map(str, ticks)))
            axis.set_minor_locator(NullLocator())
        axes.set(xlim=(low, high), ylim=(low, high))
        axes.grid(alpha=0.3)
        figure.legend(loc="outside lower center", ncols=4, fontsize=9)


def draw_matches(
    crop: Crop, priors: Mapping[str, Tensor], input_size: tuple[int, int], thresholds: Sequence[float], path: Path
) -> None:
    """A classic SSD's positives in one picture: a row for each layout of priors, and a column for each threshold."""
    boxes = input_boxes(crop, input_size)
    with _picture_grid(crop, len(priors), len(thresholds), path) as (grid, show):
        for row, (title, own) in zip(grid, priors.items(), strict=True):
            for axes, threshold in zip(row, thresholds, strict=True):
                matches = ssd_ext.match(own, [boxes], threshold=threshold)[0]
                positives, targets = own[matches >= 0], matches[matches >= 0]
                reached = ssd_ext.box_iou(positives, boxes).gather(1, targets[:, None])[:, 0] >= threshold
                show(axes, input_size, f"{title} priors at IoU {threshold:g}: {len(positives)} positives")
                _outline(axes, positives[reached], _MATCHED, 1, "prior that reaches the threshold")
                _outline(axes, boxes, _BOX, 2, "labelled box")
                _outline(axes, positives[~reached], _FORCED, 1.5, "best prior of a box that none reaches")


def draw_cells(crop: Crop, priors: Mapping[tuple[int, int], Tensor], path: Path) -> None:
    """The cells from which a pyramid's training picks in one picture, at each input size."""
    with _picture_grid(crop, 1, len(priors), path) as (grid, show):
        for axes, (input_size, own) in zip(grid[0], priors.items(), strict=True):
            boxes, centres = input_boxes(crop, input_size), (own[:, :2] + own[:, 2:]) / 2
            reach = widened(boxes)[:, None]
            candidates = centres[((reach[..., :2] < centres) & (centres < reach[..., 2:])).all(2).any(0)]
            covered = spans_a_cell(boxes)
            show(axes, input_size, f"{_sides(input_size)} input")
            axes.scatter(*candidates.numpy().T, 9, _MATCHED, edgecolors="black", linewidths=0.4, label="candidate cell")
            _outline(axes, boxes[covered], _BOX, 1.5, "labelled box")
            _outline(axes, boxes[~covered], _FORCED, 1.5, "box narrower than a cell")


@contextmanager
def _picture_grid(crop: Crop, rows: int, columns: int, path: Path) -> Iterator[tuple[NDArray, Callable[..., None]]]:
    """Panels with one legend, and a call that shows the crop in one of them, in the pixels of an input size."""
    width, height = crop.size
    shown_size = [max(_PICTURE_PIXELS * side // max(crop.size), 1) for side in crop.size]
    try:
        image = load_image(crop.sample.image).resize(shown_size, box=crop.window, reducing_gap=2)
    except UnreadableImageError as error:
        print(f"warning: {printable(error)}", file=sys.stderr)
        image = Image.new("RGB", (1, 1), "silver")

    def show(axes: Axes, input_size: tuple[int, int], title: str) -> None:
        aspect = height / width * input_size[1] / input_size[0]
        axes.imshow(image, extent=(0, input_size[1], input_size[0], 0), aspect=aspect)
        axes.set_title(title, fontsize=11)
        axes.set_axis_off()

    shape = min(max(height / width, 0.3), 1.5)
    with figure_at(path, max(5.5 * columns, 8), (5.5 * shape + 0.3) * rows + 0.8) as figure:
        figure.suptitle(legible(crop.sample.image.name, 70))
        grid = figure.subplots(rows, columns, squeeze=False)
        yield grid, show
        figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3, fontsize=9)


def _sides(input_size: Sequence[int]) -> str:
    return f"{input_size[1]}x{input_size[0]}"


def _outline(axes: Axes, boxes: Tensor, colour: str, width: float, label: str) -> None:
    corners = boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2).tolist()
    outlines = PolyCollection(corners, facecolors="none", edgecolors=colour, linewidths=width, label=label)
    outlines.set_path_effects([withStroke(linewidth=width + 0.8, foreground="black")])  # shows on any ground
    axes.add_collection(outlines, autolim=False)
