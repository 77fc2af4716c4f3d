"""Results as aligned text."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from rich.cells import cell_len

from ssd_detector.errors import printable

if TYPE_CHECKING:
    from ssd_detector.metrics import Scores

Cell = str | int | float | None
POINT_COLUMNS = ("precision", "recall", "F1", "threshold")


def print_table(header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """Print names to the left and figures to the right. Nothing wraps, or is read as markup or an escape."""
    lines = [[_text(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        print("  ".join([line[0] + gaps[0], *(gap + cell for gap, cell in zip(gaps[1:], line[1:], strict=True))]))


def print_scores(scores: "Scores", at: float | None = None) -> None:
    """A row for each class, then COCO's numbers. Precision, recall and F1 are at score ``at``, or at their best."""
    report = scores.to_dict(at)
    counts = ("objects", "detections")
    totals = {key: sum(row[key] for row in report["classes"].values()) for key in counts}
    keys = (*counts, "voc07", "voc_area", "ap50", "ap")
    print_table(
        ("class", *counts, "VOC07", "VOC area", "AP50", "AP", *POINT_COLUMNS),
        [
            (name, *(row[key] for key in keys), *point_cells(row))
            for name, row in [*report["classes"].items(), ("all", report | totals)]
        ],
    )
    where = "each row's threshold of best F1" if at is None else f"scores above {at:g}"
    print(f"Precision, recall and F1 are for IoU 0.5 and {where}.")
    if scores.at_cap != scores.coco:
        print(f"\nThese pictures are crowded, so AP counts up to {scores.cap:,} detections of a class in each:")
        _print_twelve(scores.at_cap)
        print("\nCOCO's own numbers count 100:")
    else:
        print()
    _print_twelve(scores.coco)


def point_cells(point: dict[str, Any]) -> list[Cell]:
    """The cells under ``POINT_COLUMNS``. The threshold keeps all its digits, since it is there to be typed."""
    threshold = None if point["threshold"] is None else str(point["threshold"])
    return [point["precision"], point["recall"], point["f1"], threshold]


def _print_twelve(numbers: dict[str, float | None]) -> None:
    names, values = list(numbers), list(numbers.values())
    print_table(names[:6], [values[:6]])
    print_table(names[6:], [values[6:]])


def _text(cell: Cell) -> str:
    if isinstance(cell, str):
        return printable(cell)
    return "-" if cell is None else f"{cell:.3f}" if isinstance(cell, float) else f"{cell:,}"
