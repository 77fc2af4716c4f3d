"""Error analysis after Hoiem, Chodpathumwan and Dai (2012), on the matches that scoring makes."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ssd_detector.analysis.confusion import confusion
from ssd_detector.analysis.similarity import Groups, default_groups
from ssd_detector.data import Sample
from ssd_detector.metrics import ScoreCurve, voc
from ssd_detector.metrics.coco import defined_mean
from ssd_detector.metrics.scores import tabulate
from ssd_detector.metrics.tables import ImageDetections, Objects, Overlaps, Ranking, box_areas, find_overlaps

KINDS = ("Cor", "Loc", "Sim", "Oth", "BG")
COR, LOC, SIM, OTH, BG = range(len(KINDS))
NEUTRAL = -1
WEAK_IOU = 0.1
DEPTHS = 2 ** (np.arange(-12, 13) / 4)  # detections looked at, per object of their class: 1/8 to 8
BINS = {"size": ("XS", "S", "M", "L", "XL"), "aspect_ratio": ("XT", "T", "M", "W", "XW")}
_BIN_ENDS = (0.1, 0.3, 0.7, 0.9)  # shares of a class's objects
WORST_COUNT = 12
THRESHOLDS = np.arange(100) / 100  # the scores at which the report samples precision, recall and F1

Report = dict[str, Any]


@dataclass(frozen=True, eq=False)
class _ClassTally:
    """One class's counts. Each of the D depths is a number of its best detections."""

    objects: int
    ap: float
    kinds: NDArray[np.int64]  # [D, kinds]
    weak_hits: NDArray[np.int64]  # [D]
    false_kinds: NDArray[np.int64]  # [D, kinds], counting down the false positives alone
    bin_aps: dict[str, NDArray[np.float64]]  # NaN for an empty bin
    bin_members: dict[str, list[NDArray[np.float64]]]  # the sizes or aspect ratios in each bin


def diagnose(
    samples: Sequence[Sample],
    detections: Sequence[ImageDetections],
    class_names: Sequence[str],
    groups: Groups | None = None,
    *,
    at: float | None = None,
) -> Report:
    """Sort detections into Cor, Loc, Sim, Oth and BG, and objects by size and shape. The result is ready for JSON.

    The arguments are those of :func:`~ssd_detector.metrics.score_detections`, and the groups of similar classes.
    Precision, recall, F1 and the confusion matrix are at score ``at``, or else at the threshold of best F1.
    """
    groups = default_groups(class_names) if groups is None else groups
    ranking, objects = tabulate(samples, detections, len(class_names))
    overlaps = find_overlaps(ranking, objects, WEAK_IOU, same_class=False)
    own = overlaps.where(ranking.labels[overlaps.detections] == objects.labels[overlaps.objects])
    strong, weak = voc.judge(ranking, objects, own), voc.judge(ranking, objects, own, WEAK_IOU)
    kinds, causes = _classify(ranking, objects, overlaps, strong, _similarity(class_names, groups))

    tallies, by_score = {}, {}
    leading = np.zeros(len(kinds), dtype=bool)  # each class's best detections, as many as it has objects
    for label in np.unique(objects.labels[objects.required]):
        rows = ranking.rows_of(label)
        judged = rows.start + np.flatnonzero(kinds[rows] != NEUTRAL)
        members = np.flatnonzero(objects.required & (objects.labels == label))
        tallies[class_names[label - 1]] = _tally(
            kinds[judged], weak.correct[judged], strong.taken[judged], members, objects.boxes[members]
        )
        by_score[class_names[label - 1]] = _by_score(voc.score_curve(ranking, strong, rows, len(members)), at)
        leading[judged[: len(members)]] = True

    overall = _by_score(voc.score_curve(ranking, strong, slice(None), int(objects.required.sum())), at)
    scored_groups = {group: [tallies[name] for name in names if name in tallies] for group, names in groups.items()}
    return {
        "images": len(samples),
        "similar": groups,
        "depths": DEPTHS.tolist(),
        "thresholds": THRESHOLDS.tolist(),
        **_summary(list(tallies.values())),
        **overall,
        "confusion": confusion(ranking, objects, overlaps, strong, class_names, overall["point"]["threshold"]),
        "groups": {group: _summary(own) for group, own in scored_groups.items() if own},
        "classes": {name: _summary([tally]) | by_score[name] for name, tally in tallies.items()},
        "worst_false_positives": _worst_false(samples, class_names, ranking, objects, kinds, causes),
        "worst_misses": _worst_misses(samples, class_names, ranking, objects, strong, leading),
    }


def _by_score(curve: ScoreCurve, at: float | None) -> Report:
    points = [curve.at(threshold) for threshold in THRESHOLDS]
    any_kept = curve.scores.max(initial=0) > THRESHOLDS
    return {
        "point": asdict(curve.best() if at is None else curve.at(at)),
        "by_score": {
            "precision": [point.precision if kept else None for point, kept in zip(points, any_kept, strict=True)],
            "recall": [point.recall for point in points],
            "f1": [point.f1 for point in points],
        },
    }


def _similarity(class_names: Sequence[str], groups: Groups) -> NDArray[np.bool_]:
    similar = np.zeros((len(class_names) + 1,) * 2, dtype=bool)
    for names in groups.values():
        labels = [class_names.index(name) + 1 for name in names]
        similar[np.ix_(labels, labels)] = True
    return similar


def _classify(
    ranking: Ranking, objects: Objects, overlaps: Overlaps, verdicts: voc.Verdicts, similar: NDArray[np.bool_]
) -> tuple[NDArray[np.int64], Overlaps]:
    """Each detection's kind, which is the first that fits; and the object that best explains it."""
    ours, theirs = ranking.labels[overlaps.detections], objects.labels[overlaps.objects]
    pair_kinds = np.select([ours == theirs, similar[ours, theirs]], [LOC, SIM], OTH)
    kinds = np.full(len(ranking.scores), BG)
    np.minimum.at(kinds, overlaps.detections, pair_kinds)
    causes = overlaps.where(pair_kinds == kinds[overlaps.detections])
    kinds[verdicts.correct] = COR
    kinds[verdicts.neutral] = NEUTRAL
    return kinds, causes


def _tally(
    kinds: NDArray[np.int64],
    weak_hits: NDArray[np.bool_],
    taken: NDArray[np.int64],
    members: NDArray[np.int64],
    boxes: NDArray[np.float64],
) -> _ClassTally:
    """From one class's judged detections, best first, and the rows and boxes of its objects."""
    depths = np.ceil(DEPTHS * len(members)).astype(int)
    false_before = np.cumsum(kinds != COR)[kinds == COR]  # for each correct detection
    hit_members = np.searchsorted(members, taken[kinds == COR])

    def subset_ap(chosen: NDArray[np.bool_]) -> float:
        # A small subset faces all the class's false positives. Weighing those by its share keeps APs comparable.
        false = false_before[chosen[hit_members]] * chosen.mean()
        curve = voc.Curve.through(np.arange(1, len(false) + 1) + false, int(chosen.sum()))
        return curve.area_ap() if chosen.any() else np.nan

    widths, heights = (boxes[:, 2:] - boxes[:, :2]).T
    measures = {"size": np.sqrt(widths * heights), "aspect_ratio": widths / heights}
    bins = {name: _percentile_bins(values) for name, values in measures.items()}
    false_kinds = kinds[kinds != COR]
    return _ClassTally(
        objects=len(members),
        ap=subset_ap(np.ones(len(members), dtype=bool)),
        kinds=np.stack([np.bincount(kinds[:depth], minlength=len(KINDS)) for depth in depths]),
        weak_hits=np.searchsorted(np.flatnonzero(weak_hits), depths),
        false_kinds=np.stack([np.bincount(false_kinds[:depth], minlength=len(KINDS)) for depth in depths]),
        bin_aps={name: np.array([subset_ap(bins[name] == i) for i in range(len(BINS[name]))]) for name in BINS},
        bin_members={name: [measures[name][bins[name] == i] for i in range(len(BINS[name]))] for name in BINS},
    )


def _percentile_bins(values: NDArray[np.float64]) -> NDArray[np.int64]:
    """Equal values share their middle rank, and so their bin."""
    ordered = np.sort(values)
    ranks = np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")
    return np.searchsorted(_BIN_ENDS, ranks / (2 * len(values)), "right")


def _summary(tallies: list[_ClassTally]) -> Report:
    """Counts are summed over the classes, and APs are averaged."""
    nothing = np.zeros((len(DEPTHS), len(KINDS)), dtype=int)
    objects = sum(tally.objects for tally in tallies)
    kinds = sum((tally.kinds for tally in tallies), nothing)
    false_kinds = sum((tally.false_kinds for tally in tallies), nothing)
    weak_hits = sum((tally.weak_hits for tally in tallies), nothing[:, 0])
    leading = kinds[np.searchsorted(DEPTHS, 1)].tolist()
    return {
        "objects": objects,
        "voc_area": defined_mean(np.array([tally.ap for tally in tallies])) or 0.0,
        "correct": leading[COR],
        "false_positives": dict(zip(KINDS[LOC:], leading[LOC:], strict=True)),
        "shares": _shares(kinds, KINDS),
        "false_positive_shares": _shares(false_kinds[:, LOC:], KINDS[LOC:]),
        "recall": {
            str(voc.IOU_THRESHOLD): (kinds[:, COR] / max(objects, 1)).tolist(),
            str(WEAK_IOU): (weak_hits / max(objects, 1)).tolist(),
        },
        **{
            f"ap_by_{measure}": {
                name: defined_mean(np.array([tally.bin_aps[measure][index] for tally in tallies]))
                for index, name in enumerate(names)
            }
            for measure, names in BINS.items()
        },
        **{
            f"{measure}_ranges": {
                name: _range([tally.bin_members[measure][index] for tally in tallies])
                for index, name in enumerate(names)
            }
            for measure, names in BINS.items()
        },
    }


def _range(parts: list[NDArray[np.float64]]) -> list[float] | None:
    values = np.concatenate([[], *parts])
    return [values.min().round(2).item(), values.max().round(2).item()] if len(values) else None


def _shares(counts: NDArray[np.int64], names: Sequence[str]) -> dict[str, list[float]]:
    return dict(zip(names, (counts / counts.sum(1, keepdims=True).clip(1)).T.tolist(), strict=True))


def _worst_false(
    samples: Sequence[Sample],
    class_names: Sequence[str],
    ranking: Ranking,
    objects: Objects,
    kinds: NDArray[np.int64],
    causes: Overlaps,
) -> list[Report]:
    false = np.flatnonzero(kinds > COR)
    cases = []
    for row in false[np.argsort(-ranking.scores[false], kind="stable")[:WORST_COUNT]]:
        cause = causes.where(causes.detections == row).best()
        case = _place(samples, class_names, ranking, row) | {
            "score": ranking.scores[row].item(),
            "kind": KINDS[kinds[row]],
        }
        if len(cause.objects):
            case |= {"iou": cause.ious.item(), "object": _place(samples, class_names, objects, cause.objects.item())}
        cases.append(case)
    return cases


def _worst_misses(
    samples: Sequence[Sample],
    class_names: Sequence[str],
    ranking: Ranking,
    objects: Objects,
    verdicts: voc.Verdicts,
    leading: NDArray[np.bool_],
) -> list[Report]:
    """Objects that no leading detection took: those never found, largest first, then the least sure finds."""
    scores = np.full(len(objects.labels), -np.inf)
    scores[verdicts.taken[verdicts.correct]] = ranking.scores[verdicts.correct]
    missed = np.setdiff1d(np.flatnonzero(objects.required), verdicts.taken[leading])
    worst = missed[np.lexsort((-box_areas(objects.boxes[missed]), scores[missed]))[:WORST_COUNT]]
    return [
        _place(samples, class_names, objects, row) | {"score": scores[row].item() if scores[row] > -np.inf else None}
        for row in worst
    ]


def _place(samples: Sequence[Sample], class_names: Sequence[str], table: Ranking | Objects, row: int) -> Report:
    sample, name = samples[table.images[row]], class_names[table.labels[row] - 1]
    box = table.boxes[row].round(2).tolist()
    return {"image": str(sample.image), "width": sample.width, "height": sample.height, "class": name, "box": box}
