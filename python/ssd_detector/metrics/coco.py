"""COCO's box metrics, equal to pycocotools' but computed for all images at once."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ssd_detector.metrics.caps import COCO_CAP
from ssd_detector.metrics.tables import Objects, Overlaps, Ranking, box_areas, ranks_in_runs, run_starts
from ssd_detector.metrics.voc import Curve

# Built as pycocotools builds them, since the last bits decide borderline cases.
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0.0, 1.0, 101)
AREA_RANGES = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}


@dataclass(frozen=True, eq=False)
class CocoTable:
    """Results for C classes, A area ranges, T thresholds and L caps; NaN where there is no object to find."""

    precision: NDArray[np.float64]  # [C, A, T]
    recall: NDArray[np.float64]  # [C, A, T, L]
    caps: tuple[int, ...]  # on the detections of one class in one image; all but `ar1` and `ar10` use the last

    def summary(self) -> dict[str, float | None]:
        """The twelve numbers in their usual order."""
        sizes = list(enumerate(AREA_RANGES))[1:]
        at_50, at_75 = np.searchsorted(IOU_THRESHOLDS, (0.5, 0.75))
        cells = {
            "ap": self.precision[:, 0],
            "ap50": self.precision[:, 0, at_50],
            "ap75": self.precision[:, 0, at_75],
            **{f"ap_{size}": self.precision[:, area] for area, size in sizes},
            **{f"ar{cap}": self.recall[:, 0, :, index] for index, cap in enumerate(self.caps)},
            **{f"ar_{size}": self.recall[:, area, :, -1] for area, size in sizes},
        }
        return {name: defined_mean(values) for name, values in cells.items()}


def defined_mean(values: NDArray[np.float64]) -> float | None:
    """The mean of the values that are not NaN, if there are any."""
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if len(defined) else None


def coco_table(
    ranking: Ranking, objects: Objects, overlaps: Overlaps, class_count: int, cap: int = COCO_CAP
) -> CocoTable:
    """Score every class at every area range and threshold. Difficult objects are ignored, as crowds are."""
    groups = ranking.labels * (ranking.images.max(initial=0) + 1) + ranking.images
    places = _places(groups)
    within_limit = places < cap
    wanted = _in_area_ranges(objects.areas) & objects.required[:, None]  # [objects, A]
    overlaps = overlaps.where(within_limit[overlaps.detections] & (overlaps.ious >= IOU_THRESHOLDS[0]))
    contenders, matched, correct = _match(overlaps, groups, wanted, reusable=~objects.required)

    # Most detections overlap nothing, so they are false at every threshold. Count them once, and correct the
    # running count for the few contenders.
    false_if_unmatched = _in_area_ranges(box_areas(ranking.boxes)) & within_limit[:, None]  # [detections, A]
    shape = (class_count, len(AREA_RANGES), len(IOU_THRESHOLDS))
    caps = (1, 10, cap)
    table = CocoTable(np.full(shape, np.nan), np.full((*shape, len(caps)), np.nan), caps)
    object_counts = np.stack([np.bincount(objects.labels[w], minlength=class_count + 1)[1:] for w in wanted.T], 1)
    for index, area in zip(*np.nonzero(object_counts), strict=True):
        rows = ranking.rows_of(index + 1)
        own = slice(*np.searchsorted(contenders, (rows.start, rows.stop)))
        presumed = false_if_unmatched[contenders[own], area, None]
        hits = correct[own, area]  # [contenders, T]
        corrections = hits.astype(np.int8) - (matched[own, area] & presumed)
        ranks = np.cumsum(false_if_unmatched[rows, area])[contenders[own] - rows.start, None] + corrections.cumsum(0)
        count = object_counts[index, area]
        for level in range(len(IOU_THRESHOLDS)):
            table.precision[index, area, level] = Curve.through(ranks[hits[:, level], level], count).mean_at(_RECALLS)
        for column, limit in enumerate(caps):
            table.recall[index, area, :, column] = hits[places[contenders[own]] < limit].sum(0) / count
    return table


def _match(
    overlaps: Overlaps, groups: NDArray[np.int64], wanted: NDArray[np.bool_], reusable: NDArray[np.bool_]
) -> tuple[NDArray[np.int64], NDArray[np.bool_], NDArray[np.bool_]]:
    """In score order, let each detection take the best free object, preferring wanted ones to ignored ones.

    Groups (an image's detections of one class) share no objects, so round r serves the r-th contender of them all.

    Returns:
        The rows of the N detections that overlap anything, and ``[N, A, T]`` masks of those that took any object and
        of those that took a wanted one.
    """
    contenders, contender_of_pair = np.unique(overlaps.detections, return_inverse=True)
    rounds = _places(groups[contenders])[contender_of_pair]
    order = np.lexsort((overlaps.objects, overlaps.ious, contender_of_pair, rounds))  # the preferred pair comes last
    cells = (len(AREA_RANGES), len(IOU_THRESHOLDS))
    free = np.ones((len(wanted), *cells), dtype=bool)
    matched, correct = np.zeros((2, len(contenders), *cells), dtype=bool)
    for pairs in np.split(order, run_starts(rounds[order]))[1:]:
        targets, starts = overlaps.objects[pairs], run_starts(contender_of_pair[pairs])
        eligible = free[targets] & (overlaps.ious[pairs, None, None] >= IOU_THRESHOLDS)
        merit = (np.arange(1, len(pairs) + 1)[:, None] + len(pairs) * wanted[targets]).astype(np.int32)
        best = np.maximum.reduceat(eligible * merit[:, :, None], starts)
        served = contender_of_pair[pairs[starts]]
        matched[served], correct[served] = best > 0, best > len(pairs)
        chosen = merit[:, :, None] == np.repeat(best, np.diff(starts, append=len(pairs)), axis=0)
        free[targets] &= ~chosen | reusable[targets, None, None]
    return contenders, matched, correct


def _places(groups: NDArray[np.int64]) -> NDArray[np.int64]:
    """How many earlier rows belong to the same group."""
    order = np.argsort(groups, kind="stable")
    places = np.empty_like(order)
    places[order] = ranks_in_runs(groups[order])
    return places


def _in_area_ranges(areas: NDArray[np.float64]) -> NDArray[np.bool_]:
    return np.stack([(areas >= low) & (areas <= high) for low, high in AREA_RANGES.values()], axis=1)
