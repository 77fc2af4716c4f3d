"""The pictures of ``ssd priors``."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.patheffects import withStroke
from matplotlib.ticker import NullLocator
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

import ssd_ext
from ssd_detector.data import Sample
from ssd_detector.data.images import UnreadableImageError, load_image
from ssd_detector.drawing.figures import figure_at
from ssd_detector.drawing.fonts import class_caption, legible
from ssd_detector.errors import printable
from ssd_detector.tools.analysis.coverage import SIZES, input_boxes

_CLASS_ROWS = 25
_DOTS = 5000
_OUTLIERS = 0.01
_PICTURE_PIXELS = 640
_BOX, _MATCHED, _FORCED = "#00e676", "#ffe14d", "#ff2d2d"


def draw_coverage(layouts: Mapping[str, Any], class_names: Sequence[str], threshold: float, path: Path) -> None:
    """For each layout of priors, a table of the least covered classes by size."""
    first = next(iter(layouts.values()))
    names = sorted(first["classes"], key=lambda name: first["classes"][name]["covered"])[:_CLASS_ROWS]
    captions = [class_caption(name, class_names.index(name) + 1) for name in names]
    with figure_at(path, 1.5 + 5.2 * len(layouts), 2 + 0.36 * len(names)) as figure:
        figure.suptitle(f"Share of boxes that reach IoU {threshold:g}, and positives per box")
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
            axes.set(title=f"{title} priors", xlabel="size of the box, in pixels of the input")


def draw_shapes(layouts: Mapping[str, Any], sizes: NDArray[np.floating], path: Path) -> None:
    """The widths and heights of the boxes, under those of each layout's priors."""
    dots = sizes[:: len(sizes) // _DOTS + 1]
    # The axes hold the priors and all but the most extreme boxes, which are drawn on the edge.
    prior_sides = np.concatenate([cell for layout in layouts.values() for cell in layout["shapes"]])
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
        for (title, layout), marker, colour in zip(layouts.items(), "sx", ("#1565ff", _FORCED), strict=False):
            axes.plot(
                *np.concatenate(layout["shapes"]).T, marker, color=colour, fillstyle="none", label=f"{title} priors"
            )
        axes.set(xscale="log", yscale="log", xlabel="width, in pixels of the input", ylabel="height", aspect="equal")
        ticks = [2**power for power in range(14) if low <= 2**power <= high]
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_ticks(ticks, list(map(str, ticks)))
            axis.set_minor_locator(NullLocator())
        axes.set(xlim=(low, high), ylim=(low, high))
        axes.grid(alpha=0.3)
        figure.legend(loc="outside lower center", ncols=4, fontsize=9)


def draw_matches(
    sample: Sample, priors: Mapping[str, Tensor], input_size: tuple[int, int], thresholds: Sequence[float], path: Path
) -> None:
    """The positives of one image: a row for each layout of priors, and a column for each threshold."""
    try:
        image = load_image(sample.image, at_least=(_PICTURE_PIXELS,) * 2)
    except UnreadableImageError as error:
        print(f"warning: {printable(error)}", file=sys.stderr)
        image = Image.new("RGB", (1, 1), "silver")
    image.thumbnail((_PICTURE_PIXELS, _PICTURE_PIXELS))
    boxes = input_boxes(sample, input_size)
    shape = min(max(sample.height / sample.width, 0.3), 1.5)
    with figure_at(path, max(5.5 * len(thresholds), 8), (5.5 * shape + 0.3) * len(priors) + 0.8) as figure:
        figure.suptitle(f"Priors matched in {legible(sample.image.name, 70)}")
        grid = figure.subplots(len(priors), len(thresholds), squeeze=False)
        for row, (title, own) in zip(grid, priors.items(), strict=True):
            for axes, threshold in zip(row, thresholds, strict=True):
                matches = ssd_ext.match(own, [boxes], threshold=threshold)[0]
                positives, targets = own[matches >= 0], matches[matches >= 0]
                reached = ssd_ext.box_iou(positives, boxes).gather(1, targets[:, None])[:, 0] >= threshold
                aspect = sample.height / sample.width * input_size[1] / input_size[0]
                axes.imshow(image, extent=(0, input_size[1], input_size[0], 0), aspect=aspect)
                _outline(axes, positives[reached], _MATCHED, 1, "prior that reaches the threshold")
                _outline(axes, boxes, _BOX, 2, "labelled box")
                _outline(axes, positives[~reached], _FORCED, 1.5, "best prior of a box that none reaches")
                axes.set_title(f"{title} priors at IoU {threshold:g}: {len(positives)} positives", fontsize=11)
                axes.set_axis_off()
        figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3, fontsize=9)


def _outline(axes: Axes, boxes: Tensor, colour: str, width: float, label: str) -> None:
    corners = boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2).tolist()
    outlines = PolyCollection(corners, facecolors="none", edgecolors=colour, linewidths=width, label=label)
    outlines.set_path_effects([withStroke(linewidth=width + 0.8, foreground="black")])  # shows on any ground
    axes.add_collection(outlines, autolim=False)
